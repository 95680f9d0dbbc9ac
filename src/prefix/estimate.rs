//! How many bytes of text make a token, learned from the counts that engines report.

use std::sync::atomic::{AtomicU32, Ordering};

/// A running estimate, shared between threads. A lost update only delays the learning.
#[derive(Debug)]
pub(crate) struct BytesPerToken(AtomicU32);

impl BytesPerToken {
    /// Typical of English and code under current tokenizers.
    pub const INITIAL: f32 = 4.0;
    /// Below this the chat template, not the text, decides the count.
    const LEAST_BYTES: usize = 1024;
    /// No tokenizer falls outside this range, so such a count says nothing about the text.
    const PLAUSIBLE: std::ops::RangeInclusive<f32> = 1.0..=12.0;
    const SAMPLE_WEIGHT: f32 = 0.1;

    pub fn get(&self) -> f32 {
        f32::from_bits(self.0.load(Ordering::Relaxed))
    }

    pub fn observe(&self, text_bytes: usize, prompt_tokens: u32) {
        let sample = text_bytes as f32 / prompt_tokens as f32;
        if text_bytes >= Self::LEAST_BYTES && Self::PLAUSIBLE.contains(&sample) {
            let estimate = self.get() + Self::SAMPLE_WEIGHT * (sample - self.get());
            self.0.store(estimate.to_bits(), Ordering::Relaxed);
        }
    }
}

impl Default for BytesPerToken {
    fn default() -> Self {
        Self(AtomicU32::new(Self::INITIAL.to_bits()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_reported_counts_and_ignores_absurd_ones() {
        let estimate = BytesPerToken::default();
        for _ in 0..100 {
            estimate.observe(30_000, 10_000);
            estimate.observe(30_000, 9);
            estimate.observe(30_000, 0);
            estimate.observe(10, 10);
        }
        assert!((estimate.get() - 3.0).abs() < 0.01);
    }
}
