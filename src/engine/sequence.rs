//! One request inside the engine, and the KV space that it holds.

use std::time::Duration;

use super::account::Account;
use super::checkpoints::{Checkpoints, Span};
use super::journal::{Page, StoredPage};
use super::pool::KvPool;
use super::profile::Profile;
use super::timing::{Picos, duration_of};
use crate::prefix::{Block, Prefix, hash_pair};

/// A request's part in a split.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum KvTransfer {
    /// It keeps its blocks after its end, until it is aborted.
    Offer,
    /// It receives the KV of its prompt, and computes none.
    Pull,
}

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
    /// While it runs on a hybrid model.
    checkpoints: Option<Box<Checkpoints>>,
    /// KV that it has had to compute again although another request was using the same.
    copied_tokens: u32,
    /// Under speculative decoding, the steps that it has decoded in.
    decode_steps: u32,
    pub(super) transfer: Option<KvTransfer>,
    /// When what it pulls, or found in the CPU tier, will have reached the GPU.
    pub(super) loaded_at: Picos,
    pub(super) account: Account,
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
            checkpoints: None,
            copied_tokens: 0,
            decode_steps: 0,
            transfer: None,
            loaded_at: 0,
            account: Account::default(),
        }
    }

    pub fn with_priority(self, priority: i32) -> Self {
        Self { rank: (priority, 0), ..self }
    }

    pub fn with_transfer(self, transfer: Option<KvTransfer>) -> Self {
        Self { transfer, ..self }
    }

    /// After its first token, a preemption leaves it to compute its prompt for itself.
    pub(super) fn is_pulling(&self) -> bool {
        self.transfer == Some(KvTransfer::Pull) && self.generated == 0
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

    /// Takes up its cached blocks, provided that all the rest of it would fit too. `budget` is the
    /// most tokens that this step would give it.
    pub(super) fn admit(
        &mut self,
        now: Picos,
        budget: u32,
        pool: &mut KvPool,
        profile: &Profile,
    ) -> bool {
        let blocks = self.cacheable(profile.page_tokens);
        let (found, found_idle) = pool.look_up(blocks);
        if profile.is_hybrid() {
            return self.admit_at_checkpoint(now, budget, found, pool, profile);
        }
        let needed = (self.tokens() - self.end_of(found)).next_multiple_of(profile.page_tokens)
            + profile.state_pages();
        if needed + found_idle > pool.available() {
            return false;
        }
        let hit = self.matched(found, pool, profile);
        self.share_blocks(found, pool);
        self.begin(now, hit, 0, pool, profile);
        true
    }

    /// The same on a hybrid model, where KV past the last checkpoint is of no use.
    fn admit_at_checkpoint(
        &mut self,
        now: Picos,
        budget: u32,
        found: usize,
        pool: &mut KvPool,
        profile: &Profile,
    ) -> bool {
        let matched = self.matched(found, pool, profile);
        let Some(mut checkpoints) =
            Checkpoints::look_up(self.id, &self.prefix, matched, self.is_pulling(), pool, profile)
        else {
            return false;
        };
        let hit = checkpoints.hit;
        let found = (0..found).find(|&blocks| self.end_of(blocks) >= hit).unwrap_or(found);
        let (_, found_idle) = pool.look_up(&self.prefix.blocks()[..found]);
        let to_load = hit.saturating_sub(self.end_of(found));
        let chunk = self.chunk_from(hit, budget, Some(&checkpoints), profile);
        let needed = checkpoints.room_to_admit(&self.prefix, self.tokens(), chunk, pool, profile)
            + u64::from(found_idle + to_load + profile.state_pages());
        if chunk == 0
            || needed > pool.available().into()
            || checkpoints.hit_is_unwritten(&self.prefix, pool)
        {
            return false;
        }
        self.prefix.blocks()[..found].iter().for_each(|block| pool.take_back(block.hash));
        self.share_blocks(found, pool);
        let absent = checkpoints.take_hit(&self.prefix, pool);
        self.begin(now, hit, absent, pool, profile);
        self.checkpoints = Some(Box::new(checkpoints));
        true
    }

    /// The tokens whose KV it could use, given the blocks `found` on the GPU.
    fn matched(&self, found: usize, pool: &KvPool, profile: &Profile) -> u32 {
        if self.is_pulling() {
            return profile.usable_hit(self.tokens(), self.tokens());
        }
        let beyond = &self.cacheable(profile.page_tokens)[found..];
        let in_tier = pool.cpu_tier.as_ref().map_or(0, |tier| tier.look_up(beyond));
        profile.usable_hit(self.tokens(), self.end_of(found + in_tier))
    }

    fn share_blocks(&mut self, blocks: usize, pool: &mut KvPool) {
        for block in &self.prefix.blocks()[..blocks] {
            pool.share(block.hash);
        }
        self.shared_blocks = blocks;
    }

    /// Starts at its hit. What the GPU lacks of that is pulled or loaded, with `also_absent`.
    fn begin(
        &mut self,
        now: Picos,
        hit: u32,
        also_absent: u32,
        pool: &mut KvPool,
        profile: &Profile,
    ) {
        self.account.admitted(duration_of(now));
        self.state_tokens = profile.state_pages();
        pool.allocate(self.state_tokens);
        self.computed = hit.min(self.end_of(self.shared_blocks));
        if self.is_pulling() {
            let lacking = self.tokens() - self.computed + also_absent;
            self.loaded_at = pool.from_prefill_workers.load(now, lacking);
            self.extend(hit - self.computed, pool, profile.page_tokens);
        } else if let Some(tier) = &mut pool.cpu_tier {
            tier.touch(self.cacheable(profile.page_tokens));
            let tokens = hit - self.computed;
            if tokens + also_absent > 0 {
                self.loaded_at = tier.link.load(now, tokens + also_absent);
                self.extend(tokens, pool, profile.page_tokens);
            }
        }
        self.cached_tokens.get_or_insert(self.computed);
    }

    /// The tokens of its prefill that it would take of a step's `budget`.
    pub(super) fn chunk(&self, budget: u32, profile: &Profile) -> u32 {
        self.chunk_from(self.computed, budget, self.checkpoints.as_deref(), profile)
    }

    fn chunk_from(
        &self,
        start: u32,
        budget: u32,
        checkpoints: Option<&Checkpoints>,
        profile: &Profile,
    ) -> u32 {
        let wanted = (self.tokens() - start).min(budget);
        let is_last = start + wanted == self.tokens();
        checkpoints.map_or(wanted, |checkpoints| checkpoints.chunk(start, wanted, is_last, profile))
    }

    /// How many of a step's `drafts` are accepted. Fractions add up over the steps, so that a run
    /// needs no random numbers.
    pub(super) fn accept(&mut self, drafts: u32, profile: &Profile) -> u32 {
        let in_all = |steps: u32| (f64::from(steps) * profile.accepted_per_step()) as u64;
        let accepted = in_all(self.decode_steps + 1) - in_all(self.decode_steps);
        self.decode_steps += 1;
        (accepted as u32).min(drafts).min(self.output_tokens - self.generated - 1)
    }

    /// The decode steps from here in which it frees nothing. `None` until its prefill has settled.
    pub(super) fn quiet_steps(&self) -> Option<u32> {
        self.checkpoints.as_ref().map_or(Some(u32::MAX), |held| held.quiet_steps(self.computed))
    }

    /// Schedules `tokens` more. The blocks that they complete can be found at once.
    pub(super) fn extend(&mut self, tokens: u32, pool: &mut KvPool, page_tokens: u32) -> bool {
        let end = self.computed + tokens;
        let beyond_shared = end.saturating_sub(self.end_of(self.shared_blocks));
        let mut lacking = 0;
        if beyond_shared > self.own_tokens {
            lacking = beyond_shared.next_multiple_of(page_tokens) - self.own_tokens;
        }
        let has_room = if self.checkpoints.is_some() {
            self.extend_checkpoints(end, lacking, pool)
        } else {
            lacking == 0 || pool.allocate(lacking)
        };
        if !has_room {
            return false;
        }
        self.own_tokens += lacking;
        self.computed = end;
        while let Some(&block) = self.cacheable(page_tokens).get(self.shared_blocks)
            && block.end <= self.computed
        {
            let length = self.prefix.block_len(self.shared_blocks);
            self.publish(block.hash, length, pool);
            pool.announce(block.hash, length, || self.page_after_shared(block.hash, length));
            self.own_tokens -= length;
            self.shared_blocks += 1;
        }
        true
    }

    fn page_after_shared(&self, hash: u64, tokens: u32) -> StoredPage {
        let start = self.end_of(self.shared_blocks);
        StoredPage {
            request: self.id,
            page: Page { hash, is_checkpoint: false },
            tokens: start..start + tokens,
            parent: self.prefix.blocks()[..self.shared_blocks].last().map(|block| block.hash),
        }
    }

    /// Announces the pages that its output has filled, which the pool keeps as one under `key`.
    fn announce_output(&self, key: u64, page_tokens: u32, pool: &mut KvPool) {
        let Some(journal) = &mut pool.journal else { return };
        let mut next = self.page_after_shared(key, page_tokens);
        while next.tokens.end <= self.computed {
            journal.stored(key, next.clone());
            next.parent = Some(next.page.hash);
            next.page.hash = hash_pair(key, next.tokens.end.into());
            next.tokens = next.tokens.end..next.tokens.end + page_tokens;
        }
    }

    fn extend_checkpoints(&mut self, end: u32, for_kv: u32, pool: &mut KvPool) -> bool {
        let span = Span { start: self.computed, end, is_decode: self.is_decoding() };
        self.checkpoints.as_mut().is_some_and(|held| held.extend(&self.prefix, span, for_kv, pool))
    }

    /// For want of a checkpoint, a hybrid model computes KV that is cached, and vLLM keeps both copies.
    fn publish(&mut self, hash: u64, tokens: u32, pool: &mut KvPool) {
        if self.checkpoints.is_some() {
            if pool.is_in_use(hash) {
                pool.share(hash);
                self.copied_tokens += tokens;
                return;
            }
            pool.set_aside(hash);
        }
        pool.publish(hash, tokens);
    }

    /// Gives everything back, tail first. Full pages of output stay cached, as in vLLM.
    pub(super) fn release(&mut self, pool: &mut KvPool, page_tokens: u32) {
        let own = self.computed.saturating_sub(self.end_of(self.shared_blocks));
        let full_pages = own / page_tokens * page_tokens;
        pool.deallocate(self.own_tokens - full_pages + std::mem::take(&mut self.state_tokens));
        let unmatchable = hash_pair(!self.id, self.computed.into());
        let left_behind = full_pages + std::mem::take(&mut self.copied_tokens);
        if left_behind > 0 {
            pool.publish(unmatchable, left_behind);
            pool.release(unmatchable);
            self.announce_output(unmatchable, page_tokens, pool);
        }
        if let Some(tier) = &mut pool.cpu_tier {
            tier.touch(&self.prefix.blocks()[..self.shared_blocks]);
        }
        for block in self.prefix.blocks()[..self.shared_blocks].iter().rev() {
            pool.release(block.hash);
        }
        if let Some(checkpoints) = self.checkpoints.take() {
            let has_finished = self.generated >= self.output_tokens;
            checkpoints.release(&self.prefix, !unmatchable, has_finished, pool);
        }
        (self.computed, self.shared_blocks, self.own_tokens) = (0, 0, 0);
    }
}
