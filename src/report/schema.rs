//! One run's report: the agentic-kvc study's schema, and our additions.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::Serialize;

use super::groups::{Group, GroupReport, per_priority, per_tenant};
use super::losses::ScenarioReport;
use super::sessions::{Concurrency, Moves, WorkingSetReport};
use super::throughput::Throughput;
use super::words::counts;
use super::workers::{Spread, WorkerReport, per_worker};
use crate::formats::summary::{Summary, ratio};
use crate::run::{
    Attainment, Objective, Record, Run, SessionSpan, Slo, Source, Split, Status, TraceInfo, Window,
};

/// Each class's name and the input length that it stops short of.
pub(super) const CLASSES: [(&str, u32); 4] =
    [("WARM<5k", 5_000), ("MED5-20k", 20_000), ("HEAVY20-50k", 50_000), ("HEAVY+>50k", u32::MAX)];
/// The cause of a miss where workers aren't named, so that a move can't be told from an eviction.
pub(super) const UNEXPLAINED: &str = "unexplained";
/// A chat template's opening is cached whatever the salt.
const COLD_HIT_TOKENS: u32 = 64;

/// Latencies and tokens are those of the requests that succeeded. What wasn't measured is `None`.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Report {
    pub source: Source,
    pub status: Status,
    /// If the workers' profile is an estimate, the usual error of those in percent.
    pub estimate_error: Option<f64>,
    pub n_total: usize,
    pub n_ok: usize,
    /// The requests that were due in the warm-up.
    pub n_warmup: usize,
    pub window_s: Option<f64>,
    /// The time that workers were paid for in that window.
    pub worker_seconds: Option<f64>,
    /// Only an autoscaled run has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_workers: Option<usize>,
    pub ttft_ms: Summary,
    pub tpot_ms: Summary,
    pub e2e_ms: Summary,
    pub throughput: Throughput,
    pub apc: Option<f64>,
    pub apc_ceiling: Option<f64>,
    pub per_worker: BTreeMap<usize, WorkerReport>,
    pub decisions: BTreeMap<String, usize>,
    pub gpu_captured: bool,
    pub spread: Spread,
    pub per_class: IndexMap<&'static str, ClassReport>,
    /// Each is empty unless the trace has several.
    pub per_priority: BTreeMap<i32, GroupReport>,
    pub per_tenant: BTreeMap<String, GroupReport>,
    pub errors: BTreeMap<String, usize>,
    /// The first message of each cause.
    pub error_examples: BTreeMap<String, String>,
    pub floor: Option<Floor>,
    pub session_ms: Summary,
    pub held_ms: Summary,
    pub held_share: Option<f64>,
    pub lag_ms: Summary,
    /// Means, which add up to that of `e2e_ms`.
    pub split_ms: Option<Split>,
    pub preemptions: Option<u64>,
    /// By cause.
    pub recomputed_tokens: Option<BTreeMap<&'static str, u64>>,
    /// The index of the request with the longest latency.
    pub slowest_request: Option<usize>,
    pub prompt_drift: Option<PromptDrift>,
    pub slo: Option<SloReport>,
    #[serde(skip)]
    pub attainment: Attainment,
    pub concurrency: Option<Concurrency>,
    pub working_set: Option<WorkingSetReport>,
    pub moved: Option<Moves>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scenario: Option<ScenarioReport>,
    pub started_idle: Option<bool>,
    pub started_cold: Option<bool>,
    pub trace: TraceInfo,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct ClassReport {
    pub n: usize,
    pub ttft_ms: Summary,
    pub e2e_ms: Summary,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct Floor {
    pub ttft_ms: Summary,
    pub e2e_ms: Summary,
}

/// How far the server's count of prompt tokens was from the trace's.
#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct PromptDrift {
    pub requests_that_differ: usize,
    pub mean_relative_error: f64,
    pub largest_error_tokens: u32,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct SloReport {
    #[serde(flatten)]
    pub slo: Slo,
    pub judged: usize,
    pub passed: usize,
    /// Failed requests count against it.
    pub pass_rate: Option<f64>,
    pub goodput_rps: Option<f64>,
    /// The share of their time that sessions waited past the limit, for the tenant that fared worst.
    pub stalled_share: Option<f64>,
    pub keeps_up: bool,
}

impl SloReport {
    /// Judges the requests that were due in the window. Goodput counts those that ended in it, since
    /// more are due in a closed loop's than it has the time to serve.
    fn of(
        objective: Objective<'_>,
        attainment: &Attainment,
        records: &[Record],
        window: Option<Window>,
    ) -> Self {
        let within = |time: f64| window.is_some_and(|window| window.contains(time));
        let due = || records.iter().filter(|record| within(record.due_s));
        let judged = due().count();
        let passed = due().filter(|record| objective.is_met_by(record)).count();
        let good =
            records.iter().filter(|record| within(record.end_s) && objective.is_met_by(record));
        Self {
            slo: objective.slo,
            stalled_share: attainment.stalled_share(),
            keeps_up: attainment.keeps_up(),
            judged,
            passed,
            pass_rate: ratio(passed as f64, judged as f64),
            goodput_rps: window.and_then(|window| window.rate(good.count() as f64)),
        }
    }
}

impl Report {
    pub fn of(run: &Run) -> Self {
        let Run { info, records, .. } = run;
        let all_succeeded = Vec::from_iter(records.iter().filter(|record| record.is_ok()));
        let measured = &run.after_warmup()[..];
        let succeeded = Vec::from_iter(measured.iter().filter(|record| record.is_ok()));
        let window = Window::of(records);
        let full_load = Window::judged(records, &info.trace, &info.settings);
        let objective = info.settings.objective();
        let attainment = objective
            .map(|it| Attainment::of(it, records, full_load, info.settings.speed))
            .unwrap_or_default();
        let per_worker = per_worker(run, window);
        let errors = || records.iter().filter_map(|record| record.error.as_ref());
        let hit_rate = |hits: &mut dyn Iterator<Item = (u32, u32)>| {
            let add = |(hit, all), (more, of)| (hit + f64::from(more), all + f64::from(of));
            let (hit, all) = hits.fold((0.0, 0.0), add);
            ratio(hit, all)
        };
        Self {
            source: info.source,
            status: info.status,
            estimate_error: info.settings.estimate_error(),
            n_total: records.len(),
            n_ok: all_succeeded.len(),
            n_warmup: records.len() - measured.len(),
            window_s: window.map(Window::seconds),
            worker_seconds: window.and_then(|window| info.worker_seconds(window)),
            peak_workers: info.fleet_sizes.iter().map(|&(_, size)| size).max(),
            ttft_ms: succeeded.iter().filter_map(|record| record.ttft_ms()).collect(),
            tpot_ms: succeeded.iter().filter_map(|record| record.tpot_ms()).collect(),
            e2e_ms: succeeded.iter().map(|record| record.e2e_ms()).collect(),
            throughput: Throughput::of(&all_succeeded, window),
            apc: hit_rate(
                &mut succeeded.iter().filter_map(|r| Some((r.cached_tokens?, r.input_tokens()))),
            ),
            apc_ceiling: hit_rate(
                &mut measured.iter().map(|r| (r.best_cached_tokens, r.input_length)),
            ),
            gpu_captured: per_worker
                .values()
                .any(|worker| worker.gpu_util_mean.or(worker.gpu_mem_max_mb).is_some()),
            spread: Spread::of(&per_worker),
            per_worker,
            decisions: counts(records.iter().filter_map(|record| record.decision.as_deref())),
            per_class: per_class(&succeeded),
            per_priority: per_priority(measured, objective),
            per_tenant: per_tenant(measured, objective),
            errors: counts(errors().map(|error| error.cause.as_str())),
            error_examples: errors().rev().map(|e| (e.cause.clone(), e.message.clone())).collect(),
            floor: floor(measured),
            session_ms: match info.status {
                Status::Complete => session_ms(records, info.settings.warmup_end()),
                Status::Partial => Summary::default(),
            },
            held_ms: measured.iter().map(|record| record.held_ms).collect(),
            held_share: held_share(measured),
            lag_ms: measured.iter().map(|record| (record.sent_s - record.due_s) * 1000.0).collect(),
            split_ms: Split::mean(succeeded.iter().filter_map(|record| record.split_ms)),
            preemptions: succeeded
                .iter()
                .filter_map(|r| r.preemptions)
                .map(u64::from)
                .reduce(u64::saturating_add),
            recomputed_tokens: recomputed_tokens(&succeeded),
            slowest_request: succeeded
                .iter()
                .max_by(|a, b| a.e2e_ms().total_cmp(&b.e2e_ms()))
                .map(|record| record.index),
            prompt_drift: prompt_drift(&all_succeeded),
            slo: objective.map(|it| SloReport::of(it, &attainment, records, full_load)),
            attainment,
            concurrency: full_load.and_then(|window| Concurrency::of(run, window)),
            working_set: WorkingSetReport::of(info),
            moved: Moves::of(records),
            scenario: ScenarioReport::of(run),
            started_idle: info.started_idle,
            started_cold: started_cold(&all_succeeded),
            trace: info.trace.clone(),
        }
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = (Group<'_>, &GroupReport)> {
        let tenants = self.per_tenant.iter().map(|(name, own)| (Group::Tenant(name), own));
        tenants.chain(self.per_priority.iter().map(|(&number, own)| (Group::Priority(number), own)))
    }

    pub(super) fn group(&self, group: Group<'_>) -> Option<&GroupReport> {
        match group {
            Group::Tenant(name) => self.per_tenant.get(name),
            Group::Priority(number) => self.per_priority.get(&number),
        }
    }

    pub fn failed(&self) -> usize {
        self.n_total - self.n_ok
    }

    pub fn unplanned_failures(&self) -> usize {
        self.failed() - self.scenario.as_ref().map_or(0, |scenario| scenario.lost)
    }
}

fn per_class(succeeded: &[&Record]) -> IndexMap<&'static str, ClassReport> {
    let starts = std::iter::once(0).chain(CLASSES.map(|(_, end)| end));
    let class = |((name, end), start)| {
        let members = || succeeded.iter().filter(|r| (start..end).contains(&r.input_length));
        let report = ClassReport {
            n: members().count(),
            ttft_ms: members().filter_map(|record| record.ttft_ms()).collect(),
            e2e_ms: members().map(|record| record.e2e_ms()).collect(),
        };
        (name, report)
    };
    CLASSES.into_iter().zip(starts).map(class).collect()
}

fn recomputed_tokens(succeeded: &[&Record]) -> Option<BTreeMap<&'static str, u64>> {
    let mut totals = BTreeMap::new();
    for record in succeeded {
        let tokens = record.recomputed_tokens?;
        if tokens > 0 {
            let cause = record.miss_cause.map_or(UNEXPLAINED, Into::into);
            *totals.entry(cause).or_default() += u64::from(tokens);
        }
    }
    (!succeeded.is_empty()).then_some(totals)
}

