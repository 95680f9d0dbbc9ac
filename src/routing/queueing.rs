//! Whether a worker's prefills wait for one another, as far as its replies show.
//!
//! A GPU engine's do. But when prompts are all alike, a fixed delay, such as a slow step or a
//! distant server, can't be told from prefill by timing them one at a time.

/// A timing counts only if the queue ahead was at least this share of the request's own time.
const LEAST_QUEUE: f64 = 0.25;
/// The weight of the latest timing.
const WEIGHT: f64 = 0.4;
/// Prefills are serial while requests wait at least this share of the queue ahead of them.
const SERIAL: f64 = 0.4;

#[derive(Debug, Clone, Copy)]
pub(super) struct Queueing {
    waited_share: f64,
    replies_since_seen: u32,
}

impl Default for Queueing {
    fn default() -> Self {
        Self { waited_share: 1.0, replies_since_seen: 0 }
    }
}

impl Queueing {
    pub fn is_serial(self) -> bool {
        self.waited_share >= SERIAL
    }

    pub fn replies_since_seen(self) -> u32 {
        self.replies_since_seen
    }

    /// Learns that work worth `own` seconds, sent behind `queued` seconds of others', took `taken`.
    pub fn observe(&mut self, own: f64, queued: f64, taken: f64) {
        if queued <= LEAST_QUEUE * own {
            self.replies_since_seen = self.replies_since_seen.saturating_add(1);
            return;
        }
        let share = ((taken - own) / queued).clamp(0.0, 1.0);
        self.waited_share += WEIGHT * (share - self.waited_share);
        // While the latest timing speaks against the verdict, another is wanted at once.
        self.replies_since_seen = if share < SERIAL { u32::MAX } else { 0 };
    }
}
