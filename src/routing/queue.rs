//! The order of all the requests that wait, whatever they wait for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::HashMap;
use strum::EnumCount;

use super::class::ServiceLedger;
use super::{Class, PoolId, RequestId, TenantId, WaitReason, WorkerSet};

/// A change in the fleet offers the policy this many requests of each of this many tenants, among
/// those that wait for the same thing. That keeps its cost flat however many wait. The others are
/// offered as they reach the front or fall due.
const OFFERED_ON_CHANGE: usize = 4;

/// One tenant's requests that wait for the same thing. Those of one line never hide another's.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Line {
    pub reason: WaitReason,
    pub pool: PoolId,
    /// The workers that they compete for.
    pub workers: WorkerSet,
    pub tenant: TenantId,
}

impl Line {
    /// Requests for any workers compete for the same slots.
    pub fn for_slots(tenant: TenantId) -> Self {
        let workers = WorkerSet::default();
        Self { reason: WaitReason::Slot, pool: PoolId::default(), workers, tenant }
    }

    fn competes_with(&self, other: &Self) -> bool {
        (self.reason, self.pool, &self.workers) == (other.reason, other.pool, &other.workers)
    }
}

/// Where a request waits.
#[derive(Debug, Clone)]
pub(crate) struct Place {
    pub line: Line,
    pub class: Class,
    /// Its order in the line, among requests of its priority.
    pub rank: Duration,
    /// When it is looked at again, even if nothing has changed.
    pub until: Duration,
}

/// A request's priority, its rank and its id, which order a line.
type Position = (i32, Duration, RequestId);

#[derive(Debug, Default)]
pub(crate) struct Queue {
    places: HashMap<RequestId, Place>,
    /// A line is removed with its last request.
    lines: BTreeMap<Line, BTreeSet<Position>>,
    by_due: [BTreeSet<(Duration, RequestId)>; WaitReason::COUNT],
}

impl Queue {
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Whether some request may be too far back to be offered on a change.
    pub fn is_deep(&self) -> bool {
        self.len() > OFFERED_ON_CHANGE
    }

    pub fn count(&self, reason: WaitReason) -> usize {
        self.by_due[reason as usize].len()
    }

    /// The requests that a policy holds.
    pub(super) fn held_by_policy(&self) -> usize {
        self.count(WaitReason::Room) + self.count(WaitReason::Prefill)
    }

    pub(super) fn count_in(&self, pool: PoolId, is_wanted: impl Fn(WaitReason) -> bool) -> usize {
        let lines = self.lines.iter();
        let wanted = lines.filter(|(line, _)| line.pool == pool && is_wanted(line.reason));
        wanted.map(|(_, positions)| positions.len()).sum()
    }

    /// The requests that a policy holds, each with the pool that it waits for.
    pub fn held_for_pools(&self) -> impl Iterator<Item = (RequestId, PoolId)> {
        let held = self.places.iter().filter(|(_, place)| place.line.reason.is_the_policys());
        held.map(|(&request, place)| (request, place.line.pool))
    }

    pub fn place(&self, request: RequestId) -> Option<&Place> {
        self.places.get(&request)
    }

    pub fn insert(&mut self, request: RequestId, place: Place) {
        let position = (place.class.priority, place.rank, request);
        self.lines.entry(place.line.clone()).or_default().insert(position);
        self.by_due[place.line.reason as usize].insert((place.until, request));
        self.places.insert(request, place);
    }

    pub fn remove(&mut self, request: RequestId) -> Option<Place> {
        let place = self.places.remove(&request)?;
        if let Some(positions) = self.lines.get_mut(&place.line) {
            positions.remove(&(place.class.priority, place.rank, request));
            if positions.is_empty() {
                self.lines.remove(&place.line);
            }
        }
        self.by_due[place.line.reason as usize].remove(&(place.until, request));
        Some(place)
    }

    /// Each line, with the position of its first request.
    fn heads(&self) -> impl Iterator<Item = (&Line, Position)> {
        self.lines.iter().filter_map(|(line, positions)| Some((line, *positions.first()?)))
    }

    /// The rank and the id of the first request that waits for any of some reasons.
    pub fn first(&self, is_wanted: impl Fn(WaitReason) -> bool) -> Option<(Duration, RequestId)> {
        let heads = self.heads().filter(|(line, _)| is_wanted(line.reason));
        heads.map(|(_, position)| position).min().map(|(_, rank, request)| (rank, request))
    }

    /// The rank of the last request of a priority in a line.
    pub fn last_rank(&self, line: &Line, priority: i32) -> Option<Duration> {
        let of_priority =
            (priority, Duration::ZERO, RequestId(0))..=(priority, Duration::MAX, RequestId(!0));
        self.lines.get(line)?.range(of_priority).next_back().map(|&(_, rank, _)| rank)
    }

