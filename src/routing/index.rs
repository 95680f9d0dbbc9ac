//! The router's picture of what each worker has cached.

use foldhash::HashMap;
use hashlink::LinkedHashMap;
use hashlink::linked_hash_map::Entry;
use smallvec::SmallVec;

use crate::prefix::Prefix;

/// Tiny blocks count as this many tokens, which bounds a cache's entries by its capacity.
const LEAST_BLOCK_TOKENS: u32 = 16;

#[derive(Debug)]
struct Cached {
    tokens: u32,
    /// The request that alone put it here, until another request uses it.
    sole_user: Option<u64>,
}

/// One worker's blocks, least recently used first.
#[derive(Debug, Default)]
struct Cache {
    blocks: LinkedHashMap<u64, Cached>,
    tokens: u64,
    capacity: u32,
}

/// Which workers hold each block, so that one look-up a block serves the whole fleet.
#[derive(Debug, Default)]
struct Holders(HashMap<u64, SmallVec<[u32; 4]>>);

impl Holders {
    fn remove(&mut self, hash: u64, slot: usize) {
        if let std::collections::hash_map::Entry::Occupied(mut entry) = self.0.entry(hash) {
            entry.get_mut().retain(|holder| *holder as usize != slot);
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

    /// Marks a prompt as just used. Its tail becomes older than its head, so is evicted first.
    pub fn touch(&mut self, slot: usize, prefix: &Prefix, user: u64) {
        let cache = &mut self.caches[slot];
        let fitting = prefix.blocks().partition_point(|block| block.end <= cache.capacity);
        for (index, block) in prefix.blocks()[..fitting].iter().enumerate().rev() {
            match cache.blocks.entry(block.hash) {
                Entry::Occupied(mut entry) => {
                    entry.get_mut().sole_user = None;
                    entry.to_back();
                }
                Entry::Vacant(entry) => {
                    let tokens = prefix.block_len(index).max(LEAST_BLOCK_TOKENS);
                    entry.insert(Cached { tokens, sole_user: Some(user) });
                    cache.tokens += u64::from(tokens);
                    self.holders.0.entry(block.hash).or_default().push(slot as u32);
                }
            }
        }
        let capacity = cache.capacity;
        self.shrink_to(slot, capacity);
    }

    /// Takes up room for tokens that no prompt will be matched against, such as a reply.
    /// The next [`touch`](Self::touch) evicts for them.
    pub fn occupy(&mut self, slot: usize, key: u64, tokens: u32) {
        let cache = &mut self.caches[slot];
        if tokens >= LEAST_BLOCK_TOKENS && !cache.blocks.contains_key(&key) {
            cache.blocks.insert(key, Cached { tokens, sole_user: None });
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

    fn shrink_to(&mut self, slot: usize, tokens: u32) {
        let cache = &mut self.caches[slot];
        while cache.tokens > u64::from(tokens)
            && let Some((hash, evicted)) = cache.blocks.pop_front()
        {
            cache.tokens -= u64::from(evicted.tokens);
            self.holders.remove(hash, slot);
        }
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
