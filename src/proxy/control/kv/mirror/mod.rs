//! A copy of one engine's block table, which turns its events into changes to the router's blocks.
//!
//! Each of the router's blocks is given to one of the engine's, by its token ids or by its
//! attempt's tag. It is there for as long as that one is, on the GPU or in the CPU tier: an engine
//! never evicts a block before its children.

mod block;
mod checkpoints;
mod cursor;
#[cfg(test)]
mod tests;
mod texts;

use std::collections::hash_map::Entry;

use self::block::{Block, Blocks};
use self::checkpoints::Checkpoints;
use self::cursor::Cursor;
use self::texts::Texts;
use crate::proxy::fleet::TaggedPrompt;
use crate::routing::BlockChange;
use crate::wire::kv::{GroupLayout, Medium, Pages, Stored, Tag};

/// What a page of a window or a state counts for in the limit on tokens.
const CHECKPOINT_PAGE_TOKENS: usize = 16;

/// The engine has stored more than it can hold, so some removals never came.
#[derive(Debug, PartialEq)]
pub(super) struct Overflow;

#[derive(Debug, Default)]
pub(super) struct Mirror {
    /// What a request may call the base model.
    names: Vec<String>,
    max_tokens: usize,
    /// Every group of full attention repeats the same blocks, so only the first seen is followed.
    group: Option<u32>,
    page_tokens: usize,
    blocks: Blocks,
    /// Of the blocks, and of their further copies on the GPU.
    tokens: usize,
    has_a_tier: bool,
    /// Blocks that may be gone once their message has been read. It may yet put them in the tier.
    released: Vec<u64>,
    checkpoints: Checkpoints,
    was_reported_hybrid: bool,
    texts: Texts,
}

impl Mirror {
    pub fn new(mut names: Vec<String>, max_tokens: usize) -> Self {
        // A request that names no model gets the base model.
        names.push(String::new());
        Self { names, max_tokens, ..Self::default() }
    }

    pub fn clear(&mut self) {
        let names = std::mem::take(&mut self.names);
        *self = Self { names, max_tokens: self.max_tokens, ..Self::default() };
    }

    /// All that a router which had been told nothing would need to hear.
    pub fn contents(&self) -> impl Iterator<Item = BlockChange> {
        let stored = self.blocks.values().flat_map(Block::routers_blocks).map(BlockChange::Stored);
        self.hybrid().into_iter().chain(stored).chain(self.checkpoints.contents())
    }

    fn hybrid(&self) -> Option<BlockChange> {
        let is_hybrid = self.checkpoints.is_hybrid() && self.group.is_some();
        is_hybrid.then_some(BlockChange::Hybrid { page_tokens: self.page_tokens as u32 })
    }

    fn make_sure_of_room(&self, tokens: usize) -> Result<(), Overflow> {
        let taken = self.tokens + self.checkpoints.pages() * CHECKPOINT_PAGE_TOKENS;
        if taken + tokens > self.max_tokens { Err(Overflow) } else { Ok(()) }
    }

    /// False if the blocks continue one that was stored before our time, so can't be placed.
    pub fn store(
        &mut self,
        stored: &Stored,
        changes: &mut Vec<BlockChange>,
    ) -> Result<bool, Overflow> {
        // vLLM may announce part of a page, which it removes again when the page fills.
        let is_partial = stored.block_tokens < self.page_tokens;
        if *self.group.get_or_insert(stored.group) != stored.group || is_partial {
            return Ok(true);
        }
        self.page_tokens = stored.block_tokens;
        let cursor = match stored.parent {
            Some(parent) => Cursor::after(&self.blocks, parent),
            None => Some(Cursor::start(stored, &self.names)),
        };
        let Some(mut cursor) = cursor else { return Ok(false) };
        self.make_sure_of_room(stored.token_ids.len())?;
        let mut parent = stored.parent;
        for (index, token_ids) in stored.token_ids.chunks(stored.block_tokens).enumerate() {
            if stored.first_multimodal == Some(index) {
                cursor.stop_hashing();
            }
            let hash = stored.hashes[index];
            self.add_copy(hash, cursor.advance(parent, token_ids), changes);
            parent = Some(hash);
        }
        if let Some(tag) = stored.tag {
            self.texts.stored(tag, &stored.hashes, &self.blocks);
            self.place_text(tag, changes);
        }
        Ok(true)
    }

