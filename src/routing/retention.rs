//! How a pool's workers are found to keep prompts: how much, and whether a part of one can hit.
//!
//! The pool that a worker states may be far from what it keeps. Text is counted only roughly, other
//! traffic may take room, and a hybrid model spends some on checkpoints. Admission by a size that
//! is 15% too large protects nothing. So hits that were expected deep in the cache and missed shrink
//! the estimate, and hits that were thought lost and found grow it.
//!
//! A model with sliding windows or recurrent state can resume only at a checkpoint, where an earlier
//! prompt ended or branched. No worker says so, but it shows whenever a prompt has lost its tail.

use std::ops::RangeInclusive;

const SHARES: RangeInclusive<f64> = 0.3..=4.0;
/// Each wrong prediction changes the share by this part of itself.
const STEP: f64 = 0.02;
/// A miss within this part of the cache has another cause, such as a template that rewrites turns.
const SHALLOW: f64 = 0.35;
/// A deep hit undoes at least this part of a miss, so that rare misses shrink nothing.
const RECOVERY: f64 = 0.05;
/// The weight of the latest reply in a running share.
const WEIGHT: f64 = 0.1;
/// Hits are taken to need checkpoints once over this share of the prompts that lost their tails
/// have shown it. It starts just below, so that a few are enough.
const SURE_OF_CHECKPOINTS: f64 = 0.7;
/// A smaller difference may be only the engine's rounding, or the reply that it cached too.
const LEAST_TOKENS: f64 = 2560.0;

/// What the router expected of a request's prompt on its worker.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Expectation {
    pub hit: u32,
    /// The hit if it can end anywhere, and if it can end only at a checkpoint. It is one of them.
    pub matched: u32,
    pub checkpointed: u32,
    /// The length of its conversation's last prompt, if that went to the same worker.
    pub last_prompt: u32,
    /// About what share of the stated pool it took to keep the hit until now.
    pub depth: f64,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Retention {
    share: f64,
    /// Of recent hits that were expected well within the cache, the part that missed.
    stray_misses: f64,
    /// Of recent prompts that had lost their tails, the part that hit only up to a checkpoint.
    whole_losses: f64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { share: 1.0, stray_misses: 0.0, whole_losses: 0.6 }
    }
}

impl Retention {
    pub fn capacity_of(self, kv_tokens: u32) -> u32 {
        (self.share * f64::from(kv_tokens)) as u32
    }

    pub fn needs_checkpoints(self) -> bool {
        self.whole_losses > SURE_OF_CHECKPOINTS
    }

    /// Learns from the hit that a request `found`, which may be out by `error` tokens.
    pub fn observe(&mut self, expected: Expectation, found: f64, error: f64) {
        let least = LEAST_TOKENS.max(error);
        let [hit, matched, checkpointed, last_prompt] =
            [expected.hit, expected.matched, expected.checkpointed, expected.last_prompt]
                .map(f64::from);
        let is_past_checkpoint = found > checkpointed + least;
        let ends_where_a_prompt_did = (found - last_prompt).abs() <= least;
        if is_past_checkpoint && !ends_where_a_prompt_did {
            self.whole_losses -= WEIGHT * self.whole_losses;
        } else if matched > checkpointed + 2.0 * least && !is_past_checkpoint {
            self.whole_losses += WEIGHT * (1.0 - self.whole_losses);
        }

        let lost = last_prompt - hit;
        let is_miss = checkpointed - found > least.max(checkpointed / 2.0);
        if (found - hit).min(lost) > least.max(lost / 2.0) {
            self.share *= 1.0 + STEP;
        } else if checkpointed <= least {
            return;
        } else if expected.depth < SHALLOW * self.share {
            self.stray_misses += WEIGHT * (f64::from(is_miss) - self.stray_misses);
            // Then the deeper misses had that other cause too.
            if is_miss && self.share < 1.0 {
                self.share *= 1.0 + STEP * self.stray_misses;
            }
        } else if is_miss {
            self.share /= 1.0 + STEP * (1.0 - self.stray_misses);
        } else if self.share < 1.0 {
            self.share *= 1.0 + STEP * RECOVERY.max(2.0 * self.stray_misses);
        }
        self.share = self.share.clamp(*SHARES.start(), *SHARES.end());
    }
}
