//! One worker's load, as the router counts it from the requests that it has sent.

use std::collections::BTreeMap;
use std::time::Duration;

use super::booking::{Booking, DecodeStart};
use super::costs::{CostFilter, CostModel, Slowdown, Timing, Work};
use super::queueing::Queueing;
use super::slow_start::SlowStart;
use super::transfers::Transfers;
use super::unseen::Unseen;
use super::working_set::WorkingSet;
use super::{Outcome, PoolId, Role, Usage, WorkerId};

/// A prefill that has overrun its estimate is still taken to need this share of it.
const LEAST_SHARE_LEFT: f64 = 0.05;

/// Prefill throughput is measured over windows that last this many times as long as a request.
const REQUESTS_PER_WINDOW: u32 = 4;

/// No engine runs more in one step.
const MOST_EXTRA_SEQUENCES: u64 = 4096;

/// What a policy may know about a worker.
#[derive(Debug)]
pub struct Worker {
    id: WorkerId,
    pub(super) slot: usize,
    pub(super) pool: PoolId,
    pub(super) role: Role,
    pub(super) kv_tokens: u32,
    pub(super) offload_tokens: u32,
    pub(super) slow_start: Option<SlowStart>,
    pub(super) unseen: Unseen,
    pub(super) working_set: WorkingSet,
    pub(super) last_dispatch: u64,
    requests: u32,
    last_end: Duration,
    /// Those of them that have each priority but 0.
    by_priority: BTreeMap<i32, u32>,
    queued: u32,
    transfers: Transfers,
    /// Those beyond one for each request, in the requests that are decoding.
    extra_sequences: u64,
    pending_prefill: u64,
    decoding_tokens: u64,
    live_tokens: u64,
    costs: CostModel,
    /// Its pool's or, where that is slower, the best guess at its own, however old or weak.
    cautious_costs: CostModel,
    /// Those of its pool's typical worker.
    pool_costs: CostModel,
    pub(super) slowdown: Slowdown,
    queueing: Queueing,
    /// Estimated seconds of the prefills that are pending, and when the first of them began.
    backlog_seconds: f64,
    backlog_since: Duration,
    /// Estimated seconds of all prefills ever sent: differences give the stall between two times.
    prefill_odometer: f64,
    /// The same less the fixed delays, which keep no engine busy, and only of those that are over
    /// and weren't refused.
    pub(crate) compute_odometer: f64,
    /// The prefills of the requests that were sent since some time, and have been completed.
    throughput_window: (Duration, Work),
}

impl Worker {
    pub(super) fn new(id: WorkerId, slot: usize) -> Self {
        Self {
            id,
            slot,
            pool: PoolId::default(),
            role: Role::default(),
            kv_tokens: 0,
            offload_tokens: 0,
            slow_start: None,
            unseen: Unseen::default(),
            working_set: WorkingSet::default(),
            last_dispatch: 0,
            requests: 0,
            last_end: Duration::ZERO,
            by_priority: BTreeMap::new(),
            queued: 0,
            transfers: Transfers::default(),
            extra_sequences: 0,
            pending_prefill: 0,
            decoding_tokens: 0,
            live_tokens: 0,
            costs: CostModel::default(),
            cautious_costs: CostModel::default(),
            pool_costs: CostModel::default(),
            slowdown: Slowdown::default(),
            queueing: Queueing::default(),
            backlog_seconds: 0.0,
            backlog_since: Duration::ZERO,
            prefill_odometer: 0.0,
            compute_odometer: 0.0,
            throughput_window: Default::default(),
        }
    }

    /// Its stable identity.
    pub fn id(&self) -> WorkerId {
        self.id
    }

    /// The number of the last request that it was sent, counted over all workers from 1.
    pub fn last_dispatch(&self) -> u64 {
        self.last_dispatch
    }

    /// Its number in this router. Numbers start at 0, and that of a removed worker is given out again.
    pub fn index(&self) -> usize {
        self.slot
    }

    /// The pool of workers that serve its model.
    pub fn pool(&self) -> PoolId {
        self.pool
    }

