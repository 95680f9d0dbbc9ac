//! Which worker holds each stored response of the Responses API.

use hashlink::LruCache;
use parking_lot::Mutex;

use crate::prefix::hash_bytes;
use crate::routing::{SessionId, WorkerId};

const MAX_RESPONSES: usize = 100_000;
const MAX_UNSENT: usize = 4096;

#[derive(Debug, Clone, Copy)]
pub(super) struct Stored {
    /// The hash of the response's id.
    pub id: u64,
    pub worker: WorkerId,
    pub session: SessionId,
}

pub(super) struct Responses {
    known: Mutex<LruCache<u64, Stored>>,
    /// Those that other replicas haven't been told of.
    unsent: Mutex<Vec<Stored>>,
}

impl Default for Responses {
    fn default() -> Self {
        Self { known: Mutex::new(LruCache::new(MAX_RESPONSES)), unsent: Mutex::default() }
    }
}

impl Responses {
    pub fn find(&self, id: &str) -> Option<Stored> {
        self.known.lock().get(&hash_bytes(0, id.as_bytes())).copied()
    }

    pub fn remember(&self, id: &str, worker: WorkerId, session: SessionId) {
        let stored = Stored { id: hash_bytes(0, id.as_bytes()), worker, session };
        let is_new = self.known.lock().insert(stored.id, stored).is_none();
        let mut unsent = self.unsent.lock();
        if is_new && unsent.len() < MAX_UNSENT {
            unsent.push(stored);
        }
    }

    pub fn take_unsent(&self) -> Vec<Stored> {
        std::mem::take(&mut self.unsent.lock())
    }

    /// Takes in what another replica remembers.
    pub fn learn(&self, responses: Vec<Stored>) {
        let mut known = self.known.lock();
        responses.into_iter().for_each(|stored| _ = known.insert(stored.id, stored));
    }
}