fn floor(records: &[Record]) -> Option<Floor> {
    let floor = Floor {
        ttft_ms: records.iter().filter_map(|record| record.floor_ttft_ms).collect(),
        e2e_ms: records.iter().filter_map(|record| record.floor_e2e_ms).collect(),
    };
    (floor.e2e_ms.n > 0).then_some(floor)
}

/// From a session's first due time to its last end, think time included, if none of it failed.
fn session_ms(records: &[Record], warmup_end: f64) -> Summary {
    let whole =
        SessionSpan::all_of(records).filter(|session| session.is_ok && session.due_s >= warmup_end);
    whole.map(|session| (session.end_s - session.due_s) * 1000.0).collect()
}

/// Only warmlane says what it held, and it gives a decision with every reply.
fn held_share(records: &[Record]) -> Option<f64> {
    let held = records.iter().filter(|record| record.held_ms > 0.0).count();
    let is_known = held > 0 || records.iter().any(|record| record.decision.is_some());
    is_known.then(|| held as f64 / records.len() as f64)
}

fn prompt_drift(succeeded: &[&Record]) -> Option<PromptDrift> {
    let counted = || succeeded.iter().filter_map(|r| Some((r.prompt_tokens?, r.input_length)));
    let gaps = || counted().map(|(counted, traced)| counted.abs_diff(traced));
    let relative = counted()
        .map(|(counted, traced)| f64::from(counted.abs_diff(traced)) / f64::from(traced.max(1)));
    Some(PromptDrift {
        largest_error_tokens: gaps().max()?,
        requests_that_differ: gaps().filter(|&gap| gap > 0).count(),
        mean_relative_error: relative.sum::<f64>() / gaps().count() as f64,
    })
}

/// Of the requests sent before any token came, one at least can have found nothing of this run's.
fn started_cold(succeeded: &[&Record]) -> Option<bool> {
    let first_token = succeeded.iter().filter_map(|r| r.first_token_s).reduce(f64::min)?;
    let opening = succeeded.iter().filter(|record| record.sent_s <= first_token);
    Some(opening.filter_map(|record| record.cached_tokens).min()? <= COLD_HIT_TOKENS)
}
