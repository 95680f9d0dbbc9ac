//! The places that list workers.

mod dns;
mod file;
mod pods;
mod source;
mod watch;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::dns::DnsName;
pub(crate) use self::file::WorkerFile;
pub(crate) use self::pods::{ApiServer, Pods};
pub(crate) use self::source::{Found, Source};
use crate::dispatch::DispatchSettings;

#[derive(Debug, Clone)]
pub(crate) struct Discovery {
    pub sources: Vec<Arc<dyn Source>>,
    pub interval: Duration,
    /// How long a worker that joins a running router takes to get its full share.
    pub slow_start: Duration,
}

impl Discovery {
    pub const DEFAULT: Self = Self {
        sources: Vec::new(),
        interval: Duration::from_secs(5),
        slow_start: DispatchSettings::SLOW_START,
    };
}
