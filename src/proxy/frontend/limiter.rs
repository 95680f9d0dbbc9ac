//! Bounds on the requests in flight, the queue before them and the bytes that they hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::slots::{Entry, Slot, Slots};
use crate::proxy::picker::PendingRequest;
use crate::proxy::request::Refusal;
use crate::proxy::settings::Limits;
use crate::routing::Class;

pub(crate) struct Limiter {
    limits: Limits,
    slots: Arc<Slots>,
    buffered: AtomicUsize,
    /// Closed when the router begins to shut down.
    pub accepted: TaskTracker,
}

/// A shutdown waits until it is dropped.
pub(super) type Accepted = TaskTrackerToken;

/// Lets a request be in flight, until it is dropped.
pub(super) struct Permit {
    _slot: Slot,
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
            slots: Slots::new(limits.requests, limits.queue, limits.queue_wait / 2),
            buffered: AtomicUsize::new(0),
            accepted: TaskTracker::new(),
        })
    }

    /// Takes a request on. It is refused now, by what its headers say, if it would be later.
    pub(super) fn accept(&self, class: Class) -> Result<Accepted, Refusal> {
        let token = self.accepted.token();
        if self.accepted.is_closed() {
            Err(Refusal::ShuttingDown)
        } else if self.slots.is_full_for(class) {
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
        let slot = match self.slots.enter(request.class()) {
            Entry::Granted(slot) => Some(slot),
            Entry::Queued(position) => {
                let limit = self.limits.queue_wait;
                let turn = tokio::time::timeout(limit, position.slot());
                // Boxed, or every request would carry room for the wait.
                Box::pin(request.queue_for(turn)).await.map_err(|_| Refusal::QueueTimeout(limit))?
            }
            Entry::Full => None,
        };
        Ok(Permit { _slot: slot.ok_or_else(|| self.queue_full())?, _accepted: accepted })
    }

    fn queue_full(&self) -> Refusal {
        Refusal::QueueFull(self.limits.requests, self.limits.queue)
    }

    pub(super) fn buffer(self: &Arc<Self>) -> BufferedBytes {
        BufferedBytes { limiter: self.clone(), bytes: 0 }
    }

    pub fn in_flight(&self) -> usize {
        self.slots.in_flight()
    }

    pub fn queued(&self) -> usize {
        self.slots.queued()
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
