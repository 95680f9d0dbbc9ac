//! Gathers the document that `/status` gives.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use serde::Serialize;
use serde_json::value::RawValue;
use strum::VariantArray;

use super::history::{Columns, History, MINUTE, Point, SPAN, STEP, Totals, rounded};
use super::silence::Silence;
use crate::dispatch::{AttemptOutcome, WorkerState};
use crate::proxy::accounting::{Problem, Recent, SlowRequest, Waiter, millis};
use crate::proxy::admin::state::Admin;
use crate::proxy::admin::worker_status::WorkerStatus;
use crate::proxy::fleet::HitCounts;
use crate::proxy::request::{Prefill, RequestOutcome};
use crate::routing::{Role, WaitReason, WorkerId};

/// Only this many workers have their history given, which is most of the document.
const MOST_CHARTED: usize = 200;

type Counts = BTreeMap<&'static str, u64>;

#[derive(Serialize)]
struct Status<'a> {
    version: &'static str,
    policy: &'a str,
    uptime_s: u64,
    shutting_down: bool,
    running_requests: u64,
    waiting_requests: Counts,
    outcomes_last_minute: Counts,
    problems_last_minute: Vec<ProblemRow>,
    hit_rate: Option<f64>,
    prefill_by_cause: BTreeMap<&'static str, PrefillRow>,
    working_set_tokens: u64,
    /// Of the workers that are serving.
    kv_tokens: u64,
    /// By pool, with its role if the fleet is split.
    workers_wanted: BTreeMap<String, u32>,
    history_step_s: u64,
    history: Columns,
    workers: Vec<WorkerRow>,
    longest_waiting: Vec<WaitingRow>,
    slowest: Vec<&'a RawValue>,
}

#[derive(Serialize)]
struct WorkerRow {
    #[serde(flatten)]
    status: WorkerStatus,
    hit_rate: Option<f64>,
    hit_rate_source: Option<&'static str>,
    gpu_utilization_ratio: Option<f64>,
    failures_last_minute: u64,
    silent_s: u64,
    history: Option<Columns>,
    #[serde(skip)]
    hits: HitCounts,
}

#[derive(Serialize)]
struct WaitingRow {
    request_id: String,
    model: Option<String>,
    estimated_prompt_tokens: u32,
    waited_ms: f64,
    waits_for: &'static str,
}

#[derive(Serialize)]
struct ProblemRow {
    #[serde(flatten)]
    problem: Problem,
    requests: u64,
}

#[derive(Serialize)]
struct PrefillRow {
    tokens: u64,
    seconds: f64,
}

#[derive(Default)]
struct WorkerHistory {
    totals: History<Totals>,
    points: History<Point>,
    progress: u64,
    silence: Silence,
}

pub(super) struct Sampler {
    admin: Arc<Admin>,
    workers: HashMap<WorkerId, WorkerHistory>,
    fleet: History<Point>,
    outcomes: History<Counts>,
    problems: History<BTreeMap<Problem, u64>>,
    prefill: History<[[u64; 2]; Prefill::PARTS]>,
    /// With when each was sampled, the slowest first.
    slow: Vec<(Duration, SlowRequest)>,
}

impl Sampler {
    pub fn new(admin: Arc<Admin>) -> Self {
        let (workers, fleet, outcomes, problems, prefill, slow) = Default::default();
        Self { admin, workers, fleet, outcomes, problems, prefill, slow }
    }

