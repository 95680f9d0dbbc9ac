//! The KV pool, counted in tokens: free space, blocks in use, and idle blocks kept as a cache.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use hashlink::LinkedHashMap;

use super::journal::Journal;
use super::offload::CpuTier;
use crate::prefix::Block;

#[derive(Debug)]
struct InUse {
    tokens: u32,
    users: u32,
}

#[derive(Debug)]
pub(super) struct KvPool {
    free: u32,
    in_use: HashMap<u64, InUse>,
    /// Blocks that no request holds, next to be evicted first.
    idle: LinkedHashMap<u64, u32>,
    idle_tokens: u32,
    pub journal: Option<Journal>,
    pub cpu_tier: Option<CpuTier>,
}

impl KvPool {
    pub fn new(tokens: u32, cpu_tier: Option<CpuTier>) -> Self {
        Self {
            free: tokens,
            in_use: HashMap::default(),
            idle: LinkedHashMap::new(),
            idle_tokens: 0,
            journal: None,
            cpu_tier,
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
            match self.idle.get(&block.hash) {
                Some(tokens) => idle_tokens += tokens,
                None if self.in_use.contains_key(&block.hash) => {}
                None => return (found, idle_tokens),
            }
        }
        (blocks.len(), idle_tokens)
    }

    /// Takes space, evicting the least recently used blocks. False if there isn't enough.
    pub fn allocate(&mut self, tokens: u32) -> bool {
        if tokens > self.available() {
            return false;
        }
        while self.free < tokens
            && let Some((hash, evicted)) = self.idle.pop_front()
        {
            if let Some(journal) = &mut self.journal {
                journal.evicted(hash);
            }
            self.idle_tokens -= evicted;
            self.free += evicted;
        }
        self.free -= tokens;
        true
    }

    pub fn deallocate(&mut self, tokens: u32) {
        self.free += tokens;
    }

    /// Becomes a user of a block, if it is present.
    pub fn share(&mut self, hash: u64) -> bool {
        if let Some(tokens) = self.idle.remove(&hash) {
            self.idle_tokens -= tokens;
            self.in_use.insert(hash, InUse { tokens, users: 1 });
            return true;
        }
        self.in_use.get_mut(&hash).map(|block| block.users += 1).is_some()
    }

    /// Turns allocated space into a block that others can find, with the caller as a user.
    pub fn publish(&mut self, hash: u64, tokens: u32) {
        if self.share(hash) {
            self.deallocate(tokens);
        } else {
            self.in_use.insert(hash, InUse { tokens, users: 1 });
        }
    }

    pub fn release(&mut self, hash: u64) {
        let Entry::Occupied(mut entry) = self.in_use.entry(hash) else { return };
        entry.get_mut().users -= 1;
        if entry.get().users == 0 {
            let tokens = entry.remove().tokens;
            self.idle.insert(hash, tokens);
            self.idle_tokens += tokens;
        }
    }

    pub fn evict_all(&mut self) {
        if let Some(journal) = &mut self.journal {
            journal.cleared();
        }
        self.cpu_tier.iter_mut().for_each(CpuTier::clear);
        self.idle.clear();
        self.free += std::mem::take(&mut self.idle_tokens);
    }
}
