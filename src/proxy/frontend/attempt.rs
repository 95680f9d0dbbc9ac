//! One try at one worker, up to the point where its reply would go to the client.

use std::borrow::Cow;
use std::future::poll_fn;
use std::sync::Arc;

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{HeaderMap, Response, request, response};

use super::headers;
use super::limiter::BufferedBytes;
use super::sglang::ForSglang;
use super::split::{self, Handover};
use super::state::Frontend;
use super::worker_reply::WorkerReply;
use crate::dispatch::AttemptError;
use crate::proxy::fleet::Upstream;
use crate::proxy::picker::Lease;
use crate::routing::Usage;
use crate::transport::{Call, Client, ReplyBody, SendError};
use crate::wire::header::SESSION_ID;

static ROOT: PathAndQuery = PathAndQuery::from_static("/");

/// A client's request, ready to go to any worker.
pub(super) struct Inbound {
    pub head: request::Parts,
    pub body: Bytes,
    /// Its client is sent headers and keep-alives when the retry window ends.
    pub is_kept_alive: bool,
    /// What a keep-alive is to its client.
    pub filler: &'static [u8],
    pub is_known_route: bool,
    pub for_sglang: ForSglang,
    pub _buffered: BufferedBytes,
}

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

/// Those that a worker of this attempt is sent.
pub(super) fn headers_for<'a>(
    worker: &Upstream,
    inbound: &'a Inbound,
    lease: &mut Lease,
) -> Cow<'a, HeaderMap> {
    let mut headers = Cow::Borrowed(&inbound.head.headers);
    if let Some(rank) = worker.spec.rank {
        headers.to_mut().insert(headers::DATA_PARALLEL_RANK, rank.into());
    }
    let record = lease.record();
    if let Some(traced) = &record.traced {
        headers::continue_trace(headers.to_mut(), traced.attempt(record.attempts.len()));
    }
    headers
}

pub(super) fn call<'a>(
    worker: &'a Upstream,
    inbound: &'a Inbound,
    headers: &'a HeaderMap,
    body: &'a Bytes,
) -> Call<'a> {
    let path = inbound.head.uri.path_and_query().unwrap_or(&ROOT);
    Call { address: &worker.spec.address, method: &inbound.head.method, path, headers, body }
}

pub(super) fn error_of(error: SendError) -> AttemptError {
    match error {
        SendError::Refused => AttemptError::NotListening,
        SendError::Connect(_) => AttemptError::Unreachable(error.to_string()),
        SendError::OutOfFiles => AttemptError::OutOfFiles(error.to_string()),
        SendError::Broken(cause) => AttemptError::Broken(cause),
    }
}

async fn send(
    client: &Client,
    inbound: &Inbound,
    lease: &mut Lease,
    mut handover: Option<Box<Handover>>,
) -> Result<Response<ReplyBody>, AttemptError> {
    let worker = lease.worker.clone();
    let mut headers = headers_for(&worker, inbound, lease);
    let edited = inbound.for_sglang.edit(&worker, &mut headers, &inbound.body);
    if let Some(tag) = lease.tag.and_then(|tag| tag.to_string().try_into().ok()) {
        headers.to_mut().insert(SESSION_ID, tag);
    }
    let call = call(&worker, inbound, &headers, edited.as_ref().unwrap_or(&inbound.body));
    let with_parameters = || handover.as_mut()?.take_body(&inbound.body);
    tokio::select! {
        biased;
        sent = client.send_with(call, with_parameters) => sent.map_err(error_of),
        silent = poll_fn(|context| lease.poll_timeout(context)) => Err(silent),
    }
}
