//! What the requests for one pool are like.

use super::returns::Returns;

/// The mean output starts as if from one reply of this length, and follows the latest 500.
const FIRST_GUESS_OUTPUT: f64 = 200.0;
const OUTPUT_MEMORY: f64 = 500.0;
/// The weight of the latest long prompt in the share that are agents'.
const LONG_PROMPT_WEIGHT: f64 = 0.02;
/// A prefill is short if it takes less than this, and long if it also takes this share of a
/// typical reply's decoding.
pub(super) const SHORT_SECONDS: f64 = 0.25;
const LONG_SHARE: f64 = 0.7;

#[derive(Debug, Clone)]
pub(super) struct Traffic {
    pub returns: Returns,
    /// The mean output.
    pub reply_tokens: f64,
    replies: f64,
    /// The share of long prompts that came soon after a reply to their session, as an agent's do.
    pub agent_share: f64,
}

impl Default for Traffic {
    fn default() -> Self {
        Self {
            returns: Returns::default(),
            reply_tokens: FIRST_GUESS_OUTPUT,
            replies: 1.0,
            agent_share: 0.0,
        }
    }
}

impl Traffic {
    pub fn is_long(&self, compute_seconds: f64, step_seconds: f64) -> bool {
        compute_seconds > (LONG_SHARE * self.reply_tokens * step_seconds).max(SHORT_SECONDS)
    }

    pub fn note_reply(&mut self, output_tokens: u32) {
        self.replies = (self.replies + 1.0).min(OUTPUT_MEMORY);
        self.reply_tokens += (f64::from(output_tokens) - self.reply_tokens) / self.replies;
    }

    pub fn note_long_prompt(&mut self, came_back_soon: bool) {
        self.agent_share += LONG_PROMPT_WEIGHT * (f64::from(came_back_soon) - self.agent_share);
    }
}
