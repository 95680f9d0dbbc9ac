//! The requests that time one worker, sent so that none disturbs another.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{join, try_join_all};

use super::fit::{Observation, Shape};
use crate::engine::Profile;
use crate::experiment::failure::Failure;
use crate::formats::summary::Samples;
use crate::load::{Forced, Measurement, Probe, Target, forced_completion};
use crate::runtime::clock::Clock;
use crate::trace::TokenRange;
use crate::wire::{Api, EngineMetrics};

const SHORTEST_PROMPT: u32 = 48;
/// A probe is repeated up to this many times, while it has taken under [`REPEAT_SECONDS`] in all.
const REPEATS: usize = 5;
const REPEAT_SECONDS: f64 = 1.0;
/// How long a decode is timed for, and bounds on its tokens.
const DECODE_SECONDS: f64 = 0.8;
const DECODE_TOKENS: (u32, u32) = (16, 256);
/// The longest that is spent on pushing a prompt out of the GPU's pool.
const MOST_FILLING_SECONDS: f64 = 300.0;
/// A gauge is read during this many decodes, or up to the second number until one reading comes.
const GAUGE_DECODES: (usize, usize) = (3, 20);
const BETWEEN_READINGS: Duration = Duration::from_millis(2);
/// Batch sizes, and whether each is kept out of the fit.
const BATCHES: [(u32, bool); 7] =
    [(2, false), (3, true), (4, false), (8, false), (16, false), (24, true), (32, false)];

pub(super) struct Prober<'a> {
    target: &'a Target,
    tokens: TokenRange,
    longest_request: u32,
    clock: Clock,
    decode_tokens: u32,
    pub observations: Vec<Observation>,
}

pub(super) fn seconds_to_first_token(measured: &Measurement) -> f64 {
    measured.first_token.unwrap_or(measured.end).saturating_sub(measured.sent).as_secs_f64()
}

fn seconds_a_step(measured: &Measurement, tokens: u32) -> Option<f64> {
    let decoding = measured.last_token?.saturating_sub(measured.first_token?);
    Some(decoding.as_secs_f64() / f64::from(tokens - 1)).filter(|&seconds| seconds > 0.0)
}

impl<'a> Prober<'a> {
    pub fn new(target: &'a Target, tokens: TokenRange, longest_request: u32) -> Self {
        Self {
            target,
            tokens,
            longest_request,
            clock: Clock::start(1.0),
            decode_tokens: DECODE_TOKENS.0,
            observations: Vec::new(),
        }
    }

    /// Prompts of one `seed` begin alike, and those of different seeds share nothing.
    async fn send(&self, seed: u64, input: u32, output: u32) -> Result<Measurement, Failure> {
        self.send_ids(self.tokens.draw(seed), input, output).await
    }

    async fn send_ids(
        &self,
        ids: impl Iterator<Item = u32>,
        input: u32,
        output: u32,
    ) -> Result<Measurement, Failure> {
        let body = forced_completion(
            Forced::with_usage(self.target.access.model.as_deref(), output),
            ids,
            input,
        );
        let probe = Probe { detailed: true, ..Probe::forced(Api::Completions, body, output) };
        let measured = self.target.measure(probe, self.clock).await;
        match &measured.error {
            Some(error) => Err(Failure::Server(format!(
                "a probe of {input} tokens failed with {}: {}",
                error.cause, error.message
            ))),
            None => Ok(measured),
        }
    }

    /// The quickest of a few tries, since noise only adds. Each has the seed that `seed` gives.
    async fn first_token(
        &mut self,
        tokens: u32,
        is_check: bool,
        mut seed: impl FnMut() -> u64,
    ) -> Result<f64, Failure> {
        let mut tries = Vec::<(f64, u32)>::new();
        while tries.len() < REPEATS
            && tries.iter().map(|(seconds, _)| seconds).sum::<f64>() < REPEAT_SECONDS
        {
            let measured = self.send(seed(), tokens, 1).await?;
            tries.push((
                seconds_to_first_token(&measured),
                measured.usage.cached_tokens.unwrap_or(0),
            ));
        }
        tries.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (seconds, cached) = tries[0];
        self.observations.push(Observation {
            shape: Shape::FirstToken { tokens, cached },
            seconds,
            is_check,
        });
        Ok(seconds)
    }

