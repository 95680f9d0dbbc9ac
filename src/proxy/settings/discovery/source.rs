//! What a source of workers must do.

use std::fmt;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, pending};
use tower::BoxError;

use crate::proxy::settings::worker_spec::WorkerSpec;

/// What a look-up found.
pub(crate) struct Found {
    pub workers: Vec<WorkerSpec>,
    /// Ends when the source tells of a change to them, or with the reason why it no longer can.
    pub change: BoxFuture<'static, Result<(), BoxError>>,
}

impl From<Vec<WorkerSpec>> for Found {
    /// For a source that tells of no changes.
    fn from(workers: Vec<WorkerSpec>) -> Self {
        Self { workers, change: pending().boxed() }
    }
}

/// `Display` names it in logs and metrics, and `Debug` has all its settings.
pub(crate) trait Source: fmt::Display + fmt::Debug + Send + Sync {
    /// Gives the whole list, and may block. `ranks` is the number of workers behind each server.
    fn look_up(&self, ranks: u32) -> Result<Found, BoxError>;
}

impl PartialEq for dyn Source {
    fn eq(&self, other: &Self) -> bool {
        format!("{self:?}") == format!("{other:?}")
    }
}
