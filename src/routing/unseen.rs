//! Requests on a worker that no router we hear from sent, from the engine's own count.
//!
//! That count is seconds old, so it never replaces the bookings, which are up to date. It only adds
//! what they can't explain, and a burst of arrivals still sees each one before it.

use std::time::Duration;

/// A reading is believed for this long.
const LIFE: Duration = Duration::from_secs(30);
/// More than any engine holds, and little enough to add to.
const MOST_REQUESTS: u32 = 1_000_000;

#[derive(Debug, Default)]
pub(super) struct Unseen {
    requests: u32,
    /// The most that were booked since the last reading, all of which the next may have counted.
    most_booked: u32,
    last_excess: u32,
    read_at: Duration,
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
        self.expire(now);
        let excess = reported.min(MOST_REQUESTS).saturating_sub(self.most_booked);
        *self = Self {
            requests: excess.min(self.last_excess),
            most_booked: booked,
            last_excess: excess,
            read_at: now,
        };
    }

    /// Forgets a reading that is too old. Otherwise says when one that counts will be.
    pub fn expire(&mut self, now: Duration) -> Option<Duration> {
        let expiry = self.read_at + LIFE;
        if now >= expiry {
            (self.requests, self.last_excess) = (0, 0);
        }
        (self.requests > 0).then_some(expiry)
    }
}
