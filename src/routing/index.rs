//! The router's picture of what each worker has cached.
//!
//! The estimate follows the prompts sent, and evicts as the engine would. Blocks that the engine
//! has confirmed are kept beside it and take none of its room: a text prompt is in both under
//! different hashes, and the estimate must be whole on the day that the engine's reports stop.

use std::collections::hash_map;

use foldhash::HashMap;
use hashlink::LinkedHashMap;
use hashlink::linked_hash_map::Entry;
use smallvec::SmallVec;

use super::facts::BlockChange;
use crate::prefix::Prefix;

/// Tiny blocks count as this many tokens, which bounds a cache's entries by its capacity.
const LEAST_BLOCK_TOKENS: u32 = 16;
/// A smaller shortfall may be only the engine's rounding to its pages, or a wrong token estimate.
const LEAST_MISSED_TOKENS: u32 = 1024;

/// When a block was used, counted in uses of its worker's cache. Later is greater.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LastUse(u64);

#[derive(Debug)]
struct Cached {
    tokens: u32,
    /// The request that alone put it here, until another request uses it.
    sole_user: Option<u64>,
    used: LastUse,
    /// The last request to use it has ended, so the engine has computed it and may evict it.
    idle: bool,
}

/// What a prompt pushed out of a cache, least recently used first.
#[derive(Debug, Default)]
pub(super) struct Displaced(Vec<(u64, Cached)>);

/// One worker's blocks, least recently used first.
#[derive(Debug, Default)]
struct Cache {
    blocks: LinkedHashMap<u64, Cached>,
    tokens: u64,
    capacity: u32,
    latest: LastUse,
    /// All that was used up to then has been lost.
    cleared: LastUse,
    /// The last use of blocks that a reply showed to be gone, until another bears that out.
    missed: Option<LastUse>,
    /// The blocks that the engine says it has, with how many times over.
    confirmed: HashMap<u64, u32>,
}

/// Which workers hold each block, so that one look-up a block serves the whole fleet.
/// A worker is listed twice for a block that is both estimated and confirmed.
#[derive(Debug, Default)]
struct Holders(HashMap<u64, SmallVec<[u32; 4]>>);

impl Holders {
    fn add(&mut self, hash: u64, slot: usize) {
        self.0.entry(hash).or_default().push(slot as u32);
    }

    fn remove(&mut self, hash: u64, slot: usize) {
        if let hash_map::Entry::Occupied(mut entry) = self.0.entry(hash)
            && let Some(place) = entry.get().iter().position(|&holder| holder as usize == slot)
        {
            entry.get_mut().swap_remove(place);
            if entry.get().is_empty() {
                entry.remove();
            }
        }
    }
}

/// Every worker's cache, by slot, each bounded by that worker's KV pool.
#[derive(Debug, Default)]
pub(super) struct PrefixIndex {
    caches: Vec<Cache>,
    holders: Holders,
}

impl PrefixIndex {
    pub fn set_capacity(&mut self, slot: usize, tokens: u32) {
        if self.caches.len() <= slot {
            self.caches.resize_with(slot + 1, Cache::default);
        }
        self.caches[slot].capacity = tokens;
        self.shrink_to(slot, tokens);
    }

    pub fn clear(&mut self, slot: usize) {
        self.shrink_to(slot, 0);
        self.caches[slot].cleared = self.caches[slot].latest;
        self.amend(slot, BlockChange::Unconfirmed);
    }

    pub fn cached_tokens(&self, slot: usize) -> u64 {
        self.caches[slot].tokens
    }

    /// How many leading tokens of the prompt each slot holds.
    pub fn hits(&self, prefix: &Prefix) -> Vec<u32> {
        let mut hits = vec![0; self.caches.len()];
        let mut start = 0;
        for block in prefix.blocks() {
            let Some(holders) = self.holders.0.get(&block.hash) else { break };
            for &slot in holders {
                let hit = &mut hits[slot as usize];
                if *hit == start {
                    *hit = block.end;
                }
            }
            start = block.end;
        }
        hits
    }

