//! The slots under `--max-concurrent-requests`, and the order in which waiting requests get them.
//!
//! The most urgent goes first. Tenants of equal priority take turns by weight, and each one's own
//! requests go in order of arrival. So with one class, this is a plain queue.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::routing::{Class, TenantId};

/// Of this many slots, one goes to the oldest request whatever its priority, once it has aged.
const GRANTS_PER_AGED_ONE: u64 = 4;

/// Its last part is the request's number in order of arrival.
type Ticket = (i32, TenantId, u64);

struct Waiter {
    class: Class,
    since: Instant,
    /// Dropping it tells the request that it has been displaced.
    grant: oneshot::Sender<Slot>,
}

/// A tenant that has requests waiting.
struct Backlog {
    requests: usize,
    weight: f64,
    /// The slots that it has been given over its weight, as in start-time fair queueing.
    virtual_time: f64,
}

#[derive(Default)]
struct State {
    in_flight: usize,
    waiters: BTreeMap<Ticket, Waiter>,
    by_age: BTreeMap<u64, Ticket>,
    backlogs: HashMap<TenantId, Backlog>,
    virtual_time: f64,
    arrivals: u64,
    grants: u64,
}

pub(super) struct Slots {
    limit: usize,
    queue_limit: usize,
    aged_after: Duration,
    state: Mutex<State>,
}

/// Dropping it passes it to the next request.
pub(super) struct Slot(Arc<Slots>);

/// A place in the queue. Dropping it leaves the queue.
pub(super) struct QueuePosition {
    slots: Arc<Slots>,
    ticket: Ticket,
    grant: oneshot::Receiver<Slot>,
}

pub(super) enum Entry {
    Granted(Slot),
    Queued(QueuePosition),
    Full,
}

impl Slots {
    pub fn new(limit: usize, queue_limit: usize, aged_after: Duration) -> Arc<Self> {
        Arc::new(Self { limit, queue_limit, aged_after, state: Mutex::default() })
    }

    /// Whether [`enter`](Self::enter) would turn the class away now.
    pub fn is_full_for(&self, class: Class) -> bool {
        let state = self.state.lock();
        state.in_flight >= self.limit
            && state.waiters.len() >= self.queue_limit
            && state.displaced_by(class).is_none()
    }

    pub fn enter(self: &Arc<Self>, class: Class) -> Entry {
        let mut state = self.state.lock();
        if state.in_flight < self.limit {
            state.in_flight += 1;
            return Entry::Granted(Slot(self.clone()));
        }
        if state.waiters.len() >= self.queue_limit {
            let Some(displaced) = state.displaced_by(class) else { return Entry::Full };
            state.remove(displaced);
        }
        let (ticket, grant) = state.push(class);
        Entry::Queued(QueuePosition { slots: self.clone(), ticket, grant })
    }

    pub fn in_flight(&self) -> usize {
        self.state.lock().in_flight
    }

    pub fn queued(&self) -> usize {
        self.state.lock().waiters.len()
    }
}