    /// What it is given to do.
    pub fn role(&self) -> Role {
        self.role
    }

    /// The size of its KV pool.
    pub fn kv_tokens(&self) -> u32 {
        self.kv_tokens
    }

    /// How much it can keep cached: its pool or, if that is larger, its CPU tier, which has the
    /// pool's blocks too.
    pub fn cache_tokens(&self) -> u32 {
        self.kv_tokens.max(self.offload_tokens)
    }

    pub(super) fn has_a_tier(&self) -> bool {
        self.offload_tokens > self.kv_tokens
    }

    /// How much of a hit has left the GPU, if `tokens_since` others have been used after it.
    pub(super) fn tokens_to_load(&self, hit: u32, tokens_since: f64) -> u32 {
        let beyond_pool = tokens_since + f64::from(hit) - f64::from(self.kv_tokens);
        if self.has_a_tier() { (beyond_pool as u32).min(hit) } else { 0 }
    }

    /// Requests in flight, unseen ones included.
    pub fn requests(&self) -> u32 {
        self.requests + self.unseen.requests()
    }

    /// `None` while it has any request.
    pub(crate) fn idle_since(&self) -> Option<Duration> {
        (self.requests() == 0).then_some(self.last_end)
    }

    /// Its requests, with each choice and each prompt of a batch counted once it decodes.
    pub fn sequences(&self) -> u32 {
        self.requests().saturating_add(self.extra_sequences())
    }

    fn extra_sequences(&self) -> u32 {
        self.extra_sequences.min(MOST_EXTRA_SEQUENCES) as u32
    }

    fn decoding_sequences(&self) -> u32 {
        self.requests - self.queued - self.transfers.requests + self.extra_sequences()
    }

    /// Requests in flight that the router has sent or been told of.
    pub fn booked_requests(&self) -> u32 {
        self.requests
    }

    /// Whether any request in flight has a priority other than 0.
    pub fn has_priorities(&self) -> bool {
        !self.by_priority.is_empty()
    }

    /// How many booked requests have each priority.
    pub fn priorities(&self) -> impl Iterator<Item = (i32, u32)> {
        let usual = self.requests - self.by_priority.values().sum::<u32>();
        self.by_priority
            .iter()
            .map(|(&priority, &requests)| (priority, requests))
            .chain([(0, usual)])
    }

    fn count_priority(&mut self, priority: i32, change: i32) {
        if priority != 0 {
            let requests = self.by_priority.entry(priority).or_default();
            *requests = requests.saturating_add_signed(change);
            if *requests == 0 {
                self.by_priority.remove(&priority);
            }
        }
    }

    /// Requests that its engine reports beyond those, which add to no count of tokens.
    pub fn unseen_requests(&self) -> u32 {
        self.unseen.requests()
    }

    /// Requests in flight whose prompts it has yet to compute.
    pub fn prefilling(&self) -> u32 {
        self.queued
    }

    /// Requests in flight whose KV has yet to come from a prefill worker.
    pub fn pending_transfers(&self) -> u32 {
        self.transfers.requests
    }

    /// Estimated seconds that those will keep its link busy.
    pub fn transfer_backlog_seconds(&self) -> f64 {
        self.transfers.seconds
    }

    /// Uncached prompt tokens of the requests that have no first token yet.
    pub fn pending_prefill(&self) -> u64 {
        self.pending_prefill
    }

    /// Prompt tokens of the requests that are decoding.
    pub fn decoding_tokens(&self) -> u64 {
        self.decoding_tokens
    }

    /// Prompt tokens of all requests in flight.
    pub fn live_tokens(&self) -> u64 {
        self.live_tokens
    }

    /// Its timing, as learned so far.
    pub fn costs(&self) -> &CostModel {
        &self.costs
    }

    /// The same, but never faster than its pool's.
    pub fn cautious_costs(&self) -> &CostModel {
        &self.cautious_costs
    }

    /// The timing of its pool's workers in general.
    pub fn pool_costs(&self) -> &CostModel {
        &self.pool_costs
    }

