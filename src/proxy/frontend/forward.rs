//! Takes a request to the workers that the picker gives, until one answers or none is left.

use std::sync::Arc;

use super::answer::Answer;
use super::attempt::{Inbound, attempt};
use super::limiter::Accepted;
use super::relay::Relay;
use super::state::Frontend;
use super::worker_reply::WorkerReply;
use crate::proxy::fleet::AttemptOutcome;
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
) -> Answer {
    let permit = match frontend.limiter.enter(accepted, &mut request).await {
        Ok(permit) => permit,
        Err(refusal) => return Answer::Refusal(refusal, request.record),
    };
    let mut last_resort = None::<Box<LastResort>>;
    let mut record = loop {
        let mut lease = match frontend.picker.pick(request).await {
            Ok(lease) => lease,
            Err(request) => break request.record,
        };
        let reply = attempt(&frontend.client, &inbound, &mut lease).await;
        if !lease.is_worth_retrying()
            && let Some((head, reply)) = reply
        {
            return Answer::Reply(head, Relay::new(reply, lease, permit));
        }
        // What a worker said tells the client more than that another was not there.
        if last_resort.is_none() || lease.attempt().outcome() != Some(AttemptOutcome::Unreachable) {
            let attempt = lease.record().attempts.len() - 1;
            let reply = reply.filter(|(_, reply)| reply.is_worth_passing_on(&lease));
            last_resort = Some(Box::new(LastResort { attempt, reply }));
        }
        request = lease.into_request();
    };
    let Some(last_resort) = last_resort else { return Answer::Refusal(Refusal::NoWorker, record) };
    record.answered_by = Some(last_resort.attempt);
    match last_resort.reply {
        Some((head, mut reply)) => {
            Answer::ErrorReply(head, Box::pin(reply.read_error()).await, record)
        }
        None => Answer::Failure(record),
    }
}