impl State {
    fn push(&mut self, class: Class) -> (Ticket, oneshot::Receiver<Slot>) {
        self.arrivals += 1;
        let (ticket, (grant, granted)) =
            ((class.priority, class.tenant, self.arrivals), oneshot::channel());
        self.waiters.insert(ticket, Waiter { class, since: Instant::now(), grant });
        self.by_age.insert(self.arrivals, ticket);
        let weight = f64::from(class.weight);
        let new = Backlog { requests: 0, weight, virtual_time: self.virtual_time + weight.recip() };
        self.backlogs.entry(class.tenant).or_insert(new).requests += 1;
        (ticket, granted)
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Waiter> {
        let ((_, tenant, number), waiter) = (ticket, self.waiters.remove(&ticket)?);
        self.by_age.remove(&number);
        let backlog = self.backlogs.get_mut(&tenant)?;
        backlog.requests -= 1;
        if backlog.requests == 0 {
            self.backlogs.remove(&tenant);
        }
        Some(waiter)
    }

    /// The first request of each tenant that has any of this priority.
    fn heads(&self, priority: i32) -> impl Iterator<Item = Ticket> {
        let first = self.waiters.range((priority, TenantId(0), 0)..).next();
        let next = move |&(&(_, tenant, _), _): &(&Ticket, &Waiter)| {
            self.waiters.range((Excluded((priority, tenant, u64::MAX)), Unbounded)).next()
        };
        let heads = std::iter::successors(first, next).map(|(&ticket, _)| ticket);
        heads.take_while(move |ticket| ticket.0 == priority)
    }

    /// The request that gives up its place in a full queue: the newest of the least urgent, from
    /// the tenant with the most places for its weight.
    fn displaced_by(&self, newcomer: Class) -> Option<Ticket> {
        let &(priority, ..) = self.waiters.last_key_value()?.0;
        let positions = |tenant| self.backlogs.get(&tenant).map_or(0.0, |own| own.requests as f64);
        let share = |tenant| positions(tenant) / self.backlogs[&tenant].weight;
        let tenants = self.heads(priority).map(|(_, tenant, _)| tenant);
        let tenant = tenants.max_by(|&a, &b| share(a).total_cmp(&share(b)))?;
        let newcomers_share = (positions(newcomer.tenant) + 1.0) / f64::from(newcomer.weight);
        let gives_way = (newcomer.priority, newcomers_share) < (priority, share(tenant));
        let newest = self.waiters.range(..=(priority, tenant, u64::MAX)).next_back();
        gives_way.then_some(*newest?.0)
    }

    fn take_next(&mut self, aged_after: Duration) -> Option<Waiter> {
        let oldest = *self.by_age.first_key_value()?.1;
        self.grants += 1;
        if self.grants.is_multiple_of(GRANTS_PER_AGED_ONE)
            && self.waiters[&oldest].since.elapsed() >= aged_after
        {
            return self.remove(oldest);
        }
        let &(priority, ..) = self.waiters.first_key_value()?.0;
        let due = |&(_, tenant, _): &Ticket| self.backlogs[&tenant].virtual_time;
        let next =
            self.heads(priority).min_by(|a, b| due(a).total_cmp(&due(b)).then(a.2.cmp(&b.2)))?;
        let weight = f64::from(self.waiters[&next].class.weight);
        let backlog = self.backlogs.get_mut(&next.1)?;
        self.virtual_time = self.virtual_time.max(backlog.virtual_time);
        backlog.virtual_time = self.virtual_time + weight.recip();
        self.remove(next)
    }
}

impl QueuePosition {
    /// `None` if another request has taken the place.
    pub async fn slot(mut self) -> Option<Slot> {
        (&mut self.grant).await.ok()
    }
}

impl Drop for QueuePosition {
    fn drop(&mut self) {
        self.slots.state.lock().remove(self.ticket);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        let Some(next) = state.take_next(self.0.aged_after) else {
            state.in_flight -= 1;
            return;
        };
        // If that request has just gone, its slot is dropped in turn, which takes the lock.
        drop(state);
        let _ = next.grant.send(Self(self.0.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AGED_AFTER: Duration = Duration::from_secs(30);

    /// One slot, which is taken, and requests named by letters.
    struct Rig {
        slots: Arc<Slots>,
        running: Option<Slot>,
        positions: Vec<(char, QueuePosition)>,
    }

    impl Rig {
        fn new(queue_limit: usize) -> Self {
            let slots = Slots::new(1, queue_limit, AGED_AFTER);
            let Entry::Granted(slot) = slots.enter(Class::default()) else { panic!() };
            Self { slots, running: Some(slot), positions: Vec::new() }
        }

        /// Returns the names that were turned away.
        fn queue(&mut self, names: &str, priority: i32, tenant: u64, weight: f32) -> String {
            let class = Class { priority, tenant: TenantId(tenant), weight };
            let is_refused = |&name: &char| match self.slots.enter(class) {
                Entry::Queued(position) => {
                    self.positions.push((name, position));
                    false
                }
                _ => self.slots.is_full_for(class),
            };
            names.chars().filter(is_refused).collect()
        }

        fn serve(&mut self, requests: usize) -> String {
            let next = |_| {
                self.running = None;
                let mut positions = self.positions.iter_mut();
                let (name, slot) = positions
                    .find_map(|(name, position)| Some((*name, position.grant.try_recv().ok()?)))?;
                self.running = Some(slot);
                Some(name)
            };
            (0..requests).map_while(next).collect()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn one_class_is_a_plain_queue_that_a_request_can_leave() {
        let mut rig = Rig::new(4);
        assert_eq!(rig.queue("abcde", 0, 0, 1.0), "e");
        rig.positions.remove(1);
        assert_eq!(rig.serve(9), "acd");
        assert_eq!((rig.slots.in_flight(), rig.slots.queued()), (0, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn urgent_requests_go_first_until_the_others_have_aged() {
        let mut rig = Rig::new(99);
        rig.queue("xyz", 5, 0, 1.0);
        rig.queue("abcdefghijk", 0, 0, 1.0);
        assert_eq!(rig.serve(4), "abcd");
        tokio::time::advance(AGED_AFTER).await;
        assert_eq!(rig.serve(10), "efgxhijykz");
    }

    #[tokio::test(start_paused = true)]
    async fn tenants_share_by_weight_however_much_each_has_queued_or_had_before() {
        let mut rig = Rig::new(99);
        rig.queue(&"a".repeat(60), 0, 1, 1.0);
        rig.serve(20);
        rig.queue(&"b".repeat(20), 0, 2, 2.0);
        assert_eq!(rig.serve(30).matches('b').count(), 20);
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_queue_makes_way_for_the_urgent_and_for_a_tenant_below_its_share() {
        let mut rig = Rig::new(4);
        rig.queue("abcd", 0, 1, 1.0);
        assert_eq!(rig.queue("z", 1, 2, 1.0), "z");
        assert_eq!(rig.queue("pqr", 0, 2, 1.0), "r");
        assert_eq!(rig.queue("u", -1, 3, 1.0), "");
        assert_eq!(rig.serve(9), "uapb");
    }
}
