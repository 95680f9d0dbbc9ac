//! How one policy fared in a comparison with an SLO, for a plan to quote.

use serde::Serialize;

use super::comparison::Comparison;
use super::metric;
use super::tradeoffs::tradeoffs;
use super::warnings::warnings;

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Standing {
    /// These two are of the tenant that fared worst, where tenants have SLOs of their own.
    pub pass_rate: Option<f64>,
    pub stalled_share: Option<f64>,
    pub keeps_up: bool,
    pub ttft_p99_ms: Option<f64>,
    pub ttft_max_ms: Option<f64>,
    /// Where another policy did clearly better on the same fleet.
    pub price: Option<String>,
    #[serde(skip)]
    pub warnings: Vec<String>,
}

impl Comparison {
    /// In the first mode.
    pub fn standing(&self, policy: &str) -> Option<Standing> {
        let mode = self.modes.first()?;
        let attainment = mode.attainment(policy);
        Some(Standing {
            pass_rate: attainment.pass_rate(),
            stalled_share: attainment.stalled_share(),
            keeps_up: attainment.keeps_up(),
            ttft_p99_ms: mode.mean(metric::TTFT_P99, policy),
            ttft_max_ms: mode.mean(metric::TTFT_MAX, policy),
            price: tradeoffs(mode, policy, &format!("{policy}'s")),
            warnings: warnings(self),
        })
    }
}
