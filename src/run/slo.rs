//! A service-level objective.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Decoding;

/// What a request must meet, and the share of requests that must meet it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Slo {
    pub ttft_ms: Option<f64>,
    pub tpot_ms: Option<f64>,
    pub target: f64,
}

impl Slo {
    /// With no count of its tokens, a reply meets a TPOT limit only if all its decoding does.
    pub fn is_met(&self, ttft_ms: Option<f64>, decoding: Decoding) -> bool {
        let tpot_ms = decoding.output_tokens.map_or(decoding.span_ms, |_| decoding.tpot_ms());
        let has_gaps = decoding.output_tokens > Some(1);
        self.ttft_ms.is_none_or(|limit| ttft_ms.is_some_and(|ttft| ttft <= limit))
            && self.tpot_ms.is_none_or(|limit| tpot_ms.map_or(!has_gaps, |tpot| tpot <= limit))
    }
}

impl fmt::Display for Slo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits = [("TTFT", self.ttft_ms), ("TPOT", self.tpot_ms)];
        let limits: Vec<_> = limits
            .iter()
            .filter_map(|(name, limit)| Some(format!("{name} ≤ {} ms", (*limit)?)))
            .collect();
        write!(
            formatter,
            "{} for {}% of requests",
            limits.join(" and "),
            (self.target * 1e6).round() / 1e4
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tpot_that_is_unknown_is_not_taken_to_be_low() {
        let slo = Slo { ttft_ms: None, tpot_ms: Some(10.0), target: 1.0 };
        let meets = |span_ms, output_tokens| {
            slo.is_met(None, Decoding { span_ms: Some(span_ms), output_tokens })
        };
        assert!(meets(100.0, Some(11)) && meets(0.0, Some(1)) && meets(10.0, None));
        assert!(!meets(100.0, Some(10)) && !meets(100.0, None));
        assert!(!slo.is_met(None, Decoding { span_ms: None, output_tokens: Some(50) }));
    }
}
