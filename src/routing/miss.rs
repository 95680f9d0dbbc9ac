//! Why a prompt missed the cache, judged against its conversation's turn before.
//!
//! A dispatch carries a [`Reuse`], which says what could hit. Once the reply has said what did,
//! [`Reuse::miss`] names the cause of the difference.

use std::sync::Arc;

use super::WorkerId;
use crate::prefix::Usage;
use crate::prefix::{Difference, Outline, Prefix};

/// A template ends a prompt with the opening of a reply, which the next turn may not repeat.
const TEMPLATE_TOKENS: u32 = 32;
/// A text's share of the tokens may be this far from its share of the bytes.
const SHARE_ERROR: f64 = 0.1;

/// Why an engine computed a part of a prompt.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    strum::IntoStaticStr,
    strum::VariantArray,
    serde::Serialize,
    serde::Deserialize,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MissCause {
    /// Its conversation has had no turn before, or none under this cache salt.
    New,
    /// The worker that served the last turn no longer had it.
    Evicted,
    /// Another worker served the last turn.
    Moved,
    /// Its system text is not the last turn's.
    SystemChanged,
    /// Its tools are not the last turn's.
    ToolsChanged,
    /// It doesn't repeat all of the last turn's messages, or of its token ids.
    HistoryChanged,
}

/// Tokens that were computed for one cause.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Miss {
    /// That of most of them.
    pub cause: MissCause,
    /// They follow those that were cached. The rest of the prompt is what the turn added.
    pub tokens: u32,
    /// For a changed history, the index in the client's list of the first message that differs.
    pub message: Option<u32>,
}

/// What is kept of a conversation's turn.
#[derive(Debug, Clone)]
pub(super) struct PastTurn {
    worker: WorkerId,
    pub prefill_worker: Option<WorkerId>,
    /// As its engine counted them.
    pub counted_tokens: Option<u32>,
    nominal_tokens: u32,
    /// The hash of its last block that a longer prompt would have too, and how many come before.
    last_block: Option<(usize, u64)>,
    /// The tokens after that block. Hashes can't say whether a longer prompt repeats them.
    ragged_tokens: u32,
    cache_scope: u64,
    pub outline: Option<Arc<Outline>>,
}

impl PastTurn {
    pub fn of(prefix: &Prefix, worker: WorkerId, prefill_worker: Option<WorkerId>) -> Self {
        Self {
            worker,
            prefill_worker,
            counted_tokens: prefix.is_token_ids().then(|| prefix.tokens()),
            nominal_tokens: prefix.nominal_tokens(),
            last_block: prefix
                .whole_blocks()
                .iter()
                .map(|block| block.hash)
                .enumerate()
                .next_back(),
            ragged_tokens: prefix.tokens()
                - prefix.whole_blocks().last().map_or(0, |last| last.end),
            cache_scope: prefix.cache_scope(),
            outline: prefix.outline().cloned(),
        }
    }
}

/// How a prompt stands to its conversation's last. Lengths are in the router's tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reuse {
    tokens: u32,
    predicted_hit: u32,
    /// What could hit if the prompt had only grown, and as the last turn's engine counted that.
    repeatable: u32,
    counted: Option<u32>,
    /// What the two prompts are known to have in common.
    shared: u32,
    /// Why that is less, if it is.
    change: Option<MissCause>,
    message: Option<u32>,
    has_moved: bool,
}

