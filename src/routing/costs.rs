//! What prefill and decode cost on one worker, learned from the replies that pass.
//!
//! Every timing seen is a sum of six non-negative rates, each times a known amount of work. An
//! extended Kalman filter tracks the rates' logarithms, which keeps them positive and lets a
//! worker that is a hundred times slower than the first guess be learned in a few replies.

const RATES: usize = 6;
type Vector = [f64; RATES];

/// Round figures for a mid-sized model on one GPU, in the order of [`Work`]'s amounts.
const FIRST_GUESS: Vector = [0.05, 5e-5, 1e-9, 0.01, 2e-4, 2e-8];
/// No rate is more than this many times its first guess, or less by as much.
const RANGE: f64 = 1e5;
/// Variances of the logarithms at the start: of the worker's overall speed, and of each rate.
const SPEED_DOUBT: f64 = 2.0;
const RATE_DOUBT: f64 = 0.5;
/// Variance added by each observation, so that the filter never stops following the worker.
const DRIFT: f64 = 1e-4;
/// Variance of the logarithm of an undisturbed timing.
const NOISE: f64 = 0.02;
/// A surprise counts as at most this many standard deviations.
const OUTLIER: f64 = 3.0;
/// One quick prefill may be a hit that wasn't foreseen. It takes this many to bound the rates, and
/// each cut keeps at least this share of them.
const PREFILLS_FOR_A_BOUND: f64 = 4.0;
const DEEPEST_CUT: f64 = 0.5;

/// Amounts of engine work: requests, new tokens, attention pairs, then decode steps with the
/// requests and the context tokens that those steps carried.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Work(Vector);

impl Work {
    pub fn prefill(tokens: f64, cached: f64) -> Self {
        Self([1.0, tokens - cached, tokens * tokens - cached * cached, 0.0, 0.0, 0.0])
    }

    pub fn decode(steps: f64, batch: f64, context_tokens: f64) -> Self {
        Self([0.0, 0.0, 0.0, steps, steps * batch, steps * context_tokens])
    }

    pub fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i] + other.0[i]))
    }
}

/// One worker's timing, as far as the router has learned it.
#[derive(Debug, Clone)]
pub struct CostModel {
    rates: Vector,
    covariance: [Vector; RATES],
    observations: u32,
}

impl Default for CostModel {
    fn default() -> Self {
        let doubt = |row, column| SPEED_DOUBT + if row == column { RATE_DOUBT } else { 0.0 };
        Self {
            rates: FIRST_GUESS,
            observations: 0,
            covariance: std::array::from_fn(|row| std::array::from_fn(|column| doubt(row, column))),
        }
    }
}

impl CostModel {
    /// Seconds to the first token of a prompt, on an otherwise idle worker.
    pub fn prefill_seconds(&self, tokens: u32, cached: u32) -> f64 {
        self.seconds(Work::prefill(tokens.into(), cached.min(tokens).into()))
    }

    /// The part of that which grows with the prompt, and during which the engine does little else.
    pub fn compute_seconds(&self, tokens: u32, cached: u32) -> f64 {
        let [_, new_tokens, pairs, ..] = Work::prefill(tokens.into(), cached.min(tokens).into()).0;
        self.rates[1] * new_tokens + self.rates[2] * pairs
    }

    /// Seconds for one decode step of `batch` requests holding `context_tokens` in all.
    pub fn step_seconds(&self, batch: u32, context_tokens: u64) -> f64 {
        self.seconds(Work::decode(1.0, batch.into(), context_tokens as f64))
    }

    pub(super) fn seconds(&self, work: Work) -> f64 {
        dot(&self.rates, &work.0)
    }

    /// The timings that it has learned from.
    pub(super) fn observations(&self) -> u32 {
        self.observations
    }

    /// Takes another worker's rates as its guess, if it has nothing better. Otherwise a worker would
    /// look faster or slower than its twin only because it hadn't been tried.
    pub(super) fn guess_from(&mut self, other: &Self) {
        if self.observations == 0 {
            self.rates = other.rates;
        }
    }

