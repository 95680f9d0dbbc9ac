//! One request's sliding windows or recurrent states, and the checkpoints that it leaves of them.
//!
//! vLLM caches these only at a prompt's last page, and at a junction: where the prompt matched
//! cached KV that had no checkpoint. They fall idle as soon as the request has moved past them, so
//! they are evicted before its KV is. Pages are numbered from 1, by the page that they end.

use std::collections::VecDeque;

use super::journal::{Page, StoredPage};
use super::pool::KvPool;
use super::profile::{Layers, Layout, Profile};
use crate::prefix::{Prefix, hash_pair};

/// The tokens that a step computes for a request.
#[derive(Debug, Clone, Copy)]
pub(super) struct Span {
    pub start: u32,
    pub end: u32,
    pub is_decode: bool,
}

#[derive(Debug)]
pub(super) struct Checkpoints {
    request: u64,
    layout: Layout,
    is_async: bool,
    /// Each draft token needs a recurrent state of its own, in case the next is rejected.
    draft_states: u32,
    /// Where its hit ends.
    pub hit: u32,
    junction: u32,
    /// The number and hash of each cached page that it is a user of, in order.
    held: VecDeque<(u32, u64)>,
    /// Pages that no other request can find.
    own_pages: u32,
    /// The tokens whose steps had ended when its last step was scheduled, and its next will be.
    settled: u32,
    next_settled: u32,
    /// The number of the last page that it cached, or 0.
    tip: u32,
}

fn page_hash(prefix: &Prefix, end: u32) -> u64 {
    let blocks = prefix.blocks();
    hash_pair(blocks[blocks.partition_point(|block| block.end < end)].hash, end.into())
}

/// vLLM gives a page the same hash as the block of KV that ends with it, if there is one.
fn announced_hash(prefix: &Prefix, end: u32) -> u64 {
    let block = prefix.blocks().binary_search_by_key(&end, |block| block.end);
    block.map_or_else(|_| page_hash(prefix, end), |index| prefix.blocks()[index].hash)
}

impl Checkpoints {
    /// Finds the last checkpoint within the `matched` tokens whose KV is cached. It holds nothing yet.
    /// A request that `pulls` its KV is sent the checkpoint too.
    pub fn look_up(
        request: u64,
        prefix: &Prefix,
        matched: u32,
        pulls: bool,
        pool: &KvPool,
        profile: &Profile,
    ) -> Option<Self> {
        let layout = profile.layout()?;
        let is_missing =
            |page: &u32| !pulls && !pool.has_anywhere(page_hash(prefix, page * layout.page_tokens));
        let mut last = matched / layout.page_tokens;
        while let Some(missing) = Self::pages_before(layout, last).find(is_missing) {
            last = layout.aligned(missing - 1);
        }
        let hit = last * layout.page_tokens;
        Some(Self {
            request,
            layout,
            is_async: profile.async_scheduling,
            draft_states: profile.draft_tokens,
            hit,
            junction: if matched > hit { matched } else { 0 },
            held: VecDeque::new(),
            own_pages: 0,
            settled: hit,
            next_settled: hit,
            tip: 0,
        })
    }

    /// The pages of a checkpoint that ends with this one.
    fn pages_before(layout: Layout, last: u32) -> std::ops::RangeInclusive<u32> {
        last.saturating_sub(layout.checkpoint_pages) + 1..=last
    }

    fn hit_pages(&self, prefix: &Prefix) -> impl Iterator<Item = (u32, u64)> {
        let page_tokens = self.layout.page_tokens;
        Self::pages_before(self.layout, self.hit / page_tokens)
            .map(move |page| (page, page_hash(prefix, page * page_tokens)))
    }

    /// A recurrent layer reads its states before the step writes any, so it can't hit this step's.
    pub fn hit_is_unwritten(&self, prefix: &Prefix, pool: &KvPool) -> bool {
        self.layout.layers == Layers::Recurrent
            && self.hit_pages(prefix).any(|(_, hash)| pool.states.is_unwritten(hash))
    }