    /// Marks a prompt as in use. Its tail becomes older than its head, so is evicted first.
    pub fn touch(&mut self, slot: usize, prefix: &Prefix, user: u64) -> Displaced {
        self.use_blocks(slot, prefix, user, false);
        let capacity = self.caches[slot].capacity;
        Displaced(std::iter::from_fn(|| self.evict_beyond(slot, capacity)).collect())
    }

    /// As [`touch`](Self::touch), for a request that has ended.
    pub fn release(&mut self, slot: usize, prefix: &Prefix, user: u64) {
        self.use_blocks(slot, prefix, user, true);
        self.shrink_to(slot, self.caches[slot].capacity);
    }

    fn use_blocks(&mut self, slot: usize, prefix: &Prefix, user: u64, idle: bool) {
        let cache = &mut self.caches[slot];
        cache.latest.0 += 1;
        let used = cache.latest;
        let fitting = prefix.blocks().partition_point(|block| block.end <= cache.capacity);
        for (index, block) in prefix.blocks()[..fitting].iter().enumerate().rev() {
            match cache.blocks.entry(block.hash) {
                Entry::Occupied(mut entry) => {
                    let cached = entry.get_mut();
                    (cached.sole_user, cached.used, cached.idle) = (None, used, idle);
                    entry.to_back();
                }
                Entry::Vacant(entry) => {
                    let tokens = prefix.block_len(index).max(LEAST_BLOCK_TOKENS);
                    entry.insert(Cached { tokens, sole_user: Some(user), used, idle });
                    cache.tokens += u64::from(tokens);
                    self.holders.add(block.hash, slot);
                }
            }
        }
    }

    /// Takes up room for tokens that no prompt will be matched against, such as a reply.
    /// The next [`release`](Self::release) evicts for them.
    pub fn occupy(&mut self, slot: usize, key: u64, tokens: u32) {
        let cache = &mut self.caches[slot];
        if tokens >= LEAST_BLOCK_TOKENS && !cache.blocks.contains_key(&key) {
            cache
                .blocks
                .insert(key, Cached { tokens, sole_user: None, used: cache.latest, idle: true });
            cache.tokens += u64::from(tokens);
        }
    }

    /// Takes back the blocks that only `user` brought, when it turns out not to have been served.
    pub fn retract(&mut self, slot: usize, prefix: &Prefix, user: u64) {
        let cache = &mut self.caches[slot];
        for block in prefix.blocks() {
            if let Entry::Occupied(entry) = cache.blocks.entry(block.hash)
                && entry.get().sole_user == Some(user)
            {
                cache.tokens -= u64::from(entry.remove().tokens);
                self.holders.remove(block.hash, slot);
            }
        }
    }

    /// Puts back, as the oldest, what there is room for of blocks that were displaced for nothing.
    pub fn restore(&mut self, slot: usize, displaced: Displaced) {
        let cache = &mut self.caches[slot];
        for (hash, block) in displaced.0.into_iter().rev() {
            let tokens = cache.tokens + u64::from(block.tokens);
            if tokens > cache.capacity.into() || block.used <= cache.cleared {
                break;
            }
            if !cache.blocks.contains_key(&hash) {
                cache.blocks.insert(hash, block);
                cache.blocks.to_front(&hash);
                cache.tokens = tokens;
                self.holders.add(hash, slot);
            }
        }
    }