    pub fn sample(&mut self) -> Bytes {
        let now = self.admin.fleet.clock.now();
        let settings = self.admin.fleet.settings.load_full();
        let workers = self.worker_rows(now);
        let waiting_requests = self.waiting_counts();
        // A split request is booked on its decode worker throughout, and would count twice.
        let decoding =
            || workers.iter().map(|row| &row.status).filter(|one| one.role == Role::Decode);
        let sum = |of: fn(&WorkerStatus) -> u64| decoding().map(of).sum();
        let running_requests = sum(|one| one.in_flight_requests.into());
        let working_set_tokens = sum(|one| one.working_set_tokens);
        let kv_tokens =
            sum(|one| u64::from(one.state == WorkerState::Serving) * u64::from(one.kv_tokens));
        let hit_rate =
            workers.iter().map(|row| row.hits).reduce(HitCounts::plus).and_then(HitCounts::rate);
        let gpus: Vec<f64> = workers.iter().filter_map(|row| row.gpu_utilization_ratio).collect();
        let point = Point {
            requests: running_requests,
            waiting: waiting_requests.values().sum(),
            hit_rate,
            gpu_utilization_ratio: (!gpus.is_empty())
                .then(|| gpus.iter().sum::<f64>() / gpus.len() as f64),
            working_set_ratio: share(working_set_tokens, kv_tokens),
        };
        self.fleet.offer(now, point, SPAN);
        self.gather_slow_requests(now);
        let longest_waiting = self.admin.accounting.recent.longest_waiting().into_iter();
        let workers_wanted = self.admin.control.scaling.workers_wanted();
        let named = |((pool, role), &workers): (&(String, Option<Role>), _)| {
            let name = role.map(|role| format!("{pool} ({})", <&str>::from(role)));
            (name.unwrap_or_else(|| pool.clone()), workers)
        };
        let status = Status {
            version: env!("CARGO_PKG_VERSION"),
            policy: settings.policy.name(),
            uptime_s: now.as_secs(),
            shutting_down: self.admin.limiter.accepted.is_closed(),
            running_requests,
            waiting_requests,
            outcomes_last_minute: self.outcomes_last_minute(now),
            problems_last_minute: self.problems_last_minute(now),
            hit_rate: rounded(hit_rate),
            prefill_by_cause: self.prefill_by_cause(now),
            working_set_tokens,
            kv_tokens,
            workers_wanted: workers_wanted.iter().map(named).collect(),
            history_step_s: STEP.as_secs(),
            history: self.fleet.columns(),
            workers,
            longest_waiting: longest_waiting.filter_map(|one| self.waiting_row(one)).collect(),
            slowest: self
                .slow
                .iter()
                .take(Recent::LISTED)
                .map(|(_, slow)| &*slow.summary)
                .collect(),
        };
        serde_json::to_vec(&status).expect("plain data can be written to memory").into()
    }

    fn worker_rows(&mut self, now: Duration) -> Vec<WorkerRow> {
        let mut before = std::mem::take(&mut self.workers);
        let row = |(rank, status): (usize, WorkerStatus)| {
            let history = before.remove(&status.worker.id).unwrap_or_default();
            let history = self.workers.entry(status.worker.id).or_insert(history);
            history.row(now, status, rank < MOST_CHARTED)
        };
        WorkerStatus::of_all(&self.admin.fleet).into_iter().enumerate().map(row).collect()
    }

    fn waiting_counts(&self) -> Counts {
        self.admin.fleet.dispatcher.with(|dispatcher, _| {
            let count =
                |&reason: &WaitReason| (reason.into(), dispatcher.waiting_for(reason) as u64);
            WaitReason::VARIANTS.iter().map(count).collect()
        })
    }

    /// `None` if it has just been released.
    fn waiting_row(&self, waiter: Waiter) -> Option<WaitingRow> {
        let fleet = &self.admin.fleet;
        let waiting = fleet.dispatcher.with(|all, now| all.waiting(now, waiter.request))?;
        Some(WaitingRow {
            request_id: waiter.id,
            model: waiter.model,
            estimated_prompt_tokens: waiter.tokens,
            waited_ms: millis(fleet.clock.now().saturating_sub(waiter.arrived)),
            waits_for: waiting.reason.into(),
        })
    }

