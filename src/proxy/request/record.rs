//! What is known of a request. Times are on the proxy's clock.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::attempt::Attempt;
use super::prefill::Prefill;
use super::refusal::Refusal;
use super::trace::Traced;
use crate::dispatch::AttemptOutcome;
use crate::routing::{ConversationId, RequestId, WaitReason, Waited};
use crate::wire::Api;

/// How far a request has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Stage {
    Upload,
    /// It waits under the limit on requests in flight.
    Queue,
    /// It waits for anything else.
    Hold,
    /// A worker has it, and has sent no token.
    Worker,
    Stream,
}

impl Stage {
    pub fn of_wait(reason: WaitReason) -> Self {
        if reason == WaitReason::Slot { Self::Queue } else { Self::Hold }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum RequestOutcome {
    Ok,
    ClientError,
    WorkerError,
    Unreachable,
    Timeout,
    /// The client left first.
    Abandoned,
    /// The router answered with an error of its own.
    Refused,
}

impl RequestOutcome {
    pub fn is_workers_failure(self) -> bool {
        matches!(self, Self::WorkerError | Self::Unreachable | Self::Timeout)
    }
}

impl From<AttemptOutcome> for RequestOutcome {
    fn from(outcome: AttemptOutcome) -> Self {
        match outcome {
            AttemptOutcome::Ok => Self::Ok,
            AttemptOutcome::ClientError => Self::ClientError,
            AttemptOutcome::WorkerError | AttemptOutcome::TransferFailed => Self::WorkerError,
            AttemptOutcome::Unreachable => Self::Unreachable,
            AttemptOutcome::Timeout => Self::Timeout,
            AttemptOutcome::Cancelled => Self::Abandoned,
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct RequestRecord {
    pub id: String,
    pub route: Cow<'static, str>,
    pub api: Api,
    pub arrived: Duration,
    pub tenant: Option<Arc<str>>,
    /// If its spans are exported.
    pub traced: Option<Box<Traced>>,

    // Known once its body has been read.
    pub model: Option<String>,
    /// Its conversation, as soon as the dispatcher has said which that is.
    pub conversation: Option<ConversationId>,
    pub priority: Option<i32>,
    pub streamed: bool,
    pub estimated_tokens: Option<u32>,
    /// Its prompts times its choices.
    pub sequences: u32,
    /// Kept only if a consumer has asked for it.
    pub body: Option<Bytes>,

    pub stage: Stage,
    /// While it waits: its name in the dispatcher, since when, and what for at first.
    pub wait: Option<(RequestId, Duration, WaitReason)>,
    pub waited: Waited,
    pub attempts: SmallVec<[Attempt; 1]>,
    /// The attempt whose reply, or failure, the client gets.
    pub answered_by: Option<usize>,
    /// Of its last attempt, if that is known to have got through its prompt.
    pub prefill: Option<Prefill>,

    pub refusal: Option<Refusal>,
    pub status: Option<u16>,
    pub ended: Option<(Duration, RequestOutcome)>,
}

impl RequestRecord {
    pub(super) fn new(id: String, route: Cow<'static, str>, api: Api, arrived: Duration) -> Self {
        Self {
            id,
            route,
            api,
            arrived,
            tenant: None,
            traced: None,
            model: None,
            conversation: None,
            priority: None,
            streamed: false,
            estimated_tokens: None,
            sequences: 1,
            body: None,
            stage: Stage::Upload,
            wait: None,
            waited: Waited::default(),
            attempts: SmallVec::new(),
            answered_by: None,
            prefill: None,
            refusal: None,
            status: None,
            ended: None,
        }
    }

    /// The attempt that the client heard from, or else the one that it was waiting for.
    pub fn deciding_attempt(&self) -> Option<&Attempt> {
        self.answered_by.map_or(self.attempts.last(), |index| self.attempts.get(index))
    }

    /// Why the router refused it, or how far it had got when its client left.
    pub fn cause(&self) -> Option<&'static str> {
        match (&self.refusal, self.ended) {
            (Some(refusal), _) => Some(refusal.cause()),
            (_, Some((_, RequestOutcome::Abandoned))) => Some(self.stage.into()),
            _ => None,
        }
    }

    /// Whether its latest attempt can no longer be replaced by another.
    pub fn is_committed(&self) -> bool {
        self.answered_by.is_some()
    }
}
