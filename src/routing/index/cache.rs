//! The blocks that one worker is thought to have, in order of use.

use std::collections::{VecDeque, hash_map};

use foldhash::HashMap;
use hashlink::LinkedHashMap;
use hashlink::linked_hash_map::Entry;
use smallvec::SmallVec;

use crate::prefix::Prefix;

/// Tiny blocks count as this many tokens, which bounds a cache's entries by its capacity.
const LEAST_BLOCK_TOKENS: u32 = 16;

/// When a block was used, counted in uses of its worker's cache. Later is greater.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::routing) struct LastUse(u64);

#[derive(Debug, Clone, Copy)]
pub(super) struct Block {
    tokens: u32,
    /// The requests in flight that use it. With none it is idle, and the engine may evict it.
    users: u32,
    /// The requests that have ever used it, less those that were refused.
    uses: u32,
    used: LastUse,
}

/// Tokens of blocks that fell idle together.
#[derive(Debug, Clone, Copy, Default)]
pub(in crate::routing) struct IdleRun {
    pub last_use: LastUse,
    pub tokens: u32,
}

pub(in crate::routing) type IdleRuns = SmallVec<[IdleRun; 2]>;

/// How a worker's KV pool is taken up, in tokens. A block that prompts share counts once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::routing) struct Occupancy {
    /// By the prompts in flight. More than the pool means that some wait in the engine.
    pub in_use: u64,
    pub idle: u64,
}

impl Occupancy {
    fn part_for(&mut self, block: &Block) -> &mut u64 {
        if block.users > 0 { &mut self.in_use } else { &mut self.idle }
    }

    fn add(&mut self, block: &Block) {
        *self.part_for(block) += u64::from(block.tokens);
    }

    fn remove(&mut self, block: &Block) {
        *self.part_for(block) -= u64::from(block.tokens);
    }
}

