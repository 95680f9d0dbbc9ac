//! Requests that a policy has chosen not to send yet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::HashMap;

use super::{Arrival, HoldReason, PoolId, RequestId, SessionId, WorkerId};

/// A change in the fleet offers the policy only this many requests of each queue, which keeps its
/// cost flat however many are held. The others are offered as they reach the front or fall due.
const OFFERED_ON_CHANGE: usize = 4;

/// Requests that wait for the same thing. Those of one queue never hide those of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Queue {
    pub pool: PoolId,
    pub reason: HoldReason,
    /// The one worker that they wait for, if it is only one.
    pub worker: Option<WorkerId>,
}

#[derive(Debug)]
pub(super) struct Held {
    pub arrival: Arrival,
    pub wait: Wait,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Wait {
    /// As it was named or inferred on arrival.
    pub session: SessionId,
    pub queue: Queue,
    pub until: Duration,
    pub rank: Duration,
    /// When it was last offered, and how it had waited until then.
    pub offered: Duration,
    pub waited: Waited,
    /// The policy would send it, and it waits only for other replicas to go first.
    pub is_for_turn: bool,
}

impl Wait {
    pub fn waited_by(&self, now: Duration) -> Waited {
        let (mut waited, more) = (self.waited, now.saturating_sub(self.offered));
        waited.in_all += more;
        match self.queue.reason {
            HoldReason::Room => waited.for_room += more,
            HoldReason::Prefill => waited.for_prefill += more,
            HoldReason::Other => {}
        }
        waited
    }
}

/// How long a request has been held. Only the whole includes its earlier attempts.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Waited {
    pub in_all: Duration,
    pub for_room: Duration,
    pub for_prefill: Duration,
}

/// What a driver may know of a held request.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Waiting {
    pub session: SessionId,
    pub reason: HoldReason,
    pub waited: Waited,
}

#[derive(Debug, Default)]
pub(super) struct HeldRequests {
    requests: HashMap<RequestId, Held>,
    /// Each in order of rank. None is empty.
    queues: BTreeMap<Queue, BTreeSet<(Duration, RequestId)>>,
    by_due: BTreeSet<(Duration, RequestId)>,
}

impl HeldRequests {
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn waiting(&self, now: Duration, request: RequestId) -> Option<Waiting> {
        let wait = &self.requests.get(&request)?.wait;
        Some(Waiting {
            session: wait.session,
            reason: wait.queue.reason,
            waited: wait.waited_by(now),
        })
    }

    /// The length of each queue.
    pub fn lengths(&self) -> impl Iterator<Item = (Queue, usize)> {
        self.queues.iter().map(|(&queue, requests)| (queue, requests.len()))
    }

    pub fn insert(&mut self, held: Held) {
        let request = held.arrival.request;
        self.remove(request);
        self.queues.entry(held.wait.queue).or_default().insert((held.wait.rank, request));
        self.by_due.insert((held.wait.until, request));
        self.requests.insert(request, held);
    }

    pub fn remove(&mut self, request: RequestId) -> Option<Held> {
        let held = self.requests.remove(&request)?;
        if let Some(queue) = self.queues.get_mut(&held.wait.queue) {
            queue.remove(&(held.wait.rank, request));
            if queue.is_empty() {
                self.queues.remove(&held.wait.queue);
            }
        }
        self.by_due.remove(&(held.wait.until, request));
        Some(held)
    }

    /// The best-ranked request, with its rank.
    pub fn first(&self) -> Option<(Duration, RequestId)> {
        self.queues.values().filter_map(BTreeSet::first).min().copied()
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.by_due.first().map(|&(until, _)| until)
    }

    /// The requests to offer again, in order of rank.
    pub fn to_offer(&self, now: Duration, fleet_changed: bool) -> Vec<RequestId> {
        let due = self.by_due.iter().take_while(|(until, _)| *until <= now);
        let mut ranked: Vec<_> =
            due.map(|&(_, request)| (self.requests[&request].wait.rank, request)).collect();
        if fleet_changed {
            ranked.extend(
                self.queues.values().flat_map(|queue| queue.iter().take(OFFERED_ON_CHANGE)),
            );
        }
        ranked.sort_unstable();
        ranked.dedup();
        ranked.into_iter().map(|(_, request)| request).collect()
    }

    pub fn all(&self) -> Vec<RequestId> {
        self.by_due.iter().map(|&(_, request)| request).collect()
    }
}
