//! Bounds on the requests in flight, the queue before them and the bytes that they hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Limits;
use super::refusal::Refusal;

pub(super) struct Admission {
    limits: Limits,
    places: Arc<Semaphore>,
    queue: Semaphore,
    buffered: AtomicUsize,
    /// Closed when the router begins to shut down.
    pub accepted: TaskTracker,
}

/// A request's place among those in flight, given back when it is dropped.
pub(super) struct Place {
    _permit: OwnedSemaphorePermit,
    _accepted: TaskTrackerToken,
}

/// Bytes of a body in memory, given back when it is dropped.
pub(super) struct Buffered<'a> {
    admission: &'a Admission,
    bytes: usize,
}

impl Admission {
    pub fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            places: Arc::new(Semaphore::new(limits.requests)),
            queue: Semaphore::new(limits.queue),
            buffered: AtomicUsize::new(0),
            accepted: TaskTracker::new(),
        }
    }

    /// Takes a request on, so that a shutdown waits for it. It is refused now if it would be later.
    pub fn accept(&self) -> Result<TaskTrackerToken, Refusal> {
        let token = self.accepted.token();
        if self.accepted.is_closed() {
            Err(Refusal::ShuttingDown)
        } else if self.places.available_permits() == 0 && self.queue.available_permits() == 0 {
            Err(self.queue_full())
        } else {
            Ok(token)
        }
    }

    pub async fn enter(&self, accepted: TaskTrackerToken) -> Result<Place, Refusal> {
        let permit = match self.places.clone().try_acquire_owned() {
            Ok(permit) => permit,
            Err(_) => {
                let _queued = self.queue.try_acquire().map_err(|_| self.queue_full())?;
                let waiting = tokio::time::timeout(
                    self.limits.queue_wait,
                    self.places.clone().acquire_owned(),
                );
                waiting
                    .await
                    .ok()
                    .and_then(Result::ok)
                    .ok_or(Refusal::QueueTimeout(self.limits.queue_wait))?
            }
        };
        Ok(Place { _permit: permit, _accepted: accepted })
    }

    fn queue_full(&self) -> Refusal {
        Refusal::QueueFull(self.limits.requests, self.limits.queue)
    }

    pub fn buffer(&self) -> Buffered<'_> {
        Buffered { admission: self, bytes: 0 }
    }

    pub fn in_flight(&self) -> usize {
        self.limits.requests - self.places.available_permits()
    }

    pub fn queued(&self) -> usize {
        self.limits.queue - self.queue.available_permits()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered.load(Ordering::Relaxed)
    }
}

impl Buffered<'_> {
    pub fn grow(&mut self, bytes: usize) -> Result<(), Refusal> {
        let limit = self.admission.limits.buffered_bytes;
        self.bytes += bytes;
        let total = self.admission.buffered.fetch_add(bytes, Ordering::Relaxed) + bytes;
        if total > limit { Err(Refusal::BufferFull(limit)) } else { Ok(()) }
    }
}

impl Drop for Buffered<'_> {
    fn drop(&mut self) {
        self.admission.buffered.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
