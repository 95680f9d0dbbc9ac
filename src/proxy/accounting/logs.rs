//! What the router's own log says of requests: failures, and at the debug level every attempt.

use crate::proxy::request::{Attempt, Milestone, Observer, RequestOutcome, RequestRecord};

pub(super) struct Logs;

fn attempt_ended(attempt: &Attempt, record: &RequestRecord) {
    let Some((ended, outcome)) = attempt.ended else { return };
    let request_id = &*record.id;
    let worker = &attempt.worker.url;
    if let Some(error) = &attempt.error {
        let is_workers_failure = RequestOutcome::from(outcome).is_workers_failure();
        if record.is_committed() && is_workers_failure {
            tracing::warn!(request_id, %worker, "the reply broke off: {error}");
        } else if is_workers_failure {
            tracing::warn!(request_id, %worker, "attempt failed: {error}");
        }
    }
    tracing::debug!(
        request_id,
        %worker,
        decision = attempt.dispatch.decision,
        outcome = <&str>::from(outcome),
        elapsed_ms = ended.saturating_sub(record.arrived).as_millis() as u64,
        "attempt ended"
    );
}

impl Observer for Logs {
    fn observe(&self, milestone: Milestone<'_>, record: &RequestRecord) {
        let request_id = &*record.id;
        match milestone {
            Milestone::PrefillEnded(Attempt { prefill_leg: Some(leg), .. })
                if let Some(error) = &leg.error =>
            {
                tracing::warn!(request_id, worker = %leg.worker.url, "prefill leg failed: {error}");
            }
            Milestone::AttemptEnded(attempt) => attempt_ended(attempt, record),
            Milestone::Ended(RequestOutcome::Abandoned) => {
                tracing::debug!(request_id, stage = <&str>::from(record.stage), "abandoned");
            }
            Milestone::Ended(_) if let Some(refusal) = &record.refusal => {
                tracing::debug!(request_id, "refused: {}", refusal.cause());
            }
            _ => {}
        }
    }
}
