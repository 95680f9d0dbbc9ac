//! A service-level objective.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Decoding, Record};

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

/// An SLO, with the tenants that have their own.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Objective<'a> {
    pub slo: Slo,
    pub tenants: &'a BTreeMap<String, Slo>,
}

impl Objective<'_> {
    pub fn of(self, record: &Record) -> Slo {
        let own = record.tenant.as_deref().and_then(|name| self.tenants.get(name));
        own.copied().unwrap_or(self.slo)
    }

    /// Its tenant, if that has an SLO of its own.
    pub fn group_of(self, record: &Record) -> Option<&Arc<str>> {
        record.tenant.as_ref().filter(|name| self.tenants.contains_key(&***name))
    }

    pub fn is_met_by(self, record: &Record) -> bool {
        record.meets(self.of(record))
    }
}

impl Slo {
    /// Empty if it has none.
    fn limits(&self) -> String {
        let limits = [("TTFT", self.ttft_ms), ("TPOT", self.tpot_ms)];
        let limits =
            limits.iter().filter_map(|(name, limit)| Some(format!("{name} ≤ {} ms", (*limit)?)));
        Vec::from_iter(limits).join(" and ")
    }

    fn percent(&self) -> f64 {
        (self.target * 1e6).round() / 1e4
    }
}

impl fmt::Display for Slo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} for {}% of requests", self.limits(), self.percent())
    }
}

impl fmt::Display for Objective<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.tenants.is_empty() {
            return self.slo.fmt(formatter);
        }
        let named = self.tenants.iter().map(|(name, slo)| (name.as_str(), slo.limits()));
        let all = named.chain([("others", self.slo.limits())]).filter(|(_, own)| !own.is_empty());
        let all = Vec::from_iter(all.map(|(name, limits)| format!("{limits} to {name}")));
        write!(formatter, "{}, for {}% of the requests of each", all.join(", "), self.slo.percent())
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
