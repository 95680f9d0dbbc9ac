//! The picture of the fleet that facts update: workers, their caches, sessions and bookings.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;

use super::class::ServiceLedger;
use super::costs::Slowdown;
use super::index::{LastUse, Owner, PrefixIndex};
use super::pool::Pool;
use super::retention::Expectation;
use super::sessions::{Ending, Home, Sessions, Turn};
use super::slow_start::SlowStart;
use super::sub_agents::SubAgents;
use super::{
    Booking, ConversationId, Event, Fact, Leg, Outcome, Policy, PoolId, RequestId, SessionId,
    Shape, Usage, Worker, WorkerId,
};
use crate::prefix::hash_pair;

/// What was learned of a pool outlives its last worker, which may only be restarting, until this
/// many other pools have emptied since.
const MAX_EMPTY_POOLS: usize = 16;

/// A request about to be booked.
pub(super) struct NewBooking {
    pub request: RequestId,
    pub slot: usize,
    pub shape: Shape,
    pub hit: u32,
    pub conversation: ConversationId,
}

#[derive(Debug)]
pub(super) struct Picture {
    pub workers: Slab<Worker>,
    pub slots: HashMap<WorkerId, usize>,
    pools: HashMap<PoolId, Pool>,
    /// The pools that have no worker, the longest empty first.
    empty_pools: VecDeque<PoolId>,
    pub index: PrefixIndex,
    pub sessions: Sessions,
    pub sub_agents: SubAgents,
    pub ledger: ServiceLedger,
    pub bookings: HashMap<RequestId, Booking>,
    /// Requests that will show no first token, by when it is taken to have come.
    unstreamed: BTreeSet<(Duration, RequestId)>,
    /// When the last worker's slow start is over.
    pub slow_starts_end: Duration,
    dispatches: u64,
    /// No later than when the next reading of a worker's load grows too old.
    next_expiry: Option<Duration>,
}

impl Picture {
    pub fn new(max_sessions: usize) -> Self {
        Self {
            workers: Slab::new(),
            slots: HashMap::default(),
            pools: HashMap::default(),
            empty_pools: VecDeque::new(),
            index: PrefixIndex::default(),
            sessions: Sessions::new(max_sessions),
            sub_agents: SubAgents::new(max_sessions),
            ledger: ServiceLedger::default(),
            bookings: HashMap::default(),
            unstreamed: BTreeSet::new(),
            slow_starts_end: Duration::ZERO,
            dispatches: 0,
            next_expiry: None,
        }
    }

