//! Whether a worker's prefills wait for one another, as far as its replies show.
//!
//! A GPU engine's do. But when prompts are all alike, a fixed delay, such as a slow step or a
//! distant server, can't be told from prefill by timing them one at a time.

use std::ops::RangeInclusive;

/// A timing counts only if the queue ahead was longer than the request's own time, so that an error
/// in that can't pass for a wait, and too long to be only the front end's work, which does overlap.
const LEAST_QUEUE_SECONDS: f64 = 0.2;
/// The weight of the latest timing.
const WEIGHT: f64 = 0.2;
/// Prefills are serial while requests wait at least this share of the queue ahead of them.
const SERIAL: f64 = 0.3;
/// Replies with no such timing after which one is wanted. Each test that finds a wait doubles it.
const REPLIES_BETWEEN_TESTS: RangeInclusive<u32> = 8..=128;

/// Whether a worker's prefills wait for one another, as far as its replies show.
#[derive(Debug, Clone, Copy)]
pub struct Queueing {
    waited_share: f64,
    replies_between_tests: u32,
    replies_since_seen: u32,
}

impl Default for Queueing {
    fn default() -> Self {
        let replies = *REPLIES_BETWEEN_TESTS.start();
        Self { waited_share: 1.0, replies_between_tests: replies, replies_since_seen: 0 }
    }
}

impl Queueing {
    /// Whether they do.
    pub fn is_serial(self) -> bool {
        self.waited_share >= SERIAL
    }

    /// Whether a prefill should be sent behind another, to find out afresh.
    /// An urgent test is not put off by those that went before.
    pub fn wants_a_test(self, urgent: bool) -> bool {
        let replies =
            if urgent { *REPLIES_BETWEEN_TESTS.start() } else { self.replies_between_tests };
        self.replies_since_seen >= replies
    }

    /// Learns that work worth `own` seconds, sent behind `queued` seconds of others', took `taken`.
    pub(super) fn observe(&mut self, own: f64, queued: f64, taken: f64) {
        if queued <= own.max(LEAST_QUEUE_SECONDS) {
            self.replies_since_seen = self.replies_since_seen.saturating_add(1);
            return;
        }
        let share = ((taken - own) / queued).clamp(0.0, 1.0);
        self.waited_share += WEIGHT * (share - self.waited_share);
        if share < SERIAL {
            self.replies_between_tests = *REPLIES_BETWEEN_TESTS.start();
            self.replies_since_seen = self.replies_between_tests;
        } else {
            // Only a test counts towards fewer tests: queues that came unasked may be long gone.
            let factor = if self.wants_a_test(false) { 2 } else { 1 };
            self.replies_between_tests =
                (factor * self.replies_between_tests).min(*REPLIES_BETWEEN_TESTS.end());
            self.replies_since_seen = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_earlier_waits_do_not_put_off_the_next_test() {
        let mut queueing = Queueing::default();
        (0..100).for_each(|_| queueing.observe(0.1, 1.0, 1.1));
        (0..8).for_each(|_| queueing.observe(0.5, 0.0, 0.5));
        assert!(queueing.is_serial() && queueing.wants_a_test(false));
        (0..6).for_each(|_| queueing.observe(0.5, 2.0, 0.6));
        assert!(!queueing.is_serial());
    }
}