impl Reuse {
    /// `anchored` is a length at the prompt's start that is known to have been sent before.
    pub(super) fn of(
        prefix: &Prefix,
        last: Option<&PastTurn>,
        anchored: u32,
        worker: WorkerId,
        predicted_hit: u32,
    ) -> Self {
        let tokens = prefix.tokens();
        let blocks = prefix.blocks();
        let new = Self {
            tokens,
            predicted_hit,
            repeatable: tokens,
            counted: None,
            shared: 0,
            change: Some(MissCause::New),
            message: None,
            has_moved: false,
        };
        let Some(last) = last.filter(|last| last.cache_scope == prefix.cache_scope()) else {
            return new;
        };
        let end_of = |count: usize| blocks[..count.min(blocks.len())].last().map_or(0, |b| b.end);
        let has_moved = last.worker != worker && last.prefill_worker != Some(worker);
        let sequel = Self { counted: last.counted_tokens, has_moved, ..new };
        let (whole, hash) = last.last_block.map_or((0, None), |(at, hash)| (at + 1, Some(hash)));
        if blocks.get(..whole).is_some_and(|start| start.last().map(|block| block.hash) == hash) {
            let shared = end_of(whole);
            let counted = last.counted_tokens.map(|all| all.saturating_sub(last.ragged_tokens));
            return Self { repeatable: shared, shared, counted, change: None, ..sequel };
        }
        let outlines = prefix.outline().zip(last.outline.as_ref());
        let (change, message, shared) = match outlines.and_then(|(a, b)| a.difference_from(b)) {
            Some(Difference::Tools) => (MissCause::ToolsChanged, None, 0),
            Some(Difference::System) => (MissCause::SystemChanged, None, 0),
            Some(Difference::Message { index, blocks_before }) => {
                (MissCause::HistoryChanged, Some(index), end_of(blocks_before))
            }
            None => (MissCause::HistoryChanged, None, 0),
        };
        let share = f64::from(last.nominal_tokens) / f64::from(prefix.nominal_tokens().max(1));
        let repeatable = (share.min(1.0) * f64::from(tokens)) as u32;
        let shared = shared.max(anchored).min(repeatable);
        Self { repeatable, shared, change: Some(change), message, ..sequel }
    }

    /// From a trace, which says to the token how long the last prompt was and how much of it is shared.
    pub(crate) fn exact(tokens: u32, last: Option<(u32, u32)>, has_moved: bool) -> Self {
        let (repeatable, shared) =
            last.map_or((tokens, 0), |(its, shared)| (its.min(tokens), shared));
        let change = Some(last.map_or(MissCause::New, |_| MissCause::HistoryChanged));
        let counted = Some(repeatable);
        Self {
            tokens,
            predicted_hit: 0,
            repeatable,
            counted,
            shared,
            change,
            message: None,
            has_moved,
        }
    }

    /// The prompt's tokens and its cached ones, by its reply or else by the router's estimate.
    pub fn hit(&self, usage: Usage) -> (u32, u32) {
        let tokens = usage.prompt_tokens.unwrap_or(self.tokens);
        (tokens, usage.cached_tokens.unwrap_or(self.scaled(self.predicted_hit, tokens)).min(tokens))
    }

    fn scaled(&self, ours: u32, engines_tokens: u32) -> u32 {
        (u64::from(ours) * u64::from(engines_tokens) / u64::from(self.tokens.max(1))) as u32
    }

    /// `None` if all that could hit did. An engine caches only whole pages, of `page_tokens` each.
    pub fn miss(&self, usage: Usage, page_tokens: u32) -> Option<Miss> {
        let (tokens, cached) = self.hit(usage);
        let mut repeatable = self.scaled(self.repeatable, tokens);
        let mut rounding = page_tokens.saturating_add(TEMPLATE_TOKENS);
        match usage.cached_tokens.map(|_| self.counted) {
            _ if self.change == Some(MissCause::New) => rounding *= u32::from(cached > 0),
            Some(Some(counted)) => repeatable = counted.min(tokens),
            Some(None) => {
                let error = SHARE_ERROR * f64::from(repeatable.min(tokens - repeatable));
                rounding = rounding.saturating_add(error as u32);
            }
            // The prediction is in the same blocks as the rest.
            None => {}
        }
        let missed = repeatable.checked_sub(cached).filter(|&missed| missed > rounding)?;
        let lost = self.scaled(self.shared, tokens).saturating_sub(cached);
        let cause = match self.change {
            Some(change) if lost <= missed / 2 => change,
            _ if self.has_moved => MissCause::Moved,
            _ => MissCause::Evicted,
        };
        let message = self.message.filter(|_| cause == MissCause::HistoryChanged);
        Some(Miss { cause, tokens: missed, message })
    }
}
