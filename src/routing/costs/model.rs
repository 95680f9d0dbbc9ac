//! Amounts of an engine's work, and the rates that turn them into seconds.

use crate::prefix::Prefix;

pub(super) const RATES: usize = 8;
pub(super) type Vector = [f64; RATES];

/// The positions in a [`Vector`]. The first four are prefill's, the next three decode's, and the
/// last the link's.
pub(super) const PER_REQUEST: usize = 0;
pub(super) const PER_NEW_TOKEN: usize = 1;
pub(super) const PER_ATTENTION_PAIR: usize = 2;
const PER_LOADED_TOKEN: usize = 3;
const PER_STEP: usize = 4;
pub(super) const PER_PULLED_TOKEN: usize = 7;

/// Round figures for a mid-sized model on one GPU, in the order of [`Work`]'s amounts.
pub(super) const FIRST_GUESS: Vector = [0.05, 5e-5, 1e-9, 3e-6, 0.01, 2e-4, 2e-8, 3e-6];

/// One value for prefill and one for decode.
pub(in crate::routing) type ByPhase<T> = [T; 2];

/// `None` for the link's rate, which doesn't follow the speed of a worker.
pub(super) fn phase_of(rate: usize) -> Option<usize> {
    (rate != PER_PULLED_TOKEN).then_some(usize::from(rate >= PER_STEP))
}

/// Amounts of engine work: requests, new tokens, attention pairs, tokens loaded from the CPU tier, then
/// decode steps with the requests and the context tokens that those steps carried, and then tokens
/// pulled from a prefill worker.
#[derive(Debug, Clone, Copy, Default)]
pub(in crate::routing) struct Work(pub(super) Vector);

impl Work {
    pub fn prefill(tokens: f64, cached: f64) -> Self {
        Self([1.0, tokens - cached, tokens * tokens - cached * cached, 0.0, 0.0, 0.0, 0.0, 0.0])
    }

    /// A decode leg's, up to its first token.
    pub fn transfer(tokens: f64) -> Self {
        Self([1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, tokens])
    }

    pub fn loading(mut self, tokens: f64) -> Self {
        self.0[PER_LOADED_TOKEN] = tokens;
        self
    }

    /// Of a request, which may be a batch.
    pub fn prefill_of(prefix: &Prefix, cached: f64) -> Self {
        let mut work = Self::prefill(prefix.tokens().into(), cached);
        work.0[PER_ATTENTION_PAIR] *= prefix.attention_share();
        work
    }

    pub fn decode(steps: f64, batch: f64, context_tokens: f64) -> Self {
        Self([0.0, 0.0, 0.0, 0.0, steps, steps * batch, steps * context_tokens, 0.0])
    }

    pub fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i] + other.0[i]))
    }
}

/// Some work, and how long a worker took over it.
#[derive(Debug, Clone, Copy)]
pub(in crate::routing) struct Timing {
    pub work: Work,
    pub seconds: f64,
    /// About this much of that went to other requests' prefills.
    pub others: f64,
}

/// One worker's timing, as far as the router has learned it.
#[derive(Debug, Clone)]
pub struct CostModel {
    pub(super) rates: Vector,
}

impl Default for CostModel {
    fn default() -> Self {
        Self { rates: FIRST_GUESS }
    }
}

impl CostModel {
    /// Seconds to the first token of a prompt, on an otherwise idle worker.
    pub fn prefill_seconds(&self, tokens: u32, cached: u32) -> f64 {
        self.rates[PER_REQUEST] + self.compute_seconds(tokens, cached)
    }

    /// The part of that which grows with the prompt, and during which the engine does little else.
    pub fn compute_seconds(&self, tokens: u32, cached: u32) -> f64 {
        self.compute(Work::prefill(tokens.into(), cached.min(tokens).into()))
    }

    /// As [`prefill_seconds`](Self::prefill_seconds), for a request that may be a batch.
    pub fn prefill_seconds_of(&self, prefix: &Prefix, cached: u32) -> f64 {
        self.rates[PER_REQUEST] + self.compute_seconds_of(prefix, cached)
    }

    /// As [`compute_seconds`](Self::compute_seconds), for a request that may be a batch.
    pub fn compute_seconds_of(&self, prefix: &Prefix, cached: u32) -> f64 {
        self.compute(Work::prefill_of(prefix, cached.min(prefix.tokens()).into()))
    }

    /// Seconds to load tokens from a CPU tier, during which other requests go on.
    pub fn load_seconds(&self, tokens: u32) -> f64 {
        self.rates[PER_LOADED_TOKEN] * f64::from(tokens)
    }

    /// Seconds to pull tokens' KV from a prefill worker, during which other requests go on.
    pub fn transfer_seconds(&self, tokens: u32) -> f64 {
        self.rates[PER_PULLED_TOKEN] * f64::from(tokens)
    }

    /// Seconds for one decode step of `batch` requests holding `context_tokens` in all.
    pub fn step_seconds(&self, batch: u32, context_tokens: u64) -> f64 {
        let [.., per_step, per_sequence, per_token, _] = self.rates;
        per_step + per_sequence * f64::from(batch) + per_token * context_tokens as f64
    }

    /// The hit with which a prompt's prefill would take this long.
    pub(in crate::routing) fn hit_that_takes(&self, tokens: u32, seconds: f64) -> f64 {
        let saved = (self.prefill_seconds(tokens, 0) - seconds).max(0.0);
        let linear = self.rates[PER_NEW_TOKEN];
        let square = self.rates[PER_ATTENTION_PAIR];
        // The root of `square · hit² + linear · hit = saved`, in the form that keeps its precision.
        (2.0 * saved / (linear + (linear * linear + 4.0 * square * saved).sqrt()))
            .min(tokens.into())
    }

    pub(in crate::routing) fn seconds(&self, work: Work) -> f64 {
        dot(&self.rates, &work.0)
    }

    pub(super) fn compute(&self, work: Work) -> f64 {
        [PER_NEW_TOKEN, PER_ATTENTION_PAIR].map(|i| self.rates[i] * work.0[i]).iter().sum()
    }

    /// The same on a worker that is slower by these logarithms.
    pub(in crate::routing) fn slowed(&self, logarithms: ByPhase<f64>) -> Self {
        let factors = logarithms.map(f64::exp);
        let factor = |rate| phase_of(rate).map_or(1.0, |phase| factors[phase]);
        Self { rates: std::array::from_fn(|rate| self.rates[rate] * factor(rate)) }
    }
}

pub(super) fn dot(a: &Vector, b: &Vector) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