    /// The room that admission asks for besides the KV of the hit: enough for the first chunk, and
    /// for all of its `tokens`.
    pub fn room_to_admit(
        &self,
        prefix: &Prefix,
        tokens: u32,
        chunk: u32,
        pool: &KvPool,
        profile: &Profile,
    ) -> u64 {
        let Layout { layers, page_tokens, page_size, .. } = self.layout;
        let new_pages = |end: u32| u64::from(end.div_ceil(page_tokens) - self.hit / page_tokens);
        let room = |end: u32, pages: u64| {
            u64::from(end.next_multiple_of(profile.page_tokens) - self.hit)
                + pages * u64::from(page_size)
        };
        let end = self.hit + chunk;
        let (for_chunk, for_all) = match layers {
            // vLLM takes the hit's pages off the peak, so a long hit reserves no window.
            Layers::Window => {
                let peak = profile
                    .peak_pages(self.layout, tokens)
                    .min(tokens.div_ceil(page_tokens).into());
                (new_pages(end), peak.saturating_sub((self.hit / page_tokens).into()))
            }
            Layers::Recurrent => {
                let resend = (prefix.tokens() - 1) / page_tokens * page_tokens;
                let states = u64::from(1 + self.draft_states + u32::from(resend > self.hit));
                (0, states)
            }
        };
        let not_in_use = self.hit_pages(prefix).filter(|&(_, hash)| !pool.is_in_use(hash)).count();
        room(end, for_chunk).max(room(tokens, for_all)) + not_in_use as u64 * u64::from(page_size)
    }

    /// Becomes a user of the hit's pages. Returns the tokens that must come from the CPU tier.
    pub fn take_hit(&mut self, prefix: &Prefix, pool: &mut KvPool) -> u32 {
        self.held = self.hit_pages(prefix).collect();
        let absent = Vec::from_iter(self.held.iter().filter(|&&(_, hash)| !pool.share(hash)));
        for &&(page, _) in &absent {
            pool.allocate(self.layout.page_size);
            self.store(prefix, page, 0, pool);
        }
        absent.len() as u32 * self.layout.page_size
    }

    /// Caches a page in a step that began at `start`, and returns its hash.
    fn store(&self, prefix: &Prefix, page: u32, start: u32, pool: &mut KvPool) -> u64 {
        let Layout { page_tokens, page_size, .. } = self.layout;
        let end = page * page_tokens;
        let hash = page_hash(prefix, end);
        pool.publish(hash, page_size);
        pool.announce(hash, page_size, || {
            let start = start - start % page_tokens;
            StoredPage {
                request: self.request,
                page: Page { hash: announced_hash(prefix, end), is_checkpoint: true },
                tokens: start..end,
                parent: (start > 0).then(|| announced_hash(prefix, start)),
            }
        });
        hash
    }

    /// Shortens a chunk of a prefill, since a recurrent state can be kept only where one ends.
    pub fn chunk(&self, start: u32, wanted: u32, is_last: bool, profile: &Profile) -> u32 {
        let Layout { layers: Layers::Recurrent, page_tokens, .. } = self.layout else {
            return wanted;
        };
        let mut end = start + wanted;
        let aligned = end / page_tokens * page_tokens;
        if !is_last && (aligned > start || page_tokens <= profile.longest_chunk()) {
            end = aligned;
        }
        let stops = [start.next_multiple_of(page_tokens), self.junction];
        stops.into_iter().filter(|&stop| stop > start).fold(end, u32::min).saturating_sub(start)
    }

    /// The count of settled tokens at which a page is no longer read.
    fn passed_at(&self, page: u32) -> u32 {
        match self.layout.layers {
            Layers::Window => (page + self.layout.checkpoint_pages) * self.layout.page_tokens,
            Layers::Recurrent => page * self.layout.page_tokens + 1,
        }
    }

