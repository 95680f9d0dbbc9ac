//! The KV pool, counted in tokens: free space, blocks in use, and idle blocks kept as a cache.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::journal::{Journal, StoredPage};
use super::link::Link;
use super::offload::CpuTier;
use super::states::States;
use crate::prefix::{Block, hash_pair};

/// Bounds the eviction queue in a pool that reuses much and evicts little.
const MOST_QUEUED_PER_BLOCK: usize = 4;

#[derive(Debug)]
struct Stored {
    tokens: u32,
    /// With none it is idle.
    users: u32,
    /// The number of the release that last left it idle, or 0 if it is to be evicted first.
    release: u64,
}

impl Stored {
    fn is_idle_since(&self, release: u64) -> bool {
        self.users == 0 && self.release == release
    }
}

#[derive(Debug)]
pub(super) struct KvPool {
    free: u32,
    blocks: HashMap<u64, Stored>,
    /// Blocks as they fell idle, with each release's number. One that has been used again is left
    /// there and skipped, which is far cheaper than keeping a linked list in order.
    eviction_queue: VecDeque<(u64, u64)>,
    releases: u64,
    idle_tokens: u32,
    pub journal: Option<Journal>,
    pub cpu_tier: Option<CpuTier>,
    pub from_prefill_workers: Link,
    pub states: States,
}

impl KvPool {
    pub fn new(tokens: u32, cpu_tier: Option<CpuTier>) -> Self {
        Self {
            free: tokens,
            blocks: HashMap::default(),
            eviction_queue: VecDeque::new(),
            releases: 0,
            idle_tokens: 0,
            journal: None,
            cpu_tier,
            from_prefill_workers: Link::default(),
            states: States::default(),
        }
    }

    /// Tokens that can be allocated, by evicting if need be.
    pub fn available(&self) -> u32 {
        self.free + self.idle_tokens
    }

    /// How many leading blocks are present, and how many of their tokens no request holds.
    pub fn look_up(&self, blocks: &[Block]) -> (usize, u32) {
        let mut idle_tokens = 0;
        for (found, block) in blocks.iter().enumerate() {
            let Some(stored) = self.blocks.get(&block.hash) else { return (found, idle_tokens) };
            if stored.users == 0 {
                idle_tokens += stored.tokens;
            }
        }
        (blocks.len(), idle_tokens)
    }

    /// Whether a block is here or in the CPU tier.
    pub fn has_anywhere(&self, hash: u64) -> bool {
        self.blocks.contains_key(&hash) || self.cpu_tier.as_ref().is_some_and(|tier| tier.has(hash))
    }

    pub fn is_in_use(&self, hash: u64) -> bool {
        self.blocks.get(&hash).is_some_and(|stored| stored.users > 0)
    }

    /// Takes space, evicting the least recently used blocks. False if there isn't enough.
    pub fn allocate(&mut self, tokens: u32) -> bool {
        if tokens > self.available() {
            return false;
        }
        while self.free < tokens
            && let Some((hash, release)) = self.eviction_queue.pop_front()
        {
            if let Entry::Occupied(entry) = self.blocks.entry(hash)
                && entry.get().is_idle_since(release)
            {
                let evicted = entry.remove().tokens;
                self.journal.iter_mut().for_each(|journal| journal.evicted(hash));
                self.idle_tokens -= evicted;
                self.free += evicted;
            }
        }
        self.free -= tokens;
        true
    }

    pub fn deallocate(&mut self, tokens: u32) {
        self.free += tokens;
    }

    /// Becomes a user of a block, if it is present.
    pub fn share(&mut self, hash: u64) -> bool {
        let Some(stored) = self.blocks.get_mut(&hash) else { return false };
        if stored.users == 0 {
            self.idle_tokens -= stored.tokens;
        }
        stored.users += 1;
        true
    }

    /// Turns allocated space into a block that others can find, with the caller as a user.
    pub fn publish(&mut self, hash: u64, tokens: u32) {
        if self.share(hash) {
            self.deallocate(tokens);
        } else {
            self.blocks.insert(hash, Stored { tokens, users: 1, release: 0 });
        }
    }

