//! What an attempt's prefill was spent on.

use std::time::Duration;

use strum::VariantArray;

use crate::routing::{CostModel, Miss, MissCause, Reuse, Usage};

/// Tokens that were computed, and the time that the worker's learned costs give for them.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Computed {
    pub tokens: u32,
    pub time: Duration,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Prefill {
    pub miss: Option<Miss>,
    pub missed: Computed,
    /// What the turn added to its conversation, which nothing could have saved.
    appended: Computed,
}

impl Prefill {
    /// The causes of misses, and then what was appended.
    pub const PARTS: usize = MissCause::VARIANTS.len() + 1;

    pub fn of(reuse: Reuse, usage: Usage, page_tokens: u32, costs: &CostModel) -> Self {
        let (miss, (tokens, cached)) = (reuse.miss(usage, page_tokens), reuse.hit(usage));
        let between = |start: u32, end: u32| Computed {
            tokens: end - start,
            time: Duration::try_from_secs_f64(costs.compute_seconds(end, start))
                .unwrap_or_default(),
        };
        let missed_end = cached + miss.map_or(0, |miss| miss.tokens);
        Self { miss, missed: between(cached, missed_end), appended: between(missed_end, tokens) }
    }

    pub fn name_of(part: usize) -> &'static str {
        MissCause::VARIANTS.get(part).map_or("appended", Into::into)
    }

    /// Those that have any tokens, each with its number.
    pub fn parts(&self) -> impl Iterator<Item = (usize, Computed)> {
        let missed = self.miss.map(|miss| (miss.cause as usize, self.missed));
        let all = missed.into_iter().chain([(Self::PARTS - 1, self.appended)]);
        all.filter(|(_, computed)| computed.tokens > 0)
    }
}
