//! Requests that a policy has chosen not to send yet.

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::HashMap;

use super::{Arrival, RequestId, SessionId};

/// A change in the fleet offers the policy only this many held requests, which keeps its cost
/// flat however many are held. The others are offered as they reach the front or fall due.
const OFFERED_ON_CHANGE: usize = 4;

#[derive(Debug)]
pub(super) struct Held {
    pub arrival: Arrival,
    pub wait: Wait,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Wait {
    /// As it was named or inferred on arrival.
    pub session: SessionId,
    pub since: Duration,
    pub until: Duration,
    pub rank: Duration,
    /// The policy would send it, and it waits only for other replicas to go first.
    pub is_for_turn: bool,
}

#[derive(Debug, Default)]
pub(super) struct HeldRequests {
    requests: HashMap<RequestId, Held>,
    by_rank: BTreeSet<(Duration, RequestId)>,
    by_due: BTreeSet<(Duration, RequestId)>,
}

impl HeldRequests {
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn insert(&mut self, held: Held) {
        let request = held.arrival.request;
        self.remove(request);
        self.by_rank.insert((held.wait.rank, request));
        self.by_due.insert((held.wait.until, request));
        self.requests.insert(request, held);
    }

    pub fn remove(&mut self, request: RequestId) -> Option<Held> {
        let held = self.requests.remove(&request)?;
        self.by_rank.remove(&(held.wait.rank, request));
        self.by_due.remove(&(held.wait.until, request));
        Some(held)
    }

    /// The best-ranked request, with its rank.
    pub fn first(&self) -> Option<(Duration, RequestId)> {
        self.by_rank.first().copied()
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.by_due.first().map(|&(until, _)| until)
    }

    /// The requests to offer again, in order of rank.
    pub fn to_offer(&self, now: Duration, fleet_changed: bool) -> Vec<RequestId> {
        let front = self.by_rank.iter().take(if fleet_changed { OFFERED_ON_CHANGE } else { 0 });
        let due = self.by_due.iter().take_while(|(until, _)| *until <= now);
        let due = due.map(|&(_, request)| (self.requests[&request].wait.rank, request));
        let ranked: BTreeSet<_> = front.copied().chain(due).collect();
        ranked.into_iter().map(|(_, request)| request).collect()
    }

    pub fn all(&self) -> Vec<RequestId> {
        self.by_rank.iter().map(|&(_, request)| request).collect()
    }
}
