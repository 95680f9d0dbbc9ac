//! Where a hit can end on a worker whose KV events show it to serve a hybrid model.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::prefix::Block;

/// Beyond one of the engine's pages, reports leave out less than this of a prompt's end.
const ROUNDING_TOKENS: u32 = 1024;

#[derive(Debug)]
pub(super) struct ReportedEnds {
    page_tokens: u32,
    /// The blocks that end at a kept window or state, with how many times over.
    checkpoints: HashMap<u64, u32>,
}

impl ReportedEnds {
    pub fn new(page_tokens: u32) -> Self {
        Self { page_tokens, checkpoints: HashMap::default() }
    }

    pub fn add(&mut self, hash: u64, most: usize) {
        if self.checkpoints.len() < most || self.checkpoints.contains_key(&hash) {
            *self.checkpoints.entry(hash).or_default() += 1;
        }
    }

    pub fn remove(&mut self, hash: u64) {
        if let Entry::Occupied(mut copies) = self.checkpoints.entry(hash) {
            *copies.get_mut() -= 1;
            if *copies.get() == 0 {
                copies.remove();
            }
        }
    }

    /// The hit that a run of cached blocks gives. `None` if the reports stop well short of its end,
    /// as they do for a prompt in flight, since the rest may have a checkpoint of its own.
    pub fn hit(&self, run: &[Block], is_confirmed: impl Fn(u64) -> bool) -> Option<u32> {
        let reach =
            run.last()?.end.saturating_sub(self.page_tokens.saturating_add(ROUNDING_TOKENS));
        let mut near_end = run.iter().rev().take_while(|block| block.end >= reach);
        near_end.find(|block| is_confirmed(block.hash))?;
        let last = run.iter().rfind(|block| self.checkpoints.contains_key(&block.hash));
        Some(last.map_or(0, |block| block.end))
    }
}
