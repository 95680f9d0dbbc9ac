//! One try at one worker.

use std::sync::Arc;
use std::time::Duration;

use crate::proxy::fleet::{AttemptOutcome, Worker};
use crate::proxy::settings::Timeout;
use crate::routing::{Dispatch, Usage};
use crate::wire::Placement;

#[derive(Debug, Clone)]
pub(crate) struct Attempt {
    pub worker: Arc<Worker>,
    pub dispatch: Dispatch,
    pub dispatched: Duration,
    pub first_and_last_token: Option<(Duration, Duration)>,
    /// `None` while it runs.
    pub ended: Option<(Duration, AttemptOutcome)>,
    pub error: Option<AttemptError>,
    pub usage: Usage,
}

impl Attempt {
    pub fn outcome(&self) -> Option<AttemptOutcome> {
        self.ended.map(|(_, outcome)| outcome)
    }

    pub fn first_token(&self) -> Option<Duration> {
        self.first_and_last_token.map(|(first, _)| first)
    }

    pub fn placement(&self) -> Placement {
        let Dispatch { decision, held_for, .. } = self.dispatch;
        Placement {
            worker: Some(self.worker.index),
            decision: Some(decision.into()),
            held: held_for,
        }
    }
}

/// None holds a worker's own words, which may quote the prompt.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum AttemptError {
    /// Whatever ran there has lost its state.
    #[error("connection refused")]
    NotListening,
    #[error("{0}")]
    Unreachable(String),
    /// The router's own lack, which says nothing of the worker.
    #[error("{0}")]
    OutOfFiles(String),
    #[error("the connection broke: {0}")]
    Broken(String),
    #[error("it sent nothing for {:?} ({})", .0.limit, .0.flag)]
    Silent(Timeout),
    #[error("status {code}")]
    Status { code: u16, retry_after: Option<Duration> },
    #[error("its stream had an error event with code {code}")]
    ErrorEvent { code: u16 },
}

impl AttemptError {
    /// The code that the worker answered with, if it answered.
    pub fn code(&self) -> Option<u16> {
        match *self {
            Self::Status { code, .. } | Self::ErrorEvent { code } => Some(code),
            _ => None,
        }
    }

    pub fn outcome(&self) -> AttemptOutcome {
        match self {
            Self::NotListening | Self::Unreachable(_) | Self::OutOfFiles(_) => {
                AttemptOutcome::Unreachable
            }
            Self::Silent(_) => AttemptOutcome::Timeout,
            _ if self.code().is_some_and(|code| code / 100 == 4 && code != 429) => {
                AttemptOutcome::ClientError
            }
            _ => AttemptOutcome::WorkerError,
        }
    }

    /// Whether another worker might not repeat it.
    pub fn is_retryable(&self) -> bool {
        self.code().is_none_or(|code| matches!(code, 408 | 429 | 500 | 502..=504))
    }
}
