//! The series that follow from requests' records, with their handles resolved once.

use std::sync::Arc;

use dashmap::DashMap;
use metrics::{Counter, Histogram};
use strum::VariantArray;

use crate::dispatch::{AttemptError, AttemptOutcome};
use crate::proxy::request::{
    Attempt, Milestone, Observer, Prefill, Refusal, RequestOutcome, RequestRecord, Stage,
};
use crate::proxy::series::{Family, Series, label};
use crate::routing::{Usage, WaitReason, Waited};

const TTFT: Family =
    ("warmlane_ttft_seconds", "Time from a streamed request's arrival to its first token.");
const TPOT: Family = ("warmlane_tpot_seconds", "Mean time between a streamed request's tokens.");
const E2E: Family =
    ("warmlane_e2e_seconds", "Time from a successful request's arrival to its end.");
const HOLDS: Family = ("warmlane_hold_seconds", "Time for which held requests were held.");
const WAITS: Family =
    ("warmlane_wait_seconds", "Time for which held requests waited, by what for.");
const DECISIONS: Family = ("warmlane_decisions_total", "Dispatches, by the policy's reason.");
const MOVES: Family =
    ("warmlane_session_moves_total", "Dispatches to another worker than the session's last.");
const RETRIES: Family = ("warmlane_retries_total", "Attempts made after another had failed.");
const SPLITS: Family = (
    "warmlane_prefill_legs_total",
    "Split requests, by whether their decode workers were given the KV or had to compute it.",
);
const OUTCOMES: Family =
    ("warmlane_client_requests_total", "Clients' requests that have ended, each counted once.");
const FAILURES: Family =
    ("warmlane_failures_total", "Requests whose client saw a worker's failure.");
const REFUSALS: Family =
    ("warmlane_refusals_total", "Requests that the router answered with an error of its own.");
const ABANDONED: Family =
    ("warmlane_abandoned_requests_total", "Requests whose client left, by how far they had got.");
const PREFILL_TOKENS: Family =
    ("warmlane_prefill_tokens_total", "Prompt tokens that were not cached, by why not.");
const PREFILL_SECONDS: Family =
    ("warmlane_prefill_seconds", "The estimated time to compute a request's tokens of one cause.");

pub(super) struct RequestMetrics {
    series: Arc<Series>,
    ttft: Histogram,
    tpot: Histogram,
    e2e: Histogram,
    holds: Histogram,
    waits: [(WaitReason, Histogram); WaitReason::OF_HOLDS.len()],
    decisions: DashMap<&'static str, Counter, foldhash::fast::RandomState>,
    moves: Counter,
    retries: Counter,
    handed_over: Counter,
    fell_back: Counter,
    failures: Counter,
    /// In the order of the variants.
    outcomes: Vec<Counter>,
    abandoned: Vec<Counter>,
    prefill: [(Counter, Histogram); Prefill::PARTS],
}

impl RequestMetrics {
    pub fn new(series: Arc<Series>) -> Self {
        for cause in Refusal::causes() {
            series.counter(REFUSALS, &label("cause", cause)).increment(0);
        }
        let outcome =
            |&outcome: &RequestOutcome| series.counter(OUTCOMES, &label("outcome", outcome));
        let stage = |&stage: &Stage| series.counter(ABANDONED, &label("stage", stage));
        Self {
            ttft: series.histogram(TTFT, &[]),
            tpot: series.histogram(TPOT, &[]),
            e2e: series.histogram(E2E, &[]),
            holds: series.histogram(HOLDS, &[]),
            waits: WaitReason::OF_HOLDS
                .map(|reason| (reason, series.histogram(WAITS, &label("reason", reason)))),
            decisions: DashMap::default(),
            moves: series.counter(MOVES, &[]),
            retries: series.counter(RETRIES, &[]),
            handed_over: series.counter(SPLITS, &label("outcome", "handed_over")),
            fell_back: series.counter(SPLITS, &label("outcome", "fell_back")),
            failures: series.counter(FAILURES, &[]),
            outcomes: RequestOutcome::VARIANTS.iter().map(outcome).collect(),
            abandoned: Stage::VARIANTS.iter().map(stage).collect(),
            prefill: std::array::from_fn(|part| {
                let cause = label("cause", Prefill::name_of(part));
                (series.counter(PREFILL_TOKENS, &cause), series.histogram(PREFILL_SECONDS, &cause))
            }),
            series,
        }
    }