    fn add_copy(&mut self, hash: u64, mut new: Block, changes: &mut Vec<BlockChange>) {
        if let Some(block) = self.blocks.get_mut(&hash) {
            if block.copies.on(Medium::Gpu) > 0 {
                self.tokens += block.token_ids.len();
            }
            block.copies.add(Medium::Gpu, 1);
            return;
        }
        if let Some(parent) = new.parent.and_then(|parent| self.blocks.get_mut(&parent)) {
            parent.children += 1;
        }
        changes.extend(new.routers_blocks().map(BlockChange::Stored));
        new.copies.add(Medium::Gpu, 1);
        self.tokens += new.token_ids.len();
        self.blocks.insert(hash, new);
        self.checkpoints.review(hash);
    }

    /// Notes the pages of windows or states that one group of layers has kept on the GPU.
    pub fn store_checkpoint(&mut self, pages: &Pages, layout: GroupLayout) -> Result<(), Overflow> {
        self.checkpoints.describe(pages.group, layout);
        self.store_pages(pages, Medium::Gpu)
    }

    pub fn offload(&mut self, pages: &Pages) -> Result<(), Overflow> {
        self.has_a_tier = true;
        if self.group != Some(pages.group) {
            return self.store_pages(pages, Medium::Cpu);
        }
        for hash in &pages.hashes {
            if let Some(block) = self.blocks.get_mut(hash) {
                block.copies.add(Medium::Cpu, 1);
                block.was_offloaded = true;
            }
        }
        Ok(())
    }

    fn store_pages(&mut self, pages: &Pages, medium: Medium) -> Result<(), Overflow> {
        self.make_sure_of_room(pages.hashes.len() * CHECKPOINT_PAGE_TOKENS)?;
        self.checkpoints.store(pages, medium);
        Ok(())
    }

    pub fn remove(&mut self, pages: &Pages, medium: Medium) {
        for &hash in &pages.hashes {
            if self.group != Some(pages.group) {
                self.checkpoints.remove(pages.group, hash, medium);
            } else if let Some(block) = self.blocks.get_mut(&hash) {
                if medium == Medium::Gpu && block.copies.on(medium) > 1 {
                    self.tokens -= block.token_ids.len();
                }
                block.copies.add(medium, -1);
                self.released.push(hash);
            }
        }
    }

    /// Notes the text of a tagged attempt that the engine has served.
    pub fn served(&mut self, prompt: TaggedPrompt, changes: &mut Vec<BlockChange>) {
        let tag = prompt.tag;
        self.texts.served(prompt);
        self.place_text(tag, changes);
        self.settle(changes);
    }

    fn place_text(&mut self, tag: Tag, changes: &mut Vec<BlockChange>) {
        for changed in self.texts.place(tag, &mut self.blocks, changes) {
            self.checkpoints.review(changed);
        }
    }

    /// Call it after each message, whose events can be judged only together.
    pub fn settle(&mut self, changes: &mut Vec<BlockChange>) {
        while let Some(hash) = self.released.pop() {
            let Entry::Occupied(entry) = self.blocks.entry(hash) else { continue };
            let block = entry.get();
            // A tier whose chunks are longer than blocks names only the last block of each.
            let is_in_a_chunk = self.has_a_tier && !block.was_offloaded && block.children > 0;
            if block.copies.any() || is_in_a_chunk {
                continue;
            }
            let block = entry.remove();
            self.tokens -= block.token_ids.len();
            changes.extend(block.routers_blocks().map(BlockChange::Removed));
            self.checkpoints.review(hash);
            if let Some(parent) = block.parent.and_then(|parent| self.blocks.get_mut(&parent)) {
                parent.children = parent.children.saturating_sub(1);
                self.released.extend(block.parent);
            }
        }
        if !self.was_reported_hybrid
            && let Some(hybrid) = self.hybrid()
        {
            self.was_reported_hybrid = true;
            changes.push(hybrid);
        }
        self.checkpoints.settle(&self.blocks, changes);
    }
}
