//! One try at one worker, up to the point where its reply would go to the client.

use std::borrow::Cow;
use std::future::poll_fn;

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{Response, request, response};

use super::headers;
use super::limiter::BufferedBytes;
use super::sglang::ForSglang;
use super::worker_reply::WorkerReply;
use crate::dispatch::AttemptError;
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
    client: &Client,
    inbound: &Inbound,
    lease: &mut Lease,
) -> Option<(response::Parts, WorkerReply)> {
    let sent = send(client, inbound, lease).await;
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
) -> Result<Response<ReplyBody>, AttemptError> {
    let worker = lease.worker.clone();
    let mut headers = Cow::Borrowed(&inbound.head.headers);
    if let Some(rank) = worker.spec.rank {
        headers.to_mut().insert(headers::DATA_PARALLEL_RANK, rank.into());
    }
    let edited = inbound.for_sglang.edit(&worker, &mut headers, &inbound.body);
    if let Some(tag) = lease.tag.and_then(|tag| tag.to_string().try_into().ok()) {
        headers.to_mut().insert(SESSION_ID, tag);
    }
    let record = lease.record();
    if let Some(traced) = &record.traced {
        headers::continue_trace(headers.to_mut(), traced.attempt(record.attempts.len()));
    }
    let call = Call {
        address: &worker.spec.address,
        method: &inbound.head.method,
        path: inbound.head.uri.path_and_query().unwrap_or(&ROOT),
        headers: &headers,
        body: edited.as_ref().unwrap_or(&inbound.body),
    };
    tokio::select! {
        biased;
        sent = client.send(call) => sent.map_err(|error| match error {
            SendError::Refused => AttemptError::NotListening,
            SendError::Connect(_) => AttemptError::Unreachable(error.to_string()),
            SendError::OutOfFiles => AttemptError::OutOfFiles(error.to_string()),
            SendError::Broken(cause) => AttemptError::Broken(cause),
        }),
        silent = poll_fn(|context| lease.poll_timeout(context)) => Err(silent),
    }
}
