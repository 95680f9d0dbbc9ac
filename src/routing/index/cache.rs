//! The blocks that one worker is thought to have, in order of use.

use std::collections::{VecDeque, hash_map};

use foldhash::HashMap;
use hashlink::LinkedHashMap;
use hashlink::linked_hash_map::Entry;

use super::contents::{Contents, Occupancy};
use crate::prefix::Prefix;

/// Tiny blocks count as this many tokens, which bounds a cache's entries by its capacity.
const LEAST_BLOCK_TOKENS: u32 = 16;

/// When a block was used, counted in uses of its worker's cache. Later is greater.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::routing) struct LastUse(u64);

#[derive(Debug, Clone, Copy)]
pub(super) struct Block {
    pub tokens: u32,
    /// The requests in flight that use it. With none it is idle, and the engine may evict it.
    pub users: u32,
    /// The requests that have ever used it, less those that were refused.
    uses: u32,
    pub used: LastUse,
    /// When a prompt last ended or branched here, if one has.
    checkpoint: LastUse,
}

/// It is bounded by the worker's KV pool, or by its prompts in flight if they are more.
#[derive(Debug, Default)]
pub(super) struct Cache {
    /// Least recently used first.
    blocks: LinkedHashMap<u64, Block>,
    /// Those whose turn to be evicted came while they were in use.
    pinned: HashMap<u64, Block>,
    pub contents: Contents,
    pub capacity: u32,
    /// A hit can end only at a checkpoint.
    pub needs_checkpoints: bool,
    latest: LastUse,
    /// The last use of the block that was evicted last. Older checkpoints have gone too.
    evicted_until: LastUse,
    /// The latest to be evicted, oldest first, as many as would fill the room of the prompts in
    /// flight. They come back if one of those turns out to be refused.
    evicted: VecDeque<(u64, Block)>,
    evicted_tokens: u64,
    /// The last use of blocks that a reply showed to be gone, until another bears that out.
    pub missed: Option<LastUse>,
    /// The blocks that the engine says it has, with how many times over.
    pub confirmed: HashMap<u64, u32>,
}

impl Cache {
    pub fn occupancy(&self) -> Occupancy {
        self.contents.occupancy
    }

    pub fn most_blocks(&self) -> usize {
        (self.capacity / LEAST_BLOCK_TOKENS) as usize
    }

    pub fn is_in_use(&self, hash: u64) -> bool {
        self.get(hash).is_some_and(|block| block.users > 0)
    }

    fn get(&self, hash: u64) -> Option<&Block> {
        self.blocks.get(&hash).or_else(|| self.pinned.get(&hash))
    }

    /// `None` if the block is in use or absent.
    pub fn idle_since(&self, hash: u64) -> Option<LastUse> {
        self.blocks.get(&hash).filter(|block| block.users == 0).map(|block| block.used)
    }

    /// About how many tokens have been used since then, or are in use.
    pub fn tokens_since(&self, last_use: LastUse) -> f64 {
        let oldest = self.blocks.front().map_or(last_use, |(_, block)| block.used);
        let age = |used: LastUse| (self.latest.0 + 1 - used.0) as f64;
        self.occupancy().in_use as f64
            + self.occupancy().idle as f64 * (age(last_use) / age(oldest)).min(1.0)
    }

    pub fn idle_before(&self, last_use: LastUse) -> Vec<u64> {
        let older = self.blocks.iter().take_while(|(_, block)| block.used < last_use);
        older.filter(|(_, block)| block.users == 0).map(|(&hash, _)| hash).collect()
    }

    /// How many of a prompt's leading tokens it has.
    pub fn matched(&self, prefix: &Prefix) -> u32 {
        let blocks = prefix.blocks();
        let matched = blocks.partition_point(|block| self.get(block.hash).is_some());
        blocks[..matched].last().map_or(0, |block| block.end)
    }

    /// The end of the last checkpoint within a prompt's `matched` tokens. A block that only the
    /// engine's reports speak of is taken to be one.
    pub fn checkpointed(&self, prefix: &Prefix, matched: u32) -> u32 {
        let is_kept = |block: &Block| block.checkpoint > self.evicted_until;
        let mut within = prefix.blocks_up_to(matched).iter().rev();
        within.find(|block| self.get(block.hash).is_none_or(is_kept)).map_or(0, |block| block.end)
    }

    /// Notes a checkpoint at the last block within a prompt's first `tokens` that a longer one shares.
    pub fn checkpoint(&mut self, prefix: &Prefix, tokens: u32) {
        let whole = prefix.blocks_up_to(tokens).len().min(prefix.whole_blocks().len());
        if let Some(last) = prefix.blocks()[..whole].last()
            && let Some(block) =
                self.blocks.get_mut(&last.hash).or_else(|| self.pinned.get_mut(&last.hash))
        {
            block.checkpoint = LastUse(self.latest.0 + 1);
        }
    }

    /// Adds a user to a prompt's blocks.
    pub fn acquire(&mut self, prefix: &Prefix, added: impl FnMut(u64)) {
        self.contents.tidy();
        let take_up = |block: &mut Block| {
            block.users += 1;
            block.uses = block.uses.saturating_add(1);
        };
        self.touch(prefix, Some(1), take_up, added);
    }