    fn outcomes_last_minute(&mut self, now: Duration) -> Counts {
        let recent = &self.admin.accounting.recent;
        let total = |&outcome: &RequestOutcome| (outcome.into(), recent.count(outcome));
        let totals: Counts = RequestOutcome::VARIANTS.iter().map(total).collect();
        self.outcomes.offer(now, totals.clone(), MINUTE);
        let earlier = self.outcomes.minute_before(now).unwrap_or(&totals);
        totals.iter().map(|(&outcome, total)| (outcome, total - earlier[outcome])).collect()
    }

    /// The commonest first.
    fn problems_last_minute(&mut self, now: Duration) -> Vec<ProblemRow> {
        let totals = self.admin.accounting.recent.problems();
        self.problems.offer(now, totals.clone(), MINUTE);
        let earlier = self.problems.minute_before(now).unwrap_or(&totals);
        let row = |(&problem, total): (&Problem, &u64)| ProblemRow {
            problem,
            requests: total - earlier.get(&problem).unwrap_or(&0),
        };
        let mut rows = Vec::from_iter(totals.iter().map(row).filter(|row| row.requests > 0));
        rows.sort_by_key(|row| std::cmp::Reverse(row.requests));
        rows
    }

    fn prefill_by_cause(&mut self, now: Duration) -> BTreeMap<&'static str, PrefillRow> {
        let totals = self.admin.accounting.recent.prefill();
        self.prefill.offer(now, totals, SPAN);
        let earlier = self.prefill.oldest().unwrap_or(&totals);
        let row = |part: usize| {
            let [tokens, micros] =
                [0, 1].map(|at| totals[part][at].wrapping_sub(earlier[part][at]));
            (Prefill::name_of(part), PrefillRow { tokens, seconds: (micros / 1000) as f64 / 1e3 })
        };
        (0..Prefill::PARTS).map(row).collect()
    }

    /// At most a list's worth comes with each sample, so the span bounds how many are kept.
    fn gather_slow_requests(&mut self, now: Duration) {
        let new = self.admin.accounting.recent.take_slowest();
        self.slow.extend(new.into_iter().map(|slow| (now, slow)));
        self.slow.retain(|(at, _)| *at + SPAN >= now);
        self.slow.sort_by_key(|(_, slow)| std::cmp::Reverse(slow.e2e));
    }
}

impl WorkerHistory {
    fn row(&mut self, now: Duration, status: WorkerStatus, is_charted: bool) -> WorkerRow {
        let counts = &status.worker.counts;
        let failed =
            [AttemptOutcome::WorkerError, AttemptOutcome::Unreachable, AttemptOutcome::Timeout];
        let totals = Totals {
            engine_hits: status.engine_hits.unwrap_or_default(),
            reply_hits: counts.hits(),
            failures: failed.into_iter().map(|outcome| counts.attempts(outcome)).sum(),
        };
        self.totals.offer(now, totals, MINUTE);
        let minute = totals.since(*self.totals.minute_before(now).unwrap_or(&totals));
        let (hits, hit_rate_source) = minute.hits().unzip();
        let point = Point {
            requests: status.in_flight_requests.into(),
            waiting: 0,
            hit_rate: hits.and_then(HitCounts::rate),
            gpu_utilization_ratio: status.gpu_utilization_ratio(),
            working_set_ratio: share(status.working_set_tokens, status.kv_tokens.into()),
        };
        if is_charted {
            self.points.offer(now, point, SPAN);
        }
        let has_generated =
            status.progress > std::mem::replace(&mut self.progress, status.progress);
        self.silence.note(now, status.in_flight_requests > 0, has_generated);
        WorkerRow {
            status,
            silent_s: self.silence.length.as_secs(),
            hit_rate: rounded(point.hit_rate),
            hit_rate_source,
            gpu_utilization_ratio: point.gpu_utilization_ratio,
            failures_last_minute: minute.failures,
            history: is_charted.then(|| self.points.columns()),
            hits: hits.unwrap_or_default(),
        }
    }
}

fn share(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}
