//! Keeps a worker's absurd counts of tokens out of everything that learns or adds up.

use std::time::Duration;

use crate::routing::Usage;

/// Our count of a prompt is never out by this factor, beyond what a template or a server adds.
const MOST_MISCOUNT: u64 = 16;
const MOST_ADDED_TOKENS: u64 = 8192;
/// For a prompt with parts that we can't count, such as media or a stored response.
const MOST_PROMPT_TOKENS: u64 = 1 << 24;
/// For one sequence, with a start that allows for a coarse clock.
const MOST_TOKENS_PER_SECOND: f64 = 20_000.0;
const MOST_TOKENS_AT_ONCE: f64 = 4096.0;

/// What is known of a request's size apart from its reply.
#[derive(Debug, Clone, Copy)]
pub(super) struct Expected {
    /// If all of the prompt could be counted.
    pub prompt_tokens: Option<u32>,
    pub sequences: u32,
    pub elapsed: Duration,
}

impl Expected {
    /// The counts that could be true.
    pub fn plausible(self, usage: Usage) -> Usage {
        let ours = self.prompt_tokens.map(u64::from);
        let sequences = u64::from(self.sequences);
        let is_near_ours = |theirs: u64| match ours {
            // Some servers count the prompt once for each choice.
            Some(ours) => {
                theirs <= (ours * MOST_MISCOUNT + MOST_ADDED_TOKENS).saturating_mul(sequences)
                    && ours <= theirs * MOST_MISCOUNT + MOST_ADDED_TOKENS
            }
            None => theirs <= MOST_PROMPT_TOKENS,
        };
        let prompt_tokens = usage.prompt_tokens.filter(|&tokens| is_near_ours(tokens.into()));
        let most_each = MOST_TOKENS_AT_ONCE + MOST_TOKENS_PER_SECOND * self.elapsed.as_secs_f64();
        Usage {
            prompt_tokens,
            cached_tokens: usage.cached_tokens.filter(|&tokens| Some(tokens) <= prompt_tokens),
            output_tokens: usage
                .output_tokens
                .filter(|&tokens| f64::from(tokens / self.sequences) <= most_each),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_count_that_cannot_be_true_is_dropped_and_the_others_stay() {
        let kept = |ours, [prompt_tokens, cached_tokens, output_tokens]: [u32; 3]| {
            let expected =
                Expected { prompt_tokens: ours, sequences: 1, elapsed: Duration::from_secs(1) };
            let usage = expected.plausible(Usage {
                prompt_tokens: Some(prompt_tokens),
                cached_tokens: Some(cached_tokens),
                output_tokens: Some(output_tokens),
            });
            [usage.prompt_tokens, usage.cached_tokens, usage.output_tokens]
                .map(|count| count.is_some())
        };
        assert_eq!(kept(Some(50_000), [90_000, 80_000, 900]), [true; 3]);
        assert_eq!(kept(Some(50_000), [50_000, 60_000, 200_000]), [true, false, false]);
        assert_eq!(kept(Some(50_000), [u32::MAX, 0, 9]), [false, false, true]);
        assert_eq!(kept(Some(50_000), [1, 0, 9]), [false, false, true]);
        assert_eq!(kept(None, [900_000, 0, 9]), [true; 3]);
    }
}