    /// Takes a user from a prompt's blocks, and returns the last use that they now bear. Missing ones
    /// are added if the prompt `was_served`.
    pub fn release(
        &mut self,
        prefix: &Prefix,
        was_served: bool,
        added: impl FnMut(u64),
    ) -> LastUse {
        let let_go = |block: &mut Block| block.users = block.users.saturating_sub(1);
        self.touch(prefix, was_served.then_some(0), let_go, added);
        self.latest
    }

    /// Makes a prompt's blocks the most recently used, its tail older than its head so that the tail
    /// is evicted first. Those that are missing are added with `users_of_new`, if that is given.
    fn touch(
        &mut self,
        prefix: &Prefix,
        users_of_new: Option<u32>,
        mut change: impl FnMut(&mut Block),
        mut added: impl FnMut(u64),
    ) {
        self.latest.0 += 1;
        let used = self.latest;
        let mut update = |block: &mut Block, contents: &mut Contents| {
            contents.remove(block);
            change(block);
            block.used = used;
            contents.add(block);
        };
        for (index, of_prompt) in prefix.blocks().iter().enumerate().rev() {
            match self.blocks.entry(of_prompt.hash) {
                Entry::Occupied(mut entry) => {
                    update(entry.get_mut(), &mut self.contents);
                    entry.to_back();
                }
                Entry::Vacant(entry) => {
                    if !self.pinned.is_empty()
                        && let hash_map::Entry::Occupied(pinned) = self.pinned.entry(of_prompt.hash)
                    {
                        update(entry.insert(pinned.remove()), &mut self.contents);
                    } else if let Some(users) = users_of_new
                        && of_prompt.end <= self.capacity
                    {
                        let tokens = prefix.block_len(index).max(LEAST_BLOCK_TOKENS);
                        let block = Block { tokens, users, uses: 1, used, checkpoint: LastUse(0) };
                        self.contents.add(entry.insert(block));
                        added(of_prompt.hash);
                    }
                }
            }
        }
    }

    pub fn occupy(&mut self, key: u64, tokens: u32) {
        if tokens >= LEAST_BLOCK_TOKENS && !self.blocks.contains_key(&key) {
            self.latest.0 += 1;
            let block =
                Block { tokens, users: 0, uses: 1, used: self.latest, checkpoint: LastUse(0) };
            self.contents.add(&block);
            self.blocks.insert(key, block);
        }
    }

    /// Takes back one use of a block, and says whether that has removed it.
    pub fn retract(&mut self, hash: u64) -> bool {
        let block = self.blocks.get_mut(&hash).or_else(|| self.pinned.get_mut(&hash));
        let Some(block) = block else { return false };
        block.uses = block.uses.saturating_sub(1);
        block.uses == 0 && self.remove(hash)
    }

    /// Puts back, as the oldest, what there is room for of the blocks evicted last.
    pub fn restore(&mut self, mut added: impl FnMut(u64)) {
        while let Some(&(hash, block)) = self.evicted.back()
            && self.tokens() + u64::from(block.tokens) <= self.capacity.into()
        {
            self.evicted.pop_back();
            self.evicted_tokens -= u64::from(block.tokens);
            if !self.blocks.contains_key(&hash) && !self.pinned.contains_key(&hash) {
                // Its users may have ended meanwhile.
                let block = Block { users: 0, ..block };
                self.contents.add(&block);
                self.blocks.insert(hash, block);
                self.blocks.to_front(&hash);
                self.evicted_until =
                    LastUse(block.checkpoint.max(LastUse(1)).0 - 1).min(self.evicted_until);
                added(hash);
            }
        }
    }

    /// Notes that the engine has evicted a block, and so all older ones. Says whether it was here.
    pub fn lose(&mut self, hash: u64) -> bool {
        let was_here = self.remove(hash);
        if was_here {
            self.forget_evicted();
        }
        was_here
    }

    fn remove(&mut self, hash: u64) -> bool {
        let block = self.blocks.remove(&hash).or_else(|| self.pinned.remove(&hash));
        block.inspect(|block| self.contents.remove(block)).is_some()
    }

    /// Evicts the least recently used block, if there are more than the pool holds.
    pub fn evict_oldest(&mut self, pins_blocks_in_use: bool) -> Option<u64> {
        while self.tokens() > self.capacity.into() {
            let (hash, block) = self.blocks.pop_front()?;
            if block.users == 0 || !pins_blocks_in_use {
                self.contents.remove(&block);
                self.evicted_until = block.used;
                self.remember_evicted(hash, block);
                return Some(hash);
            }
            self.pinned.insert(hash, block);
        }
        None
    }

    pub fn clear(&mut self, mut removed: impl FnMut(u64)) {
        self.blocks.drain().chain(self.pinned.drain()).for_each(|(hash, _)| removed(hash));
        self.contents = Contents::default();
        self.forget_evicted();
    }

    fn remember_evicted(&mut self, hash: u64, block: Block) {
        // One that only requests in flight have used may never have been computed.
        if block.uses > block.users {
            self.evicted.push_back((hash, block));
            self.evicted_tokens += u64::from(block.tokens);
        }
        while let Some(&(_, oldest)) = self.evicted.front()
            && self.evicted_tokens - u64::from(oldest.tokens) >= self.occupancy().in_use
        {
            self.evicted.pop_front();
            self.evicted_tokens -= u64::from(oldest.tokens);
        }
    }

    fn forget_evicted(&mut self) {
        self.evicted.clear();
        self.evicted_tokens = 0;
    }

    fn tokens(&self) -> u64 {
        self.occupancy().in_use + self.occupancy().idle
    }
}
