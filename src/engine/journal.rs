//! What has become of the pages in the pool and the CPU tier, for a driver that publishes KV events.

use std::ops::Range;

use foldhash::HashMap;
use smallvec::SmallVec;

/// A page as vLLM names it, which two entries of the pool may share.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Page {
    /// Of its prompt, up to its end.
    pub hash: u64,
    /// It is part of a window or a state, and not of the KV of full attention.
    pub is_checkpoint: bool,
}

/// A page that can now be found.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct StoredPage {
    pub request: u64,
    pub page: Page,
    /// Its own tokens or, for a checkpoint's page, all since the start of its step.
    pub tokens: Range<u32>,
    /// The hash of the page that ends where those begin.
    pub parent: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum CacheChange {
    Stored(StoredPage),
    Evicted(Page),
    Offloaded(Page),
    EvictedFromTier(Page),
    Cleared,
}

#[derive(Debug, Default)]
pub(super) struct Journal {
    pub changes: Vec<CacheChange>,
    /// By the pool's key. One entry of the pool holds all of a request's output.
    in_pool: HashMap<u64, SmallVec<[Page; 1]>>,
    in_tier: HashMap<u64, Page>,
}

impl Journal {
    pub fn stored(&mut self, key: u64, stored: StoredPage) {
        let pages = self.in_pool.entry(key).or_default();
        if pages.first() != Some(&stored.page) {
            pages.push(stored.page);
            self.changes.push(CacheChange::Stored(stored));
        }
    }

    pub fn renamed(&mut self, key: u64, new_key: u64) {
        if let Some(pages) = self.in_pool.remove(&key) {
            self.in_pool.insert(new_key, pages);
        }
    }

    pub fn evicted(&mut self, key: u64) {
        let pages = self.in_pool.remove(&key).unwrap_or_default();
        self.changes.extend(pages.into_iter().rev().map(CacheChange::Evicted));
    }

    pub fn offloaded(&mut self, key: u64) {
        if let Some(&page) = self.in_pool.get(&key).and_then(|pages| pages.first())
            && self.in_tier.insert(key, page).is_none()
        {
            self.changes.push(CacheChange::Offloaded(page));
        }
    }

    pub fn evicted_from_tier(&mut self, key: u64) {
        self.changes.extend(self.in_tier.remove(&key).map(CacheChange::EvictedFromTier));
    }

    pub fn cleared(&mut self) {
        self.in_pool.clear();
        self.in_tier.clear();
        self.changes.push(CacheChange::Cleared);
    }
}
