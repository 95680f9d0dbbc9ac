//! The half of the router that facts update: workers, their caches, sessions and bookings.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;

use super::easing::Easing;
use super::index::{Displaced, PrefixIndex};
use super::sessions::Sessions;
use super::{
    Booking, Fact, Milestone, Outcome, Policy, RequestId, SessionId, Usage, Worker, WorkerId,
};
use crate::prefix::{Prefix, hash_pair};

/// A worker's costs are passed on to those that have none after each of this many first timings,
/// which move them most, and then once in as many.
const SHARED_OBSERVATIONS: u32 = 16;

/// A request about to be booked.
pub(super) struct Placement {
    pub request: RequestId,
    pub slot: usize,
    pub prefix: Arc<Prefix>,
    pub hit: u32,
    pub session: SessionId,
    pub session_inferred: bool,
    pub streamed: bool,
}

#[derive(Debug)]
pub(super) struct Fleet {
    pub workers: Slab<Worker>,
    pub slots: HashMap<WorkerId, usize>,
    pub index: PrefixIndex,
    pub sessions: Sessions,
    pub bookings: HashMap<RequestId, Booking>,
    /// Requests that will show no first token, by when it is taken to have come.
    unstreamed: BTreeSet<(Duration, RequestId)>,
    dispatches: u64,
    /// No later than when the next reading of a worker's load grows too old.
    next_expiry: Option<Duration>,
}

impl Fleet {
    pub fn new(max_sessions: usize) -> Self {
        Self {
            workers: Slab::new(),
            slots: HashMap::default(),
            index: PrefixIndex::default(),
            sessions: Sessions::new(max_sessions),
            bookings: HashMap::default(),
            unstreamed: BTreeSet::new(),
            dispatches: 0,
            next_expiry: None,
        }
    }

    pub fn apply(&mut self, now: Duration, fact: Fact, policy: &mut dyn Policy) {
        match fact {
            Fact::Dispatched { request, worker, prefix, session, streamed } => {
                let Some(&slot) = self.slots.get(&worker) else { return };
                let placement = Placement {
                    request,
                    slot,
                    hit: self.index.hits(&prefix)[slot],
                    session: self.session_of(request, &prefix, session),
                    session_inferred: session.is_none(),
                    prefix,
                    streamed,
                };
                self.book(now, placement, policy);
            }
            Fact::FirstToken { request } => self.first_token(now, request, true, policy),
            Fact::Ended { request, outcome, usage } => {
                self.end(now, request, outcome, usage, policy)
            }
            Fact::WorkerAdded { worker, kv_tokens } => {
                let slot = *self.slots.entry(worker).or_insert_with(|| {
                    let mut added = Worker::new(worker, self.workers.vacant_key(), kv_tokens);
                    if let Some((_, first)) = self.workers.iter().next() {
                        added.costs.guess_from(&first.costs);
                    }
                    self.workers.insert(added)
                });
                self.workers[slot].kv_tokens = kv_tokens;
                self.index.set_capacity(slot, kv_tokens);
            }
            Fact::WorkerStanding { worker, standing } => {
                if let Some(&slot) = self.slots.get(&worker) {
                    self.workers[slot].standing = standing;
                }
            }
            Fact::WorkerEasing { worker, over } => {
                if let Some(&slot) = self.slots.get(&worker) {
                    self.workers[slot].easing = Some(Easing { since: now, over });
                }
            }
            Fact::LoadReported { worker, requests } => {
                if let Some(worker) = self.slots.get(&worker).map(|&slot| &mut self.workers[slot]) {
                    worker.unseen.read(now, requests, worker.booked_requests());
                    let expiries = self.next_expiry.into_iter().chain(worker.unseen.expire(now));
                    self.next_expiry = expiries.min();
                }
            }
            Fact::CacheCleared { worker } => {
                if let Some(&slot) = self.slots.get(&worker) {
                    self.index.clear(slot);
                    policy.forget(worker);
                }
            }
            Fact::CacheReported { worker, report } => {
                if let Some(&slot) = self.slots.get(&worker) {
                    report.0.into_iter().for_each(|change| self.index.amend(slot, change));
                }
            }
            Fact::WorkerRemoved { worker } => self.remove(now, worker, policy),
        }
    }

    /// The session that a request named, or else the one that its prompt continues.
    pub fn session_of(
        &self,
        request: RequestId,
        prefix: &Prefix,
        named: Option<SessionId>,
    ) -> SessionId {
        named.unwrap_or_else(|| self.sessions.infer(request, prefix))
    }

    /// Notes where a past request left its prompt and its session. The policy isn't told, since
    /// hours of history pass in an instant, and it would learn that.
    pub fn remember(
        &mut self,
        request: RequestId,
        worker: WorkerId,
        prefix: &Prefix,
        named: Option<SessionId>,
    ) {
        let Some(&slot) = self.slots.get(&worker).filter(|_| prefix.tokens() > 0) else { return };
        let session = self.session_of(request, prefix, named);
        self.index.release(slot, prefix, request.0);
        self.sessions.settle(session, worker);
        if named.is_none() {
            self.sessions.begin_turn(session, prefix);
            self.sessions.end_turn(prefix);
        }
    }

