//! Requests that a policy has chosen not to send yet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::HashMap;

use super::class::ServiceLedger;
use super::{Arrival, Class, HoldReason, PoolId, RequestId, SessionId, TenantId, WorkerId};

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
    pub tenant: TenantId,
}

/// A request's place in its queue: by priority, and then by the rank that the policy gave it.
type Position = (i32, Duration, RequestId);

#[derive(Debug)]
pub(super) struct Held {
    pub arrival: Arrival,
    pub wait: Wait,
}

impl Held {
    fn position(&self) -> Position {
        (self.arrival.class.priority, self.wait.rank, self.arrival.request)
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Wait {
    /// As it was identified on arrival.
    pub conversation: SessionId,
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
    pub conversation: SessionId,
    pub reason: HoldReason,
    pub waited: Waited,
}

#[derive(Debug, Default)]
pub(super) struct HeldRequests {
    requests: HashMap<RequestId, Held>,
    /// None is empty.
    queues: BTreeMap<Queue, BTreeSet<Position>>,
    by_due: BTreeSet<(Duration, RequestId)>,
}

impl HeldRequests {
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn waiting(&self, now: Duration, request: RequestId) -> Option<Waiting> {
        let wait = &self.requests.get(&request)?.wait;
        Some(Waiting {
            conversation: wait.conversation,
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
        self.queues.entry(held.wait.queue).or_default().insert(held.position());
        self.by_due.insert((held.wait.until, request));
        self.requests.insert(request, held);
    }

    pub fn remove(&mut self, request: RequestId) -> Option<Held> {
        let held = self.requests.remove(&request)?;
        if let Some(queue) = self.queues.get_mut(&held.wait.queue) {
            queue.remove(&held.position());
            if queue.is_empty() {
                self.queues.remove(&held.wait.queue);
            }
        }
        self.by_due.remove(&(held.wait.until, request));
        Some(held)
    }

    /// The best-ranked request, with its rank.
    pub fn first(&self) -> Option<(Duration, RequestId)> {
        let first = self.queues.values().filter_map(BTreeSet::first).min();
        first.map(|&(_, rank, request)| (rank, request))
    }

    /// The class of each tenant's first request, of those in a pool that wait for one reason.
    pub fn first_classes(&self, pool: PoolId, reason: HoldReason) -> impl Iterator<Item = Class> {
        let alike = self
            .queues
            .iter()
            .filter(move |(queue, _)| (queue.pool, queue.reason) == (pool, reason));
        alike.filter_map(|(_, queue)| Some(self.requests.get(&queue.first()?.2)?.arrival.class))
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.by_due.first().map(|&(until, _)| until)
    }

    /// The requests to offer again: the most urgent first, then those whose tenant has had the
    /// least service, then by rank.
    pub fn to_offer(
        &self,
        now: Duration,
        fleet_changed: bool,
        ledger: &ServiceLedger,
    ) -> Vec<RequestId> {
        let due = self.by_due.iter().take_while(|(until, _)| *until <= now);
        let mut offered: Vec<&Held> = due.map(|(_, request)| &self.requests[request]).collect();
        if fleet_changed {
            let fronts =
                self.queues.values().flat_map(|queue| queue.iter().take(OFFERED_ON_CHANGE));
            offered.extend(fronts.map(|(.., request)| &self.requests[request]));
        }
        let order = |held: &Held| {
            let (Queue { pool, tenant, .. }, (priority, rank, request)) =
                (held.wait.queue, held.position());
            (priority, ledger.service(now, pool, tenant) as u64, rank, request)
        };
        let mut ordered: Vec<_> = offered.into_iter().map(order).collect();
        ordered.sort_unstable();
        ordered.dedup();
        ordered.into_iter().map(|(.., request)| request).collect()
    }

    pub fn all(&self) -> Vec<RequestId> {
        self.by_due.iter().map(|&(_, request)| request).collect()
    }
}
