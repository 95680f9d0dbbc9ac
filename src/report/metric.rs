//! The figures by which policies are compared.

use super::groups::{Group, GroupReport};
use super::schema::Report;
use crate::run::{RunSettings, Workload};

type Read<R = Report> = fn(&R) -> Option<f64>;

#[derive(Debug, Clone, Copy)]
pub(super) struct Metric<'a> {
    key: &'static str,
    /// Its name over a column, and in a sentence.
    label: &'static str,
    noun: &'static str,
    pub unit: Unit,
    pub better: Better,
    read: Read,
    /// Whose requests it is taken over, if not everyone's.
    group: Option<Group<'a>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Unit {
    Milliseconds,
    Seconds,
    Share,
    PerSecond,
    Sessions,
    Requests,
    /// A multiple of the fleet's KV pools.
    Pools,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Better {
    Lower,
    Higher,
}

impl Better {
    /// How far a value is behind the best, given the one less the other.
    pub fn shortfall(self, difference: f64) -> f64 {
        if self == Self::Lower { difference } else { 0.0 - difference }
    }
}

const fn lower(key: &'static str, label: &'static str, unit: Unit, read: Read) -> Metric<'static> {
    Metric { key, label, noun: label, unit, better: Better::Lower, read, group: None }
}

const fn higher(key: &'static str, label: &'static str, unit: Unit, read: Read) -> Metric<'static> {
    Metric { better: Better::Higher, ..lower(key, label, unit, read) }
}

const fn time(key: &'static str, label: &'static str, read: Read) -> Metric<'static> {
    lower(key, label, Unit::Milliseconds, read)
}

pub(super) const TTFT_MEAN: Metric =
    time("ttft_mean", "TTFT mean", |r| r.ttft_ms.mean).called("mean TTFT");
pub(super) const TTFT_P90: Metric = time("ttft_p90", "TTFT p90", |r| r.ttft_ms.p90);
pub(super) const TTFT_P95: Metric = time("ttft_p95", "TTFT p95", |r| r.ttft_ms.p95);
pub(super) const TTFT_P99: Metric = time("ttft_p99", "TTFT p99", |r| r.ttft_ms.p99);
pub(super) const TTFT_MAX: Metric =
    time("ttft_max", "TTFT max", |r| r.ttft_ms.max).called("maximum TTFT");
pub(super) const TPOT_MEAN: Metric =
    time("tpot_mean", "TPOT mean", |r| r.tpot_ms.mean).called("mean TPOT");
pub(super) const E2E_MEAN: Metric =
    time("e2e_mean", "E2E mean", |r| r.e2e_ms.mean).called("mean E2E");
pub(super) const E2E_P90: Metric = time("e2e_p90", "E2E p90", |r| r.e2e_ms.p90);
pub(super) const E2E_P99: Metric = time("e2e_p99", "E2E p99", |r| r.e2e_ms.p99);
pub(super) const SESSION_MEAN: Metric =
    time("session_mean", "Session mean", |r| r.session_ms.mean).called("mean session time");
pub(super) const APC: Metric =
    higher("apc", "APC hit rate", Unit::Share, |r| r.apc).called("hit rate");
pub(super) const DECODE_TPS: Metric =
    higher("decode_tps", "Decode tok/s", Unit::PerSecond, |r| r.throughput.decode_tps)
        .called("decode throughput");
pub(super) const PASS_RATE: Metric =
    higher("slo_pass_rate", "SLO met", Unit::Share, |r| r.slo?.pass_rate).called("SLO pass rate");
pub(super) const STALLED: Metric =
    lower("slo_stalled_share", "Stalled", Unit::Share, |r| r.slo?.stalled_share)
        .called("share of time stalled");
pub(super) const GOODPUT: Metric =
    higher("goodput_rps", "Goodput req/s", Unit::PerSecond, |r| r.slo?.goodput_rps)
        .called("goodput");
pub(super) const HELD_SHARE: Metric =
    lower("held_share", "Held", Unit::Share, |r| r.held_share).called("share of requests held");
pub(super) const HELD_MAX: Metric =
    time("held_max", "Longest hold", |r| r.held_share.and(r.held_ms.max)).called("longest hold");
pub(super) const TURNS_MOVED: Metric =
    lower("turns_moved", "Turns moved", Unit::Share, |r| Some(r.moved?.turn_share))
        .called("share of turns moved");
