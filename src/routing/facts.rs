//! What can happen in a fleet, in terms that mean the same in every router.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Class, Leg, Role};
use crate::prefix::Usage;
use crate::prefix::{Prefix, hash_bytes, hash_pair};

/// A worker's identity, which follows from its address and not from its place in a list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkerId(pub u64);

impl WorkerId {
    /// The id that every router gives the worker at this address.
    pub fn of_address(address: &str) -> Self {
        Self(hash_bytes(0, address.as_bytes()))
    }
}

/// The workers that serve one model. They share what is learned of them.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct PoolId(pub u64);

/// A request, through all its attempts. The driver keeps these unique among live requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

/// The name that a client gave its session, as a hash, so that no table holds what a client wrote.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SessionId(pub u64);

impl SessionId {
    /// The id of the session that a client calls `name`.
    pub fn named(name: &[u8]) -> Self {
        Self(hash_bytes(0, name))
    }

    /// A number from 0 to 1 that every router finds the same for this session and worker.
    pub fn draw_for(self, worker: WorkerId) -> f64 {
        hash_pair(self.0, worker.0) as f64 / u64::MAX as f64
    }
}

/// A line of growing prompts. A session may have several, and a conversation needs no session.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConversationId(pub u64);

/// All that routing knows of a request, which is also all that other replicas are told.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub prefix: Arc<Prefix>,
    pub session: Option<SessionId>,
    pub class: Class,
    /// Its first token will be seen, and marks the end of its prefill.
    pub shows_first_token: bool,
    /// The sequences that it decodes side by side.
    pub sequences: u32,
    pub leg: Leg,
}

impl Shape {
    /// A conversation with no name is a session of its own.
    pub fn session_in(&self, conversation: ConversationId) -> SessionId {
        self.session.unwrap_or(SessionId(conversation.0))
    }
}

/// How a dispatched request ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Outcome {
    /// The whole reply was delivered.
    Completed,
    /// The client went away.
    Cancelled,
    /// The worker refused it, failed or could not be reached.
    Failed,
}

/// What an engine has said about its own cache, in the router's blocks.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct CacheReport(pub Vec<BlockChange>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum BlockChange {
    Stored(u64),
    Removed(u64),
    /// The model is a hybrid with pages this long, so a hit can end only at a checkpoint.
    Hybrid {
        page_tokens: u32,
    },
    CheckpointStored(u64),
    CheckpointRemoved(u64),
    /// Reports may have been missed, so only the estimate holds.
    Unconfirmed,
}

/// Something that happened. One about an unknown request or worker is ignored.
///
/// Replicas tell one another of requests and sessions, and each finds out about workers for itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Fact {
    /// A request was sent by another router.
    Dispatched { request: RequestId, worker: WorkerId, shape: Shape },
    /// A split request's prefill leg has ended well, and its decode worker is pulling the KV.
    HandedOver { request: RequestId },
    /// A request's prefill is over.
    FirstToken { request: RequestId },
    /// A request no longer occupies its worker.
    Ended { request: RequestId, outcome: Outcome, usage: Usage },
    /// A named session will send no more, so its room is free.
    SessionEnded { session: SessionId },
    /// A session is a sub-agent's, and ends with its parent.
    SubAgentSeen { session: SessionId, parent: SessionId },
    /// A worker joined, or said something new of itself.
    #[serde(skip)]
    WorkerDescribed {
        worker: WorkerId,
        pool: PoolId,
        role: Role,
        kv_tokens: u32,
        offload_tokens: u32,
    },
    /// A worker joined a fleet that was running, and its share of the load is to grow over a time.
    #[serde(skip)]
    SlowStart { worker: WorkerId, over: Duration },
    /// A worker's engine counted the requests that it has running and waiting, whoever sent them.
    #[serde(skip)]
    LoadReported { worker: WorkerId, requests: u32 },
    /// A worker lost its cache, as it does on a restart.
    #[serde(skip)]
    CacheCleared { worker: WorkerId },
    /// A worker's engine stored or evicted blocks.
    #[serde(skip)]
    CacheReported { worker: WorkerId, report: CacheReport },
    /// A worker left, and the requests booked on it are forgotten.
    #[serde(skip)]
    WorkerRemoved { worker: WorkerId },
}
