//! Which worker holds each stored response of the Responses API.

use hashlink::LruCache;
use parking_lot::Mutex;

use crate::prefix::hash_bytes;
use crate::routing::{SessionId, WorkerId};

const MAX_RESPONSES: usize = 100_000;
const MAX_UNSENT: usize = 4096;

/// The worker that has a response, and the session that it was part of.
#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct ResponseOwner {
    /// The hash of the response's id.
    pub response: u64,
    pub worker: WorkerId,
    pub session: SessionId,
}

pub(crate) struct ResponseOwners {
    known: Mutex<LruCache<u64, ResponseOwner>>,
    /// Those that other replicas haven't been told of, if there are replicas.
    unsent: Option<Mutex<Vec<ResponseOwner>>>,
}

impl ResponseOwners {
    pub fn new(is_shared: bool) -> Self {
        let known = Mutex::new(LruCache::new(MAX_RESPONSES));
        Self { known, unsent: is_shared.then(Mutex::default) }
    }

    pub fn find(&self, id: &str) -> Option<ResponseOwner> {
        self.known.lock().get(&hash_bytes(0, id.as_bytes())).copied()
    }

    pub fn remember(&self, id: &str, worker: WorkerId, session: SessionId) {
        let owner = ResponseOwner { response: hash_bytes(0, id.as_bytes()), worker, session };
        let is_new = self.known.lock().insert(owner.response, owner).is_none();
        if is_new
            && let Some(mut unsent) = self.unsent.as_ref().map(Mutex::lock)
            && unsent.len() < MAX_UNSENT
        {
            unsent.push(owner);
        }
    }

    pub fn take_unsent(&self) -> Vec<ResponseOwner> {
        self.unsent.as_ref().map(|unsent| std::mem::take(&mut *unsent.lock())).unwrap_or_default()
    }

    /// Takes in what another replica remembers.
    pub fn learn(&self, responses: Vec<ResponseOwner>) {
        let mut known = self.known.lock();
        responses.into_iter().for_each(|owner| _ = known.insert(owner.response, owner));
    }
}
