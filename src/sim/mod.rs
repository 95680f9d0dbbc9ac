//! The schedule, the routing core and a fleet of engines, driven in virtual time.

mod clients;
mod routers;
#[cfg(test)]
mod tests;
mod timeouts;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::HashMap;
use tokio_util::sync::CancellationToken;

use self::clients::Clients;
pub(crate) use self::routers::Routers;
use self::timeouts::TokenTimeouts;
use crate::engine::{Engine, Event, Output, Profile, Sequence};
use crate::prefix::hash_pair;
use crate::routing::{Answer, Fact, Outcome, RequestId, TenantId, Usage, WorkerId};
use crate::run::{Record, RequestError, Withheld, Workload, millis, seconds};
use crate::trace::{Schedule, Tags};

/// The stop signal is looked at once in this many events.
const EVENTS_BETWEEN_CHECKS: u64 = 4096;

pub(crate) struct Simulation<'a> {
    workload: &'a Workload,
    schedule: Schedule<'a>,
    clients: Clients,
    tenant_weights: BTreeMap<String, f64>,
    timeouts: TokenTimeouts,
    routers: Routers,
    profiles: &'a [Profile],
    engines: Vec<Engine>,
    /// Each engine's entry in `wakes`.
    wake_of: Vec<Option<Duration>>,
    wakes: BTreeSet<(Duration, usize)>,
    index_of: HashMap<WorkerId, usize>,
    in_flight: HashMap<usize, Record>,
    finished: Vec<Record>,
}

impl<'a> Simulation<'a> {
    /// Workers take the `profiles` in turn, and every request must fit them all.
    /// `order` has every worker's index, as the router is to learn of them.
    pub fn new(
        workload: &'a Workload,
        schedule: Schedule<'a>,
        mut routers: Routers,
        profiles: &'a [Profile],
        order: &[usize],
    ) -> Self {
        let mut index_of = HashMap::default();
        for &index in order {
            let worker = WorkerId(hash_pair(routers.seed, index as u64));
            let profile = &profiles[index % profiles.len()];
            let kv_tokens = profile.published_kv_tokens();
            let tokens = profile.offload_tokens;
            routers.tell_all(Duration::ZERO, &Fact::WorkerAdded { worker, kv_tokens });
            routers.tell_all(Duration::ZERO, &Fact::WorkerOffload { worker, tokens });
            index_of.insert(worker, index);
        }
        let engines = profiles.iter().cycle().take(order.len()).cloned().map(Engine::new).collect();
        Self {
            workload,
            schedule,
            clients: Clients::new(&BTreeSet::new(), routers.seed),
            tenant_weights: BTreeMap::new(),
            timeouts: TokenTimeouts::new(Duration::MAX),
            routers,
            profiles,
            engines,
            wake_of: vec![None; order.len()],
            wakes: BTreeSet::new(),
            index_of,
            in_flight: HashMap::default(),
            finished: Vec::with_capacity(workload.trace.requests.len()),
        }
    }

    pub fn withholding(self, withheld: &BTreeSet<Withheld>) -> Self {
        Self { clients: Clients::new(withheld, self.routers.seed), ..self }
    }

    pub fn with_tenant_weights(self, weights: &BTreeMap<String, f64>) -> Self {
        Self { tenant_weights: weights.clone(), ..self }
    }

    /// Clients give up on a request that waits this long for a token, its first or a later one.
    pub fn with_token_timeout(self, limit: Duration) -> Self {
        Self { timeouts: TokenTimeouts::new(limit), ..self }
    }

    /// Runs to the end or until stopped, and returns the records in the order that they ended.
    pub fn run(self, stop: &CancellationToken) -> Vec<Record> {
        self.run_while(stop, |_| true)
    }

    /// Also ends at the first record that `goes_on` is false for.
    pub fn run_while(
        mut self,
        stop: &CancellationToken,
        mut goes_on: impl FnMut(&Record) -> bool,
    ) -> Vec<Record> {
        let (mut now, mut seen) = (Duration::ZERO, 0);
        let mut events = Vec::new();
        for step in 0_u64.. {
            if !self.finished[std::mem::replace(&mut seen, self.finished.len())..]
                .iter()
                .all(&mut goes_on)
            {
                break;
            }
            let engine_wake = self.wakes.first().map(|&(wake, _)| wake);
            let router_wake = self.routers.next_wake();
            let timeout = self.timeouts.next();
            let wakes = [engine_wake, timeout, router_wake, self.schedule.next_due()];
            let Some(next) = wakes.into_iter().flatten().min() else { break };
            if step.is_multiple_of(EVENTS_BETWEEN_CHECKS) && stop.is_cancelled() {
                break;
            }
            if let Some(exchange) = self.routers.next_exchange().filter(|&due| due <= next) {
                now = now.max(exchange);
                self.routers.exchange(now);
                continue;
            }
            now = now.max(next);
            // At one instant, the router hears what has happened before it decides anything.
            if let Some(&(wake, worker)) = self.wakes.first()
                && wake == next
            {
                self.advance_engine(now, worker, &mut events);
            } else if timeout == Some(next) {
                self.check_timeout(now, &mut events);
            } else if router_wake == Some(next) {
                for (request, answer) in self.routers.poll(now) {
                    self.dispatch(now, request, answer);
                }
            } else if let Some((due, index)) = self.schedule.pop_due(now) {
                self.arrive(now, due, index);
            }
        }
        self.finished
    }