pub(super) const SESSIONS_MOVED: Metric =
    lower("sessions_moved", "Sessions moved", Unit::Share, |r| Some(r.moved?.session_share))
        .called("share of sessions moved");
pub(super) const TIME_TO_FINISH: Metric =
    lower("time_to_finish_s", "Time to finish", Unit::Seconds, |r| r.window_s)
        .called("time to finish");
/// On a fixed fleet it would only repeat the time to finish.
pub(super) const WORKER_TIME: Metric =
    lower("worker_seconds", "Worker time", Unit::Seconds, |r| r.peak_workers.and(r.worker_seconds))
        .called("worker time");
pub(super) const CONCURRENCY: Metric =
    higher("concurrency_reached", "Sessions at once", Unit::Sessions, |r| r.concurrency?.reached)
        .called("concurrency");
pub(super) const SUSTAINED_DECODE_TPS: Metric =
    higher("sustained_decode_tps", "Sustained decode tok/s", Unit::PerSecond, |r| {
        r.concurrency?.decode_tps
    })
    .called("sustained decode throughput");
pub(super) const WORKING_SET_MEAN: Metric =
    lower("working_set_mean", "Working set / pools", Unit::Pools, |r| {
        r.working_set?.mean_over_pools
    })
    .called("mean working set");
pub(super) const WORKING_SET_PEAK: Metric =
    lower("working_set_peak", "Peak working set / pools", Unit::Pools, |r| {
        r.working_set?.peak_over_pools
    })
    .called("peak working set");

pub(super) const LOST: Metric = lower("lost_requests", "Requests lost", Unit::Requests, |r| {
    Some(r.scenario.as_ref()?.lost as f64)
})
.called("number of requests lost");
const RETRIED: Metric = lower("retried_requests", "Requests retried", Unit::Requests, |r| {
    Some(r.scenario.as_ref()?.retried as f64)
})
.called("number of requests retried");

pub(super) const ALL: [Metric; 33] = [
    TTFT_MEAN,
    time("ttft_p50", "TTFT p50", |r| r.ttft_ms.p50),
    TTFT_P90,
    TTFT_P95,
    TTFT_P99,
    TTFT_MAX,
    TPOT_MEAN,
    time("tpot_p50", "TPOT p50", |r| r.tpot_ms.p50),
    time("tpot_p90", "TPOT p90", |r| r.tpot_ms.p90),
    time("tpot_p99", "TPOT p99", |r| r.tpot_ms.p99),
    E2E_MEAN,
    time("e2e_p50", "E2E p50", |r| r.e2e_ms.p50),
    E2E_P90,
    E2E_P99,
    SESSION_MEAN,
    time("session_p90", "Session p90", |r| r.session_ms.p90).called("p90 session time"),
    APC,
    DECODE_TPS,
    PASS_RATE,
    STALLED,
    GOODPUT,
    HELD_SHARE,
    HELD_MAX,
    TURNS_MOVED,
    SESSIONS_MOVED,
    TIME_TO_FINISH,
    WORKER_TIME,
    CONCURRENCY,
    SUSTAINED_DECODE_TPS,
    WORKING_SET_MEAN,
    WORKING_SET_PEAK,
    LOST,
    RETRIED,
];

/// Those that each tenant and each priority also has.
const OF_GROUPS: [(Metric, Read<GroupReport>); 7] = [
    (TTFT_MEAN, |group| group.ttft_ms.mean),
    (TTFT_P90, |group| group.ttft_ms.p90),
    (TTFT_P99, |group| group.ttft_ms.p99),
    (TPOT_MEAN, |group| group.tpot_ms.mean),
    (E2E_MEAN, |group| group.e2e_ms.mean),
    (E2E_P99, |group| group.e2e_ms.p99),
    (PASS_RATE, |group| group.slo_pass_rate),
];

impl PartialEq for Metric<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key && self.group == other.group
    }
}

impl<'a> Metric<'a> {
    const fn called(self, noun: &'static str) -> Self {
        Self { noun, ..self }
    }

    /// From the form that `key` gives.
    fn with_key(key: &'a str) -> Option<Self> {
        match key.split_once(':') {
            Some((key, group)) => Self::with_key(key)?.of(Group::with_key(group)?),
            None => ALL.into_iter().find(|metric| metric.key == key),
        }
    }

