//! Trials at several rates: a curve, the highest that meets an SLO, or the nearest to a target.

use serde::Serialize;

use super::settings::Bench;
use super::summary::Summary;
use super::trial::Trial;
use crate::experiment::Watch;
use crate::experiment::failure::Failure;

/// A search ends when the feasible and the infeasible rate are this close, as a ratio.
const PRECISION: f64 = 1.05;
/// A search goes this many doublings above its start, and halvings below.
const DOUBLINGS: i32 = 10;
const HALVINGS: i32 = 4;

#[derive(Debug)]
pub(crate) enum Goal {
    /// One trial, at a rate or in a closed loop.
    Measure(Option<f64>),
    Curve {
        rates: Vec<f64>,
        trials: usize,
        target: Option<OperatingPoint>,
    },
    HighestFeasible {
        start: f64,
    },
}

#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct OperatingPoint {
    pub ttft_ms: f64,
    pub tpot_ms: f64,
}

impl OperatingPoint {
    /// The length of the two relative errors. `None` unless every request completed.
    pub(super) fn distance(self, summary: &Summary) -> Option<f64> {
        let errors = (
            summary.ttft_ms.mean? / self.ttft_ms - 1.0,
            summary.tpot_ms.mean? / self.tpot_ms - 1.0,
        );
        (summary.failed == 0).then(|| errors.0.hypot(errors.1))
    }
}

/// The next rate to try, given the highest feasible and the lowest infeasible so far.
fn next_rate(start: f64, feasible: Option<f64>, infeasible: Option<f64>) -> Option<f64> {
    match (feasible, infeasible) {
        (None, None) => Some(start),
        (Some(low), None) => Some(low * 2.0).filter(|&rate| rate <= start * 2_f64.powi(DOUBLINGS)),
        (None, Some(high)) => Some(high / 2.0).filter(|&rate| rate >= start / 2_f64.powi(HALVINGS)),
        (Some(low), Some(high)) if high / low <= PRECISION => None,
        (Some(low), Some(high)) => format!("{:.2e}", (low * high).sqrt()).parse().ok(),
    }
}

impl Bench {
    /// Makes a trial in a folder of its own, and adds it to `done`. False if stopped.
    async fn add_trial(
        &self,
        rate: f64,
        done: &mut Vec<Trial>,
        watch: Watch<'_>,
    ) -> Result<bool, Failure> {
        let number = done.iter().filter(|trial| trial.rate == Some(rate)).count();
        tracing::info!("running {rate} requests per second, repeat {number}");
        let folder = self.folder.join(format!("rate-{rate}/repeat-{number}"));
        let Some(trial) = self.trial(Some(rate), done.len(), &folder, watch).await? else {
            return Ok(false);
        };
        self.write_trial(&trial, &folder, false)?;
        done.push(trial);
        Ok(!watch.stop.is_cancelled())
    }

    /// Each round of trials starts one rate later, so that drift favours none.
    pub(super) async fn curve(
        &self,
        rates: &[f64],
        trials: usize,
        done: &mut Vec<Trial>,
        watch: Watch<'_>,
    ) -> Result<(), Failure> {
        let order: Vec<f64> = (0..trials)
            .flat_map(|round| rates.iter().cycle().skip(round).take(rates.len()))
            .copied()
            .collect();
        for rate in order {
            if !self.add_trial(rate, done, watch).await? {
                break;
            }
        }
        Ok(())
    }

    pub(super) async fn search(
        &self,
        start: f64,
        done: &mut Vec<Trial>,
        watch: Watch<'_>,
    ) -> Result<(), Failure> {
        let mut feasible = None;
        let mut infeasible = None;
        while let Some(rate) = next_rate(start, feasible, infeasible)
            && self.add_trial(rate, done, watch).await?
        {
            let met = Summary::of(self, &Vec::from_iter(done.last())).is_feasible();
            if met {
                feasible = Some(rate);
            } else {
                infeasible = Some(rate);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_ends_just_below_the_limit_or_at_the_end_of_its_range() {
        for (limit, expected) in
            [(0.01, None), (0.3, Some(0.3)), (37.0, Some(37.0)), (1e9, Some(1024.0))]
        {
            let mut feasible = None;
            let mut infeasible = None;
            while let Some(rate) = next_rate(1.0, feasible, infeasible) {
                if rate <= limit {
                    feasible = Some(rate);
                } else {
                    infeasible = Some(rate);
                }
            }
            let share = feasible.zip(expected).map(|(found, expected)| found / expected);
            assert_eq!(feasible.is_some(), expected.is_some());
            assert!(share.is_none_or(|share| (1.0 / PRECISION..=1.0).contains(&share)), "{limit}");
        }
    }
}