    fn arrive(&mut self, now: Duration, due: Duration, index: usize) {
        let blank = self.workload.blank_record(index, self.profiles);
        self.in_flight.insert(index, Record { due_s: seconds(due), sent_s: seconds(now), ..blank });
        self.timeouts.start(index, now);
        let mut arrival = self.clients.arrival(self.workload, index);
        let Tags { tenant, priority, .. } = self.workload.trace.requests[index].tags();
        arrival.class.priority = *priority;
        if let Some(tenant) = tenant.as_deref() {
            arrival.class.tenant = TenantId::named(tenant);
            arrival.class.weight = self.tenant_weights.get(tenant).map_or(1.0, |&own| own as f32);
        }
        let request = arrival.request;
        let answer = self.routers.of(request).arrive(now, arrival);
        self.dispatch(now, request, answer);
    }

    fn dispatch(&mut self, now: Duration, request: RequestId, answer: Answer) {
        let index = request.0 as usize;
        let (Answer::Send(dispatch), Some(record)) = (answer, self.in_flight.get_mut(&index))
        else {
            return;
        };
        let worker = self.index_of[&dispatch.worker];
        (record.worker, record.decision, record.held_ms) =
            (Some(worker), Some(dispatch.decision.into()), millis(dispatch.held_for));
        let prefix = self
            .workload
            .tree
            .engine_prefix(index, self.profiles[worker % self.profiles.len()].page_tokens);
        let output_tokens = self.workload.trace.requests[index].output_tokens;
        let sequence = Sequence::new(request.0, prefix, output_tokens);
        self.engines[worker].submit(now, sequence.with_priority(record.priority));
        self.reschedule(worker);
    }

    fn advance_engine(&mut self, now: Duration, worker: usize, events: &mut Vec<Event>) {
        self.engines[worker].advance(now, events);
        self.reschedule(worker);
        for event in events.drain(..) {
            match event {
                Event::FirstToken { request, at, cached_tokens } => {
                    if let Some(record) = self.in_flight.get_mut(&(request as usize)) {
                        (record.first_token_s, record.cached_tokens) =
                            (Some(seconds(at)), Some(cached_tokens));
                    }
                    if self.clients.stream {
                        let request = RequestId(request);
                        self.routers.of(request).apply(now, Fact::FirstToken { request });
                    }
                }
                Event::Finished { request, at } => self.finish(now, request as usize, at),
            }
        }
    }

    fn finish(&mut self, now: Duration, index: usize, at: Duration) {
        let Some(record) = self.in_flight.remove(&index) else { return };
        let request = &self.workload.trace.requests[index];
        let (prompt_tokens, output_tokens) =
            (Some(request.input_tokens), Some(request.output_tokens));
        let truth = Usage { prompt_tokens, cached_tokens: record.cached_tokens, output_tokens };
        let usage = self.clients.usage(truth);
        let (request, outcome) = (RequestId(index as u64), Outcome::Completed);
        self.routers.of(request).apply(now, Fact::Ended { request, outcome, usage });
        let last_token_s = Some(seconds(at));
        self.close(at, Record { last_token_s, prompt_tokens, output_tokens, ..record });
    }

    /// Gives up on the request whose deadline is next, unless it has had a token meanwhile.
    fn check_timeout(&mut self, now: Duration, events: &mut Vec<Event>) {
        let Some(index) = self.timeouts.pop() else { return };
        let mut output = None;
        if let Some(worker) = self.in_flight.get(&index).and_then(|record| record.worker) {
            self.advance_engine(now, worker, events);
            output = self.engines[worker].output_of(index as u64);
        }
        match output {
            Some(output) if now.saturating_sub(output.last_at) < self.timeouts.limit() => {
                self.timeouts.start(index, output.last_at);
            }
            _ => self.abandon(now, index, output),
        }
        self.timeouts.skip_ended(|index| self.in_flight.contains_key(&index));
    }

    fn abandon(&mut self, now: Duration, index: usize, output: Option<Output>) {
        let Some(mut record) = self.in_flight.remove(&index) else { return };
        let request = RequestId(index as u64);
        if let Some(worker) = record.worker {
            self.engines[worker].abort(request.0);
            self.reschedule(worker);
            let usage = self.clients.counted(output.map_or(0, |output| output.tokens));
            let ended = Fact::Ended { request, outcome: Outcome::Cancelled, usage };
            self.routers.of(request).apply(now, ended);
        } else {
            self.routers.of(request).withdraw(request);
            record.held_ms = millis(self.timeouts.limit());
        }
        let last_token_s = output.map(|output| seconds(output.last_at));
        let error = Some(RequestError::timeout(self.timeouts.limit()));
        self.close(now, Record { last_token_s, error, ..record });
    }

    fn close(&mut self, at: Duration, record: Record) {
        self.schedule.finished(record.index, at);
        self.finished.push(Record { end_s: seconds(at), ..record });
        self.timeouts.skip_ended(|index| self.in_flight.contains_key(&index));
    }

    fn reschedule(&mut self, worker: usize) {
        let wake = self.engines[worker].next_wake();
        if let Some(old) = std::mem::replace(&mut self.wake_of[worker], wake) {
            self.wakes.remove(&(old, worker));
        }
        self.wakes.extend(wake.map(|wake| (wake, worker)));
    }
}
