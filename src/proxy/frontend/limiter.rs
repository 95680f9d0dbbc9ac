//! Bounds on the requests in flight, the queue before them and the bytes that they hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::proxy::picker::PendingRequest;
use crate::proxy::request::Refusal;
use crate::proxy::settings::Limits;

pub(crate) struct Limiter {
    limits: Limits,
    in_flight: Arc<Semaphore>,
    queue: Semaphore,
    buffered: AtomicUsize,
    /// Closed when the router begins to shut down.
    pub accepted: TaskTracker,
}

/// A shutdown waits until it is dropped.
pub(super) type Accepted = TaskTrackerToken;

/// Lets a request be in flight, until it is dropped.
pub(super) struct Permit {
    _in_flight: OwnedSemaphorePermit,
    _accepted: Accepted,
}

/// Bytes of a body in memory, given back when it is dropped.
pub(super) struct BufferedBytes {
    limiter: Arc<Limiter>,
    bytes: usize,
}

impl Limiter {
    pub fn new(limits: &Limits) -> Arc<Self> {
        Arc::new(Self {
            limits: limits.clone(),
            in_flight: Arc::new(Semaphore::new(limits.requests)),
            queue: Semaphore::new(limits.queue),
            buffered: AtomicUsize::new(0),
            accepted: TaskTracker::new(),
        })
    }

    /// Takes a request on. It is refused now if it would be later.
    pub(super) fn accept(&self) -> Result<Accepted, Refusal> {
        let token = self.accepted.token();
        if self.accepted.is_closed() {
            Err(Refusal::ShuttingDown)
        } else if self.in_flight.available_permits() == 0 && self.queue.available_permits() == 0 {
            Err(self.queue_full())
        } else {
            Ok(token)
        }
    }

    pub(super) async fn enter(
        &self,
        accepted: Accepted,
        request: &mut PendingRequest,
    ) -> Result<Permit, Refusal> {
        let in_flight = match self.in_flight.clone().try_acquire_owned() {
            Ok(permit) => permit,
            Err(_) => {
                let _queued = self.queue.try_acquire().map_err(|_| self.queue_full())?;
                let limit = self.limits.queue_wait;
                let turn = tokio::time::timeout(limit, self.in_flight.clone().acquire_owned());
                // Boxed, or every request would carry room for the wait.
                let permit = Box::pin(request.queue_for(turn)).await;
                permit.ok().and_then(Result::ok).ok_or(Refusal::QueueTimeout(limit))?
            }
        };
        Ok(Permit { _in_flight: in_flight, _accepted: accepted })
    }

    fn queue_full(&self) -> Refusal {
        Refusal::QueueFull(self.limits.requests, self.limits.queue)
    }

    pub(super) fn buffer(self: &Arc<Self>) -> BufferedBytes {
        BufferedBytes { limiter: self.clone(), bytes: 0 }
    }

    pub fn in_flight(&self) -> usize {
        self.limits.requests - self.in_flight.available_permits()
    }

    pub fn queued(&self) -> usize {
        self.limits.queue - self.queue.available_permits()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered.load(Ordering::Relaxed)
    }
}

impl BufferedBytes {
    pub fn grow(&mut self, bytes: usize) -> Result<(), Refusal> {
        let limit = self.limiter.limits.buffered_bytes;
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
