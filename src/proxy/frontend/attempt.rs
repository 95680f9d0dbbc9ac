//! One try at one worker, up to the point where its reply would go to the client.

use std::future::poll_fn;
use std::sync::Arc;

use http::{Response, response};

use super::inbound::{Inbound, error_of};
use super::split::{self, Handover};
use super::state::Frontend;
use super::worker_reply::WorkerReply;
use crate::dispatch::AttemptError;
use crate::proxy::picker::Lease;
use crate::routing::Usage;
use crate::transport::{Client, ReplyBody};
use crate::wire::header::SESSION_ID;

/// The worker's reply, if there is one. Any error, that reply's included, is noted on the lease.
pub(super) async fn attempt(
    frontend: &Arc<Frontend>,
    inbound: &Inbound,
    lease: &mut Lease,
) -> Option<(response::Parts, WorkerReply)> {
    let handover = match lease.prefill_worker() {
        // Boxed, or every request would carry room for it.
        Some(worker) => Box::pin(split::prefill(frontend, inbound, lease, worker)).await,
        None => None,
    };
    let sent = send(&frontend.client, inbound, lease, handover).await;
    let (head, body) = sent.map_err(|error| lease.fail(error, Usage::default())).ok()?.into_parts();
    let mut reply = WorkerReply::new(&head, body, lease, inbound.is_known_route);
    let window = lease.timeouts().retry_window;
    if !head.status.is_success() {
        Box::pin(reply.note_refusal(&head, lease)).await;
    } else if !window.is_zero() {
        let reading = reply.read_opening(lease);
        if inbound.is_kept_alive {
            reading.await.ok()?;
        } else {
            tokio::time::timeout(window, reading).await.unwrap_or(Ok(())).ok()?;
        }
    }
    Some((head, reply))
}

async fn send(
    client: &Client,
    inbound: &Inbound,
    lease: &mut Lease,
    mut handover: Option<Box<Handover>>,
) -> Result<Response<ReplyBody>, AttemptError> {
    let worker = lease.worker.clone();
    let mut headers = inbound.headers_for(&worker, lease);
    let edited = inbound.for_sglang.edit(&worker, &mut headers, &inbound.body);
    if let Some(tag) = lease.tag.and_then(|tag| tag.to_string().try_into().ok()) {
        headers.to_mut().insert(SESSION_ID, tag);
    }
    let call = inbound.call(&worker, &headers, edited.as_ref().unwrap_or(&inbound.body));
    let with_parameters = || handover.as_mut()?.take_body(&inbound.body);
    tokio::select! {
        biased;
        sent = client.send_with(call, with_parameters) => sent.map_err(error_of),
        silent = poll_fn(|context| lease.poll_timeout(context)) => Err(silent),
    }
}
