//! When each request of a load test is due.

use std::time::Duration;

use rand::SeedableRng;
use rand_distr::{Distribution, Gamma};
use rand_pcg::Pcg64Mcg;
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ArrivalKind {
    /// Equal gaps
    Even,
    /// Independent arrivals
    Poisson,
    /// Gamma gaps, of shape --burstiness
    Gamma,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Arrivals {
    pub kind: ArrivalKind,
    pub burstiness: f64,
    pub concurrency: Option<usize>,
}

impl Arrivals {
    /// The first is at 0. Random gaps are scaled together, so that the rate is exactly that asked.
    pub(super) fn schedule(&self, rate: f64, requests: usize, seed: u64) -> Vec<Duration> {
        let gaps = requests.saturating_sub(1);
        let gaps: Vec<f64> = match (self.kind, Gamma::new(self.burstiness, 1.0)) {
            (ArrivalKind::Even, _) | (_, Err(_)) => vec![1.0; gaps],
            (_, Ok(gamma)) => gamma.sample_iter(Pcg64Mcg::seed_from_u64(seed)).take(gaps).collect(),
        };
        let total = gaps.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let times = gaps.iter().scan(0.0, |sum, gap| {
            *sum += gap;
            Some(Duration::from_secs_f64(*sum / total * gaps.len() as f64 / rate))
        });
        [Duration::ZERO].into_iter().chain(times).collect()
    }
}

#[cfg(test)]
mod tests {
    use statrs::statistics::Statistics;

    use super::*;

    #[test]
    fn gaps_have_the_rate_and_the_spread_of_their_kind() {
        for (kind, burstiness, distribution) in [
            (ArrivalKind::Even, 1.0, 0.0),
            (ArrivalKind::Poisson, 1.0, 1.0),
            (ArrivalKind::Gamma, 0.25, 2.0),
        ] {
            let times = Arrivals { kind, burstiness, concurrency: None }.schedule(4.0, 8001, 1);
            let gaps: Vec<f64> =
                times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64() * 4.0).collect();
            assert!((times[8000].as_secs_f64() - 2000.0).abs() < 1e-6);
            assert!((gaps.std_dev() - distribution).abs() < 0.1, "{kind:?}");
        }
    }
}
