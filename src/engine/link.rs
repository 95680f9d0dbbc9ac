//! A path by which KV reaches the GPU: from the CPU tier, or from a prefill worker.

use super::timing::{Picos, picos_of_seconds};

/// Loads share it, and go one after another.
#[derive(Debug, Default)]
pub(super) struct Link {
    seconds_per_token: f64,
    free_at: Picos,
}

impl Link {
    pub fn new(seconds_per_token: f64) -> Self {
        Self { seconds_per_token, free_at: 0 }
    }

    /// Begins a load, and returns when it ends.
    pub fn load(&mut self, now: Picos, tokens: u32) -> Picos {
        let length = picos_of_seconds(self.seconds_per_token * f64::from(tokens));
        self.free_at = self.free_at.max(now) + length;
        self.free_at
    }
}