    /// Learns that the prefills in `work` all fitted in `seconds`, so can't have cost more.
    pub(super) fn bound_compute(&mut self, work: Work, seconds: f64) {
        let expected = self.rates[1] * work.0[1] + self.rates[2] * work.0[2];
        if expected > seconds && seconds > 0.0 && work.0[0] >= PREFILLS_FOR_A_BOUND {
            for row in [1, 2] {
                self.set_rate(row, self.rates[row] * (seconds / expected).max(DEEPEST_CUT));
            }
        }
    }

    fn set_rate(&mut self, row: usize, rate: f64) {
        self.rates[row] = rate.clamp(FIRST_GUESS[row] / RANGE, FIRST_GUESS[row] * RANGE);
    }

    /// Learns that `work` took `seconds`, of which about `others` went to other requests' prefills.
    pub(super) fn observe(&mut self, work: Work, others: f64, seconds: f64) {
        let expected = self.seconds(work) + others;
        if !(seconds > 0.0 && expected > 0.0) {
            return;
        }
        self.observations = self.observations.saturating_add(1);
        let shares: Vector = std::array::from_fn(|i| self.rates[i] * work.0[i] / expected);
        let spread: Vector = std::array::from_fn(|i| dot(&self.covariance[i], &shares));
        // The time lost to others is itself a guess, so a timing that is mostly that says little.
        let variance = dot(&spread, &shares) + NOISE + 4.0 * (others / expected).powi(2);
        let limit = OUTLIER * variance.sqrt();
        let surprise = (seconds / expected).ln().clamp(-limit, limit);
        for row in 0..RATES {
            let gain = spread[row] / variance;
            self.set_rate(row, self.rates[row] * (gain * surprise).exp());
            for (entry, spread) in self.covariance[row].iter_mut().zip(spread) {
                *entry -= gain * spread;
            }
            if self.covariance[row][row] < RATE_DOUBT {
                self.covariance[row][row] += DRIFT;
            }
        }
    }
}

fn dot(a: &Vector, b: &Vector) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn true_prefill(slowness: f64, tokens: f64, cached: f64) -> f64 {
        slowness * (0.03 + 4e-5 * (tokens - cached) + 3e-9 * (tokens.powi(2) - cached.powi(2)))
    }

    fn shapes() -> impl Iterator<Item = (f64, f64, f64)> {
        (1..=60_u32).map(|n| {
            let tokens = f64::from(500 + n * 7919 % 90_000);
            (tokens, tokens * [0.0, 0.95, 0.5][n as usize % 3], f64::from(20 + n * 131 % 600))
        })
    }

    #[test]
    fn learns_workers_far_faster_or_slower_than_the_first_guess() {
        for slowness in [0.05, 1.0, 100.0] {
            let mut costs = CostModel::default();
            for (tokens, cached, _) in shapes() {
                costs.observe(
                    Work::prefill(tokens, cached),
                    0.0,
                    true_prefill(slowness, tokens, cached),
                );
            }
            let ratio = costs.prefill_seconds(60_000, 0) / true_prefill(slowness, 60_000.0, 0.0);
            assert!((0.9..1.1).contains(&ratio), "{slowness}: {ratio}");
        }
    }

    #[test]
    fn tells_prefill_from_decode_given_only_whole_replies() {
        let mut costs = CostModel::default();
        for (tokens, cached, output) in shapes() {
            let work = Work::prefill(tokens, cached).plus(Work::decode(output, 1.0, tokens));
            costs.observe(work, 0.0, true_prefill(1.0, tokens, cached) + output * 0.03);
        }
        let prefill = costs.prefill_seconds(60_000, 0) / true_prefill(1.0, 60_000.0, 0.0);
        let step = costs.step_seconds(1, 40_000) / 0.03;
        assert!(
            (0.85..1.15).contains(&prefill) && (0.85..1.15).contains(&step),
            "{prefill} {step}"
        );
    }
}
