//! An ended request, as the access log and the status page show it. It has no prompt and no key.

use std::fmt::Display;
use std::time::Duration;

use serde::{Serialize, Serializer};
use strum::VariantArray;

use super::key::RecordKey;
use crate::dispatch::AttemptError;
use crate::proxy::request::{Attempt, RequestRecord, shortened};
use crate::routing::{MissCause, WaitReason};

/// To a tenth.
pub(crate) fn millis(time: Duration) -> f64 {
    (time.as_micros() / 100) as f64 / 10.0
}

/// What isn't known is `None`.
#[derive(Serialize)]
pub(super) struct Summary<'a> {
    #[serde(serialize_with = "as_text")]
    time: jiff::Timestamp,
    request_id: &'a str,
    route: &'a str,
    model: Option<&'a str>,
    session: Option<String>,
    tenant: Option<&'a str>,
    priority: Option<i32>,
    streamed: bool,
    status: Option<u16>,
    outcome: Option<&'static str>,
    cause: Option<Cause<'a>>,
    worker: Option<usize>,
    worker_url: Option<&'a str>,
    prefill_worker: Option<usize>,
    prefill_worker_url: Option<&'a str>,
    prefill_error: Option<Cause<'a>>,
    decision: Option<&'static str>,
    attempts: usize,
    moved: Option<bool>,
    waited_for: Option<&'static str>,
    queued_ms: f64,
    held_ms: f64,
    held_for_room_ms: f64,
    held_for_prefill_ms: f64,
    failed_attempts_ms: f64,
    dispatched_ms: Option<f64>,
    prefill_ended_ms: Option<f64>,
    ttft_ms: Option<f64>,
    e2e_ms: Option<f64>,
    prompt_tokens: Option<u32>,
    cached_tokens: Option<u32>,
    output_tokens: Option<u32>,
    estimated_prompt_tokens: Option<u32>,
    predicted_cached_tokens: Option<u32>,
    miss_cause: Option<MissCause>,
    recomputed_tokens: Option<u32>,
    first_changed_message: Option<u32>,
}

fn as_text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

#[derive(Serialize)]
#[serde(untagged)]
enum Cause<'a> {
    Word(&'static str),
    Error(#[serde(serialize_with = "as_text")] &'a AttemptError),
}

impl<'a> Summary<'a> {
    pub fn of(record: &'a RequestRecord, key: &RecordKey) -> Self {
        let attempt = record.deciding_attempt();
        let waited = record.waited;
        let usage = attempt.map(|attempt| attempt.usage).unwrap_or_default();
        let since_arrival = |time: Duration| millis(time.saturating_sub(record.arrived));
        let outcome = record.ended.map(|(_, outcome)| outcome);
        let error = attempt.and_then(|attempt| attempt.error.as_ref());
        let cause = record.cause().map(Cause::Word).or(error.map(Cause::Error));
        let miss = record.prefill.and_then(|prefill| prefill.miss);
        let leg = attempt.and_then(|attempt| attempt.prefill_leg.as_deref());
        let prefill_worker = attempt.and_then(Attempt::prefilled_by).map(|leg| &leg.worker);
        Self {
            time: jiff::Timestamp::now(),
            request_id: &record.id,
            route: &record.route,
            model: record.model.as_deref().map(shortened),
            session: record.conversation.map(|id| key.name_of(id)),
            tenant: record.tenant.as_deref(),
            priority: record.priority,
            streamed: record.streamed,
            status: record.status,
            outcome: outcome.map(Into::into),
            cause,
            worker: attempt.map(|attempt| attempt.worker.index),
            worker_url: attempt.map(|attempt| &*attempt.worker.url),
            prefill_worker: prefill_worker.map(|worker| worker.index),
            prefill_worker_url: prefill_worker.map(|worker| &*worker.url),
            prefill_error: record
                .attempts
                .first()
                .and_then(Attempt::prefill_error)
                .map(Cause::Error),
            decision: attempt.map(|attempt| attempt.dispatch.decision),
            attempts: record.attempts.len(),
            moved: attempt.map(|attempt| attempt.dispatch.moved),
            waited_for: longest_wait(record),
            queued_ms: millis(waited.of(WaitReason::Slot)),
            held_ms: millis(waited.held()),
            held_for_room_ms: millis(waited.of(WaitReason::Room)),
            held_for_prefill_ms: millis(waited.of(WaitReason::Prefill)),
            failed_attempts_ms: millis(time_on_failed_attempts(record)),
            dispatched_ms: attempt.map(|attempt| since_arrival(attempt.dispatched)),
            prefill_ended_ms: leg.map(|leg| since_arrival(leg.ended)),
            ttft_ms: attempt.and_then(Attempt::first_token).map(since_arrival),
            e2e_ms: record.ended.map(|(ended, _)| since_arrival(ended)),
            prompt_tokens: usage.prompt_tokens,
            cached_tokens: usage.cached_tokens,
            output_tokens: usage.output_tokens,
            estimated_prompt_tokens: record.estimated_tokens,
            predicted_cached_tokens: attempt.map(Attempt::predicted_hit),
            miss_cause: miss.map(|miss| miss.cause),
            recomputed_tokens: record.prefill.map(|prefill| prefill.missed.tokens),
            first_changed_message: miss.and_then(|miss| miss.message),
        }
    }
}

/// Those before the one that the rest of the line is about.
fn time_on_failed_attempts(record: &RequestRecord) -> Duration {
    let before = record.answered_by.unwrap_or(record.attempts.len().saturating_sub(1));
    let time = |attempt: &Attempt| Some(attempt.ended?.0.saturating_sub(attempt.dispatched));
    record.attempts.iter().take(before).filter_map(time).sum()
}

fn longest_wait(record: &RequestRecord) -> Option<&'static str> {
    let waits = WaitReason::VARIANTS.iter().map(|&reason| (record.waited.of(reason), reason));
    waits.filter(|(time, _)| !time.is_zero()).max().map(|(_, reason)| reason.into())
}
