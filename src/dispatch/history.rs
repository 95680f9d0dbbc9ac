//! Requests that ended badly, so that a client's own retry goes on from where they left off.
//!
//! SDKs and balancers send a request again after a timeout or an error. Without this, each try
//! would start its wait from nothing, and could kill two more workers.

use std::time::Duration;

use hashlink::LruCache;

use super::Arrival;
use super::error::{Blame, Retry};
use super::request::{FailedAttempt, Inheritance, Request};
use crate::prefix::hash_pair;

/// Longer than an SDK's back-off, and short enough that a request which only had the bad luck to be
/// on two dying workers is soon served again.
const REMEMBERED_FOR: Duration = Duration::from_secs(60);
const MAX_REQUESTS: usize = 16_384;
const MAX_FAILURES: usize = 8;

#[derive(Debug)]
struct Earlier {
    ended: Duration,
    arrived: Duration,
    slot_rank: Option<Duration>,
    body_digest: Option<u64>,
    inheritance: Inheritance,
}

#[derive(Debug)]
pub(super) struct History(LruCache<u64, Earlier>);

impl Default for History {
    fn default() -> Self {
        Self(LruCache::new(MAX_REQUESTS))
    }
}

/// Equal for the same prompt from the same client.
fn fingerprint(arrival: &Arrival) -> Option<u64> {
    let Arrival { session, class, key, needs, .. } = arrival;
    let client = [session.map(|id| id.0), key.map(|id| id.0), needs.model.map(|id| id.0)];
    let parts = client.into_iter().flatten().chain([class.tenant.0, needs.route.0]);
    Some(parts.fold(arrival.prefix.hash().or(arrival.body_digest)?, hash_pair))
}

impl History {
    /// Keeps what the next try at a request should know, if that is anything.
    pub fn remember(&mut self, now: Duration, request: &Request) {
        let is_workers_error = |failure: &&FailedAttempt| {
            let retry = failure.error.retry();
            retry == Retry::Risky
                || failure.error.blame() == Blame::Open
                    && !matches!(retry, Retry::IfOutlier | Retry::Never)
        };
        let mut failures = Vec::from_iter(request.all_failures().filter(is_workers_error).cloned());
        if failures.is_empty() && !request.has_waited() {
            return;
        }
        failures.drain(..failures.len().saturating_sub(MAX_FAILURES));
        let failed_on_several =
            failures.iter().any(|one| one.attempt.worker != failures[0].attempt.worker);
        let mut inheritance = Inheritance { waited: request.waited_in_all(), failures, deaths: 0 };
        // It is then the request's own fault, whatever comes later.
        if failed_on_several {
            inheritance.excuse_workers();
        }
        let Request { arrived, slot_rank, .. } = *request;
        if let Some(key) = fingerprint(&request.arrival) {
            let body_digest = request.arrival.body_digest;
            self.0
                .insert(key, Earlier { ended: now, arrived, slot_rank, body_digest, inheritance });
        }
    }

    /// Gives a request that has just arrived what its last try left.
    pub fn recall(&mut self, now: Duration, request: &mut Request) {
        while self.0.iter().next().is_some_and(|(_, old)| old.ended + REMEMBERED_FOR <= now) {
            self.0.remove_lru();
        }
        if !self.0.is_empty()
            && let Some(earlier) =
                fingerprint(&request.arrival).and_then(|key| self.0.peek_mut(&key))
        {
            request.arrived = earlier.arrived;
            request.slot_rank = earlier.slot_rank;
            // A client that has changed its request may have mended it, so success would prove nothing.
            if earlier.body_digest != request.arrival.body_digest {
                earlier.inheritance.excuse_workers();
            }
            request.inherited = Some(Box::new(earlier.inheritance.clone()));
            // Several copies of the request may come, and a failure must count only once.
            earlier.inheritance.excuse_workers();
        }
    }

    /// Notes that a request has been served at last.
    pub fn forget(&mut self, request: &Request) {
        if request.inherited.is_some()
            && let Some(key) = fingerprint(&request.arrival)
        {
            self.0.remove(&key);
        }
    }
}