    /// Times the request that began to decode last, since no prefill can have stalled it.
    async fn decode(&mut self, seeds: &[u64], tokens: u32, is_check: bool) -> Result<(), Failure> {
        let output = self.decode_tokens;
        let replies =
            try_join_all(seeds.iter().map(|&seed| self.send(seed, tokens, output))).await?;
        let Some(last) = replies.iter().max_by_key(|reply| reply.first_token) else {
            return Ok(());
        };
        // The server may have run fewer at once than it was sent.
        let halfway = last.token_times.get(last.token_times.len() / 2).copied();
        let requests = replies.iter().filter(|reply| reply.last_token >= halfway).count() as u32;
        let shape = Shape::Step { requests, context_each: tokens + output / 2 };
        self.observations.extend(seconds_a_step(last, output).map(|seconds| Observation {
            shape,
            seconds,
            is_check,
        }));
        Ok(())
    }

    /// Times cold and warm prefills and lone decodes at growing lengths. Returns the longest.
    pub async fn prefills(&mut self, probe_seconds: f64) -> Result<u32, Failure> {
        // An engine's first request pays for its own start, so only the second is believed.
        self.send(rand::random(), SHORTEST_PROMPT, DECODE_TOKENS.0).await?;
        let opening = self.send(rand::random(), SHORTEST_PROMPT, DECODE_TOKENS.0).await?;
        let wanted = seconds_a_step(&opening, DECODE_TOKENS.0)
            .map_or(u32::MAX, |step| (DECODE_SECONDS / step) as u32);
        self.decode_tokens =
            wanted.clamp(DECODE_TOKENS.0, DECODE_TOKENS.1.min(self.longest_request / 4));
        let room = self.longest_request - self.decode_tokens - 1;

        let mut tokens = SHORTEST_PROMPT;
        for round in 0.. {
            tracing::info!("timing prompts of {tokens} tokens");
            let seconds = self.length(tokens, false).await?;
            if round % 2 == 1 {
                self.length(tokens / 4 * 3 + 1, true).await?;
            }
            if tokens == room || (seconds >= probe_seconds && round >= 2) {
                break;
            }
            // An odd step keeps lengths off page boundaries, which shows the page size.
            tokens = (tokens * 2 + 7).min(room);
        }
        Ok(tokens)
    }

    async fn length(&mut self, tokens: u32, is_check: bool) -> Result<f64, Failure> {
        let mut seed = 0;
        let fresh = || {
            seed = rand::random();
            seed
        };
        let cold = self.first_token(tokens, is_check, fresh).await?;
        self.first_token(tokens, is_check, || seed).await?;
        self.decode(&[seed], tokens, is_check).await?;
        Ok(cold)
    }

    pub async fn batches(&mut self, max_sequences: u32, kv_tokens: u32) -> Result<(), Failure> {
        let most = max_sequences.min(kv_tokens / (2 * (SHORTEST_PROMPT + self.decode_tokens)));
        for (requests, is_check) in BATCHES.into_iter().filter(|&(requests, _)| requests <= most) {
            tracing::info!("timing {requests} decodes at once");
            let seeds: Vec<u64> = (0..requests).map(|_| rand::random()).collect();
            self.decode(&seeds, SHORTEST_PROMPT, is_check).await?;
        }
        Ok(())
    }