    /// Takes its pool's costs, and what is believed of its own slowdown.
    pub(super) fn take_costs(&mut self, now: Duration, pool_costs: &CostModel) {
        self.costs = pool_costs.slowed(self.slowdown.believed(now));
        self.cautious_costs = pool_costs.slowed(self.slowdown.estimate().map(|log| log.max(0.0)));
        self.pool_costs = pool_costs.clone();
    }

    /// Whether its prefills are found to wait for one another.
    pub fn queueing(&self) -> Queueing {
        self.queueing
    }

    /// Estimated seconds until the prefills now pending are over.
    pub fn backlog_seconds(&self, now: Duration) -> f64 {
        if self.queued == 0 {
            return 0.0;
        }
        let spent = now.saturating_sub(self.backlog_since).as_secs_f64();
        (self.backlog_seconds - spent).max(self.backlog_seconds * LEAST_SHARE_LEFT)
    }

    /// Counts a request in, and notes on its booking what the worker was doing.
    pub(super) fn begin(&mut self, booking: &mut Booking) {
        let now = booking.dispatched_at;
        if self.requests == 0 {
            self.throughput_window = (now, Work::default());
        }
        booking.step_seconds = self.costs.step_seconds(1, booking.tokens().into());
        self.requests += 1;
        self.count_priority(booking.class.priority, 1);
        self.live_tokens += u64::from(booking.tokens());
        self.working_set.in_flight += u64::from(booking.own_tokens);
        self.unseen.note_booked(self.requests);
        if booking.is_decode_leg() {
            booking.transfer_seconds = self.costs.transfer_seconds(booking.uncached());
            return self.transfers.expect(booking);
        }
        if self.queued == 0 {
            self.backlog_since = now;
        }
        booking.queued_seconds = self.backlog_seconds(now);
        booking.prefill_seconds = self.costs.prefill_seconds_of(&booking.prefix, booking.hit);
        booking.compute_seconds = self.costs.compute_seconds_of(&booking.prefix, booking.hit);
        self.queued += 1;
        self.pending_prefill += u64::from(booking.uncached());
        self.backlog_seconds += booking.prefill_seconds;
        self.prefill_odometer += booking.prefill_seconds;
        booking.prefill_odometer = self.prefill_odometer;
    }

    /// A decode leg is timed from here.
    pub(super) fn begin_transfer(&mut self, now: Duration, booking: &mut Booking) {
        booking.awaits_prefill = false;
        booking.dispatched_at = now;
        booking.queued_seconds = self.transfers.begun_seconds + self.backlog_seconds(now);
        booking.prefill_seconds = self.costs.seconds(Work::transfer(booking.uncached().into()));
        booking.prefill_odometer = self.prefill_odometer;
        self.transfers.begin(booking);
    }

    pub(super) fn first_token(&mut self, now: Duration, booking: &mut Booking, seen: bool) {
        self.leave_queue(booking, true);
        let began = self.backlog_since.max(booking.dispatched_at);
        if !booking.is_decode_leg() {
            self.backlog_since = now;
        }
        self.decoding_tokens += u64::from(booking.tokens());
        self.extra_sequences += u64::from(booking.sequences - 1);
        booking.decode = Some(DecodeStart {
            at: now,
            seen,
            prefill_seconds: now.saturating_sub(began).as_secs_f64(),
            batch: self.decoding_sequences(),
            context_tokens: self.decoding_tokens,
            prefill_odometer: self.prefill_odometer - self.backlog_seconds,
        });
    }

    pub(super) fn end(&mut self, now: Duration, booking: &Booking, outcome: Outcome) {
        // If its prefill was the one under way, the time spent so far went to it and not to the next.
        let waited = now.saturating_sub(booking.dispatched_at).as_secs_f64();
        if booking.decode.is_none() && !booking.is_decode_leg() && waited >= booking.queued_seconds
        {
            self.backlog_since = now;
        }
        match booking.decode {
            Some(_) => {
                self.decoding_tokens -= u64::from(booking.tokens());
                self.extra_sequences -= u64::from(booking.sequences - 1);
            }
            None => self.leave_queue(booking, !booking.was_refused(outcome)),
        }
        self.requests -= 1;
        self.last_end = now;
        self.count_priority(booking.class.priority, -1);
        self.live_tokens -= u64::from(booking.tokens());
        self.working_set.in_flight -= u64::from(booking.own_tokens);
    }

