//! Which policies can be told from the best, by paired differences across repeats.
//!
//! The leader is picked after seeing the data, so any pair could have been the one compared.
//! Every pair therefore gets its share of the error rate (Bonferroni), not only the leader's pairs.

use indexmap::IndexMap;
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

use super::metric::Better;

/// The chance that a ranking has any false difference in it.
pub(super) const ERROR_RATE: f64 = 0.05;
/// Relative differences this small come from the order of a sum, not from a policy.
const ROUNDING: f64 = 1e-9;
/// A tie is a difference that is shown to be within this share of the leader's mean.
pub(super) const TIE_MARGIN: f64 = 0.05;

/// One metric in one dispatch mode.
#[derive(Debug, Clone, Serialize)]
pub(super) struct Ranking {
    /// The policy with the best mean.
    #[serde(skip)]
    pub leader: String,
    /// Those that can't be told from the leader, which comes first.
    pub best: Vec<String>,
    /// Those of them that may yet be far behind it. The others tie with it.
    pub undecided: Vec<String>,
    pub repeats: usize,
    pub policies: IndexMap<String, Estimate>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub(super) struct Estimate {
    pub mean: f64,
    pub low: Option<f64>,
    pub high: Option<f64>,
    /// Bounds on this policy's value less the leader's.
    pub vs_best: Option<(f64, f64)>,
}

impl Estimate {
    pub fn interval(&self) -> Option<(f64, f64)> {
        self.low.zip(self.high)
    }
}

/// Student's interval for the mean, which misses it with chance `error_rate`.
fn interval(samples: &[f64], error_rate: f64) -> Option<(f64, f64)> {
    let count = samples.len() as f64;
    let t = StudentsT::new(0.0, 1.0, count - 1.0).ok()?.inverse_cdf(1.0 - error_rate / 2.0);
    let mean = samples.mean();
    let margin = t * samples.std_dev() / count.sqrt();
    Some((mean - margin, mean + margin))
}

impl Ranking {
    /// Each policy has one value a repeat, in the same order. `None` if there are no values.
    pub fn of(values: &[(&str, Vec<f64>)], better: Better) -> Option<Self> {
        let ahead = |a: &[f64], b: &[f64]| better.shortfall(a.mean() - b.mean()) < 0.0;
        let (leader, leading) =
            values.iter().reduce(|best, next| if ahead(&next.1, &best.1) { next } else { best })?;
        let pairs = (values.len() * (values.len() - 1) / 2).max(1) as f64;
        let estimate = |own: &[f64]| {
            let differences: Vec<f64> = own.iter().zip(leading).map(|(a, b)| a - b).collect();
            let (low, high) = interval(own, ERROR_RATE).unzip();
            let vs_best = interval(&differences, ERROR_RATE / pairs);
            Estimate { mean: own.mean(), low, high, vs_best }
        };
        let policies: IndexMap<_, _> =
            values.iter().map(|(name, own)| ((*name).to_owned(), estimate(own))).collect();
        let slack = ROUNDING * leading.mean().abs();
        let level = policies.iter().filter(|(name, estimate)| {
            name != leader
                && estimate.vs_best.is_none_or(|(low, high)| low <= slack && -slack <= high)
        });
        let margin = TIE_MARGIN * leading.mean().abs();
        let undecided = level.clone().filter(|(_, estimate)| {
            estimate.vs_best.is_none_or(|(low, high)| low < -margin || margin < high)
        });
        let best = [(*leader).to_owned()].into_iter().chain(level.map(|(name, _)| name.clone()));
        (!leading.is_empty()).then(|| Self {
            leader: (*leader).to_owned(),
            best: best.collect(),
            undecided: undecided.map(|(name, _)| name.clone()).collect(),
            repeats: leading.len(),
            policies: policies.clone(),
        })
    }

    pub fn leading_mean(&self) -> f64 {
        self.policies[&self.leader].mean
    }

    /// How far a policy is behind the leader, with the bounds on that.
    pub fn shortfall(&self, policy: &str, better: Better) -> Option<(f64, (f64, f64))> {
        let estimate = self.policies.get(policy)?;
        let (one, other) = estimate.vs_best?;
        let one = better.shortfall(one);
        let other = better.shortfall(other);
        Some((
            better.shortfall(estimate.mean - self.leading_mean()),
            (one.min(other), one.max(other)),
        ))
    }

    /// The leader, if it can be told from every other.
    pub fn winner(&self) -> Option<&str> {
        (self.best.len() == 1 && self.policies.len() > 1).then_some(&self.leader)
    }

    /// The nearest policy that can be told from the leader.
    pub fn runner_up(&self, better: Better) -> Option<&str> {
        let behind = self.policies.iter().filter(|(name, _)| !self.best.contains(name));
        let gap = |estimate: &Estimate| better.shortfall(estimate.mean);
        behind.min_by(|a, b| gap(a.1).total_cmp(&gap(b.1))).map(|(name, _)| name.as_str())
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand_distr::{Distribution, LogNormal};
    use rand_pcg::Pcg64Mcg;

    use super::*;

    const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

    fn rank(values: &[&[f64]]) -> Ranking {
        let named: Vec<_> = NAMES.into_iter().zip(values.iter().map(|v| v.to_vec())).collect();
        Ranking::of(&named, Better::Lower).unwrap()
    }

    #[test]
    fn equal_policies_are_told_apart_no_more_often_than_stated() {
        let mut random = Pcg64Mcg::seed_from_u64(1);
        let noise = LogNormal::new(0.0, 0.3).unwrap();
        let trials = 600;
        let wrong = (0..trials).filter(|_| {
            let draws =
                NAMES.map(|_| noise.sample_iter(&mut random).take(10).collect::<Vec<f64>>());
            rank(&draws.each_ref().map(Vec::as_slice)).best.len() < NAMES.len()
        });
        assert!(wrong.count() as f64 <= ERROR_RATE * f64::from(trials));
    }

    #[test]
    fn pairing_finds_a_steady_gap_under_larger_common_noise() {
        let ranking = rank(&[&[101.0, 201.2, 300.9, 51.1], &[100.0, 200.0, 300.0, 50.0]]);
        assert_eq!(ranking.winner(), Some("b"));
        let (low, high) = ranking.policies["a"].vs_best.unwrap();
        assert!((low - 0.8446).abs() < 1e-3 && (high - 1.2554).abs() < 1e-3, "{low} {high}");
    }

    #[test]
    fn identical_results_are_a_tie() {
        assert_eq!(rank(&[&[1.0, 2.0, 3.0], &[1.0, 2.0, 3.0]]).best, ["a", "b"]);
        assert_eq!(rank(&[&[0.1 + 0.2; 3], &[0.3; 3]]).best, ["b", "a"]);
    }

    #[test]
    fn only_a_difference_that_is_shown_to_be_small_is_a_tie() {
        let ranking = rank(&[&[100.0, 101.0, 99.0], &[100.2, 100.9, 99.1], &[101.0, 900.0, 150.0]]);
        assert_eq!(ranking.best, ["a", "b", "c"]);
        assert_eq!(ranking.undecided, ["c"]);
    }

    #[test]
    fn one_repeat_gives_no_interval_and_no_winner() {
        let ranking = rank(&[&[1.0], &[100.0]]);
        assert_eq!(ranking.winner(), None);
        assert_eq!(
            ranking.policies["b"],
            Estimate { mean: 100.0, low: None, high: None, vs_best: None }
        );
    }
}
