//! The router's picture of what each worker has cached.
//!
//! The estimate follows the prompts sent, and evicts the least recently used. Blocks that the engine
//! has confirmed are kept beside it and take none of its room: a text prompt is also confirmed as
//! token ids, and the estimate must be whole on the day that the engine's reports stop.

mod cache;
mod contents;
mod holders;
mod reported_ends;

use foldhash::HashMap;

use self::cache::Cache;
pub(super) use self::cache::LastUse;
pub use self::contents::{IdleContext, Occupancy, Owner};
use self::holders::Holders;
use self::reported_ends::ReportedEnds;
use super::facts::BlockChange;
use crate::prefix::Prefix;

/// A smaller shortfall may be only the engine's rounding to its pages, or a wrong token estimate.
const LEAST_MISSED_TOKENS: u32 = 1024;

/// Every worker's cache, by slot.
#[derive(Debug, Default)]
pub(super) struct PrefixIndex {
    caches: Vec<Cache>,
    holders: Holders,
    reported_ends: HashMap<usize, ReportedEnds>,
    /// The blocks of requests in flight are never evicted, as in an engine.
    pub pins_blocks_in_use: bool,
}

impl PrefixIndex {
    pub fn set_capacity(&mut self, slot: usize, tokens: u32) {
        if self.caches.len() <= slot {
            self.caches.resize_with(slot + 1, Cache::default);
        }
        self.caches[slot].capacity = tokens;
        self.make_room(slot);
    }

    /// Says whether a hit can end only where an earlier prompt ended or branched.
    pub fn set_needs_checkpoints(&mut self, slot: usize, is_needed: bool) {
        self.caches[slot].needs_checkpoints = is_needed;
    }

    pub fn needs_checkpoints(&self, slot: usize) -> bool {
        self.caches[slot].needs_checkpoints
    }

    /// Least recently used first.
    pub fn idle_contexts(&self, slot: usize) -> &[IdleContext] {
        &self.caches[slot].contents.contexts
    }

    /// What one request left idle then, if it can still be told from the rest.
    pub fn left_at(&mut self, slot: usize, last_use: LastUse) -> Option<&mut IdleContext> {
        self.caches[slot].contents.left_at(last_use)
    }

    /// The same hit if it can end anywhere, and if it can end only at a checkpoint.
    pub fn readings_of_hit(&self, slot: usize, prefix: &Prefix, hit: u32) -> (u32, u32) {
        let cache = &self.caches[slot];
        if cache.needs_checkpoints {
            (cache.matched(prefix).max(hit), hit)
        } else {
            (hit, cache.checkpointed(prefix, hit))
        }
    }

    /// Notes that an engine would keep a checkpoint after this much of a prompt that is in use.
    pub fn checkpoint(&mut self, slot: usize, prefix: &Prefix, tokens: u32) {
        self.caches[slot].checkpoint(prefix, tokens);
    }

    pub fn clear(&mut self, slot: usize) {
        self.caches[slot].clear(|hash| self.holders.remove(hash, slot));
        self.amend(slot, BlockChange::Unconfirmed);
    }

    pub fn occupancy(&self, slot: usize) -> Occupancy {
        self.caches[slot].occupancy()
    }

    pub fn capacity(&self, slot: usize) -> u32 {
        self.caches[slot].capacity
    }

    /// About how large a cache has to be to have kept a block that fell idle then.
    pub fn tokens_since(&self, slot: usize, last_use: LastUse) -> f64 {
        self.caches[slot].tokens_since(last_use)
    }

    /// How many leading tokens of the prompt each slot would not have to compute.
    pub fn hits(&self, prefix: &Prefix) -> Vec<u32> {
        let mut hits = vec![0; self.caches.len()];
        let mut start = 0;
        for block in prefix.blocks() {
            let Some(holders) = self.holders.of(block.hash) else { break };
            for &slot in holders {
                let hit = &mut hits[slot as usize];
                if *hit == start {
                    *hit = block.end;
                }
            }
            start = block.end;
        }
        for (slot, (hit, cache)) in hits.iter_mut().zip(&self.caches).enumerate() {
            if *hit == 0 {
                continue;
            }
            let is_confirmed = |hash| cache.confirmed.contains_key(&hash);
            let ends = self.reported_ends.get(&slot);
            if let Some(exact) =
                ends.and_then(|all| all.hit(prefix.blocks_up_to(*hit), is_confirmed))
            {
                *hit = exact;
            } else if cache.needs_checkpoints {
                *hit = cache.checkpointed(prefix, *hit);
            }
        }
        hits
    }

    /// How much of a hit the requests in flight are using. They use whole prefixes, so it comes first.
    pub fn hit_in_use(&self, slot: usize, prefix: &Prefix, hit: u32) -> u32 {
        let blocks = prefix.blocks_up_to(hit);
        let in_use = blocks.partition_point(|block| self.caches[slot].is_in_use(block.hash));
        blocks[..in_use].last().map_or(0, |block| block.end)
    }

