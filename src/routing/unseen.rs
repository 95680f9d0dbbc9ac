//! Requests on a worker that no router we hear from sent, from the engine's own count.
//!
//! That count is seconds old, so it never replaces the bookings, which are up to date. It only adds
//! what they can't explain, and a burst of arrivals still sees each one before it.

use std::time::Duration;

/// A reading is believed for twice the time since the one before, within these bounds.
const SHORTEST_LIFE: Duration = Duration::from_secs(30);
const LONGEST_LIFE: Duration = Duration::from_secs(300);
/// More than any engine holds, and little enough to add to.
const MOST_REQUESTS: u32 = 1_000_000;

#[derive(Debug, Default)]
pub(super) struct Unseen {
    requests: u32,
    /// The most that were booked since the last reading, all of which the next may have counted.
    most_booked: u32,
    last_excess: u32,
    read_at: Duration,
    expiry: Duration,
}

impl Unseen {
    pub fn requests(&self) -> u32 {
        self.requests
    }

    pub fn note_booked(&mut self, booked: u32) {
        self.most_booked = self.most_booked.max(booked);
    }

    /// An excess counts once two readings in a row have shown it.
    pub fn read(&mut self, now: Duration, reported: u32, booked: u32) {
        let gap = now.saturating_sub(self.read_at);
        let excess = reported.min(MOST_REQUESTS).saturating_sub(self.most_booked);
        *self = Self {
            requests: if gap < LONGEST_LIFE { excess.min(self.last_excess) } else { 0 },
            most_booked: booked,
            last_excess: excess,
            read_at: now,
            expiry: now + gap.saturating_mul(2).clamp(SHORTEST_LIFE, LONGEST_LIFE),
        };
    }

    /// Forgets a reading that is too old. Otherwise says when one that counts will be.
    pub fn expire(&mut self, now: Duration) -> Option<Duration> {
        if now >= self.expiry {
            self.requests = 0;
        }
        (self.requests > 0).then_some(self.expiry)
    }
}