    pub fn apply(&mut self, now: Duration, fact: Fact, policy: &mut dyn Policy) {
        match fact {
            Fact::Dispatched { request, worker, shape } => {
                let Some(&slot) = self.slots.get(&worker) else { return };
                let hit = self.index.hits(&shape.prefix)[slot];
                let conversation = self.sessions.identify(request, Turn::of(&shape));
                self.book(now, NewBooking { request, slot, shape, hit, conversation }, policy);
            }
            Fact::SessionEnded { session } => {
                for session in self.sub_agents.take_family(session) {
                    self.finish_session(now, session, policy);
                }
            }
            Fact::SubAgentSeen { session, parent } => self.sub_agents.note(session, parent),
            Fact::HandedOver { request } => self.hand_over(now, request),
            Fact::FirstToken { request } => self.first_token(now, request, true, policy),
            Fact::Ended { request, outcome, usage } => {
                self.end(now, request, outcome, usage, policy)
            }
            Fact::WorkerDescribed { worker, pool, role, kv_tokens, offload_tokens } => {
                let known = self.slots.get(&worker).copied();
                let slot = known.unwrap_or_else(|| {
                    self.workers.insert(Worker::new(worker, self.workers.vacant_key()))
                });
                if known.is_none() {
                    self.slots.insert(worker, slot);
                    self.join_pool(now, slot, pool);
                } else if self.workers[slot].pool != pool {
                    self.leave_pool(now, slot, policy);
                    self.join_pool(now, slot, pool);
                }
                self.workers[slot].role = role;
                self.workers[slot].kv_tokens = kv_tokens;
                self.workers[slot].offload_tokens = offload_tokens;
                self.size_cache(slot);
            }
            Fact::SlowStart { worker, over } => {
                if let Some(&slot) = self.slots.get(&worker) {
                    self.workers[slot].slow_start = Some(SlowStart { since: now, over });
                    self.slow_starts_end = self.slow_starts_end.max(now.saturating_add(over));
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
                    policy.on_event(now, Event::CacheLost(worker));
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

    /// Notes where a past request left its prompt and its session. The policy isn't told, since
    /// hours of history pass in an instant, and it would learn that.
    pub fn remember(&mut self, request: RequestId, worker: WorkerId, shape: &Shape) {
        let Some(&slot) = self.slots.get(&worker) else { return };
        if shape.prefix.tokens() == 0 {
            return;
        }
        self.index.store(slot, &shape.prefix);
        if shape.leg == Leg::Prefill {
            return;
        }
        let turn = Turn::of(shape);
        let conversation = self.sessions.identify(request, turn);
        self.begin_turn(conversation, turn, worker, 0);
        self.sessions.end_turn(conversation, Ending::Served);
    }

    pub fn book(&mut self, now: Duration, new: NewBooking, policy: &mut dyn Policy) {
        let NewBooking { request, slot, shape, hit, conversation } = new;
        let session = shape.session_in(conversation);
        let Shape { prefix, session: name, class, shows_first_token, sequences, leg } = shape;
        if self.bookings.contains_key(&request) {
            return;
        }
        let worker = &mut self.workers[slot];
        self.dispatches += 1;
        worker.last_dispatch = self.dispatches;
        let hit_last_used = self.index.last_use_of_hit(slot, &prefix, hit);
        let kept_by = hit_last_used.map_or(0.0, |used| self.index.tokens_since(slot, used));
        let (matched, checkpointed) = self.index.readings_of_hit(slot, &prefix, hit);
        let depth = kept_by / f64::from(worker.cache_tokens());
        let mut expectation = Expectation { hit, matched, checkpointed, last_prompt: 0, depth };
        let loaded = worker.tokens_to_load(hit, kept_by);
        self.index.acquire(slot, &prefix);
        self.index.checkpoint(slot, &prefix, matched);
        let id = worker.id();
        // A request with no prompt, such as one to count tokens, is no turn of its session.
        let turn = Turn { name, prefix: &prefix, prefill_worker: leg.prefill_worker() };
        let is_a_turn = leg != Leg::Prefill;
        if is_a_turn
            && prefix.tokens() > 0
            && let Some(before) = self.begin_turn(conversation, turn, id, hit)
            && before.worker == id
        {
            expectation.last_prompt = before.tokens.min(prefix.tokens());
        }
        let home = self.sessions.home_of(conversation).copied().filter(|_| is_a_turn);
        let shared_tokens = home.map_or(hit, |home| home.shared_tokens);
        let worker = &mut self.workers[slot];
        self.ledger.charge(now, worker.pool, class, prefix.tokens().into());
        let mut booking = Booking {
            request,
            own_tokens: prefix.tokens().saturating_sub(shared_tokens),
            worker: worker.id(),
            pool: worker.pool,
            slot,
            kv_tokens: worker.kv_tokens,
            prefix,
            sequences,
            session,
            conversation,
            class,
            leg,
            awaits_prefill: leg.prefill_worker().is_some(),
            transfer_seconds: 0.0,
            shows_first_token,
            hit,
            loaded,
            hit_last_used,
            expectation,
            turn: home.map_or(1, |home| home.turns),
            dispatched_at: now,
            prefill_seconds: 0.0,
            queued_seconds: 0.0,
            compute_seconds: 0.0,
            step_seconds: 0.0,
            waits_for_kv_space: self.index.occupancy(slot).in_use > worker.kv_tokens.into(),
            was_heard_late: false,
            prefill_odometer: 0.0,
            decode: None,
        };
        worker.begin(&mut booking);
        if !shows_first_token && !booking.awaits_prefill {
            self.unstreamed.insert((booking.expected_first_token(), request));
        }
        if is_a_turn {
            policy.on_event(now, Event::Dispatched(&booking));
        }
        self.bookings.insert(request, booking);
    }

    fn hand_over(&mut self, now: Duration, request: RequestId) {
        let is_due = |booking: &&mut Booking| booking.awaits_prefill && booking.decode.is_none();
        let Some(booking) = self.bookings.get_mut(&request).filter(is_due) else { return };
        self.workers[booking.slot].begin_transfer(now, booking);
        if !booking.shows_first_token {
            self.unstreamed.insert((booking.expected_first_token(), request));
        }
    }

    /// Notes where a conversation's prompt went, and returns its home before.
    fn begin_turn(
        &mut self,
        conversation: ConversationId,
        turn: Turn<'_>,
        to: WorkerId,
        hit: u32,
    ) -> Option<Home> {
        let before = self.sessions.begin_turn(conversation, turn, to, hit)?;
        self.leave_home(before);
        Some(before)
    }

    /// Whatever a conversation still has idle there is of no more use to it.
    fn leave_home(&mut self, home: Home) {
        let Some(&slot) = self.slots.get(&home.worker) else { return };
        if let Some(idle) = home.idle {
            self.workers[slot].working_set.remove_idle(idle);
        }
        if let Some(context) = home.left.and_then(|left| self.index.left_at(slot, left)) {
            context.owner = None;
        }
    }

    /// Notes that a conversation is back, and that its request waits.
    pub fn note_held(&mut self, conversation: ConversationId, request: RequestId) {
        if let Some(&mut Home { worker, left: Some(left), .. }) =
            self.sessions.home_mut(conversation)
            && let Some(&slot) = self.slots.get(&worker)
            && let Some(owner) = self.index.left_at(slot, left).and_then(|one| one.owner.as_mut())
        {
            owner.next_turn = Some(request);
        }
    }

    fn finish_session(&mut self, now: Duration, session: SessionId, policy: &mut dyn Policy) {
        policy.on_event(now, Event::SessionEnded(session));
        for (conversation, home) in self.sessions.finish(session) {
            self.leave_home(home);
            policy.on_event(now, Event::ConversationEnded(conversation));
        }
    }

    /// Makes a conversation the owner of what its request has `left` idle.
    fn rest(&mut self, now: Duration, booking: &Booking, left: LastUse, was_refused: bool) {
        let Booking { conversation, class, slot, .. } = *booking;
        let Some(home) = self.sessions.home_mut(conversation) else { return };
        if home.worker != booking.worker || home.left.is_some() || booking.tokens() == 0 {
            return;
        }
        home.left = Some(left);
        if let Some(context) = self.index.left_at(slot, left) {
            context.owner = Some(Owner {
                conversation,
                class,
                turns: home.turns,
                prompt_tokens: if was_refused { booking.hit } else { booking.tokens() },
                left_tokens: context.tokens,
                idle_since: now,
                next_turn: None,
            });
        }
        // Most prompts have no sequel, so only a session that has returned before counts while idle.
        if home.turns > 1 && !was_refused {
            home.idle = Some(self.workers[slot].working_set.add_idle(now, booking.own_tokens));
        }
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
            self.index.checkpoint(booking.slot, &booking.prefix, booking.tokens());
            if booking.leg != Leg::Prefill {
                policy.on_event(now, Event::FirstToken(booking));
            }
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
        let Some(booking) = self.bookings.remove(&request) else { return };
        // No reply is longer than its worker's pool, and such a count would skew all that is learned.
        let output_tokens = usage.output_tokens.filter(|&tokens| tokens <= booking.kv_tokens);
        let usage = Usage { output_tokens, ..usage };
        self.unstreamed.remove(&(booking.expected_first_token(), request));
        self.sessions.note_tokens(booking.conversation, &booking.prefix, usage.prompt_tokens);
        let worker = &mut self.workers[booking.slot];
        if outcome == Outcome::Completed
            && let Some(pool) = self.pools.get_mut(&worker.pool)
        {
            worker.learn(now, &mut pool.costs, &booking, usage);
            if let Some((found, error)) = booking.found_or_timed(usage, worker.costs()) {
                pool.retention.observe(booking.expectation, found, error);
            }
            pool.note_reply(now, &mut self.workers);
            self.size_cache(booking.slot);
            if let Some((used, found)) = booking.hit_last_used.zip(booking.found(usage)) {
                self.index.check_hit(booking.slot, used, booking.hit, found as u32);
            }
        }
        self.workers[booking.slot].end(now, &booking, outcome);
        let left = self.leave_cache(request, &booking, outcome, usage);
        if booking.leg == Leg::Prefill {
            return;
        }
        self.rest(now, &booking, left, booking.was_refused(outcome));
        if booking.tokens() > 0 {
            self.sessions.end_turn(booking.conversation, booking.ending(outcome));
        }
        policy.on_event(now, Event::Ended(&booking, outcome, usage));
    }

    fn leave_cache(
        &mut self,
        request: RequestId,
        booking: &Booking,
        outcome: Outcome,
        usage: Usage,
    ) -> LastUse {
        let index = &mut self.index;
        let slot = booking.slot;
        let prefix = &booking.prefix;
        let was_refused = booking.was_refused(outcome);
        // The engine will have said how far the prefill got, and will never remove the rest.
        let was_cut_short = outcome == Outcome::Cancelled
            && booking.decode.is_none()
            && index.is_reported(slot, prefix);
        // A failure after the first token may be a crash: don't bring a cleared cache back.
        let was_served = outcome != Outcome::Failed && !was_cut_short;
        if was_refused || was_cut_short {
            index.retract(slot, prefix);
        }
        let output_tokens = if was_served { usage.output_tokens.unwrap_or(0) } else { 0 };
        let output_tokens = output_tokens.saturating_mul(booking.sequences).min(booking.kv_tokens);
        index.occupy(slot, hash_pair(booking.session.0, request.0), output_tokens);
        let left = index.release(slot, prefix, was_served);
        if was_refused {
            index.restore(slot);
        }
        left
    }

    /// Only a picture that evicts as the engine does can be held against the engine's hits.
    fn size_cache(&mut self, slot: usize) {
        let worker = &self.workers[slot];
        let pool = self.pools.get(&worker.pool).filter(|_| self.index.pins_blocks_in_use);
        let retention = pool.map(|pool| pool.retention).unwrap_or_default();
        self.index.set_capacity(slot, retention.capacity_of(worker.cache_tokens()));
        self.index.set_needs_checkpoints(slot, retention.needs_checkpoints());
    }

    fn join_pool(&mut self, now: Duration, slot: usize, id: PoolId) {
        self.empty_pools.retain(|&empty| empty != id);
        let pool = self.pools.entry(id).or_default();
        let worker = &mut self.workers[slot];
        pool.members.insert(slot);
        (worker.pool, worker.slowdown) = (id, Slowdown::default());
        worker.take_costs(now, pool.costs.model());
    }

    fn leave_pool(&mut self, now: Duration, slot: usize, policy: &mut dyn Policy) {
        let id = self.workers[slot].pool;
        let Some(pool) = self.pools.get_mut(&id) else { return };
        pool.members.swap_remove(&slot);
        if pool.members.is_empty() {
            self.empty_pools.push_back(id);
        }
        if self.empty_pools.len() > MAX_EMPTY_POOLS
            && let Some(oldest) = self.empty_pools.pop_front()
        {
            self.pools.remove(&oldest);
            policy.on_event(now, Event::PoolForgotten(oldest));
        }
    }

    fn remove(&mut self, now: Duration, worker: WorkerId, policy: &mut dyn Policy) {
        let Some(slot) = self.slots.remove(&worker) else { return };
        let on_it = self.bookings.iter().filter(|(_, booking)| booking.slot == slot);
        let stranded: BTreeSet<RequestId> = on_it.map(|(&request, _)| request).collect();
        for request in stranded {
            self.end(now, request, Outcome::Failed, Usage::default(), policy);
        }
        self.index.clear(slot);
        self.leave_pool(now, slot, policy);
        self.workers.remove(slot);
        policy.on_event(now, Event::CacheLost(worker));
    }
}
