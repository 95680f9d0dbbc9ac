//! The rates that a pool's workers share, tracked by an extended Kalman filter.
//!
//! The state is the rates' logarithms, which keeps them positive and lets a pool that is a hundred
//! times slower than the first guess be learned in a few replies. Each timing's innovation (the
//! logarithm of what was seen over what was expected) is split between the rates and the worker's
//! own [`Slowdown`], by how uncertain each is.

use std::time::Duration;

use super::model::{
    ByPhase, CostModel, FIRST_GUESS, PER_ATTENTION_PAIR, PER_NEW_TOKEN, PER_REQUEST, RATES, Timing,
    Vector, Work, dot, phase_of,
};
use super::slowdown::Slowdown;

/// No rate is more than this many times its first guess, or less by as much.
const RANGE: f64 = 1e5;
/// Prior variances of the logarithms: of the pool's overall speed, and of each rate.
const SPEED_VARIANCE: f64 = 2.0;
const RATE_VARIANCE: f64 = 0.5;
/// Variance added by each timing, so that the filter never stops following the pool.
const PROCESS_VARIANCE: f64 = 1e-4;
/// Variance of the logarithm of an undisturbed timing.
const NOISE_VARIANCE: f64 = 0.02;
/// An innovation counts as at most this many standard deviations.
const OUTLIER: f64 = 3.0;
/// One quick prefill may be a hit that wasn't foreseen. It takes this many to bound the rates, and
/// each cut keeps at least this share of them.
const PREFILLS_FOR_A_BOUND: f64 = 4.0;
const DEEPEST_CUT: f64 = 0.5;

fn rates_in_phases() -> impl Iterator<Item = (usize, usize)> {
    (0..RATES).filter_map(|rate| Some((rate, phase_of(rate)?)))
}

#[derive(Debug, Clone)]
pub(in crate::routing) struct CostFilter {
    model: CostModel,
    covariance: [Vector; RATES],
}

impl Default for CostFilter {
    fn default() -> Self {
        let prior = |row, column| {
            let is_of_the_link = phase_of(row).and(phase_of(column)).is_none();
            match (row == column, is_of_the_link) {
                (true, _) => SPEED_VARIANCE + RATE_VARIANCE,
                (false, false) => SPEED_VARIANCE,
                (false, true) => 0.0,
            }
        };
        Self {
            model: CostModel::default(),
            covariance: std::array::from_fn(|row| std::array::from_fn(|column| prior(row, column))),
        }
    }
}

impl CostFilter {
    /// The costs of the pool's typical worker.
    pub fn model(&self) -> &CostModel {
        &self.model
    }

    /// Takes a worker that is slower by these logarithms as the typical one.
    pub fn recentre(&mut self, logarithms: ByPhase<f64>) {
        rates_in_phases().for_each(|(rate, phase)| self.scale(rate, logarithms[phase].exp()));
    }

    /// Learns that a worker fitted all the prefills in `work` into `seconds`, so they can't cost more.
    pub fn bound_compute(&mut self, worker: &Slowdown, work: Work, seconds: f64) {
        let expected = self.model.slowed(worker.estimate()).compute(work);
        if expected > seconds && seconds > 0.0 && work.0[PER_REQUEST] >= PREFILLS_FOR_A_BOUND {
            for rate in [PER_NEW_TOKEN, PER_ATTENTION_PAIR] {
                self.scale(rate, (seconds / expected).max(DEEPEST_CUT));
            }
        }
    }

    fn scale(&mut self, rate: usize, factor: f64) {
        let scaled = self.model.rates[rate] * factor;
        self.model.rates[rate] = scaled.clamp(FIRST_GUESS[rate] / RANGE, FIRST_GUESS[rate] * RANGE);
    }

    /// Learns from a timing that ended `now` on a worker.
    pub fn observe(&mut self, now: Duration, worker: &mut Slowdown, timing: Timing) {
        let Timing { work, seconds, others } = timing;
        let costs = self.model.slowed(worker.estimate());
        let expected = costs.seconds(work) + others;
        if !(seconds > 0.0 && expected > 0.0) {
            return;
        }
        let shares: Vector = std::array::from_fn(|i| costs.rates[i] * work.0[i] / expected);
        let mut phase_shares = ByPhase::default();
        rates_in_phases().for_each(|(rate, phase)| phase_shares[phase] += shares[rate]);
        let spread: Vector = std::array::from_fn(|i| dot(&self.covariance[i], &shares));
        // The time lost to others is itself a guess, so a timing that is mostly that says little.
        let noise = NOISE_VARIANCE + 4.0 * (others / expected).powi(2);
        let unexplained = dot(&spread, &shares) + noise;
        let innovation = (seconds / expected).ln();

        worker.expect(now, seconds, phase_shares, innovation, unexplained);
        let variance = unexplained + worker.variance(phase_shares);
        let limit = OUTLIER * variance.sqrt();
        let innovation = innovation.clamp(-limit, limit);
        worker.update(phase_shares, innovation, variance);
        for row in 0..RATES {
            let gain = spread[row] / variance;
            self.scale(row, (gain * innovation).exp());
            for (entry, spread) in self.covariance[row].iter_mut().zip(spread) {
                *entry -= gain * spread;
            }
            if self.covariance[row][row] < RATE_VARIANCE {
                self.covariance[row][row] += PROCESS_VARIANCE;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn true_prefill(slowness: f64, tokens: f64, cached: f64) -> f64 {
        slowness * (0.03 + 4e-5 * (tokens - cached) + 3e-9 * (tokens.powi(2) - cached.powi(2)))
    }

    /// What is learned of one worker from a timing for each of 60 prompts, hits and outputs.
    fn learned(timing: impl Fn(f64, f64, f64) -> (Work, f64)) -> CostModel {
        let mut filter = CostFilter::default();
        let mut worker = Slowdown::default();
        for n in 1..=60_u32 {
            let tokens = f64::from(500 + n * 7919 % 90_000);
            let cached = tokens * [0.0, 0.95, 0.5][n as usize % 3];
            let (work, seconds) = timing(tokens, cached, f64::from(20 + n * 131 % 600));
            filter.observe(Duration::ZERO, &mut worker, Timing { work, seconds, others: 0.0 });
        }
        filter.model().slowed(worker.estimate())
    }

    #[test]
    fn learns_workers_far_faster_or_slower_than_the_first_guess() {
        for slowness in [0.05, 1.0, 100.0] {
            let costs = learned(|tokens, cached, _| {
                (Work::prefill(tokens, cached), true_prefill(slowness, tokens, cached))
            });
            let ratio = costs.prefill_seconds(60_000, 0) / true_prefill(slowness, 60_000.0, 0.0);
            assert!((0.9..1.1).contains(&ratio), "{slowness}: {ratio}");
        }
    }

    #[test]
    fn tells_prefill_from_decode_given_only_whole_replies() {
        let costs = learned(|tokens, cached, output| {
            let work = Work::prefill(tokens, cached).plus(Work::decode(output, 1.0, tokens));
            (work, true_prefill(1.0, tokens, cached) + output * 0.03)
        });
        let prefill = costs.prefill_seconds(60_000, 0) / true_prefill(1.0, 60_000.0, 0.0);
        let step = costs.step_seconds(1, 40_000) / 0.03;
        assert!(
            (0.85..1.15).contains(&prefill) && (0.85..1.15).contains(&step),
            "{prefill} {step}"
        );
    }
}
