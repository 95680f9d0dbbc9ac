//! The figures by which policies are compared.

use super::schema::Report;

#[derive(Debug, Clone, Copy)]
pub(super) struct Metric {
    pub key: &'static str,
    pub label: &'static str,
    pub unit: Unit,
    pub read: fn(&Report) -> Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Unit {
    Milliseconds,
    Share,
    PerSecond,
}

impl Unit {
    /// Times are better low; shares and rates, high.
    pub fn is_better(self, value: f64, than: f64) -> bool {
        if self == Self::Milliseconds { value < than } else { value > than }
    }
}

const fn time(key: &'static str, label: &'static str, read: fn(&Report) -> Option<f64>) -> Metric {
    Metric { key, label, unit: Unit::Milliseconds, read }
}

pub(super) const TTFT_MEAN: Metric = time("ttft_mean", "TTFT mean", |r| r.ttft_ms.mean);
pub(super) const TTFT_P90: Metric = time("ttft_p90", "TTFT p90", |r| r.ttft_ms.p90);
pub(super) const TPOT_MEAN: Metric = time("tpot_mean", "TPOT mean", |r| r.tpot_ms.mean);
pub(super) const E2E_MEAN: Metric = time("e2e_mean", "E2E mean", |r| r.e2e_ms.mean);
pub(super) const E2E_P90: Metric = time("e2e_p90", "E2E p90", |r| r.e2e_ms.p90);
pub(super) const E2E_P99: Metric = time("e2e_p99", "E2E p99", |r| r.e2e_ms.p99);
pub(super) const SESSION_MEAN: Metric = time("session_mean", "Session mean", |r| r.session_ms.mean);
pub(super) const APC: Metric =
    Metric { key: "apc", label: "APC", unit: Unit::Share, read: |r| r.apc };
pub(super) const DECODE_TPS: Metric = Metric {
    key: "decode_tps",
    label: "Decode tok/s",
    unit: Unit::PerSecond,
    read: |report| report.throughput.decode_tps,
};
pub(super) const PASS_RATE: Metric = Metric {
    key: "slo_pass_rate",
    label: "SLO met",
    unit: Unit::Share,
    read: |report| report.slo?.pass_rate,
};
pub(super) const GOODPUT: Metric = Metric {
    key: "goodput_rps",
    label: "Goodput req/s",
    unit: Unit::PerSecond,
    read: |report| report.slo?.goodput_rps,
};

pub(super) const ALL: [Metric; 18] = [
    TTFT_MEAN,
    time("ttft_p50", "TTFT p50", |r| r.ttft_ms.p50),
    TTFT_P90,
    time("ttft_p99", "TTFT p99", |r| r.ttft_ms.p99),
    TPOT_MEAN,
    time("tpot_p50", "TPOT p50", |r| r.tpot_ms.p50),
    time("tpot_p90", "TPOT p90", |r| r.tpot_ms.p90),
    time("tpot_p99", "TPOT p99", |r| r.tpot_ms.p99),
    E2E_MEAN,
    time("e2e_p50", "E2E p50", |r| r.e2e_ms.p50),
    E2E_P90,
    E2E_P99,
    SESSION_MEAN,
    time("session_p90", "Session p90", |r| r.session_ms.p90),
    APC,
    DECODE_TPS,
    PASS_RATE,
    GOODPUT,
];

impl Metric {
    /// What no policy could beat, where the report knows it.
    pub fn limit(self, report: &Report) -> Option<f64> {
        match self.key {
            "ttft_mean" => report.floor?.ttft_ms.mean,
            "ttft_p90" => report.floor?.ttft_ms.p90,
            "e2e_mean" => report.floor?.e2e_ms.mean,
            "e2e_p90" => report.floor?.e2e_ms.p90,
            "e2e_p99" => report.floor?.e2e_ms.p99,
            "apc" => report.apc_ceiling,
            _ => None,
        }
    }
}