    /// The one that the verdict is about.
    pub fn ranked_by(settings: &'a RunSettings) -> Self {
        settings.rank_by.as_deref().and_then(Self::with_key).unwrap_or(E2E_MEAN)
    }

    pub fn all_of(group: Group<'a>) -> [Self; 7] {
        OF_GROUPS.map(|(metric, _)| Self { group: Some(group), ..metric })
    }

    /// The same over one group's requests, if groups have it.
    pub fn of(self, group: Group<'a>) -> Option<Self> {
        Self::all_of(group).into_iter().find(|metric| metric.key == self.key)
    }

    pub fn overall(self) -> Self {
        Self { group: None, ..self }
    }

    pub fn key(self) -> String {
        self.group.map_or(self.key.to_owned(), |group| format!("{}:{}", self.key, group.key()))
    }

    pub fn label(self) -> String {
        self.group.map_or(self.label.to_owned(), |group| format!("{}, {group}", self.label))
    }

    pub fn noun(self) -> String {
        self.group.map_or(self.noun.to_owned(), |group| format!("{} for {group}", self.noun))
    }

    pub fn read(self, report: &Report) -> Option<f64> {
        let Some(group) = self.group else { return (self.read)(report) };
        let (_, read) = OF_GROUPS.iter().find(|(metric, _)| metric.key == self.key)?;
        read(report.group(group)?)
    }

    /// What no policy could beat, where the report knows it.
    pub fn limit(self, report: &Report) -> Option<f64> {
        if let Some(group) = self.group {
            return report.group(group)?.floor_e2e_ms.mean.filter(|_| self.overall() == E2E_MEAN);
        }
        match self.key {
            "ttft_mean" => report.floor?.ttft_ms.mean,
            "ttft_p90" => report.floor?.ttft_ms.p90,
            "ttft_p95" => report.floor?.ttft_ms.p95,
            "ttft_p99" => report.floor?.ttft_ms.p99,
            "ttft_max" => report.floor?.ttft_ms.max,
            "e2e_mean" => report.floor?.e2e_ms.mean,
            "e2e_p90" => report.floor?.e2e_ms.p90,
            "e2e_p99" => report.floor?.e2e_ms.p99,
            "apc" => report.apc_ceiling,
            _ => None,
        }
    }
}

/// Parses `--rank-by`.
pub(crate) fn metric_key(text: &str) -> Result<String, String> {
    let (key, group) = text.trim().split_at(text.trim().find(':').unwrap_or(text.trim().len()));
    Metric::with_key(&(key.replace('-', "_") + group)).map(Metric::key).ok_or_else(|| {
        format!(
            "the metrics are {}. These may end in :tenant=NAME or :priority=N: {}",
            ALL.map(|metric| metric.key).join(", "),
            OF_GROUPS.map(|(metric, _)| metric.key).join(", ")
        )
    })
}

/// Says what is missing if runs with these settings would not have the metric to rank by.
pub(crate) fn check_measurable(settings: &RunSettings, workload: &Workload) -> Result<(), String> {
    let ranked_by = Metric::ranked_by(settings);
    let trace = &workload.trace;
    let needs = |flags: &str| Err(format!("--rank-by {} needs {flags}", ranked_by.key()));
    if let Some(group) = ranked_by.group {
        let members = trace.requests.iter().filter(|request| group.has(request.tags()));
        if !(1..trace.requests.len()).contains(&members.count()) {
            return needs(&format!("a trace in which some requests have {group}, and some don't"));
        }
    }
    let metric = ranked_by.overall();
    if metric == WORKER_TIME && settings.autoscale.is_none() {
        return needs("--autoscale");
    }
    if [PASS_RATE, STALLED, GOODPUT].contains(&metric) && settings.slo.is_none() {
        return needs("--slo-ttft-ms or --slo-tpot-ms");
    }
    if [CONCURRENCY, SUSTAINED_DECODE_TPS].contains(&metric) && trace.concurrent_sessions.is_none()
    {
        return needs("--concurrent-sessions");
    }
    if [LOST, RETRIED].contains(&metric) && settings.scenario.is_none() {
        return needs("--scenario");
    }
    Ok(())
}
