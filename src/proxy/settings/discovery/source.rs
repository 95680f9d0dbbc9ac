//! What a source of workers must do.

use std::fmt;

use crate::proxy::settings::worker_spec::WorkerSpec;

/// `Display` names it in logs and metrics, and `Debug` has all its settings.
pub(crate) trait Source: fmt::Display + fmt::Debug + Send + Sync {
    /// Gives the whole list, and may block. `ranks` is the number of workers behind each server.
    fn look_up(&self, ranks: u32) -> Result<Vec<WorkerSpec>, String>;
}

impl PartialEq for dyn Source {
    fn eq(&self, other: &Self) -> bool {
        format!("{self:?}") == format!("{other:?}")
    }
}
