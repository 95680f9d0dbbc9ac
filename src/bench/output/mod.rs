//! What a load test writes and prints.

mod curve;
mod single;
mod vllm;

use serde_json::{Value, json};

use super::summary::Summary;
use super::{Bench, Content};
use crate::run::FORMAT_VERSION;

const RESULTS: &str = "bench.json";
/// The client's own lag, beyond any wait for a free slot, that is worth a warning.
const WORRYING_LAG_MS: f64 = 50.0;

impl Bench {
    /// What every `bench.json` begins with.
    fn preamble(&self, complete: bool) -> Value {
        let (input_tokens, dataset) = match &self.prompts.content {
            Content::Shape { input_tokens, .. } => (Some(input_tokens), None),
            Content::Dataset(dataset) => (None, Some(&dataset.name)),
            Content::SchemaRequests => (None, None),
        };
        json!({
            "version": FORMAT_VERSION,
            "warmlane": env!("CARGO_PKG_VERSION"),
            "source": self.source,
            "status": if complete { "complete" } else { "partial" },
            "settings": {"url": self.address.to_string(), "model": self.prompts.model, "command": self.command},
            "workload": {
                "api": self.prompts.api_name(),
                "requests": self.requests,
                "input_tokens": input_tokens,
                "output_tokens": self.prompts.output_tokens,
                "dataset": dataset,
                "schema_share": self.prompts.schemas.as_ref().map(|schemas| schemas.share),
                "arrival": self.arrivals.kind,
                "burstiness": self.arrivals.burstiness,
                "concurrency": self.arrivals.concurrency,
                "warmup": self.warm_ups,
                "seed": self.seed,
            },
        })
    }

    fn headline(&self, complete: bool) -> String {
        let partial = if complete { "" } else { ", PARTIAL" };
        format!(
            "{}{partial}: {} requests of {}",
            self.source,
            self.requests,
            self.prompts.describe()
        )
    }

    fn warnings(&self, summary: &Summary) -> Vec<String> {
        let mut warnings: Vec<String> = summary
            .errors
            .iter()
            .map(|(cause, count)| {
                format!("{count} requests failed with {cause}; requests.jsonl has each message")
            })
            .collect();
        if let Some(lag) = summary.lag_ms.max.filter(|&lag| lag > WORRYING_LAG_MS) {
            let fix = if self.arrivals.concurrency.is_some() {
                "raise --concurrency or lower --rate"
            } else {
                "lower --rate, or give the client more cores"
            };
            warnings.push(format!(
                "requests were sent up to {lag:.0} ms late, which counts as latency: {fix}"
            ));
        }
        if summary.total_output_tokens.is_none() {
            warnings.push("replies had no usage, so token counts and TPOT are unknown".to_owned());
        }
        if summary.output_tokens.max > Some(1.0) && summary.tpot_ms.n == 0 {
            warnings.push(
                "each reply's tokens came in one event, so TPOT is unknown and meets no limit"
                    .to_owned(),
            );
        }
        if let Content::Shape { input_tokens, .. } = self.prompts.content {
            let counted = &summary.prompt_tokens;
            if let Some(mean) = counted.mean.filter(|&mean| mean != f64::from(input_tokens)) {
                warnings.push(format!("the server counted {mean:.1} prompt tokens on average, not {input_tokens}: --api completions is exact"));
            }
            if summary
                .total_cached_tokens
                .zip(summary.total_input_tokens)
                .is_some_and(|(cached, all)| cached * 2 > all)
            {
                warnings.push(
                    "most of the prompts were cached: leave --seed out, or restart the server"
                        .to_owned(),
                );
            }
        }
        warnings
    }
}
