//! When each request in flight will have waited too long for a token, unless one has come since.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

/// Tokens are not events of the simulation, so a deadline moves on only when it falls due.
#[derive(Debug)]
pub(super) struct TokenTimeouts {
    limit: Duration,
    deadlines: BinaryHeap<Reverse<(Duration, usize)>>,
}

impl TokenTimeouts {
    pub fn new(limit: Duration) -> Self {
        Self { limit, deadlines: BinaryHeap::new() }
    }

    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// Starts a request's wait for its next token.
    pub fn start(&mut self, index: usize, since: Duration) {
        self.deadlines.push(Reverse((since.saturating_add(self.limit), index)));
    }

    pub fn next(&self) -> Option<Duration> {
        self.deadlines.peek().map(|&Reverse((deadline, _))| deadline)
    }

    pub fn pop(&mut self) -> Option<usize> {
        self.deadlines.pop().map(|Reverse((_, index))| index)
    }

    /// Leaves a request that is still in flight at the front, so that no other keeps a run going.
    pub fn skip_ended(&mut self, is_in_flight: impl Fn(usize) -> bool) {
        while self.deadlines.peek().is_some_and(|&Reverse((_, index))| !is_in_flight(index)) {
            self.deadlines.pop();
        }
    }
}
