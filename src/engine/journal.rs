//! What has become of the prompts' blocks in the pool, for a driver that publishes KV events.

use foldhash::HashSet;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CacheChange {
    /// The block at this index of a request's prompt can now be found.
    Stored {
        request: u64,
        block: usize,
    },
    Evicted {
        hash: u64,
    },
    Cleared,
}

#[derive(Debug, Default)]
pub(super) struct Journal {
    pub changes: Vec<CacheChange>,
    /// The pool also holds output, which has no token ids to announce.
    announced: HashSet<u64>,
}

impl Journal {
    pub fn stored(&mut self, hash: u64, request: u64, block: usize) {
        if self.announced.insert(hash) {
            self.changes.push(CacheChange::Stored { request, block });
        }
    }

    pub fn evicted(&mut self, hash: u64) {
        if self.announced.remove(&hash) {
            self.changes.push(CacheChange::Evicted { hash });
        }
    }

    pub fn cleared(&mut self) {
        self.announced.clear();
        self.changes.push(CacheChange::Cleared);
    }
}
