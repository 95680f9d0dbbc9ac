//! How much slower one worker is than its pool, and how far that is to be believed.
//!
//! An estimate counts only by what is left of it after two standard deviations, so one from few
//! replies counts for little. It also fades while the worker gives no replies, until the worker
//! looks like any other and is tried again. A run of replies that contradict it replaces it.

use std::time::Duration;

use super::model::ByPhase;

/// Variances of a slowdown's logarithm: at first, and added by each timing.
const PRIOR_VARIANCE: f64 = 0.02;
const PROCESS_VARIANCE: f64 = 1e-4;
/// An estimate is believed beyond this many standard deviations, and beyond this logarithm.
const DEVIATIONS: f64 = 2.0;
const NEGLIGIBLE: f64 = 0.05;
/// The worker has changed after this many timings in a row that are out the same way, each by more
/// than `DEVIATIONS`.
const CHANGE_RUN: i32 = 3;
/// An estimate fades over this many times as long as it has held, so a worker that stays slow is
/// tried ever more rarely, down to once in the longest.
const FADE_RATIO: u32 = 4;
const LONGEST_FADE: Duration = Duration::from_secs(300);

/// Of one phase, as a logarithm.
#[derive(Debug, Clone, Copy)]
struct Estimate {
    mean: f64,
    variance: f64,
    /// The outliers in a row: positive for slow ones, and negative for quick ones.
    run: i32,
    /// From the start of the first timing behind it to the end of the last.
    seen: Option<(Duration, Duration)>,
}

impl Estimate {
    /// Its variance, which grows until nothing of the mean is believed.
    fn variance_at(&self, now: Duration) -> f64 {
        let Some((first, last)) = self.seen else { return self.variance };
        let fade = last.saturating_sub(first).saturating_mul(FADE_RATIO).min(LONGEST_FADE);
        let faded = now.saturating_sub(last).div_duration_f64(fade).min(1.0);
        self.variance + (faded * self.mean / DEVIATIONS).powi(2)
    }
}

#[derive(Debug, Clone)]
pub(in crate::routing) struct Slowdown(ByPhase<Estimate>);

impl Default for Slowdown {
    fn default() -> Self {
        Self([Estimate { mean: 0.0, variance: PRIOR_VARIANCE, run: 0, seen: None }; 2])
    }
}

impl Slowdown {
    /// The best guess at the logarithms, however weak.
    pub fn estimate(&self) -> ByPhase<f64> {
        self.0.map(|phase| phase.mean)
    }

    /// The part of that which decisions may rest on.
    pub fn believed(&self, now: Duration) -> ByPhase<f64> {
        self.0.map(|phase| {
            // When a whole pool changes, some worker is the last to show it.
            if phase.run.abs() == CHANGE_RUN - 1 && f64::from(phase.run) * phase.mean < 0.0 {
                return 0.0;
            }
            let margin = DEVIATIONS * phase.variance_at(now).sqrt() + NEGLIGIBLE;
            (phase.mean.abs() - margin).max(0.0).copysign(phase.mean)
        })
    }

    /// Whether any timing has gone into it.
    pub fn is_measured(&self) -> bool {
        self.0.iter().any(|phase| phase.seen.is_some())
    }

    /// Counts from a typical worker that is slower by these logarithms. This one may have changed
    /// with it and not have shown that yet, so it is in doubt by as much.
    pub fn recentre(&mut self, logarithms: ByPhase<f64>) {
        for (phase, shift) in self.0.iter_mut().zip(logarithms) {
            if phase.seen.is_some() {
                phase.mean -= shift;
                phase.variance += shift * shift;
            }
        }
    }

    /// The filter's prediction step, for a timing of `seconds` that the phases had these shares of.
    /// `unexplained` is the innovation's variance apart from the slowdown's.
    pub(super) fn expect(
        &mut self,
        now: Duration,
        seconds: f64,
        shares: ByPhase<f64>,
        innovation: f64,
        unexplained: f64,
    ) {
        let began = now.saturating_sub(Duration::from_secs_f64(seconds));
        for (phase, _) in self.0.iter_mut().zip(shares).filter(|(_, share)| *share > 0.0) {
            phase.variance = phase.variance_at(now) + PROCESS_VARIANCE;
            let is_outlier = innovation.abs() > DEVIATIONS * (unexplained + phase.variance).sqrt();
            let direction = if is_outlier { innovation.signum() as i32 } else { 0 };
            phase.run =
                if phase.run.signum() == direction { phase.run + direction } else { direction };
            let mut first = phase.seen.map_or(began, |(first, _)| first);
            if phase.run.abs() >= CHANGE_RUN {
                (phase.variance, phase.run, first) = (innovation.powi(2), 0, began);
            }
            phase.seen = Some((first, now));
        }
    }

    /// Its part of the variance of such a timing's logarithm.
    pub(super) fn variance(&self, shares: ByPhase<f64>) -> f64 {
        self.0.iter().zip(shares).map(|(phase, share)| phase.variance * share * share).sum()
    }

    /// The filter's update step, given the innovation's whole variance.
    pub(super) fn update(&mut self, shares: ByPhase<f64>, innovation: f64, variance: f64) {
        for (phase, share) in self.0.iter_mut().zip(shares) {
            let gain = phase.variance * share / variance;
            phase.mean += gain * innovation;
            phase.variance *= 1.0 - gain * share;
        }
    }
}