    fn leave_queue(&mut self, booking: &Booking, was_computed: bool) {
        if was_computed {
            self.compute_odometer += booking.compute_seconds;
        }
        if booking.is_decode_leg() {
            return self.transfers.end(booking);
        }
        self.queued -= 1;
        self.pending_prefill -= u64::from(booking.uncached());
        self.backlog_seconds = match self.queued {
            0 => 0.0,
            _ => (self.backlog_seconds - booking.prefill_seconds).max(0.0),
        };
    }

    /// Single timings can't tell a fixed delay from prefill, but many prefills in a short time can.
    fn learn_throughput(
        &mut self,
        now: Duration,
        filter: &mut CostFilter,
        dispatched_at: Duration,
        prefill: Work,
    ) {
        let (since, done) = self.throughput_window;
        if dispatched_at >= since {
            let done = done.plus(prefill);
            let elapsed = now.saturating_sub(since);
            filter.bound_compute(&self.slowdown, done, elapsed.as_secs_f64());
            let is_over = elapsed / REQUESTS_PER_WINDOW > now.saturating_sub(dispatched_at);
            self.throughput_window = if is_over { (now, Work::default()) } else { (since, done) };
        }
    }

    /// Teaches its pool's filter from a completed request. Call it before [`end`](Self::end).
    pub(super) fn learn(
        &mut self,
        now: Duration,
        filter: &mut CostFilter,
        booking: &Booking,
        usage: Usage,
    ) {
        let is_untimed =
            booking.waits_for_kv_space || booking.was_heard_late || booking.awaits_prefill;
        if is_untimed || booking.tokens() == 0 {
            return;
        }
        let tokens = f64::from(booking.tokens());
        let cached = booking.found(usage).unwrap_or(booking.hit.into());
        let is_local = !booking.is_decode_leg();
        let prefill = if is_local {
            Work::prefill_of(&booking.prefix, cached)
        } else {
            Work::transfer(tokens - cached)
        };
        let prefill = prefill.loading(cached.min(booking.loaded.into()));
        let mut batch = f64::from(self.decoding_sequences().max(1));
        let mut context = (self.decoding_tokens as f64).max(tokens);
        if let Some(start) = booking.decode {
            batch = batch.midpoint(start.batch.into());
            context = context.midpoint(start.context_tokens as f64);
        }
        let steps = usage.output_tokens.map(|output| f64::from(output.saturating_sub(1)));
        let decode = steps.map(|steps| Work::decode(steps, batch, context));
        let between = |from: Duration, to: Duration| to.saturating_sub(from).as_secs_f64();
        let queued = booking.queued_seconds;

        if let Some(start) = booking.decode.filter(|start| start.seen) {
            let seconds = between(booking.dispatched_at, start.at);
            if is_local {
                self.queueing.observe(self.costs.seconds(prefill), queued, seconds);
            }
            // With no usage to show it, a miss would pass for a slow prefill.
            if booking.found(usage).is_some() || !booking.may_well_miss() {
                let timing = Timing { work: prefill, seconds, others: queued };
                filter.observe(now, &mut self.slowdown, timing);
            }
            if let Some(work) = decode {
                let others = (self.prefill_odometer - start.prefill_odometer).max(0.0);
                let seconds = between(start.at, now);
                filter.observe(now, &mut self.slowdown, Timing { work, seconds, others });
            }
        } else if let Some(decode) = decode {
            let others = queued + self.prefill_odometer - booking.prefill_odometer;
            let work = prefill.plus(decode);
            let seconds = between(booking.dispatched_at, now);
            if is_local {
                self.queueing.observe(self.costs.seconds(work), queued, seconds);
            }
            filter.observe(now, &mut self.slowdown, Timing { work, seconds, others });
        }
        if is_local {
            self.learn_throughput(now, filter, booking.dispatched_at, prefill);
        }
    }
}
