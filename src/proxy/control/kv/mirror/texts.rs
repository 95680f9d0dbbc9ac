//! Lays the router's blocks of a text along the engine's, with no tokenizer.
//!
//! The engine repeats an attempt's tag in the events that it causes. The last block stored under
//! the tag, its *tip*, leads back through the whole prompt.

use foldhash::HashMap;
use hashlink::LruCache;

use super::block::{Blocks, lineage};
use crate::proxy::fleet::TaggedPrompt;
use crate::routing::BlockChange;
use crate::wire::kv::Tag;

/// More than an engine runs at once.
const MAX_TIPS: usize = 4096;
/// A prompt is kept only for the moment in which its last events may still be on their way.
const MAX_PROMPTS: usize = 32;

#[derive(Debug, Clone, Copy)]
struct Tip {
    hash: u64,
    /// The prompt reaches at least this far, since output is announced one block at a time.
    prefilled: u32,
}

#[derive(Debug)]
pub(super) struct Texts {
    tips: LruCache<Tag, Tip>,
    prompts: LruCache<Tag, TaggedPrompt>,
}

impl Default for Texts {
    fn default() -> Self {
        Self { tips: LruCache::new(MAX_TIPS), prompts: LruCache::new(MAX_PROMPTS) }
    }
}

impl Texts {
    /// Notes that a run of `hashes` has been stored under a tag.
    pub fn stored(&mut self, tag: Tag, hashes: &[u64], blocks: &Blocks) {
        let Some((&hash, last)) = hashes.last().and_then(|hash| blocks.get_key_value(hash)) else {
            return;
        };
        let before = self.tips.peek(&tag).map_or(0, |tip| tip.prefilled);
        let prefilled = if hashes.len() > 1 { last.end } else { before };
        self.tips.insert(tag, Tip { hash, prefilled });
    }

    pub fn served(&mut self, prompt: TaggedPrompt) {
        self.prompts.insert(prompt.tag, prompt);
    }

    /// Once both a tag's prompt and its tip are known, gives each of the prompt's new blocks to the
    /// engine's block that holds its middle. Returns the engine's blocks that it has changed.
    pub fn place(&self, tag: Tag, blocks: &mut Blocks, changes: &mut Vec<BlockChange>) -> Vec<u64> {
        let Some((prompt, tip)) = self.prompts.peek(&tag).zip(self.tips.peek(&tag)) else {
            return Vec::new();
        };
        let Some(last) = blocks.get(&tip.hash) else { return Vec::new() };
        let prefix = &prompt.prefix;
        let text = prompt.prefix.whole_blocks();
        let at_most = last.end.saturating_add(last.token_ids.len() as u32);
        let tokens = prompt.tokens.unwrap_or(prefix.tokens().max(tip.prefilled).min(at_most));
        let scale = f64::from(tokens) / f64::from(prefix.tokens());
        let middle =
            |index: usize| scale * f64::from(text[index].end - prefix.block_len(index) / 2);

        let indices = HashMap::from_iter(text.iter().map(|block| block.hash).zip(0..));
        let mut path = Vec::new();
        let mut placed = 0;
        for (hash, block) in lineage(blocks, tip.hash) {
            path.push(hash);
            if let Some(index) = block.text.iter().rev().find_map(|hash| indices.get(hash)) {
                placed = index + 1;
                break;
            }
        }
        // A block takes text from one prompt only, or a shared one would collect it without end.
        let free = path.iter().take_while(|&hash| blocks[hash].text.is_empty()).count();
        for (from_tip, hash) in path.iter().enumerate().rev() {
            let Some(block) = blocks.get_mut(hash) else { continue };
            // A block that holds any output is of no use to a turn that doesn't repeat that.
            let takes_text = from_tip < free && block.end <= tokens;
            while takes_text && placed < text.len() && middle(placed) <= f64::from(block.end) {
                block.text.push(text[placed].hash);
                changes.push(BlockChange::Stored(text[placed].hash));
                placed += 1;
            }
            block.text_end = text[..placed].last().map(|last| last.hash);
        }
        path
    }
}
