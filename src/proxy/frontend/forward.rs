//! Takes a request to the workers that the dispatcher gives, until one answers or none is left.

use std::sync::Arc;

use super::attempt::attempt;
use super::conclusion::Conclusion;
use super::inbound::Inbound;
use super::limiter::Accepted;
use super::relay::Relay;
use super::state::Frontend;
use super::worker_reply::WorkerReply;
use crate::dispatch::{AttemptError, AttemptOutcome, Denial};
use crate::proxy::picker::PendingRequest;
use crate::proxy::request::Refusal;

/// The failure that the client gets if no later attempt succeeds.
struct LastResort {
    attempt: usize,
    reply: Option<(http::response::Parts, WorkerReply)>,
}

pub(super) async fn forward(
    frontend: Arc<Frontend>,
    inbound: Inbound,
    accepted: Accepted,
    mut request: PendingRequest,
) -> Conclusion {
    let mut last_resort = None::<Box<LastResort>>;
    let (denial, mut record) = loop {
        let mut lease = match request.lease().await {
            Ok(lease) => lease,
            Err((denial, record)) => break (denial.unwrap_or(Denial::NoWorker), record),
        };
        let reply = attempt(&frontend, &inbound, &mut lease).await;
        if !lease.is_worth_retrying()
            && let Some((head, reply)) = reply
        {
            return Conclusion::Reply(head, Relay::new(reply, lease, accepted, inbound.filler));
        }
        // What a worker said tells the client more than that another was not there or was no use.
        let is_beside_the_point = lease.attempt().outcome() == Some(AttemptOutcome::Unreachable)
            || matches!(lease.attempt().error, Some(AttemptError::NoRoute { .. }));
        if last_resort.is_none() || !is_beside_the_point {
            let attempt = lease.record().attempts.len() - 1;
            let reply = reply.filter(|(_, reply)| reply.is_worth_passing_on(&lease));
            last_resort = Some(Box::new(LastResort { attempt, reply }));
        }
        request = lease.into_request();
    };
    let Some(last_resort) = last_resort.filter(|_| denial == Denial::NoWorker) else {
        return Conclusion::Refusal(Refusal::of(denial, record.model.as_deref()), record);
    };
    record.answered_by = Some(last_resort.attempt);
    match last_resort.reply {
        Some((head, mut reply)) => {
            Conclusion::ErrorReply(head, Box::pin(reply.read_last(record.api)).await, record)
        }
        None => Conclusion::Failure(record),
    }
}