    /// Takes the engine's word for a block.
    pub fn amend(&mut self, slot: usize, change: BlockChange) {
        let cache = &mut self.caches[slot];
        match change {
            BlockChange::Stored(hash) => {
                if let Some(copies) = cache.confirmed.get_mut(&hash) {
                    *copies = copies.saturating_add(1);
                } else if cache.confirmed.len() < (cache.capacity / LEAST_BLOCK_TOKENS) as usize {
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
            BlockChange::Unconfirmed => {
                for hash in std::mem::take(&mut cache.confirmed).into_keys() {
                    self.holders.remove(hash, slot);
                }
            }
        }
    }

    /// Whether the engine is reporting what it stores.
    pub fn is_reported(&self, slot: usize) -> bool {
        !self.caches[slot].confirmed.is_empty()
    }

    /// When the end of a hit was last used, if the engine's count of it could show the estimate
    /// to be wrong. A block that is still in flight may simply not have been computed yet.
    pub fn last_use_of_hit(&self, slot: usize, prefix: &Prefix, hit: u32) -> Option<LastUse> {
        if hit < LEAST_MISSED_TOKENS {
            return None;
        }
        let last = prefix.blocks().binary_search_by_key(&hit, |block| block.end).ok()?;
        let cached = self.caches[slot].blocks.get(&prefix.blocks()[last].hash)?;
        cached.idle.then_some(cached.used)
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
            let older = cache.blocks.iter().take_while(|(_, block)| block.used < used.min(before));
            let gone: Vec<u64> =
                older.filter(|(_, block)| block.idle).map(|(&hash, _)| hash).collect();
            gone.into_iter().for_each(|hash| self.evict(slot, hash));
        }
    }

    fn evict(&mut self, slot: usize, hash: u64) {
        let cache = &mut self.caches[slot];
        if let Some(evicted) = cache.blocks.remove(&hash) {
            cache.tokens -= u64::from(evicted.tokens);
            self.holders.remove(hash, slot);
        }
    }

    fn shrink_to(&mut self, slot: usize, tokens: u32) {
        while self.evict_beyond(slot, tokens).is_some() {}
    }

    /// Evicts the least recently used block, if the cache holds more than `tokens`.
    fn evict_beyond(&mut self, slot: usize, tokens: u32) -> Option<(u64, Cached)> {
        let cache = Some(&mut self.caches[slot]).filter(|cache| cache.tokens > tokens.into())?;
        let (hash, evicted) = cache.blocks.pop_front()?;
        cache.tokens -= u64::from(evicted.tokens);
        self.holders.remove(hash, slot);
        Some((hash, evicted))
    }

    #[cfg(test)]
    pub fn distinct_blocks(&self) -> usize {
        self.holders.0.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::tests::prompt;

    fn index_of_two(capacity: u32) -> PrefixIndex {
        let mut index = PrefixIndex::default();
        index.set_capacity(0, capacity);
        index.set_capacity(1, capacity);
        index
    }

    #[test]
    fn evicts_the_least_recently_used_prompt_from_its_tail() {
        let mut index = index_of_two(10_240);
        index.touch(0, &prompt(1, 4096), 1);
        index.touch(0, &prompt(2, 4096), 2);
        index.touch(0, &prompt(1, 4096), 3);
        index.touch(0, &prompt(3, 3072), 4);
        assert_eq!(index.hits(&prompt(1, 4096)), [4096, 0]);
        assert_eq!(index.hits(&prompt(2, 4096)), [3072, 0]);
    }

    #[test]
    fn after_ten_times_its_capacity_the_oldest_prompts_are_not_predicted() {
        let mut index = index_of_two(8192);
        for family in 0..40 {
            index.touch(1, &prompt(family, 2048), family);
        }
        assert_eq!(index.hits(&prompt(0, 2048)), [0, 0]);
        assert_eq!(index.hits(&prompt(39, 2048)), [0, 2048]);
        assert_eq!(index.distinct_blocks(), 4 * prompt(0, 2048).blocks().len());
    }

    #[test]
    fn a_prompt_larger_than_the_pool_keeps_its_head() {
        let mut index = index_of_two(4096);
        index.touch(0, &prompt(1, 100_000), 1);
        assert_eq!(index.hits(&prompt(1, 100_000)), [4096, 0]);
    }

    #[test]
    fn retracting_leaves_what_others_use() {
        let mut index = index_of_two(100_000);
        index.touch(0, &prompt(1, 4096), 1);
        index.touch(0, &prompt(1, 1024), 2);
        index.retract(0, &prompt(1, 4096), 1);
        assert_eq!(index.hits(&prompt(1, 4096)), [1024, 0]);
        assert_eq!(index.cached_tokens(0), 1024);
    }
}
