//! What spans say, under OpenTelemetry's names where it has any. None has a prompt or a key.

use opentelemetry::{KeyValue, Value};
use strum::VariantArray;

use crate::proxy::accounting::key::RecordKey;
use crate::proxy::accounting::summary::millis;
use crate::proxy::request::{Attempt, Refusal, RequestOutcome, RequestRecord, shortened};
use crate::routing::{WaitReason, Waited};

fn text(text: &str) -> Value {
    text.to_owned().into()
}

fn number(number: impl Into<i64>) -> Value {
    number.into().into()
}

fn those_known(all: impl IntoIterator<Item = (&'static str, Option<Value>)>) -> Vec<KeyValue> {
    all.into_iter().filter_map(|(key, value)| Some(KeyValue::new(key, value?))).collect()
}

pub(super) fn of_request(
    record: &RequestRecord,
    outcome: RequestOutcome,
    key: &RecordKey,
) -> Vec<KeyValue> {
    let usage = record.deciding_attempt().map(|attempt| attempt.usage).unwrap_or_default();
    let miss = record.prefill.and_then(|prefill| prefill.miss);
    those_known([
        ("http.route", Some(text(&record.route))),
        ("http.response.status_code", record.status.map(number)),
        ("gen_ai.request.id", Some(text(&record.id))),
        ("gen_ai.request.model", record.model.as_deref().map(shortened).map(text)),
        ("gen_ai.usage.input_tokens", usage.prompt_tokens.map(number)),
        ("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens.map(number)),
        ("gen_ai.usage.output_tokens", usage.output_tokens.map(number)),
        ("warmlane.outcome", Some(text(outcome.into()))),
        ("warmlane.refusal", record.refusal.as_ref().map(Refusal::cause).map(text)),
        ("warmlane.tenant", record.tenant.as_deref().map(text)),
        ("warmlane.session", record.conversation.map(|id| key.name_of(id).into())),
        ("warmlane.miss_cause", miss.map(|miss| text(miss.cause.into()))),
        ("warmlane.recomputed_tokens", miss.map(|miss| number(miss.tokens))),
    ])
}

pub(super) fn of_wait(waited: &Waited) -> Vec<KeyValue> {
    let reasons = WaitReason::VARIANTS.iter().filter(|&&reason| !waited.of(reason).is_zero());
    let time = |&reason: &WaitReason| {
        KeyValue::new(
            format!("warmlane.wait.{}_ms", <&str>::from(reason)),
            millis(waited.of(reason)),
        )
    };
    reasons.map(time).collect()
}

pub(super) fn of_attempt(attempt: &Attempt) -> Vec<KeyValue> {
    let to_first_token =
        attempt.first_token().map(|first| first.saturating_sub(attempt.dispatched));
    those_known([
        ("server.address", Some(text(attempt.worker.spec.address.host()))),
        ("warmlane.worker_url", Some(text(&attempt.worker.url))),
        ("warmlane.prefill_worker_url", attempt.prefilled_by().map(|leg| text(&leg.worker.url))),
        ("warmlane.prefill_error", attempt.prefill_error().map(|error| error.to_string().into())),
        ("warmlane.decision", Some(text(attempt.dispatch.decision))),
        ("warmlane.predicted_cached_tokens", Some(number(attempt.predicted_hit()))),
        ("warmlane.outcome", attempt.outcome().map(|outcome| text(outcome.into()))),
        ("warmlane.ttft_ms", to_first_token.map(|time| millis(time).into())),
    ])
}
