//! Another replica's requests, kept in step with this router's picture of the fleet.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::delta::{Holding, InFlight, ReplicaId, StateDelta};
use crate::prefix::{Prefix, hash_pair};
use crate::routing::fleet::Fleet;
use crate::routing::{Fact, Outcome, Policy, RequestId, SessionId, Usage, WorkerId};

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

/// The router's picture, at one instant.
pub(in crate::routing) struct Picture<'a> {
    pub now: Duration,
    pub fleet: &'a mut Fleet,
    pub policy: &'a mut dyn Policy,
}

/// A request that the peer has sent and not yet ended. It is booked while the peer is heard from.
#[derive(Debug)]
struct Claim {
    worker: WorkerId,
    prefix: Arc<Prefix>,
    session: Option<SessionId>,
    streamed: bool,
}

#[derive(Debug)]
pub(super) struct Peer {
    id: ReplicaId,
    pub heard_at: Duration,
    pub is_live: bool,
    pub holding: Option<Holding>,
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
            quickest: f64::INFINITY,
            claims: BTreeMap::new(),
        }
    }

    /// Every replica numbers its requests from the same start.
    fn our_name_for(&self, request: RequestId) -> RequestId {
        RequestId(hash_pair(self.id.0, request.0))
    }

    /// A delta that isn't `current` was sent before this router was listening.
    pub fn hear(&mut self, delta: &StateDelta, is_current: bool, picture: &mut Picture<'_>) {
        let age = match is_current && !delta.is_late {
            true => self.age_of_current(delta, picture.now),
            false => Age::Past,
        };
        for fact in &delta.facts {
            self.take(fact, age, picture);
        }
        if is_current {
            (self.heard_at, self.is_live, self.holding) = (picture.now, true, delta.holding);
        }
        if let Some(snapshot) = &delta.snapshot {
            self.reconcile(snapshot, is_current, picture);
        }
    }

    /// Stops counting its requests. A snapshot brings them back, if it was only out of reach.
    pub fn fall_silent(&mut self, picture: &mut Picture<'_>) {
        (self.is_live, self.holding) = (false, None);
        self.claims.keys().for_each(|&request| picture.cancel(request));
    }

    fn age_of_current(&mut self, delta: &StateDelta, now: Duration) -> Age {
        let taken = now.as_secs_f64() - delta.dated.as_secs_f64();
        self.quickest = taken.min(self.quickest + DRIFT_SECONDS);
        if taken - self.quickest < DELAYED_SECONDS { Age::Fresh } else { Age::Delayed }
    }

    fn take(&mut self, fact: &Fact, age: Age, picture: &mut Picture<'_>) {
        match *fact {
            Fact::Dispatched { request, worker, ref prefix, session, streamed }
                if self.claims.len() < MAX_CLAIMS =>
            {
                let request = self.our_name_for(request);
                let claim = Claim { worker, prefix: prefix.clone(), session, streamed };
                match age {
                    Age::Past => picture.remember(request, &claim),
                    _ => picture.book(request, age, &claim),
                }
                self.claims.insert(request, claim);
            }
            Fact::Classified { request, class } => {
                let request = self.our_name_for(request);
                picture.apply(request, age, Fact::Classified { request, class });
            }
            Fact::SessionEnded { .. } => {
                picture.fleet.apply(picture.now, fact.clone(), picture.policy)
            }
            Fact::FirstToken { request } => {
                let request = self.our_name_for(request);
                picture.apply(request, age, Fact::FirstToken { request });
            }
            Fact::Ended { request, outcome, usage } => {
                let request = self.our_name_for(request);
                if let Some(claim) = self.claims.remove(&request)
                    && outcome == Outcome::Failed
                    && !picture.is_booked(request)
                {
                    picture.retract(&claim);
                }
                picture.apply(request, age, Fact::Ended { request, outcome, usage });
            }
            _ => {}
        }
    }

    fn reconcile(&mut self, snapshot: &[InFlight], is_current: bool, picture: &mut Picture<'_>) {
        let listed: HashMap<RequestId, bool> =
            snapshot.iter().map(|one| (self.our_name_for(one.request), one.is_decoding)).collect();
        self.claims.retain(|&request, claim| {
            let Some(&is_decoding) = listed.get(&request) else {
                picture.cancel(request);
                return false;
            };
            if is_current && !picture.is_booked(request) {
                picture.book(request, Age::Delayed, claim);
            }
            if is_decoding && picture.is_prefilling(request) {
                picture.apply(request, Age::Delayed, Fact::FirstToken { request });
            }
            true
        });
    }
}

impl Picture<'_> {
    fn is_booked(&self, request: RequestId) -> bool {
        self.fleet.bookings.contains_key(&request)
    }

    fn is_prefilling(&self, request: RequestId) -> bool {
        self.fleet.bookings.get(&request).is_some_and(|booking| booking.decode.is_none())
    }

    fn distrust_timing(&mut self, request: RequestId, age: Age) {
        if let Some(booking) = self.fleet.bookings.get_mut(&request) {
            booking.was_heard_late |= age != Age::Fresh;
        }
    }

    fn apply(&mut self, request: RequestId, age: Age, fact: Fact) {
        self.distrust_timing(request, age);
        self.fleet.apply(self.now, fact, self.policy);
    }

    fn book(&mut self, request: RequestId, age: Age, claim: &Claim) {
        let Claim { worker, ref prefix, session, streamed } = *claim;
        let fact = Fact::Dispatched { request, worker, prefix: prefix.clone(), session, streamed };
        self.fleet.apply(self.now, fact, self.policy);
        self.distrust_timing(request, age);
    }

    fn cancel(&mut self, request: RequestId) {
        let (outcome, usage) = (Outcome::Cancelled, Usage::default());
        self.apply(request, Age::Delayed, Fact::Ended { request, outcome, usage });
    }

    fn retract(&mut self, claim: &Claim) {
        if let Some(&slot) = self.fleet.slots.get(&claim.worker) {
            self.fleet.index.retract(slot, &claim.prefix);
        }
    }

    fn remember(&mut self, request: RequestId, claim: &Claim) {
        self.fleet.remember(request, claim.worker, &claim.prefix, claim.session);
    }
}