    /// The workers that are waited for, for one reason, by some request whose class passes a test.
    pub fn wanted_by(&self, reason: WaitReason, test: impl Fn(Class) -> bool) -> WorkerSet {
        let mut wanted = WorkerSet::default();
        let mut last_added = None::<&Line>;
        for (line, (priority, ..)) in self.heads().filter(|(line, _)| line.reason == reason) {
            if !last_added.is_some_and(|last| last.competes_with(line))
                && test(Class { priority, tenant: line.tenant, ..Class::default() })
            {
                wanted.insert_all(&line.workers);
                last_added = Some(line);
            }
        }
        wanted
    }

    /// The tenants that have requests of a priority first in a line for a pool's workers.
    pub(super) fn tenants_held(
        &self,
        pool: PoolId,
        priority: i32,
    ) -> impl Iterator<Item = TenantId> {
        let is_held = move |line: &Line| line.pool == pool && line.reason.is_the_policys();
        let heads = self.heads().filter(move |&(line, head)| is_held(line) && head.0 == priority);
        heads.map(|(line, _)| line.tenant)
    }

    /// The request that falls due first of those that wait for one reason, and when.
    pub fn first_due(&self, reason: WaitReason) -> Option<(Duration, RequestId)> {
        self.by_due[reason as usize].first().copied()
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.by_due.iter().filter_map(BTreeSet::first).map(|&(until, _)| until).min()
    }

    /// The requests that are due by a time or could use an `idle` worker and, `with_fronts`, those at
    /// the front of their lines. The most urgent come first, then those whose tenant has had the least
    /// service, then by rank.
    pub(super) fn to_offer(
        &self,
        now: Duration,
        due_by: Duration,
        with_fronts: bool,
        idle: &WorkerSet,
        ledger: &ServiceLedger,
    ) -> Vec<RequestId> {
        let order = |line: &Line, (priority, rank, request): Position| {
            (priority, ledger.service(now, line.pool, line.tenant) as u64, rank, request)
        };
        let mut offered = Vec::new();
        for by_due in &self.by_due {
            offered.extend(by_due.range(..=(due_by, RequestId(!0))).map(|&(_, request)| {
                let Place { line, class, rank, .. } = &self.places[&request];
                order(line, (class.priority, *rank, request))
            }));
        }
        if *idle != WorkerSet::default() {
            for (line, all) in self.lines.iter().filter(|(line, _)| line.workers.intersects(idle)) {
                offered.extend(all.iter().map(|&position| order(line, position)));
            }
        }
        if with_fronts {
            let held = self.heads().filter(|(line, _)| line.reason != WaitReason::Slot);
            let mut heads = Vec::from_iter(held.map(|(line, head)| (order(line, head), line)));
            for rivals in heads.chunk_by_mut(|(_, one), (_, other)| one.competes_with(other)) {
                if rivals.len() > OFFERED_ON_CHANGE {
                    rivals.select_nth_unstable_by_key(OFFERED_ON_CHANGE, |&(order, _)| order);
                }
                for &(_, line) in rivals.iter().take(OFFERED_ON_CHANGE) {
                    let front = self.lines[line].iter().take(OFFERED_ON_CHANGE);
                    offered.extend(front.map(|&position| order(line, position)));
                }
            }
        }
        offered.sort_unstable();
        offered.dedup();
        offered.into_iter().map(|(.., request)| request).collect()
    }

    /// The request that gives up its place to a newcomer when no more may wait for some reasons:
    /// the last of the least urgent, from the tenant that has the most places for its weight.
    pub fn displaced_by(&self, newcomer: Class, reasons: &[WaitReason]) -> Option<RequestId> {
        let mut tenants = HashMap::<TenantId, (usize, Position)>::default();
        for (line, positions) in
            self.lines.iter().filter(|(line, _)| reasons.contains(&line.reason))
        {
            let last = *positions.last()?;
            let (places, tenants_last) = tenants.entry(line.tenant).or_insert((0, last));
            *places += positions.len();
            *tenants_last = last.max(*tenants_last);
        }
        let claims = tenants.values().map(|&(places, (priority, _, request))| {
            (priority, places as f32 / self.places[&request].class.weight, request)
        });
        let (priority, share, request) =
            claims.max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)).then(a.2.cmp(&b.2)))?;
        let own_places = tenants.get(&newcomer.tenant).map_or(0, |&(places, _)| places) + 1;
        let own_share = own_places as f32 / newcomer.weight;
        ((newcomer.priority, own_share) < (priority, share)).then_some(request)
    }
}