/// It is bounded by the worker's KV pool, or by its prompts in flight if they are more.
#[derive(Debug, Default)]
pub(super) struct Cache {
    /// Least recently used first.
    blocks: LinkedHashMap<u64, Block>,
    /// Those whose turn to be evicted came while they were in use.
    pinned: HashMap<u64, Block>,
    occupancy: Occupancy,
    pub capacity: u32,
    latest: LastUse,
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
        self.occupancy
    }

    pub fn most_blocks(&self) -> usize {
        (self.capacity / LEAST_BLOCK_TOKENS) as usize
    }

    pub fn is_in_use(&self, hash: u64) -> bool {
        let block = self.blocks.get(&hash).or_else(|| self.pinned.get(&hash));
        block.is_some_and(|block| block.users > 0)
    }

    /// `None` if the block is in use or absent.
    pub fn idle_since(&self, hash: u64) -> Option<LastUse> {
        self.blocks.get(&hash).filter(|block| block.users == 0).map(|block| block.used)
    }

    /// About how many tokens have been used since then, or are in use.
    pub fn tokens_since(&self, last_use: LastUse) -> f64 {
        let oldest = self.blocks.front().map_or(last_use, |(_, block)| block.used);
        let age = |used: LastUse| (self.latest.0 + 1 - used.0) as f64;
        self.occupancy.in_use as f64
            + self.occupancy.idle as f64 * (age(last_use) / age(oldest)).min(1.0)
    }

    pub fn idle_before(&self, last_use: LastUse) -> Vec<u64> {
        let older = self.blocks.iter().take_while(|(_, block)| block.used < last_use);
        older.filter(|(_, block)| block.users == 0).map(|(&hash, _)| hash).collect()
    }

    /// Adds a user to a prompt's blocks, and returns those that were idle.
    pub fn acquire(&mut self, prefix: &Prefix, added: impl FnMut(u64)) -> IdleRuns {
        let mut reused = IdleRuns::new();
        let take_up = |block: &mut Block| {
            match reused.last_mut() {
                _ if block.users > 0 => {}
                Some(run) if run.last_use == block.used => run.tokens += block.tokens,
                _ => reused.push(IdleRun { last_use: block.used, tokens: block.tokens }),
            }
            (block.users, block.uses) = (block.users + 1, block.uses.saturating_add(1));
        };
        self.touch(prefix, Some(1), take_up, added);
        reused
    }

    /// Takes a user from a prompt's blocks, and returns those that are now idle. Missing ones are
    /// added if the prompt `was_served`.
    pub fn release(
        &mut self,
        prefix: &Prefix,
        was_served: bool,
        added: impl FnMut(u64),
    ) -> IdleRun {
        let idle_before = self.occupancy.idle;
        let let_go = |block: &mut Block| block.users = block.users.saturating_sub(1);
        self.touch(prefix, was_served.then_some(0), let_go, added);
        let tokens = u32::try_from(self.occupancy.idle - idle_before).unwrap_or(u32::MAX);
        IdleRun { last_use: self.latest, tokens }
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
        let mut update = |block: &mut Block, occupancy: &mut Occupancy| {
            occupancy.remove(block);
            change(block);
            block.used = used;
            occupancy.add(block);
        };
        for (index, of_prompt) in prefix.blocks().iter().enumerate().rev() {
            match self.blocks.entry(of_prompt.hash) {
                Entry::Occupied(mut entry) => {
                    update(entry.get_mut(), &mut self.occupancy);
                    entry.to_back();
                }
                Entry::Vacant(entry) => {
                    if !self.pinned.is_empty()
                        && let hash_map::Entry::Occupied(pinned) = self.pinned.entry(of_prompt.hash)
                    {
                        update(entry.insert(pinned.remove()), &mut self.occupancy);
                    } else if let Some(users) = users_of_new
                        && of_prompt.end <= self.capacity
                    {
                        let tokens = prefix.block_len(index).max(LEAST_BLOCK_TOKENS);
                        let block = Block { tokens, users, uses: 1, used };
                        self.occupancy.add(entry.insert(block));
                        added(of_prompt.hash);
                    }
                }
            }
        }
    }

    pub fn occupy(&mut self, key: u64, tokens: u32) -> u32 {
        if tokens < LEAST_BLOCK_TOKENS || self.blocks.contains_key(&key) {
            return 0;
        }
        let block = Block { tokens, users: 0, uses: 1, used: self.latest };
        self.occupancy.add(&block);
        self.blocks.insert(key, block);
        tokens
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
                self.occupancy.add(&block);
                self.blocks.insert(hash, block);
                self.blocks.to_front(&hash);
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
        block.inspect(|block| self.occupancy.remove(block)).is_some()
    }

    /// Evicts the least recently used block, if there are more than the pool holds.
    pub fn evict_oldest(&mut self, pins_blocks_in_use: bool) -> Option<u64> {
        while self.tokens() > self.capacity.into() {
            let (hash, block) = self.blocks.pop_front()?;
            if block.users == 0 || !pins_blocks_in_use {
                self.occupancy.remove(&block);
                self.remember_evicted(hash, block);
                return Some(hash);
            }
            self.pinned.insert(hash, block);
        }
        None
    }

    pub fn clear(&mut self, mut removed: impl FnMut(u64)) {
        self.blocks.drain().chain(self.pinned.drain()).for_each(|(hash, _)| removed(hash));
        self.occupancy = Occupancy::default();
        self.forget_evicted();
    }

    fn remember_evicted(&mut self, hash: u64, block: Block) {
        // One that only requests in flight have used may never have been computed.
        if block.uses > block.users {
            self.evicted.push_back((hash, block));
            self.evicted_tokens += u64::from(block.tokens);
        }
        while let Some(&(_, oldest)) = self.evicted.front()
            && self.evicted_tokens - u64::from(oldest.tokens) >= self.occupancy.in_use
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
        self.occupancy.in_use + self.occupancy.idle
    }
}
