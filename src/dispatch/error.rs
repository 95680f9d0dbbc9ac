//! Why an attempt failed, whose fault that may be, and whether another is worth making.

use std::time::Duration;

use super::Timeout;

/// Why an attempt failed. None holds a worker's own words, which may quote the prompt.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each one's message says what it is")]
pub enum AttemptError {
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
    #[error("its engine has died")]
    EngineDied,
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
    #[error("its queue is full")]
    Full,
    #[error("status {code}: the prompt is too long for it")]
    TooLong { code: u16 },
    #[error("status {code}: it has no such route")]
    NoRoute { code: u16 },
    #[error("its reply has no kv_transfer_params: start it with vLLM's NixlConnector")]
    NoConnector,
    /// Either worker may be the cause. If the connection `broke`, the decode worker may have died.
    #[error("the prompt's KV was not handed over")]
    Transfer { broke: bool },
}

/// What an error says of its worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Blame {
    Nobody,
    /// It counts as a missed probe.
    Absent,
    /// The worker is well, but takes no request for now.
    Busy,
    /// If another worker serves the request, this one is no use for its route.
    LacksRoute,
    /// It is the worker's fault if the worker is as silent to everyone.
    Silence,
    /// If another worker serves the request, this one is to be left alone, for the time given.
    RateLimit(Option<Duration>),
    /// It is the worker's fault if another serves the request.
    Open,
}

/// On what terms a request is tried again after an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Retry {
    /// The worker did no work on it, so the attempt doesn't count.
    Free,
    /// The request may have killed or hung the worker, which is allowed to happen only twice.
    /// Otherwise it has only been moved, so it doesn't draw on the budget.
    Risky,
    /// The worker is alive and in trouble, and retries could swamp the others.
    Budgeted,
    /// It counts only towards the request's own limit.
    Plain,
    /// It looks like the client's error, and is suspect only if the worker gives many such.
    IfOutlier,
    Never,
}

/// How an attempt ended, in the words of the metrics.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum AttemptOutcome {
    Ok,
    ClientError,
    WorkerError,
    Unreachable,
    Timeout,
    TransferFailed,
    Cancelled,
}

impl AttemptError {
    fn traits(&self) -> (Blame, Retry, AttemptOutcome) {
        use AttemptOutcome::{ClientError, Timeout, TransferFailed, Unreachable, WorkerError};
        match *self {
            Self::NotListening | Self::Unreachable(_) => (Blame::Absent, Retry::Free, Unreachable),
            Self::OutOfFiles(_) => (Blame::Nobody, Retry::Free, Unreachable),
            Self::Paused | Self::Full => (Blame::Busy, Retry::Free, WorkerError),
            Self::NoRoute { .. } => (Blame::LacksRoute, Retry::Free, ClientError),
            Self::TooLong { .. } => (Blame::Nobody, Retry::Plain, ClientError),
            Self::Broken(_) | Self::EngineDied => (Blame::Open, Retry::Risky, WorkerError),
            Self::Silent(_) => (Blame::Silence, Retry::Risky, Timeout),
            Self::Aborted { keeps_output: true } => (Blame::Open, Retry::Never, WorkerError),
            Self::Transfer { broke: true } => (Blame::Nobody, Retry::Risky, TransferFailed),
            Self::Transfer { broke: false } => (Blame::Nobody, Retry::Free, TransferFailed),
            Self::Aborted { .. } | Self::Empty | Self::NoConnector => {
                (Blame::Open, Retry::Plain, WorkerError)
            }
            Self::Status { code, .. } | Self::InReply { code } => {
                let outcome =
                    if code / 100 == 4 && code != 429 { ClientError } else { WorkerError };
                let rest =
                    if let Self::Status { retry_after, .. } = *self { retry_after } else { None };
                match code {
                    429 => (Blame::RateLimit(rest), Retry::Budgeted, outcome),
                    408 | 500 | 502..=504 if rest.is_some() => {
                        (Blame::RateLimit(rest), Retry::Budgeted, outcome)
                    }
                    408 | 500 | 502..=504 => (Blame::Open, Retry::Budgeted, outcome),
                    _ => (Blame::Open, Retry::IfOutlier, outcome),
                }
            }
        }
    }

    /// What it means from a decode worker that was to pull a prompt's KV, and has sent no token. vLLM
    /// reports a prefill worker's death as an error of its own, or cuts the stream off.
    pub(crate) fn of_decode_leg(self) -> Self {
        match self {
            Self::Status { code: 500, .. } | Self::InReply { code: 500 } | Self::Empty => {
                Self::Transfer { broke: false }
            }
            Self::Broken(_) => Self::Transfer { broke: true },
            other => other,
        }
    }

    /// What it means from a prefill worker, whose request was not quite the client's.
    pub(super) fn of_prefill_leg(self) -> Self {
        let is_refused = matches!(self, Self::Status { code: 400 | 422, .. });
        if is_refused { Self::Transfer { broke: false } } else { self }
    }

    pub(super) fn is_of_a_transfer(&self) -> bool {
        matches!(self, Self::Transfer { .. })
    }

    pub(super) fn blame(&self) -> Blame {
        self.traits().0
    }

    pub(super) fn retry(&self) -> Retry {
        self.traits().1
    }

    pub(crate) fn outcome(&self) -> AttemptOutcome {
        self.traits().2
    }

    /// The status and the type of error that a client gets, if the worker gave none to pass on.
    pub(crate) fn status(&self) -> (u16, &'static str) {
        match self {
            Self::Silent(_) => (504, "timeout_error"),
            _ if self.retry() == Retry::Free => (503, "overloaded_error"),
            _ => (502, "api_error"),
        }
    }
}
