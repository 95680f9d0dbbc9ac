//! What the dispatcher tells its driver about a request, and what it is told in return.

use std::time::Duration;

use super::AttemptError;
use crate::routing::{ConversationId, Reuse, SessionId, WaitReason, Waited, WorkerId};

/// The answer to a request that wants a worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// Send it now, and say how that ends.
    Send(Dispatch),
    /// [`Dispatcher::poll`](super::Dispatcher::poll) will answer later.
    Wait,
    /// It has ended, after waiting this long.
    Denied(Denial, Waited),
}

/// A decision that has been booked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dispatch {
    /// Where to send the request.
    pub worker: WorkerId,
    /// The policy's word for why.
    pub decision: &'static str,
    /// Prompt tokens that the worker is thought to have cached.
    pub predicted_hit: u32,
    /// The session, named or inferred.
    pub session: SessionId,
    /// The line of prompts that it continues, of which a named session may have several.
    pub conversation: ConversationId,
    /// Before this attempt and any earlier one.
    pub waited: Waited,
    /// The conversation's last request went to another worker.
    pub moved: bool,
    /// With the reply's usage, this says why the prompt missed the cache.
    pub reuse: Reuse,
    /// If it is split, it goes there first, until [`prefill_ended`](super::Dispatcher::prefill_ended).
    pub prefill: Option<RemotePrefill>,
}

/// The first leg of a split request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct RemotePrefill {
    /// The prefill worker.
    pub worker: WorkerId,
    /// Prompt tokens that it is thought to have cached.
    pub predicted_hit: u32,
    /// With its reply's usage, this says why the prompt missed its cache.
    pub reuse: Reuse,
}

/// Why a request gets no worker. Each message names the flag that sets its limit.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, thiserror::Error, strum::IntoStaticStr, strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each one's message says what it is")]
pub enum Denial {
    #[error("no worker serves its model")]
    UnknownModel,
    #[error("no worker that could serve this request is available")]
    NoWorker,
    #[error(
        "{0} requests are in flight (--max-concurrent-requests) and {1} are queued (--queue-size), which are the limits"
    )]
    QueueFull(usize, usize),
    #[error(
        "it was queued for the limit of {0:?} (--queue-timeout-secs, --max-concurrent-requests)"
    )]
    QueueTimeout(Duration),
    #[error("it would have to wait, and {0} requests are held already (--max-held-requests)")]
    HoldFull(usize),
    #[error(
        "two workers have just died or hung up while running this request, so no other is given it"
    )]
    KillsWorkers,
    #[error("the router is shutting down")]
    ShuttingDown,
}

impl Denial {
    /// The status and the type of error that a client gets.
    pub(crate) fn status(self) -> (u16, &'static str) {
        match self {
            Self::UnknownModel => (404, "not_found_error"),
            Self::QueueFull(..) | Self::QueueTimeout(_) | Self::HoldFull(_) => {
                (429, "rate_limit_error")
            }
            Self::KillsWorkers => (502, "api_error"),
            Self::NoWorker | Self::ShuttingDown => (503, "overloaded_error"),
        }
    }
}

/// How an attempt ended.
#[derive(Debug, Clone, PartialEq)]
pub enum AttemptEnd {
    /// The whole reply came.
    Completed,
    /// The client went away.
    Cancelled,
    /// It failed while another attempt could still take its place.
    Failed(AttemptError),
    /// It failed after the client had been sent part of its reply.
    BrokeOff(AttemptError),
}

/// What follows the end of an attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next {
    /// The request has ended, and whatever the worker said is its answer.
    Done,
    /// The request goes on, as if it had just arrived and been given this answer.
    Retry(Answer),
    /// The request has ended, since it has had all the attempts that it may.
    GiveUp,
}

/// A request that is waiting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Waiting {
    /// The line of prompts that it continues.
    pub conversation: ConversationId,
    /// What it waits for now.
    pub reason: WaitReason,
    /// Until now.
    pub waited: Waited,
}
