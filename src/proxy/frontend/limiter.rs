//! The requests that have been accepted, and a bound on the bytes that they hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::dispatch::Denial;
use crate::proxy::request::Refusal;
use crate::proxy::settings::Limits;

pub(crate) struct Limiter {
    most_buffered: usize,
    buffered: AtomicUsize,
    /// Closed when the router begins to shut down.
    pub accepted: TaskTracker,
}

/// A shutdown waits until it is dropped.
pub(super) type Accepted = TaskTrackerToken;

/// Bytes of a body in memory, given back when it is dropped.
pub(super) struct BufferedBytes {
    limiter: Arc<Limiter>,
    bytes: usize,
}

impl Limiter {
    pub fn new(limits: &Limits) -> Arc<Self> {
        Arc::new(Self {
            most_buffered: limits.buffered_bytes,
            buffered: AtomicUsize::new(0),
            accepted: TaskTracker::new(),
        })
    }

    pub(super) fn accept(&self) -> Result<Accepted, Denial> {
        let token = self.accepted.token();
        if self.accepted.is_closed() { Err(Denial::ShuttingDown) } else { Ok(token) }
    }

    pub(super) fn buffer(self: &Arc<Self>) -> BufferedBytes {
        BufferedBytes { limiter: self.clone(), bytes: 0 }
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered.load(Ordering::Relaxed)
    }
}

impl BufferedBytes {
    pub fn grow(&mut self, bytes: usize) -> Result<(), Refusal> {
        let limit = self.limiter.most_buffered;
        self.bytes += bytes;
        let total = self.limiter.buffered.fetch_add(bytes, Ordering::Relaxed) + bytes;
        if total > limit { Err(Refusal::BufferFull(limit)) } else { Ok(()) }
    }
}

impl Drop for BufferedBytes {
    fn drop(&mut self) {
        self.limiter.buffered.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
