//! One try at one worker.

use std::sync::Arc;
use std::time::Duration;

use crate::proxy::fleet::{AttemptOutcome, Worker};
use crate::proxy::settings::Timeout;
use crate::routing::{Dispatch, Usage};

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
    /// The output of its longest sequence.
    pub decode_steps: Option<u32>,
}

impl Attempt {
    pub fn outcome(&self) -> Option<AttemptOutcome> {
        self.ended.map(|(_, outcome)| outcome)
    }

    pub fn first_token(&self) -> Option<Duration> {
        self.first_and_last_token.map(|(first, _)| first)
    }

    /// Whether its worker has been seen paused since it was sent.
    pub fn met_a_pause(&self) -> bool {
        let state = self.worker.state.lock();
        state.health().is_paused() || state.health().last_seen_paused() > Some(self.dispatched)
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
    #[error("its reply held an error with code {code}")]
    InReply { code: u16 },
    #[error("its reply was empty")]
    Empty,
    #[error("it aborted the request")]
    Aborted { keeps_output: bool },
    #[error("it is paused or asleep")]
    Paused,
    /// Another worker has a longer context.
    #[error("the prompt is too long for it")]
    TooLong { code: u16 },
}

impl AttemptError {
    /// The code that the worker answered with, if it answered.
    pub fn code(&self) -> Option<u16> {
        match *self {
            Self::Status { code, .. } | Self::InReply { code } | Self::TooLong { code } => {
                Some(code)
            }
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

    /// Whether it is of a kind that another worker might not repeat.
    pub fn is_retryable(&self) -> bool {
        match *self {
            Self::TooLong { .. } => true,
            Self::Aborted { keeps_output } => !keeps_output,
            _ => self.code().is_none_or(|code| matches!(code, 408 | 429 | 500 | 502..=504)),
        }
    }
}