    fn waited(&self, waited: &Waited) {
        let parts = self.waits.iter().map(|(reason, histogram)| (histogram, waited.of(*reason)));
        for (histogram, time) in parts.chain([(&self.holds, waited.held())]) {
            if !time.is_zero() {
                histogram.record(time);
            }
        }
    }

    fn dispatched(&self, attempt: &Attempt, record: &RequestRecord) {
        let decision = attempt.dispatch.decision;
        let register = || self.series.counter(DECISIONS, &label("decision", decision));
        self.decisions.entry(decision).or_insert_with(register).increment(1);
        if attempt.dispatch.moved {
            self.moves.increment(1);
        }
        if record.attempts.len() > 1 {
            self.retries.increment(1);
        }
    }

    fn prefill_ended(&self, attempt: &Attempt) {
        let Some(leg) = &attempt.prefill_leg else { return };
        leg.worker
            .counts
            .ended(leg.error.as_ref().map_or(AttemptOutcome::Ok, AttemptError::outcome));
        if leg.error.is_some() {
            return self.fell_back.increment(1);
        }
        leg.worker
            .counts
            .served(attempt.predicted_hit(), Usage { output_tokens: None, ..leg.usage });
    }

    fn attempt_ended(&self, attempt: &Attempt, record: &RequestRecord) {
        let Some((ended, outcome)) = attempt.ended else { return };
        attempt.worker.counts.ended(outcome);
        if attempt.prefilled_by().is_some() {
            let has_failed = outcome == AttemptOutcome::TransferFailed;
            if has_failed { &self.fell_back } else { &self.handed_over }.increment(1);
        }
        if outcome == AttemptOutcome::Ok {
            // A split request's prompt has been counted on its prefill worker.
            let only_output =
                Usage { output_tokens: attempt.usage.output_tokens, ..Usage::default() };
            let usage = if attempt.prefilled_by().is_some() { only_output } else { attempt.usage };
            attempt.worker.counts.served(attempt.dispatch.predicted_hit, usage);
            self.e2e.record(ended.saturating_sub(record.arrived));
            if let (Some((first, last)), Some(tokens @ 2..)) =
                (attempt.first_and_last_token, attempt.decode_steps)
            {
                self.tpot.record((last - first) / (tokens - 1));
            }
        }
    }

    fn ended(&self, outcome: RequestOutcome, record: &RequestRecord) {
        self.outcomes[outcome as usize].increment(1);
        for (part, computed) in record.prefill.iter().flat_map(Prefill::parts) {
            let (tokens, seconds) = &self.prefill[part];
            tokens.increment(computed.tokens.into());
            seconds.record(computed.time);
        }
        if let Some(refusal) = &record.refusal {
            self.series.counter(REFUSALS, &label("cause", refusal.cause())).increment(1);
        } else if outcome == RequestOutcome::Abandoned {
            self.abandoned[record.stage as usize].increment(1);
        } else if outcome.is_workers_failure() {
            self.failures.increment(1);
        }
    }
}

impl Observer for RequestMetrics {
    fn observe(&self, milestone: Milestone<'_>, record: &RequestRecord) {
        match milestone {
            Milestone::WaitEnded(_, waited) => self.waited(waited),
            Milestone::Dispatched(attempt) => self.dispatched(attempt, record),
            Milestone::FirstToken(attempt) if let Some(first) = attempt.first_token() => {
                self.ttft.record(first.saturating_sub(record.arrived));
            }
            Milestone::PrefillEnded(attempt) => self.prefill_ended(attempt),
            Milestone::AttemptEnded(attempt) => self.attempt_ended(attempt, record),
            Milestone::Ended(outcome) => self.ended(outcome, record),
            _ => {}
        }
    }
}
