//! What can happen in a fleet, in terms that mean the same in every router.

use std::sync::Arc;
use std::time::Duration;

use super::Class;
use crate::prefix::{Prefix, hash_bytes};
use crate::usage::Usage;

/// A worker's identity, which follows from its address and not from its place in a list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u64);

impl WorkerId {
    /// The id that every router gives the worker at this address.
    pub fn of_address(address: &str) -> Self {
        Self(hash_bytes(0, address.as_bytes()))
    }
}

/// The workers that serve one model. They share a queue of held requests, and what is learned.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolId(pub u64);

/// One attempt at a request. The driver keeps these unique among live requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// A conversation's identity: a hash, so that no table holds what a client wrote.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

impl SessionId {
    /// The id of the session that a client calls `name`.
    pub fn named(name: &[u8]) -> Self {
        Self(hash_bytes(0, name))
    }
}

/// Whether a worker should be given new requests. It never affects those in flight.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Standing {
    /// Takes requests.
    Serving,
    /// Thought to be failing: used only by a request that has no serving worker to go to.
    Suspect,
    /// Takes no new requests.
    Draining,
}

/// How a dispatched request ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The whole reply was delivered.
    Completed,
    /// The client went away.
    Cancelled,
    /// The worker refused it, failed or could not be reached.
    Failed,
}

/// What an engine has said about its own cache. It names the router's blocks, which are private.
#[derive(Debug, Clone)]
pub struct CacheReport(pub(crate) Vec<BlockChange>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum BlockChange {
    Stored(u64),
    Removed(u64),
    /// Reports may have been missed, so only the estimate holds.
    Unconfirmed,
}

/// Something that happened. One about an unknown request or worker is ignored.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields' names and types say what they are")]
pub enum Fact {
    /// A request was sent without asking the [`Router`](super::Router), which books its own choices.
    Dispatched {
        request: RequestId,
        worker: WorkerId,
        prefix: Arc<Prefix>,
        session: Option<SessionId>,
        streamed: bool,
    },
    /// A request that was sent so has another class than the default.
    Classified { request: RequestId, class: Class },
    /// A request's prefill is over.
    FirstToken { request: RequestId },
    /// A request no longer occupies its worker.
    Ended { request: RequestId, outcome: Outcome, usage: Usage },
    /// A named session will send no more, so its room is free.
    SessionEnded { session: SessionId },
    /// A worker joined or, if it was known, reported the size of its KV pool.
    WorkerAdded { worker: WorkerId, kv_tokens: u32 },
    /// A worker reported the size of its CPU tier, from which it loads what its pool has evicted.
    WorkerOffload { worker: WorkerId, tokens: u32 },
    /// A worker was found to serve a model. Until then it is in the default pool.
    WorkerPool { worker: WorkerId, pool: PoolId },
    /// A worker was drained, taken out or let back in.
    WorkerStanding { worker: WorkerId, standing: Standing },
    /// A worker joined a fleet that was running, and its share of the load is to grow over a time.
    WorkerEasing { worker: WorkerId, over: Duration },
    /// A worker's engine counted the requests that it has running and waiting, whoever sent them.
    LoadReported { worker: WorkerId, requests: u32 },
    /// A worker lost its cache, as it does on a restart.
    CacheCleared { worker: WorkerId },
    /// A worker's engine stored or evicted blocks.
    #[doc(hidden)]
    #[non_exhaustive]
    CacheReported { worker: WorkerId, report: CacheReport },
    /// A worker left, and the requests booked on it are forgotten.
    WorkerRemoved { worker: WorkerId },
}
