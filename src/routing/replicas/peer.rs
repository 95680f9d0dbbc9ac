//! Another replica's requests, kept in step with this router's picture of the fleet.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use super::delta::{Holding, InFlight, ReplicaId, StateDelta};
use crate::prefix::hash_pair;
use crate::routing::picture::Picture;
use crate::routing::{Backlogs, Fact, Outcome, Policy, RequestId, Shape, Usage, WorkerId};

const MAX_CLAIMS: usize = 100_000;
/// A delta that took this much longer than the quickest would distort the timings in it.
const DELAYED_SECONDS: f64 = 0.05;
/// The quickest is taken to slow by this much with each delta, since clocks drift apart.
const DRIFT_SECONDS: f64 = 0.0005;

#[derive(Clone, Copy, PartialEq)]
enum Age {
    Fresh,
    /// It says what is running, but not when that began or ended.
    Delayed,
    /// It says only what is cached.
    Past,
}

/// A change to the router's picture, at one instant.
pub(in crate::routing) struct Update<'a> {
    pub now: Duration,
    pub picture: &'a mut Picture,
    pub policy: &'a mut dyn Policy,
}

/// A request that the peer has sent and not yet ended. It is booked while the peer is heard from.
#[derive(Debug)]
struct Claim {
    worker: WorkerId,
    shape: Shape,
}

#[derive(Debug)]
pub(super) struct Peer {
    id: ReplicaId,
    pub heard_at: Duration,
    pub is_live: bool,
    pub holding: Option<Holding>,
    pub backlogs: Backlogs,
    /// Our clock on hearing less its clock on sending, at the least lately.
    quickest: f64,
    /// By this router's names for them.
    claims: BTreeMap<RequestId, Claim>,
}

impl Peer {
    pub fn new(id: ReplicaId, now: Duration) -> Self {
        Self {
            id,
            heard_at: now,
            is_live: false,
            holding: None,
            backlogs: Vec::new(),
            quickest: f64::INFINITY,
            claims: BTreeMap::new(),
        }
    }

    /// Every replica numbers its requests from the same start.
    fn our_name_for(&self, request: RequestId) -> RequestId {
        RequestId(hash_pair(self.id.0, request.0))
    }

    /// A delta that isn't `current` was sent before this router was listening.
    pub fn hear(&mut self, delta: &StateDelta, is_current: bool, update: &mut Update<'_>) {
        let is_news = is_current && !delta.is_late;
        let age = if is_news { self.age_of_current(delta, update.now) } else { Age::Past };
        for fact in &delta.facts {
            self.take(fact, age, update);
        }
        if is_current {
            (self.heard_at, self.is_live, self.holding) = (update.now, true, delta.holding);
        }
        if let Some(snapshot) = &delta.snapshot {
            self.backlogs.clone_from(&delta.backlogs);
            self.reconcile(snapshot, is_current, update);
        }
    }

    /// Stops counting its requests. A snapshot brings them back, if it was only out of reach.
    pub fn fall_silent(&mut self, update: &mut Update<'_>) {
        (self.is_live, self.holding) = (false, None);
        self.claims.keys().for_each(|&request| update.cancel(request));
    }

    fn age_of_current(&mut self, delta: &StateDelta, now: Duration) -> Age {
        let taken = now.as_secs_f64() - delta.dated.as_secs_f64();
        self.quickest = taken.min(self.quickest + DRIFT_SECONDS);
        if taken - self.quickest < DELAYED_SECONDS { Age::Fresh } else { Age::Delayed }
    }

    fn take(&mut self, fact: &Fact, age: Age, update: &mut Update<'_>) {
        match *fact {
            Fact::Dispatched { request, worker, ref shape } if self.claims.len() < MAX_CLAIMS => {
                let request = self.our_name_for(request);
                let claim = Claim { worker, shape: shape.clone() };
                // This is a retry, and the end of the attempt before it was lost on the way.
                if self.claims.contains_key(&request) {
                    update.cancel(request);
                }
                match age {
                    Age::Past => update.remember(request, &claim),
                    _ => update.book(request, age, &claim),
                }
                self.claims.insert(request, claim);
            }
            Fact::SessionEnded { .. } | Fact::SubAgentSeen { .. } => {
                update.picture.apply(update.now, fact.clone(), update.policy)
            }
            Fact::HandedOver { request } => {
                let request = self.our_name_for(request);
                update.apply(request, age, Fact::HandedOver { request });
            }
            Fact::FirstToken { request } => {
                let request = self.our_name_for(request);
                update.apply(request, age, Fact::FirstToken { request });
            }
            Fact::Ended { request, outcome, usage } => {
                let request = self.our_name_for(request);
                if let Some(claim) = self.claims.remove(&request)
                    && outcome == Outcome::Failed
                    && !update.is_booked(request)
                {
                    update.retract(&claim);
                }
                update.apply(request, age, Fact::Ended { request, outcome, usage });
            }
            _ => {}
        }
    }

    fn reconcile(&mut self, snapshot: &[InFlight], is_current: bool, update: &mut Update<'_>) {
        let listed: HashMap<RequestId, bool> =
            snapshot.iter().map(|one| (self.our_name_for(one.request), one.is_decoding)).collect();
        self.claims.retain(|&request, claim| {
            let Some(&is_decoding) = listed.get(&request) else {
                update.cancel(request);
                return false;
            };
            if is_current && !update.is_booked(request) {
                update.book(request, Age::Delayed, claim);
            }
            if is_decoding && update.is_prefilling(request) {
                update.apply(request, Age::Delayed, Fact::FirstToken { request });
            }
            true
        });
    }
}

impl Update<'_> {
    fn is_booked(&self, request: RequestId) -> bool {
        self.picture.bookings.contains_key(&request)
    }

    fn is_prefilling(&self, request: RequestId) -> bool {
        self.picture.bookings.get(&request).is_some_and(|booking| booking.decode.is_none())
    }

    fn distrust_timing(&mut self, request: RequestId, age: Age) {
        if let Some(booking) = self.picture.bookings.get_mut(&request) {
            booking.was_heard_late |= age != Age::Fresh;
        }
    }

    fn apply(&mut self, request: RequestId, age: Age, fact: Fact) {
        self.distrust_timing(request, age);
        self.picture.apply(self.now, fact, self.policy);
    }

    fn book(&mut self, request: RequestId, age: Age, claim: &Claim) {
        let fact = Fact::Dispatched { request, worker: claim.worker, shape: claim.shape.clone() };
        self.picture.apply(self.now, fact, self.policy);
        self.distrust_timing(request, age);
    }

    fn cancel(&mut self, request: RequestId) {
        let outcome = Outcome::Cancelled;
        let usage = Usage::default();
        self.apply(request, Age::Delayed, Fact::Ended { request, outcome, usage });
    }

    fn retract(&mut self, claim: &Claim) {
        if let Some(&slot) = self.picture.slots.get(&claim.worker) {
            self.picture.index.retract(slot, &claim.shape.prefix);
        }
    }

    fn remember(&mut self, request: RequestId, claim: &Claim) {
        self.picture.remember(request, claim.worker, &claim.shape);
    }
}
