//! `warmlane bench`.

mod flags;
mod workload;

pub(super) use self::flags::Flags;
use self::flags::Route;
use super::{console, signals};
use crate::bench::{
    ArrivalKind, Arrivals, Bench, Content, Dataset, Goal, OperatingPoint, Prompts, Schemas,
};
use crate::experiment::failure::Failure;
use crate::experiment::{Watch, claim_folder};
use crate::load::Served;
use crate::run::Source;
use crate::wire::Api;

const DEFAULT_REQUESTS: usize = 64;
const DEFAULT_INPUT_TOKENS: u32 = 2048;
const FORCED_OUTPUT_TOKENS: u32 = 128;
const OUTPUT_CAP: u32 = 512;
const MATCHING_TRIALS: usize = 3;

impl Flags {
    pub(super) async fn run(self, command: Vec<String>) -> Result<(), Failure> {
        let goal = self.goal()?;
        let arrivals = self.arrivals()?;
        let dataset = self.dataset.as_deref().map(Dataset::read).transpose()?;
        let schemas = self
            .schema
            .as_deref()
            .map(|path| Schemas::read(path, self.schema_share))
            .transpose()?;
        let requests =
            self.requests.or(dataset.as_ref().map(Dataset::len)).unwrap_or(DEFAULT_REQUESTS);
        if let Some(rows) = dataset.as_ref().map(Dataset::len).filter(|&rows| rows < requests) {
            tracing::warn!(
                "the data set has only {rows} prompts, so some are sent again and may be cached"
            );
        }
        let mut access = self.access.access()?;
        let served = access.settle_model(std::slice::from_ref(&self.url)).await?;
        let mut prompts = self.prompts(dataset, schemas, &served)?;
        let folder = claim_folder(self.out.as_deref(), "bench")?;
        if prompts.api == Api::Chat && matches!(prompts.content, Content::Shape { .. }) {
            prompts.template_tokens = access.target(self.url.clone()).template_tokens().await;
        }
        let bench = Bench {
            access,
            address: self.url.clone(),
            source: if served.is_mock { Source::Mock } else { Source::Live },
            prompts,
            arrivals,
            requests,
            warm_ups: self.warmup,
            slo: self.slo.slo(),
            // Small enough to survive a reader that takes JSON numbers for doubles.
            seed: self.seed.unwrap_or_else(|| rand::random::<u64>() >> 11),
            restart: self.restart.restart(),
            folder,
            command,
        };

        let trials =
            if let Goal::Curve { rates, trials, .. } = &goal { rates.len() * trials } else { 1 };
        let stop = signals::stop_token()?;
        let bar = console::progress_bar(trials * requests);
        let progress = |ended: usize| {
            // A search doesn't know how many trials it will take.
            bar.inc_length(if Some(bar.position()) == bar.length() { requests as u64 } else { 0 });
            bar.inc(ended as u64);
        };
        let outcome = bench.run(&goal, Watch { stop: &stop, progress: &progress }).await?;
        drop(bar);
        let shown = console::show(&outcome.findings, Some(&bench.folder.join("bench.json")));
        outcome.matched_rate.map(|rate| self.freeze(&bench, rate)).transpose()?;
        shown?;
        outcome.cut_short_by.map_or(Ok(()), Err)?;
        Failure::unless_clean(outcome.failed_requests, stop.is_cancelled())
    }

    fn goal(&self) -> Result<Goal, Failure> {
        let mut rates: Vec<f64> =
            self.rate.iter().map(|rate| rate * f64::from(self.gpu_count)).collect();
        rates.sort_by(f64::total_cmp);
        rates.dedup();
        let target = self
            .match_ttft_ms
            .zip(self.match_tpot_ms)
            .map(|(ttft_ms, tpot_ms)| OperatingPoint { ttft_ms, tpot_ms });
        let trials = self.repeats.unwrap_or(if target.is_some() { MATCHING_TRIALS } else { 1 });
        match (self.find_rate, &rates[..]) {
            (true, _) if self.slo.slo().is_none() => {
                Err(Failure::input("--find-rate needs --slo-ttft-ms or --slo-tpot-ms"))
            }
            (true, [] | [_]) => Ok(Goal::HighestFeasible { start: rates.pop().unwrap_or(1.0) }),
            (true, _) => Err(Failure::input("--find-rate starts from one --rate")),
            (_, [] | [_]) if trials == 1 && target.is_none() => Ok(Goal::Measure(rates.pop())),
            _ if target.is_some() && self.output_tokens == Some(1) => Err(Failure::input(
                "a reply of one token has no TPOT to match: raise --output-tokens",
            )),
            _ => Ok(Goal::Curve { rates, trials, target }),
        }
    }

    fn arrivals(&self) -> Result<Arrivals, Failure> {
        let closed_loop = self.rate.is_empty() && !self.find_rate;
        let kind = match (self.arrival, self.burstiness) {
            (Some(_), _) | (_, Some(_)) if closed_loop => {
                return Err(Failure::input("--arrival and --burstiness need --rate"));
            }
            (None | Some(ArrivalKind::Gamma), Some(_)) => ArrivalKind::Gamma,
            (Some(_), Some(_)) => {
                return Err(Failure::input("--burstiness is only for --arrival gamma"));
            }
            (kind, None) => kind.unwrap_or(ArrivalKind::Even),
        };
        Ok(Arrivals {
            kind,
            burstiness: self.burstiness.unwrap_or(1.0),
            concurrency: self.concurrency.or(closed_loop.then_some(1)),
        })
    }

    fn prompts(
        &self,
        dataset: Option<Dataset>,
        schemas: Option<Schemas>,
        served: &Served,
    ) -> Result<Prompts, Failure> {
        if self.api == Some(Route::Completions) && dataset.as_ref().is_some_and(Dataset::needs_chat)
        {
            return Err(Failure::input(
                "the data set has rows of `messages`, which need --api chat",
            ));
        }
        let input_tokens = self.input_tokens.unwrap_or(DEFAULT_INPUT_TOKENS);
        let (content, route, output_tokens) = match (dataset, &schemas) {
            (Some(dataset), _) => (Content::Dataset(dataset), Route::Chat, OUTPUT_CAP),
            (None, Some(_)) => (Content::SchemaRequests, Route::Chat, OUTPUT_CAP),
            (None, None) => (
                Content::Shape { input_tokens, tokens: self.access.token_range(served)? },
                Route::Completions,
                FORCED_OUTPUT_TOKENS,
            ),
        };
        let output_tokens = self.output_tokens.unwrap_or(output_tokens);
        if let (Content::Shape { .. }, Some(limit)) = (&content, served.max_tokens)
            && input_tokens + output_tokens > limit
        {
            return Err(Failure::Input(format!(
                "--input-tokens {input_tokens} and --output-tokens {output_tokens} are more than the {limit} that the model allows"
            )));
        }
        Ok(Prompts {
            content,
            schemas,
            api: if self.api.unwrap_or(route) == Route::Chat {
                Api::Chat
            } else {
                Api::Completions
            },
            output_tokens,
            model: served.model.clone(),
            template_tokens: 0,
            // Engines publish a length and let unknown fields pass. Hosted APIs do neither.
            salts_cache: served.max_tokens.is_some(),
            extra: self.extra_body.clone().unwrap_or_default(),
        })
    }
}
