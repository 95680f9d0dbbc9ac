//! The CPU tier: a second cache, from which blocks that the GPU has evicted can be loaded.
//!
//! Blocks are copied to it as they are computed, so it holds what the GPU does too.

use hashlink::LinkedHashMap;

use super::link::Link;
use crate::prefix::Block;

#[derive(Debug)]
pub(super) struct CpuTier {
    capacity: u64,
    /// The next to be evicted is first.
    blocks: LinkedHashMap<u64, u32>,
    tokens: u64,
    pub link: Link,
}

impl CpuTier {
    pub fn new(capacity: u32, seconds_per_token: f64) -> Self {
        Self {
            capacity: capacity.into(),
            blocks: LinkedHashMap::new(),
            tokens: 0,
            link: Link::new(seconds_per_token),
        }
    }

    /// How many of these it has, from the first on.
    pub fn look_up(&self, blocks: &[Block]) -> usize {
        blocks.iter().take_while(|block| self.has(block.hash)).count()
    }

    pub fn has(&self, hash: u64) -> bool {
        self.blocks.contains_key(&hash)
    }

    pub fn store(&mut self, hash: u64, tokens: u32, mut on_evicted: impl FnMut(u64)) {
        if self.blocks.insert(hash, tokens).is_none() {
            self.tokens += u64::from(tokens);
        }
        while self.tokens > self.capacity
            && let Some((oldest, evicted)) = self.blocks.pop_front()
        {
            self.tokens -= u64::from(evicted);
            on_evicted(oldest);
        }
    }

    /// Makes a prompt the most recently used, so that its tail is evicted before its head.
    pub fn touch(&mut self, blocks: &[Block]) {
        blocks.iter().rev().for_each(|block| _ = self.blocks.to_back(&block.hash));
    }

    pub fn clear(&mut self) {
        self.blocks.clear();
        self.tokens = 0;
    }
}
