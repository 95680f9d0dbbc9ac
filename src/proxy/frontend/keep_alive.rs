//! Breaks a stream's silences, which a load balancer would take for a dead connection.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::runtime::clock::SlidingTimer;
use crate::wire::KEEP_ALIVE;

pub(super) struct KeepAlive {
    interval: Duration,
    silent_since: Option<Instant>,
    timer: SlidingTimer,
}

impl KeepAlive {
    pub fn every(interval: Duration) -> Self {
        Self { interval, silent_since: None, timer: SlidingTimer::default() }
    }

    pub fn note_bytes_sent(&mut self) {
        self.silent_since = None;
    }

    /// Poll it while there is nothing else to send.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Bytes> {
        let due = *self.silent_since.get_or_insert_with(Instant::now) + self.interval;
        ready!(self.timer.poll_until(due, context));
        self.note_bytes_sent();
        Poll::Ready(Bytes::from_static(KEEP_ALIVE))
    }
}
