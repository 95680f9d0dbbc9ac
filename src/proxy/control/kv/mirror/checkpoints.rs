//! Where a hit can end on a hybrid model: at a block whose window or state every group still has.
//!
//! vLLM announces those pages under the hash of the block that they end, and only for a few blocks
//! of a prompt. It may do so before or after it announces the block.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::block::{Blocks, Copies, lineage};
use crate::routing::BlockChange;
use crate::wire::kv::{GroupLayout, Medium, Pages};

const MAX_GROUPS: usize = 64;
/// A window's pages are evicted almost together, so a few of them can stand for a long one.
const WATCHED_PAGES: usize = 20;

#[derive(Debug, Default)]
struct Page {
    copies: Copies,
    /// The page that was announced just before it.
    follows: Option<u64>,
    /// The checkpoints that have relied on it.
    serves: Vec<u64>,
}

#[derive(Debug, Default)]
pub(super) struct Checkpoints {
    groups: BTreeMap<u32, GroupLayout>,
    /// By group and hash.
    pages: HashMap<(u32, u64), Page>,
    /// For each of the engine's blocks that is a checkpoint, the router's that were reported.
    reported: HashMap<u64, Vec<u64>>,
    /// Blocks that may have become a checkpoint, or ceased to be one.
    to_review: Vec<u64>,
}

impl Checkpoints {
    pub fn is_hybrid(&self) -> bool {
        !self.groups.is_empty()
    }

    pub fn pages(&self) -> usize {
        self.pages.len()
    }

    pub fn contents(&self) -> impl Iterator<Item = BlockChange> {
        self.reported.values().flatten().copied().map(BlockChange::CheckpointStored)
    }

    pub fn describe(&mut self, group: u32, layout: GroupLayout) {
        if self.groups.len() < MAX_GROUPS {
            let known = self.groups.entry(group).or_insert(layout);
            // An event for part of a page gives that part's length.
            known.page_tokens = known.page_tokens.max(layout.page_tokens);
        }
    }

    pub fn store(&mut self, pages: &Pages, medium: Medium) {
        if !self.groups.contains_key(&pages.group) {
            return;
        }
        let mut before = None;
        for &hash in &pages.hashes {
            let page = self.pages.entry((pages.group, hash)).or_default();
            page.copies.add(medium, 1);
            page.follows = page.follows.or(before.replace(hash));
            self.review(hash);
        }
    }

    pub fn remove(&mut self, group: u32, hash: u64, medium: Medium) {
        let Some(page) = self.pages.get_mut(&(group, hash)) else { return };
        page.copies.add(medium, -1);
        if !page.copies.any() {
            self.to_review.append(&mut page.serves);
            self.pages.remove(&(group, hash));
        }
    }

    /// Has a block looked at again, since it has come, gone or changed.
    pub fn review(&mut self, hash: u64) {
        if self.is_hybrid() {
            self.to_review.push(hash);
        }
    }

    pub fn settle(&mut self, blocks: &Blocks, changes: &mut Vec<BlockChange>) {
        let mut to_review = std::mem::take(&mut self.to_review);
        to_review.sort_unstable();
        to_review.dedup();
        for hash in to_review {
            let before = self.reported.remove(&hash).unwrap_or_default();
            changes.extend(before.into_iter().map(BlockChange::CheckpointRemoved));
            let Some(needed) = self.pages_of_checkpoint(blocks, hash) else { continue };
            for key in needed {
                let serves = &mut self.pages.entry(key).or_default().serves;
                serves.retain(|other| self.reported.contains_key(other));
                serves.push(hash);
            }
            let ends = Vec::from_iter(blocks[&hash].hit_ends());
            changes.extend(ends.iter().copied().map(BlockChange::CheckpointStored));
            self.reported.insert(hash, ends);
        }
    }

    /// The pages to watch for a hit that ends with this block. `None` if one of them is missing.
    fn pages_of_checkpoint(&self, blocks: &Blocks, hash: u64) -> Option<Vec<(u32, u64)>> {
        let end = blocks.get(&hash)?.end;
        let mut needed = Vec::new();
        for (&group, layout) in &self.groups {
            self.pages.get(&(group, hash))?;
            // The next token is the last of its own window.
            let start = end.saturating_sub(layout.window_tokens.saturating_sub(1));
            let mut window = Vec::new();
            let within = lineage(blocks, hash).take_while(|(_, block)| block.end > start);
            for (hash, block) in within.filter(|(_, b)| b.end.is_multiple_of(layout.page_tokens)) {
                window.push(hash);
                // A page that ends inside a block has no block's hash, and is known by what follows it.
                if block.end.saturating_sub(layout.page_tokens) > block.start().max(start) {
                    let before = self.pages.get(&(group, hash))?.follows;
                    window.push(before.filter(|before| !blocks.contains_key(before))?);
                }
            }
            let watched = window.iter().skip(1).rev().step_by(window.len() / WATCHED_PAGES + 1);
            needed.extend(watched.chain([&hash]).map(|&hash| (group, hash)));
        }
        needed.iter().all(|key| self.pages.contains_key(key)).then_some(needed)
    }
}