    /// Announces a block that has just been published, and copies it to the CPU tier.
    pub fn announce(&mut self, hash: u64, tokens: u32, page: impl FnOnce() -> StoredPage) {
        let Self { journal, cpu_tier, .. } = self;
        if let Some(journal) = journal {
            journal.stored(hash, page());
        }
        if let Some(tier) = cpu_tier {
            journal.iter_mut().for_each(|journal| journal.offloaded(hash));
            tier.store(hash, tokens, |evicted| {
                journal.iter_mut().for_each(|journal| journal.evicted_from_tier(evicted));
            });
        }
    }

    /// Makes way for a second copy of an idle block. The first keeps its place in the queue.
    pub fn set_aside(&mut self, hash: u64) {
        let is_oldest = !self.blocks.contains_key(&!hash);
        self.rename(hash, if is_oldest { !hash } else { hash_pair(hash, self.releases) });
    }

    /// A hit takes a block's oldest copy, so it is the newer one that is left to be evicted. The caller
    /// must then share the block.
    pub fn take_back(&mut self, hash: u64) {
        if !self.is_in_use(hash)
            && let Some(oldest) = self.blocks.remove(&!hash)
        {
            self.rename(hash, hash_pair(!hash, self.releases));
            self.blocks.insert(hash, oldest);
            self.journal.iter_mut().for_each(|journal| journal.renamed(!hash, hash));
        }
    }

    /// Gives an idle block another hash, if it is present.
    fn rename(&mut self, hash: u64, new_hash: u64) {
        if let Entry::Occupied(entry) = self.blocks.entry(hash)
            && let release = entry.get().release
            && let Ok(place) = self.eviction_queue.binary_search_by_key(&release, |queued| queued.1)
        {
            let stored = entry.remove();
            self.eviction_queue[place].0 = new_hash;
            self.blocks.insert(new_hash, stored);
            self.journal.iter_mut().for_each(|journal| journal.renamed(hash, new_hash));
        }
    }

    /// Makes the state that a finished turn has superseded the next to be evicted.
    pub fn supersede_state(&mut self, hit: Option<u64>, junction: Option<u64>, tip: Option<u64>) {
        if let Some(hash) = self.states.follow(hit, junction, tip)
            && let Some(stale) = self.blocks.get_mut(&hash).filter(|stored| stored.users == 0)
        {
            stale.release = 0;
            self.eviction_queue.push_front((hash, 0));
        }
        self.states.prune(2 * self.blocks.len(), |hash| self.blocks.contains_key(&hash));
    }

    pub fn release(&mut self, hash: u64) {
        let Some(stored) = self.blocks.get_mut(&hash) else { return };
        stored.users -= 1;
        if stored.users > 0 {
            return;
        }
        self.releases += 1;
        stored.release = self.releases;
        self.idle_tokens += stored.tokens;
        self.eviction_queue.push_back((hash, self.releases));
        if self.eviction_queue.len() > MOST_QUEUED_PER_BLOCK * self.blocks.len() {
            self.eviction_queue.retain(|(hash, release)| {
                self.blocks.get(hash).is_some_and(|stored| stored.is_idle_since(*release))
            });
        }
    }

    pub fn evict_all(&mut self) {
        if let Some(journal) = &mut self.journal {
            journal.cleared();
        }
        self.cpu_tier.iter_mut().for_each(CpuTier::clear);
        self.blocks.retain(|_, stored| stored.users > 0);
        self.eviction_queue.clear();
        self.states = States::default();
        self.free += std::mem::take(&mut self.idle_tokens);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_evicted_by_its_last_release_however_often_it_was_used() {
        let mut pool = KvPool::new(30, None);
        for hash in [1, 2, 3] {
            pool.allocate(10);
            pool.publish(hash, 10);
            pool.release(hash);
        }
        for _ in 0..100 {
            pool.share(1);
            pool.release(1);
        }
        assert!(pool.eviction_queue.len() <= 3 * MOST_QUEUED_PER_BLOCK);
        pool.share(2);
        assert!(pool.allocate(10) && !pool.allocate(20));
        assert_eq!([1, 2, 3].map(|hash| pool.blocks.contains_key(&hash)), [true, true, false]);
    }
}