    pub fn book(&mut self, now: Duration, placement: Placement, policy: &mut dyn Policy) {
        let Placement { request, slot, prefix, hit, session, session_inferred, streamed } =
            placement;
        if self.bookings.contains_key(&request) {
            return;
        }
        let worker = &mut self.workers[slot];
        self.dispatches += 1;
        worker.last_dispatch = self.dispatches;
        let hit_last_used = self.index.last_use_of_hit(slot, &prefix, hit);
        let displaced = self.index.touch(slot, &prefix, request.0);
        // A request with no prompt, such as one to count tokens, is no turn of its session.
        if prefix.tokens() > 0 {
            self.sessions.settle(session, worker.id());
        }
        if session_inferred {
            self.sessions.begin_turn(session, &prefix);
        }
        let mut booking = Booking {
            worker: worker.id(),
            slot,
            kv_tokens: worker.kv_tokens,
            prefix,
            session,
            session_inferred,
            hit,
            hit_last_used,
            displaced,
            dispatched_at: now,
            prefill_seconds: 0.0,
            compute_seconds: 0.0,
            step_seconds: 0.0,
            queued_seconds: 0.0,
            is_timed: true,
            prefill_odometer: 0.0,
            decode: None,
        };
        worker.begin(&mut booking);
        if !streamed {
            self.unstreamed.insert((booking.expected_first_token(), request));
        }
        policy.observe(now, Milestone::Dispatched, &booking);
        self.bookings.insert(request, booking);
    }

    pub fn expire_readings(&mut self, now: Duration) {
        if self.next_expiry.is_some_and(|expiry| expiry <= now) {
            let workers = self.workers.iter_mut();
            self.next_expiry = workers.filter_map(|(_, worker)| worker.unseen.expire(now)).min();
        }
    }

    pub fn next_assumed_first_token(&self) -> Option<Duration> {
        self.unstreamed.first().map(|&(at, _)| at)
    }

    /// Ends the prefills of unstreamed requests that should be over by now. Says if there were any.
    pub fn assume_first_tokens(&mut self, now: Duration, policy: &mut dyn Policy) -> bool {
        let mut any = false;
        while let Some(&(at, request)) = self.unstreamed.first().filter(|(at, _)| *at <= now) {
            self.unstreamed.pop_first();
            self.first_token(at, request, false, policy);
            any = true;
        }
        any
    }

    fn first_token(
        &mut self,
        now: Duration,
        request: RequestId,
        seen: bool,
        policy: &mut dyn Policy,
    ) {
        if let Some(booking) = self.bookings.get_mut(&request).filter(|b| b.decode.is_none()) {
            self.workers[booking.slot].first_token(now, booking, seen);
            if seen {
                booking.displaced = Displaced::default();
            }
            policy.observe(now, Milestone::FirstToken, booking);
        }
    }

    fn end(
        &mut self,
        now: Duration,
        request: RequestId,
        outcome: Outcome,
        usage: Usage,
        policy: &mut dyn Policy,
    ) {
        let Some(mut booking) = self.bookings.remove(&request) else { return };
        // No reply is longer than its worker's pool, and such a count would skew all that is learned.
        let output_tokens = usage.output_tokens.filter(|&tokens| tokens <= booking.kv_tokens);
        let usage = Usage { output_tokens, ..usage };
        self.unstreamed.remove(&(booking.expected_first_token(), request));
        let worker = &mut self.workers[booking.slot];
        let timings_before = worker.costs.observations();
        if outcome == Outcome::Completed {
            worker.learn(now, &booking, usage);
            if let Some((used, found)) = booking.hit_last_used.zip(booking.found(usage)) {
                self.index.check_hit(booking.slot, used, booking.hit, found as u32);
            }
        }
        worker.end(now, &booking);
        let timings = worker.costs.observations();
        if timings > timings_before
            && (timings <= SHARED_OBSERVATIONS
                || timings / SHARED_OBSERVATIONS > timings_before / SHARED_OBSERVATIONS)
        {
            let learned = worker.costs.clone();
            self.workers.iter_mut().for_each(|(_, other)| other.costs.guess_from(&learned));
        }

        match outcome {
            _ if booking.was_refused(outcome) => {
                self.index.retract(booking.slot, &booking.prefix, request.0);
                self.index.restore(booking.slot, std::mem::take(&mut booking.displaced));
            }
            // A failure after the first token may be a crash: don't bring a cleared cache back.
            Outcome::Failed => {}
            // The engine will have said how far the prefill got, and will never remove the rest.
            Outcome::Cancelled
                if booking.decode.is_none() && self.index.is_reported(booking.slot) =>
            {
                self.index.retract(booking.slot, &booking.prefix, request.0);
            }
            Outcome::Completed | Outcome::Cancelled => {
                let reply = hash_pair(booking.session.0, request.0);
                self.index.occupy(booking.slot, reply, usage.output_tokens.unwrap_or(0));
                self.index.release(booking.slot, &booking.prefix, request.0);
            }
        }
        if booking.session_inferred {
            self.sessions.end_turn(&booking.prefix);
        }
        policy.observe(now, Milestone::Ended(outcome, usage), &booking);
    }

    fn remove(&mut self, now: Duration, worker: WorkerId, policy: &mut dyn Policy) {
        let Some(slot) = self.slots.remove(&worker) else { return };
        let on_it = self.bookings.iter().filter(|(_, booking)| booking.slot == slot);
        let stranded: BTreeSet<RequestId> = on_it.map(|(&request, _)| request).collect();
        for request in stranded {
            self.end(now, request, Outcome::Failed, Usage::default(), policy);
        }
        self.index.clear(slot);
        self.workers.remove(slot);
        policy.forget(worker);
    }
}
