//! A prompt as a chain of blocks: the one key that routing, the engine model and traces share.
//!
//! Each block's hash covers everything before it, so two prompts have a block in common exactly
//! when they agree up to its end.

mod builder;
mod estimate;
mod outline;
mod usage;

use std::sync::Arc;

pub(crate) use builder::PrefixBuilder;
pub(crate) use estimate::BytesPerToken;
pub(crate) use outline::{Difference, MessageKind, Outline};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;
pub use usage::Usage;

/// One link of a [`Prefix`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Block {
    pub hash: u64,
    /// Tokens from the start of the prompt to the end of this block.
    pub end: u32,
    /// The same with text counted at a fixed rate. Unlike `end`, it can be compared between two
    /// requests, since it doesn't move with what is learned of a token's length.
    pub nominal_end: u32,
}

impl Block {
    /// A block whose tokens have been counted, and not estimated.
    pub fn exact(hash: u64, end: u32) -> Self {
        Self { hash, end, nominal_end: end }
    }
}

/// The prompts of a request that has several. An engine prefills each on its own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Batch {
    prompts: u32,
    longest: u32,
    /// The sum of the squares of their lengths.
    squares: u64,
}

/// A prompt, reduced to what decides whether an engine has it cached.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prefix {
    blocks: Vec<Block>,
    /// The last block was cut short by the prompt's end, so a longer prompt won't contain it.
    ragged: bool,
    /// It is known to be token ids, so an engine's KV events can speak of its blocks.
    is_token_ids: bool,
    /// If it is several prompts, end to end.
    batch: Option<Batch>,
    /// The messages that it was made of, or 0 if that isn't known.
    messages: u32,
    /// A hash of what sets its cache apart, such as a salt, or 0 if that isn't known.
    cache_scope: u64,
    /// If it is a chat. Its conversation keeps this until the next turn.
    outline: Option<Arc<Outline>>,
}

impl Prefix {
    /// The prefix of a prompt given as token ids.
    pub fn from_token_ids(ids: &[u32]) -> Self {
        let mut builder = PrefixBuilder::new(BytesPerToken::INITIAL);
        builder.token_ids(&spelled(ids));
        builder.finish()
    }

    /// The router's view of a prompt of `tokens`, given the hash of the prompt up to any position.
    pub(crate) fn from_hashes(tokens: u32, mut hash_up_to: impl FnMut(u32) -> u64) -> Self {
        let mut blocks = Vec::new();
        let mut boundary = 0_u32;
        while boundary < tokens {
            boundary = boundary.saturating_add(block_tokens(boundary));
            let end = boundary.min(tokens);
            blocks.push(Block::exact(hash_up_to(end), end));
        }
        Self { blocks, ragged: boundary > tokens, is_token_ids: true, ..Self::default() }
    }

    pub(crate) fn from_blocks(blocks: Vec<Block>) -> Self {
        Self { blocks, ..Self::default() }
    }

    pub(crate) fn with_ragged_end(self, ragged: bool) -> Self {
        Self { ragged: ragged && !self.blocks.is_empty(), ..self }
    }

    /// The same blocks as a chat's text, whose nominal length is the one that they have now.
    pub(crate) fn into_text(mut self, messages: u32, bytes_per_token: f32) -> Self {
        let scale = f64::from(BytesPerToken::INITIAL / bytes_per_token);
        for block in &mut self.blocks {
            block.nominal_end = block.end;
            block.end = (f64::from(block.end) * scale).ceil() as u32;
        }
        Self { messages, is_token_ids: false, ..self }
    }

    /// Whether a builder could have made it, which one from another process must be checked for.
    pub(crate) fn is_well_formed(&self) -> bool {
        self.blocks.is_sorted_by_key(|block| block.end)
            && !(self.ragged && self.blocks.is_empty())
            && self.outline.as_deref().is_none_or(Outline::is_well_formed)
    }

    /// The hash of all of it, unless it is empty.
    pub(crate) fn hash(&self) -> Option<u64> {
        self.blocks.last().map(|block| block.hash)
    }

    /// Its length by the measure of [`Block::nominal_end`].
    pub(crate) fn nominal_tokens(&self) -> u32 {
        self.blocks.last().map_or(0, |block| block.nominal_end)
    }

    /// The prompt's length in tokens: exact for token ids, an estimate for text.
    pub fn tokens(&self) -> u32 {
        self.blocks.last().map_or(0, |block| block.end)
    }

    /// The blocks that end within its first `tokens`.
    pub(crate) fn blocks_up_to(&self, tokens: u32) -> &[Block] {
        &self.blocks[..self.blocks.partition_point(|block| block.end <= tokens)]
    }

    pub(crate) fn prompts(&self) -> u32 {
        self.batch.map_or(1, |batch| batch.prompts)
    }

    /// The tokens that must fit in one context.
    pub(crate) fn longest_prompt(&self) -> u32 {
        self.batch.map_or(self.tokens(), |batch| batch.longest)
    }

    /// The work of attention, as a share of what one prompt of the same length would take.
    pub(crate) fn attention_share(&self) -> f64 {
        let as_one = || f64::from(self.tokens().max(1)).powi(2);
        self.batch.map_or(1.0, |batch| (batch.squares as f64 / as_one()).min(1.0))
    }

    pub(crate) fn is_token_ids(&self) -> bool {
        self.is_token_ids
    }

    pub(crate) fn messages(&self) -> u32 {
        self.messages
    }

    pub(crate) fn cache_scope(&self) -> u64 {
        self.cache_scope
    }

    pub(crate) fn outline(&self) -> Option<&Arc<Outline>> {
        self.outline.as_ref()
    }

    pub(crate) fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// The tokens in the block at `index` alone.
    pub(crate) fn block_len(&self, index: usize) -> u32 {
        let start = index.checked_sub(1).map_or(0, |before| self.blocks[before].end);
        self.blocks[index].end - start
    }

    /// The blocks that a prompt extending this one would also have.
    pub(crate) fn whole_blocks(&self) -> &[Block] {
        &self.blocks[..self.blocks.len() - usize::from(self.ragged)]
    }
}

/// The length of the router's block that starts `position` tokens into a prompt.
///
/// Blocks grow from 64 to 512 tokens, so that short prompts match closely and long ones cheaply.
pub(crate) fn block_tokens(position: u32) -> u32 {
    match position {
        0..512 => 64,
        512..1024 => 128,
        1024..2048 => 256,
        _ => 512,
    }
}

/// Extends a hash by some bytes. The seeds are fixed, so that separate processes agree.
pub(crate) fn hash_bytes(chain: u64, bytes: &[u8]) -> u64 {
    // XXH3 derives a new secret for every seed on long input, which costs more than the hashing.
    hash_pair(chain, XxHash3_64::oneshot(bytes))
}

/// Extends a hash by one whole block of token ids, as a request that holds them would.
pub(crate) fn hash_token_ids(chain: u64, ids: &[u32]) -> u64 {
    hash_bytes(chain, &spelled(ids))
}

fn spelled(ids: &[u32]) -> Vec<u8> {
    let mut text = Vec::new();
    let mut digits = itoa::Buffer::new();
    for &id in ids {
        text.extend_from_slice(digits.format(id).as_bytes());
        text.push(b',');
    }
    text.pop();
    text
}

/// Extends a hash by a number.
pub(crate) fn hash_pair(chain: u64, value: u64) -> u64 {
    XxHash3_64::oneshot(&(u128::from(chain) << 64 | u128::from(value)).to_le_bytes())
}
