//! One worker's running totals.
//!
//! The exporter can't remove a series, so these are kept beside each worker and rendered afresh at
//! every scrape. They vanish when the worker does.

use std::sync::atomic::{AtomicU64, Ordering};

use metrics::Label;
use strum::VariantArray;

use super::event_size::Relayed;
use crate::dispatch::AttemptOutcome;
use crate::proxy::series::{Series, label};
use crate::routing::Usage;

/// Prompt tokens, and those of them that were cached.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct HitCounts {
    pub queried: u64,
    pub cached: u64,
}

impl HitCounts {
    /// What was counted after `earlier`. Counts that have fallen have started again from nothing.
    pub fn since(self, earlier: Self) -> Self {
        match (self.queried.checked_sub(earlier.queried), self.cached.checked_sub(earlier.cached)) {
            (Some(queried), Some(cached)) => Self { queried, cached },
            _ => self,
        }
    }

    pub fn plus(self, more: Self) -> Self {
        Self {
            queried: self.queried.saturating_add(more.queried),
            cached: self.cached.saturating_add(more.cached),
        }
    }

    pub fn rate(self) -> Option<f64> {
        (self.queried > 0).then(|| (self.cached as f64 / self.queried as f64).min(1.0))
    }
}

#[derive(Debug, Default)]
pub(crate) struct WorkerCounts {
    attempts: [AtomicU64; AttemptOutcome::VARIANTS.len()],
    prompt_tokens: AtomicU64,
    output_tokens: AtomicU64,
    cached_tokens: AtomicU64,
    /// The prompts of the replies that said how much of them was cached.
    queried_tokens: AtomicU64,
    predicted_cached_tokens: AtomicU64,
    token_events: AtomicU64,
    plain_tokens: AtomicU64,
}

impl WorkerCounts {
    pub fn ended(&self, outcome: AttemptOutcome) {
        self.attempts[outcome as usize].fetch_add(1, Ordering::Relaxed);
    }

    pub fn attempts(&self, outcome: AttemptOutcome) -> u64 {
        self.attempts[outcome as usize].load(Ordering::Relaxed)
    }

    pub fn served(&self, predicted_hit: u32, usage: Usage) {
        for (total, tokens) in [
            (&self.prompt_tokens, usage.prompt_tokens),
            (&self.output_tokens, usage.output_tokens),
            (&self.cached_tokens, usage.cached_tokens),
            (&self.queried_tokens, usage.cached_tokens.and(usage.prompt_tokens)),
            // Only where the prompt is counted too, so that one can be divided by the other.
            (&self.predicted_cached_tokens, usage.prompt_tokens.and(Some(predicted_hit))),
        ] {
            total.fetch_add(tokens.unwrap_or(0).into(), Ordering::Relaxed);
        }
    }

    /// Counted as they pass, so as to keep in step with the engine's own counter.
    pub fn note_token_events(&self, events: u32) {
        self.token_events.fetch_add(events.into(), Ordering::Relaxed);
    }

    pub fn note_plain_tokens(&self, tokens: u32) {
        self.plain_tokens.fetch_add(tokens.into(), Ordering::Relaxed);
    }

    pub fn relayed(&self) -> Relayed {
        Relayed {
            token_events: self.token_events.load(Ordering::Relaxed),
            plain_tokens: self.plain_tokens.load(Ordering::Relaxed),
            requests: self.attempts(AttemptOutcome::Ok),
        }
    }

    /// As replies have reported them.
    pub fn hits(&self) -> HitCounts {
        let [queried, cached] =
            [&self.queried_tokens, &self.cached_tokens].map(|total| total.load(Ordering::Relaxed));
        HitCounts { queried, cached }
    }

    pub fn render(&self, page: &Series, labels: &[Label]) {
        for &outcome in AttemptOutcome::VARIANTS {
            let labels = [labels, &label("outcome", outcome)].concat();
            page.counter(("warmlane_requests_total", "Attempts that have ended."), &labels)
                .absolute(self.attempts(outcome));
        }
        for (family, total) in [
            (
                ("warmlane_prompt_tokens_total", "Prompt tokens, as replies report them."),
                &self.prompt_tokens,
            ),
            (
                (
                    "warmlane_output_tokens_total",
                    "Generated tokens, as replies report them or else by their events.",
                ),
                &self.output_tokens,
            ),
            (
                ("warmlane_cached_tokens_total", "Cached prompt tokens, as replies report them."),
                &self.cached_tokens,
            ),
            (
                (
                    "warmlane_predicted_cached_tokens_total",
                    "Cached prompt tokens, as the router expected them.",
                ),
                &self.predicted_cached_tokens,
            ),
        ] {
            page.counter(family, labels).absolute(total.load(Ordering::Relaxed));
        }
    }
}