    /// Frees the pages that it has passed, and takes those of a step and room `for_kv`. False if
    /// the pool has too little.
    pub fn extend(&mut self, prefix: &Prefix, span: Span, for_kv: u32, pool: &mut KvPool) -> bool {
        let Layout { page_tokens, page_size, .. } = self.layout;
        let follows_a_decode = span.is_decode && self.next_settled == span.start;
        self.settled = if follows_a_decode { span.end - 1 } else { self.next_settled };
        let passed = self.held.partition_point(|&(page, _)| self.passed_at(page) <= self.settled);
        self.held.drain(..passed).rev().for_each(|(_, hash)| pool.release(hash));

        let ends = [prefix.tokens() - 1, prefix.tokens(), self.junction]
            .map(|end| self.layout.aligned(end / page_tokens));
        let is_kept = |page: &u32| {
            ends.iter().any(|&last| Self::pages_before(self.layout, last).contains(page))
        };
        let kept =
            Vec::from_iter((span.start / page_tokens + 1..=span.end / page_tokens).filter(is_kept));
        let own_pages = self.own_pages_in(span, &kept, prefix.tokens());
        let before = u64::from(self.own_pages) * u64::from(page_size);
        let after = (u64::from(own_pages) + kept.len() as u64) * u64::from(page_size);
        if after + u64::from(for_kv) > before + u64::from(pool.available()) {
            return false;
        }
        pool.deallocate(before as u32);
        pool.allocate(after as u32 + for_kv);
        self.own_pages = own_pages;
        self.next_settled = if self.is_async && !span.is_decode { span.start } else { span.end };
        for page in kept {
            let hash = self.store(prefix, page, span.start, pool);
            self.held.push_back((page, hash));
            self.tip = page;
            if self.layout.layers == Layers::Recurrent {
                pool.states.note_unwritten(hash);
            }
        }
        true
    }

    /// The pages that a step uses, apart from those that are cached or about to be `kept`.
    fn own_pages_in(&self, span: Span, kept: &[u32], prompt: u32) -> u32 {
        let Layout { layers, page_tokens, checkpoint_pages, .. } = self.layout;
        if layers == Layers::Window {
            let passed = (self.settled / page_tokens).saturating_sub(checkpoint_pages);
            let cached = (self.held.len() + kept.len()) as u32;
            return span.end.div_ceil(page_tokens) - passed - cached;
        }
        if span.is_decode && self.settled >= span.start {
            return 1 + self.draft_states + u32::from(self.has_state_of_output(prompt));
        }
        let pages = [0, self.settled, span.start, span.end].map(|end| end.div_ceil(page_tokens));
        let is_cached = |page| kept.contains(&page) || self.held.iter().any(|held| held.0 == page);
        let states = pages.windows(2).filter(|pair| pair[1] > pair[0] && !is_cached(pair[1]));
        states.count() as u32 + self.draft_states
    }

    /// vLLM keeps the state at the last page that the output filled, for a turn that repeats it.
    fn has_state_of_output(&self, prompt: u32) -> bool {
        self.layout.layers == Layers::Recurrent
            && self.settled / self.layout.page_tokens > prompt / self.layout.page_tokens
    }

    /// The decode steps from here in which it frees nothing. `None` until its prefill has settled.
    pub fn quiet_steps(&self, computed: u32) -> Option<u32> {
        let until_passed = |&(page, _): &(u32, u64)| self.passed_at(page).saturating_sub(computed);
        (self.settled + 1 >= computed).then(|| self.held.front().map_or(u32::MAX, until_passed))
    }

    /// Gives everything back. `unmatchable` is a hash that no prompt has.
    pub fn release(self, prefix: &Prefix, unmatchable: u64, has_finished: bool, pool: &mut KvPool) {
        let Layout { layers, page_tokens, page_size, .. } = self.layout;
        let hash_at = |end: u32| (end > 0).then(|| page_hash(prefix, end));
        let mut tip = hash_at(self.tip * page_tokens);
        let mut own_pages = self.own_pages;
        if self.has_state_of_output(prefix.tokens()) && own_pages > 0 {
            own_pages -= 1;
            pool.publish(unmatchable, page_size);
            pool.release(unmatchable);
            tip = Some(unmatchable);
        }
        pool.deallocate(own_pages * page_size);
        self.held.iter().rev().for_each(|&(_, hash)| pool.release(hash));
        if layers == Layers::Recurrent && has_finished {
            pool.supersede_state(hash_at(self.hit), hash_at(self.junction), tip);
        }
    }
}
