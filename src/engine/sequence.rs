//! One request inside the engine, and the KV space that it holds.

use std::time::Duration;

use super::pool::KvPool;
use super::profile::Profile;
use super::timing::Picos;
use crate::prefix::{Block, Prefix, hash_pair};

#[derive(Debug)]
pub(crate) struct Sequence {
    pub id: u64,
    /// Its priority, and its number in order of arrival. The lowest goes first.
    pub(super) rank: (i32, u64),
    /// Its blocks end on page boundaries, except perhaps the last.
    prefix: Prefix,
    pub output_tokens: u32,
    pub generated: u32,
    pub last_token_at: Duration,
    /// Tokens whose KV exists or is scheduled.
    pub computed: u32,
    /// The hit at its first admission. A preemption doesn't change what is reported.
    pub cached_tokens: Option<u32>,
    /// Leading blocks of the prompt that it is a user of, and its own pages beyond them.
    shared_blocks: usize,
    own_tokens: u32,
    state_tokens: u32,
    /// When what it found in the CPU tier will have reached the GPU.
    pub(super) loaded_at: Picos,
}

impl Sequence {
    pub fn new(id: u64, prefix: Prefix, output_tokens: u32) -> Self {
        Self {
            id,
            rank: (0, 0),
            prefix,
            output_tokens,
            generated: 0,
            last_token_at: Duration::ZERO,
            computed: 0,
            cached_tokens: None,
            shared_blocks: 0,
            own_tokens: 0,
            state_tokens: 0,
            loaded_at: 0,
        }
    }

    pub fn with_priority(self, priority: i32) -> Self {
        Self { rank: (priority, 0), ..self }
    }

    pub fn tokens(&self) -> u32 {
        self.prefix.tokens() + self.generated
    }

    pub fn is_decoding(&self) -> bool {
        self.generated > 0 && self.computed + 1 == self.tokens()
    }

    fn cacheable(&self, page_tokens: u32) -> &[Block] {
        let blocks = self.prefix.blocks();
        &blocks[..blocks.len() - usize::from(!self.prefix.tokens().is_multiple_of(page_tokens))]
    }

    fn end_of(&self, blocks: usize) -> u32 {
        blocks.checked_sub(1).map_or(0, |last| self.prefix.blocks()[last].end)
    }

    /// Takes up its cached blocks, provided that all the rest of it would fit too.
    pub(super) fn admit(&mut self, now: Picos, pool: &mut KvPool, profile: &Profile) -> bool {
        let (found, found_idle) = pool.look_up(self.cacheable(profile.page_tokens));
        let cached = self.end_of(found);
        let needed =
            (self.tokens() - cached).next_multiple_of(profile.page_tokens) + profile.state_pages();
        if needed + found_idle > pool.available() {
            return false;
        }
        for block in &self.prefix.blocks()[..found] {
            pool.share(block.hash);
        }
        self.state_tokens = profile.state_pages();
        pool.allocate(self.state_tokens);
        self.shared_blocks = found;
        self.computed = profile.usable_hit(self.tokens(), cached);
        self.load(now, pool, profile);
        self.cached_tokens.get_or_insert(self.computed);
        true
    }

    /// Takes room for the blocks that the CPU tier has beyond the GPU's hit, and begins their load.
    fn load(&mut self, now: Picos, pool: &mut KvPool, profile: &Profile) {
        let Some(tier) = &mut pool.cpu_tier else { return };
        let blocks = self.cacheable(profile.page_tokens);
        let found = self.shared_blocks + tier.look_up(&blocks[self.shared_blocks..]);
        tier.touch(blocks);
        let tokens = profile.usable_hit(self.tokens(), self.end_of(found)) - self.computed;
        if tokens > 0 {
            self.loaded_at = tier.load(now, tokens);
            self.extend(tokens, pool, profile.page_tokens);
        }
    }

    /// Schedules `tokens` more. The blocks that they complete can be found at once.
    pub(super) fn extend(&mut self, tokens: u32, pool: &mut KvPool, page_tokens: u32) -> bool {
        let beyond_shared =
            (self.computed + tokens).saturating_sub(self.end_of(self.shared_blocks));
        if beyond_shared > self.own_tokens {
            let wanted = beyond_shared.next_multiple_of(page_tokens);
            if !pool.allocate(wanted - self.own_tokens) {
                return false;
            }
            self.own_tokens = wanted;
        }
        self.computed += tokens;
        while let Some(&block) = self.cacheable(page_tokens).get(self.shared_blocks)
            && block.end <= self.computed
        {
            let length = self.prefix.block_len(self.shared_blocks);
            pool.publish(block.hash, length);
            pool.cpu_tier.iter_mut().for_each(|tier| tier.store(block.hash, length));
            if let Some(journal) = &mut pool.journal {
                journal.stored(block.hash, self.id, self.shared_blocks);
            }
            self.own_tokens -= length;
            self.shared_blocks += 1;
        }
        true
    }

    /// Gives everything back, tail first. Full pages of output stay cached, as in vLLM.
    pub(super) fn release(&mut self, pool: &mut KvPool, page_tokens: u32) {
        let own = self.computed.saturating_sub(self.end_of(self.shared_blocks));
        let full_pages = own / page_tokens * page_tokens;
        pool.deallocate(self.own_tokens - full_pages + std::mem::take(&mut self.state_tokens));
        if full_pages > 0 {
            let unmatchable = hash_pair(!self.id, self.computed.into());
            pool.publish(unmatchable, full_pages);
            pool.release(unmatchable);
        }
        if let Some(tier) = &mut pool.cpu_tier {
            tier.touch(&self.prefix.blocks()[..self.shared_blocks]);
        }
        for block in self.prefix.blocks()[..self.shared_blocks].iter().rev() {
            pool.release(block.hash);
        }
        (self.computed, self.shared_blocks, self.own_tokens) = (0, 0, 0);
    }
}