    /// Marks a prompt as in use, and evicts to make room for it.
    pub fn acquire(&mut self, slot: usize, prefix: &Prefix) {
        self.caches[slot].acquire(prefix, |hash| self.holders.add(hash, slot));
        self.make_room(slot);
        self.checkpoint(slot, prefix, prefix.tokens());
    }

    /// Ends a request's use of its prompt, and returns the last use that its blocks bear. If it
    /// `was_served`, blocks that the estimate had lost are there again.
    pub fn release(&mut self, slot: usize, prefix: &Prefix, was_served: bool) -> LastUse {
        let add = |hash| self.holders.add(hash, slot);
        let last_use = self.caches[slot].release(prefix, was_served, add);
        self.make_room(slot);
        last_use
    }

    /// Notes a prompt that was served before the router heard of it.
    pub fn store(&mut self, slot: usize, prefix: &Prefix) {
        self.acquire(slot, prefix);
        self.release(slot, prefix, true);
    }

    /// Takes up room for tokens that no prompt will be matched against, such as a reply. The
    /// next [`release`](Self::release) evicts for them.
    pub fn occupy(&mut self, slot: usize, key: u64, tokens: u32) {
        self.caches[slot].occupy(key, tokens);
    }

    /// Takes back the blocks that only this prompt brought, when it turns out not to have been served.
    pub fn retract(&mut self, slot: usize, prefix: &Prefix) {
        for block in prefix.blocks() {
            if self.caches[slot].retract(block.hash) {
                self.holders.remove(block.hash, slot);
            }
        }
    }

    /// Puts back the blocks that were evicted for a prompt which has been retracted.
    pub fn restore(&mut self, slot: usize) {
        self.caches[slot].restore(|hash| self.holders.add(hash, slot));
    }

    /// Takes the engine's word for a block.
    pub fn amend(&mut self, slot: usize, change: BlockChange) {
        let cache = &mut self.caches[slot];
        match change {
            BlockChange::Stored(hash) => {
                if let Some(copies) = cache.confirmed.get_mut(&hash) {
                    *copies = copies.saturating_add(1);
                } else if cache.confirmed.len() < cache.most_blocks() {
                    cache.confirmed.insert(hash, 1);
                    self.holders.add(hash, slot);
                }
            }
            BlockChange::Removed(hash) => {
                if let Some(copies @ 2..) = cache.confirmed.get_mut(&hash) {
                    *copies -= 1;
                    return;
                }
                if cache.confirmed.remove(&hash).is_some() {
                    self.holders.remove(hash, slot);
                }
                self.evict(slot, hash);
            }
            BlockChange::Hybrid { page_tokens } => {
                self.reported_ends.insert(slot, ReportedEnds::new(page_tokens));
            }
            BlockChange::CheckpointStored(hash) => {
                self.reported_ends
                    .entry(slot)
                    .and_modify(|ends| ends.add(hash, cache.most_blocks()));
            }
            BlockChange::CheckpointRemoved(hash) => {
                self.reported_ends.entry(slot).and_modify(|ends| ends.remove(hash));
            }
            BlockChange::Unconfirmed => {
                self.reported_ends.remove(&slot);
                for hash in std::mem::take(&mut cache.confirmed).into_keys() {
                    self.holders.remove(hash, slot);
                }
            }
        }
    }

    /// Whether the engine's reports speak of a prompt in flight. They do of a text only once it is served.
    pub fn is_reported(&self, slot: usize, prefix: &Prefix) -> bool {
        prefix.is_token_ids() && !self.caches[slot].confirmed.is_empty()
    }

    /// When the end of a hit fell idle. `None` if it is in use, and so may not be computed yet, or if
    /// the hit is too small to tell anything by.
    pub fn last_use_of_hit(&self, slot: usize, prefix: &Prefix, hit: u32) -> Option<LastUse> {
        if hit < LEAST_MISSED_TOKENS {
            return None;
        }
        let last = prefix.blocks().binary_search_by_key(&hit, |block| block.end).ok()?;
        self.caches[slot].idle_since(prefix.blocks()[last].hash)
    }

    /// Compares a hit, last used then, with what the engine found. An engine that has evicted those
    /// blocks has evicted all older ones. It takes two misses, with no hit as old between them,
    /// since one may be the request's own doing, as when a chat template rewrites earlier turns.
    pub fn check_hit(&mut self, slot: usize, used: LastUse, expected: u32, found: u32) {
        let cache = &mut self.caches[slot];
        let missing = expected.saturating_sub(found);
        if missing < LEAST_MISSED_TOKENS {
            cache.missed.take_if(|missed| used <= *missed);
        } else if missing > found
            && let Some(before) = cache.missed.replace(used)
        {
            let gone = cache.idle_before(used.min(before));
            gone.into_iter().for_each(|hash| self.evict(slot, hash));
        }
    }

    fn evict(&mut self, slot: usize, hash: u64) {
        if self.caches[slot].lose(hash) {
            self.holders.remove(hash, slot);
        }
    }

    fn make_room(&mut self, slot: usize) {
        while let Some(hash) = self.caches[slot].evict_oldest(self.pins_blocks_in_use) {
            self.holders.remove(hash, slot);
        }
    }
}

#[cfg(test)]
mod tests;
