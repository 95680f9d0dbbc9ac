//! The prefill leg of a split request, and the parameters that it leaves for the decode leg.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{HeaderMap, Method};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::headers;
use super::inbound::{Inbound, error_of};
use super::state::Frontend;
use crate::dispatch::{AttemptError, KV_LEASE};
use crate::proxy::fleet::Upstream;
use crate::proxy::picker::{Lease, as_told};
use crate::routing::Usage;
use crate::transport::{Call, FetchError, SendError, root_cause};
use crate::wire::{ReplyWatcher, TransferParameters, fault_in, prefill_body};

/// Older parameters are never sent. vLLM would answer from blocks that it has reused, and cache that.
const FRESH_FOR: Duration = Duration::from_secs(KV_LEASE.as_secs() / 3);
/// The ids of a million tokens' blocks take half a megabyte, and a reply may repeat its request.
const MOST_REPLY_BYTES: usize = 16 << 20;
static COMPLETIONS: PathAndQuery = PathAndQuery::from_static("/v1/completions");

/// A prompt's blocks on a prefill worker. Dropping it unused has them freed.
pub(super) struct Handover {
    parameters: Option<TransferParameters>,
    fresh_until: Instant,
    frontend: Arc<Frontend>,
    decode_worker: Arc<Upstream>,
    headers: HeaderMap,
}

impl Handover {
    /// The body of the decode leg. It is given once, and not at all if it is too late.
    pub fn take_body(&mut self, plain: &[u8]) -> Option<Bytes> {
        self.take_fresh()?.decode_body(plain).map(Bytes::from)
    }

    fn take_fresh(&mut self) -> Option<TransferParameters> {
        self.parameters.take().filter(|_| Instant::now() < self.fresh_until)
    }
}

impl Drop for Handover {
    fn drop(&mut self) {
        if let Some(parameters) = self.take_fresh()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let headers = std::mem::take(&mut self.headers);
            let body = parameters.release_body().into();
            let worker = self.decode_worker.clone();
            let releasing = release(self.frontend.clone(), worker, headers, body);
            runtime.spawn(tokio::time::timeout_at(self.fresh_until, releasing));
        }
    }
}

/// Only a decode worker can tell a prefill worker to free blocks. If the request's own can't be
/// reached, another does as well.
async fn release(frontend: Arc<Frontend>, own: Arc<Upstream>, headers: HeaderMap, body: Bytes) {
    let send = async |worker: &Upstream| {
        let call = Call {
            address: &worker.spec.address,
            method: &Method::POST,
            path: &COMPLETIONS,
            headers: &headers,
            body: &body,
        };
        frontend.client.read_whole(call, FRESH_FOR).await
    };
    if let Err(FetchError::Send(SendError::Refused | SendError::Connect(_))) = send(&own).await
        && let Some(other) = frontend.fleet.registry.serving_peer_of(&own)
    {
        let _ = send(&other).await;
    }
}

/// `None` if the decode worker is to compute the prompt after all. The lease is told which.
pub(super) async fn prefill(
    frontend: &Arc<Frontend>,
    inbound: &Inbound,
    lease: &mut Lease,
    worker: Arc<Upstream>,
) -> Option<Box<Handover>> {
    let api = lease.record().api;
    let Some(body) = prefill_body(api, &inbound.body).map(Bytes::from) else {
        lease.end_prefill(Err(AttemptError::Transfer { broke: false }));
        return None;
    };
    let headers = inbound.headers_for(&worker, lease);
    // The worker's lease began after we last found no reply, which is long ago if we have stood
    // still. One look after that may not yet see what has come, so the one before it counts.
    let looks = Mutex::new([Instant::now(); 2]);
    let exchange = async {
        let sent = frontend.client.send(inbound.call(&worker, &headers, &body)).await;
        let fresh_until = looks.lock()[0] + FRESH_FOR;
        let (head, body) = sent.map_err(error_of)?.into_parts();
        let reply = Limited::new(body, MOST_REPLY_BYTES + inbound.body.len()).collect().await;
        let reply = reply.map_err(|error| AttemptError::Broken(root_cause(&*error)))?.to_bytes();
        if !head.status.is_success() {
            let retry_after = headers::retry_after(&head.headers);
            let error = AttemptError::Status { code: head.status.as_u16(), retry_after };
            return Err(as_told(error, &fault_in(&reply)));
        }
        let (parameters, usage) = read_reply(ReplyWatcher::plain(api), &reply)?;
        let is_fresh = Instant::now() < fresh_until;
        let stale = AttemptError::Transfer { broke: false };
        is_fresh.then_some((parameters, usage, fresh_until)).ok_or(stale)
    };
    let silence = poll_fn(|context| {
        let mut looks = looks.lock();
        *looks = [looks[1], Instant::now()];
        lease.poll_timeout(context)
    });
    let outcome = tokio::select! {
        biased;
        outcome = exchange => outcome,
        silent = silence => Err(silent),
    };
    lease.end_prefill(outcome.as_ref().map(|&(_, usage, _)| usage).map_err(Clone::clone));
    let (parameters, _, fresh_until) = outcome.ok()?;
    Some(Box::new(Handover {
        parameters: Some(parameters),
        fresh_until,
        frontend: frontend.clone(),
        decode_worker: lease.worker.clone(),
        headers: inbound.head.headers.clone(),
    }))
}

fn read_reply(
    mut watcher: ReplyWatcher,
    reply: &[u8],
) -> Result<(TransferParameters, Usage), AttemptError> {
    watcher.feed(reply);
    watcher.finish();
    let progress = watcher.progress();
    if let Some(fault) = &progress.fault {
        return Err(as_told(AttemptError::InReply { code: fault.code.unwrap_or(500) }, fault));
    }
    if progress.aborted {
        return Err(AttemptError::Aborted { keeps_output: false });
    }
    Ok((TransferParameters::in_reply(reply).ok_or(AttemptError::NoConnector)?, progress.usage))
}