    /// A decode beside a long prefill gets one token a step, so its long gaps count the steps.
    /// `None` if the prompt took only one.
    pub async fn step_tokens(&self, tokens: u32) -> Result<Option<u32>, Failure> {
        tracing::info!("counting the steps of a prefill");
        let output =
            (self.longest_request / 4).min(4 * DECODE_TOKENS.1).min(8 * self.decode_tokens);
        let tokens = tokens.min(self.longest_request - output - 2 * SHORTEST_PROMPT);
        let (beside, long) = join(self.send(rand::random(), SHORTEST_PROMPT, output), async {
            // By when this ends, the other is decoding.
            self.send(rand::random(), SHORTEST_PROMPT, 2).await?;
            self.send(rand::random(), tokens, 1).await
        })
        .await;
        let beside = beside?;
        let long = long?;
        let during =
            beside.token_times.windows(2).filter(|pair| pair[1] > long.sent && pair[0] < long.end);
        let gaps: Vec<f64> = during.map(|pair| (pair[1] - pair[0]).as_secs_f64()).collect();
        let usual = beside.token_times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64());
        let usual = usual.collect::<Samples>().percentile(50).unwrap_or_default();
        let longest = gaps.iter().copied().fold(0.0, f64::max);
        let steps = gaps.iter().filter(|&&gap| gap > (3.0 * usual).max(longest / 20.0)).count();
        // The last step is partly full, and budgets are nearly always powers of two.
        let budget = f64::from(tokens) / (steps as f64 - 0.5);
        Ok((steps > 1).then(|| budget.log2().round().exp2() as u32))
    }

    /// Pushes a prompt out of the GPU's pool with others, and times its load from the CPU tier.
    /// `None` if the tier doesn't hold it by then, or if filling the pool would take too long.
    pub async fn load_per_token(
        &self,
        profile: &Profile,
        longest: u32,
    ) -> Result<Option<f64>, Failure> {
        let filler = longest.min(profile.step_tokens).max(SHORTEST_PROMPT);
        let fillers = profile.kv_tokens / filler + 2;
        let tokens = longest.min(profile.offload_tokens.saturating_sub(fillers * filler));
        if tokens < SHORTEST_PROMPT
            || f64::from(fillers) * profile.alone(filler, 0, 1).ttft > MOST_FILLING_SECONDS
        {
            return Ok(None);
        }
        tracing::info!("filling the KV pool, to time a load from the CPU tier");
        let seed = rand::random();
        self.send(seed, tokens, 1).await?;
        for _ in 0..fillers {
            self.send(rand::random(), filler, 1).await?;
        }
        let loaded = self.send(seed, tokens, 1).await?;
        let warm = self.send(seed, tokens, 1).await?;
        let seconds = (seconds_to_first_token(&loaded) - seconds_to_first_token(&warm)).max(0.0);
        Ok(loaded
            .usage
            .cached_tokens
            .filter(|&hit| hit > tokens / 2)
            .map(|hit| seconds / f64::from(hit)))
    }

    /// Whether a prompt of this many pages leaves its first one to be hit by itself.
    pub async fn keeps_first_page(&self, page_tokens: u32, pages: u32) -> Result<bool, Failure> {
        let seed = rand::random();
        self.send(seed, pages * page_tokens + 1, 1).await?;
        let first_page = self.tokens.draw(seed).take(page_tokens as usize);
        let ids = first_page.chain(self.tokens.draw(!seed));
        let rewritten = self.send_ids(ids, page_tokens + 1, 1).await?;
        Ok(rewritten.usage.cached_tokens.is_some_and(|tokens| tokens > 0))
    }

    /// The share of vLLM's pool that one request takes as it decodes, after a prompt of this many
    /// pages. The least reading is right, since a prefill takes more.
    pub async fn kv_usage(&self, page_tokens: u32, pages: u32) -> Result<Option<f64>, Failure> {
        let seed = rand::random();
        let tokens = pages * page_tokens + 1;
        // The output should not fill a page, and a window's may be half as long.
        let output = self.decode_tokens.min((page_tokens / 2).saturating_sub(2)).max(2);
        self.send(seed, tokens, 1).await?;
        let mut least = None::<f64>;
        for decode in 0..GAUGE_DECODES.1 {
            if decode >= GAUGE_DECODES.0 && least.is_some() {
                break;
            }
            let mut request = pin!(self.send(seed, tokens, output));
            loop {
                let reading = async {
                    tokio::time::sleep(BETWEEN_READINGS).await;
                    EngineMetrics::parse(&super::page(self.target, "/metrics").await, None)
                };
                let metrics = tokio::select! {
                    ended = &mut request => break ended.map(drop)?,
                    metrics = reading => metrics,
                };
                // SGLang's gauge is that of whichever of its pools is fuller.
                let usage = metrics.kv_usage.filter(|&usage| usage > 0.0 && !metrics.is_sglang);
                least = least.into_iter().chain(usage).reduce(f64::min);
            }
        }
        Ok(least)
    }

    fn hits(&self) -> impl Iterator<Item = u32> {
        self.observations.iter().filter_map(|seen| match seen.shape {
            Shape::FirstToken { cached: cached @ 1.., .. } => Some(cached),
            _ => None,
        })
    }

    /// Hits are whole pages, whose size is a power of two under full attention.
    pub fn page_tokens(&self) -> Option<u32> {
        self.hits().map(|hit| 1 << hit.trailing_zeros()).min()
    }

    /// The greatest common divisor of the hits. A hybrid model's may be any multiple of its block size.
    pub fn hit_alignment(&self) -> Option<u32> {
        self.hits().reduce(|mut divisor, mut rest| {
            while rest > 0 {
                (divisor, rest) = (rest, divisor % rest);
            }
            divisor
        })
    }
}
