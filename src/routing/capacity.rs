//! How much of their stated KV pools a pool's workers are found to have, in the router's tokens.
//!
//! Text is counted only roughly, other traffic may take room, and a worker may not state its pool or
//! may have a tier behind it. Admission by a size that is 15% too large protects nothing. So hits that
//! were expected near the end of the cache and missed shrink the estimate, and hits that were thought
//! lost and found grow it.

use std::ops::RangeInclusive;

/// A miss well within the least of these has another cause, such as a template that rewrites turns.
const SHARES: RangeInclusive<f64> = 0.7..=4.0;
/// Each wrong prediction changes the share by this part of itself.
const STEP: f64 = 0.02;
/// An expected hit near the end undoes this part of a miss, so that rare misses shrink nothing.
const RECOVERY: f64 = 0.05;
/// A smaller difference may be only the engine's rounding, or the reply that it cached too.
const LEAST_TOKENS: f64 = 2048.0;

/// What the router expected of a request's prompt on its worker.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Expectation {
    pub hit: u32,
    /// What its session had there beyond that, and is thought to have lost.
    pub lost: u32,
    /// About what share of the stated pool it took to keep the hit until now.
    pub depth: f64,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct EffectiveCapacity(f64);

impl Default for EffectiveCapacity {
    fn default() -> Self {
        Self(1.0)
    }
}

impl EffectiveCapacity {
    pub fn of(self, kv_tokens: u32) -> u32 {
        (self.0 * f64::from(kv_tokens)) as u32
    }

    /// Learns from the hit that a request `found`, which may be out by `error` tokens.
    pub fn observe(&mut self, expected: Expectation, found: f64, error: f64) {
        let (hit, lost) = (f64::from(expected.hit), f64::from(expected.lost));
        let least = LEAST_TOKENS.max(error);
        if (found - hit).min(lost) > least.max(lost / 2.0) {
            self.0 *= 1.0 + STEP;
        } else if expected.depth > *SHARES.start() * self.0.max(1.0) {
            if hit - found > least.max(hit / 2.0) {
                self.0 /= 1.0 + STEP;
            } else if self.0 < 1.0 {
                self.0 *= 1.0 + RECOVERY * STEP;
            }
        }
        self.0 = self.0.clamp(*SHARES.start(), *SHARES.end());
    }
}
