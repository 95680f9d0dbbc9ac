//! Another replica's requests, kept in step with this router's picture of the fleet.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::{Bulletin, Holding, InFlight, ReplicaId};
use crate::prefix::{Prefix, hash_pair};
use crate::routing::fleet::Fleet;
use crate::routing::{Fact, Outcome, Policy, RequestId, SessionId, Usage, WorkerId};

const MAX_CLAIMS: usize = 100_000;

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
    /// By this router's names for them.
    claims: BTreeMap<RequestId, Claim>,
}

impl Peer {
    pub fn new(id: ReplicaId, now: Duration) -> Self {
        Self { id, heard_at: now, is_live: false, holding: None, claims: BTreeMap::new() }
    }

    /// Every replica numbers its requests from the same start.
    fn our_name_for(&self, request: RequestId) -> RequestId {
        RequestId(hash_pair(self.id.0, request.0))
    }

    /// A bulletin that isn't `current` was sent before this router was listening.
    pub fn hear(&mut self, bulletin: &Bulletin, is_current: bool, picture: &mut Picture<'_>) {
        for fact in &bulletin.facts {
            self.take(fact, is_current && !bulletin.is_late, picture);
        }
        if is_current {
            (self.heard_at, self.is_live, self.holding) = (picture.now, true, bulletin.holding);
        }
        if let Some(census) = &bulletin.census {
            self.reconcile(census, is_current, picture);
        }
    }

    /// Stops counting its requests. A census brings them back, if it was only out of reach.
    pub fn fall_silent(&mut self, picture: &mut Picture<'_>) {
        (self.is_live, self.holding) = (false, None);
        self.claims.keys().for_each(|&request| picture.cancel(request));
    }

    fn take(&mut self, fact: &Fact, is_timely: bool, picture: &mut Picture<'_>) {
        match *fact {
            Fact::Dispatched { request, worker, ref prefix, session, streamed }
                if self.claims.len() < MAX_CLAIMS =>
            {
                let request = self.our_name_for(request);
                let claim = Claim { worker, prefix: prefix.clone(), session, streamed };
                match is_timely {
                    true => picture.book(request, &claim),
                    false => picture.remember(request, &claim),
                }
                self.claims.insert(request, claim);
            }
            Fact::FirstToken { request } => {
                let request = self.our_name_for(request);
                picture.apply(request, is_timely, Fact::FirstToken { request });
            }
            Fact::Ended { request, outcome, usage } => {
                let request = self.our_name_for(request);
                if let Some(claim) = self.claims.remove(&request)
                    && outcome == Outcome::Failed
                    && !picture.is_booked(request)
                {
                    picture.retract(request, &claim);
                }
                picture.apply(request, is_timely, Fact::Ended { request, outcome, usage });
            }
            _ => {}
        }
    }

    fn reconcile(&mut self, census: &[InFlight], is_current: bool, picture: &mut Picture<'_>) {
        let listed: HashMap<RequestId, bool> =
            census.iter().map(|one| (self.our_name_for(one.request), one.is_decoding)).collect();
        self.claims.retain(|&request, claim| {
            let Some(&is_decoding) = listed.get(&request) else {
                picture.cancel(request);
                return false;
            };
            if is_current && !picture.is_booked(request) {
                picture.book(request, claim);
                picture.distrust_timing(request);
            }
            if is_decoding && picture.is_prefilling(request) {
                picture.apply(request, false, Fact::FirstToken { request });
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

    fn distrust_timing(&mut self, request: RequestId) {
        if let Some(booking) = self.fleet.bookings.get_mut(&request) {
            booking.is_timed = false;
        }
    }

    fn apply(&mut self, request: RequestId, is_timely: bool, fact: Fact) {
        if !is_timely {
            self.distrust_timing(request);
        }
        self.fleet.apply(self.now, fact, self.policy);
    }

    fn book(&mut self, request: RequestId, claim: &Claim) {
        let Claim { worker, ref prefix, session, streamed } = *claim;
        let fact = Fact::Dispatched { request, worker, prefix: prefix.clone(), session, streamed };
        self.apply(request, true, fact);
    }

    fn cancel(&mut self, request: RequestId) {
        let (outcome, usage) = (Outcome::Cancelled, Usage::default());
        self.apply(request, false, Fact::Ended { request, outcome, usage });
    }

    fn retract(&mut self, request: RequestId, claim: &Claim) {
        if let Some(&slot) = self.fleet.slots.get(&claim.worker) {
            self.fleet.index.retract(slot, &claim.prefix, request.0);
        }
    }

    /// Notes where a past request left its prompt and its session. The policy isn't told, since
    /// hours of history pass in an instant, and it would learn that.
    fn remember(&mut self, request: RequestId, claim: &Claim) {
        let Fleet { slots, index, sessions, .. } = self.fleet;
        let Some(&slot) = slots.get(&claim.worker) else { return };
        let session = claim.session.unwrap_or_else(|| sessions.infer(request, &claim.prefix));
        index.release(slot, &claim.prefix, request.0);
        sessions.settle(session, claim.worker);
        if claim.session.is_none() {
            sessions.begin_turn(session, &claim.prefix);
            sessions.end_turn(&claim.prefix);
        }
    }
}
