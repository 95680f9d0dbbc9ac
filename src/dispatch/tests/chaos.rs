//! Seeded runs that mix faults, pauses, reloads, tenants, replicas and clients that leave.

use std::collections::BTreeMap;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::*;

const WORKERS: u64 = 5;
const TICK: Duration = Duration::from_millis(250);
const TICKS: u32 = 600;
const SEEDS_THAT_FOUND_FAULTS: [u64; 3] = [35, 71, 93];
const POLICIES: [&str; 6] =
    ["leastdelay", "leastdelay", "llmd_gate", "dynamo_queue", "thunderagent", "cache_aware"];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Condition {
    Well,
    Dead,
    Hung,
    Paused,
    Erring,
    Full,
}

#[derive(Debug)]
struct Live {
    replica: usize,
    arrival: Arrival,
    /// Its worker and when it was sent there, or `None` while it waits.
    running: Option<(u64, Duration)>,
    has_output: bool,
}

struct World {
    random: Pcg64Mcg,
    now: Duration,
    replicas: Vec<Dispatcher>,
    limits: QueueLimits,
    conditions: [Condition; WORKERS as usize],
    live: BTreeMap<RequestId, Live>,
    /// Requests whose clients will send them again.
    to_repeat: Vec<Arrival>,
    arrivals: u64,
    /// How often each thing happened, so that a run which tests nothing is noticed.
    seen: BTreeMap<&'static str, u64>,
}

/// Worker 0 also has an adapter, and the last worker has another model.
fn info_of(worker: u64) -> WorkerInfo {
    match worker {
        0 => serving(&[0, 1]),
        _ if worker == WORKERS - 1 => serving(&[2]),
        _ => serving(&[0]),
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Pcg64Mcg::seed_from_u64(seed);
        let limits = QueueLimits {
            max_in_flight: *[6, 1000].choose(&mut random).unwrap(),
            max_queued: 8,
            queue_timeout: seconds(10),
            max_held: *[10, 1000].choose(&mut random).unwrap(),
            max_hold: seconds(30),
        };
        let timeouts =
            Timeouts { first_token: seconds(15), request: seconds(15), ..Timeouts::DEFAULT };
        let settings = DispatchSettings { queue: limits, timeouts, ..DispatchSettings::default() };
        let policy = *POLICIES.choose(&mut random).unwrap();
        let count = random.random_range(1..=3);
        let replica = |id| {
            let policy = PolicySpec::preset(policy).unwrap().build();
            let mut dispatcher = Dispatcher::new(policy, settings.clone());
            dispatcher.share_as(ReplicaId(id));
            dispatcher
        };
        let mut world = Self {
            random,
            now: Duration::ZERO,
            replicas: (0..count).map(replica).collect(),
            limits,
            conditions: [Condition::Well; WORKERS as usize],
            live: BTreeMap::new(),
            to_repeat: Vec::new(),
            arrivals: 0,
            seen: BTreeMap::new(),
        };
        (0..WORKERS).for_each(|worker| world.add(worker));
        world
    }

    fn note(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }

    fn add(&mut self, worker: u64) {
        for replica in 0..self.replicas.len() {
            self.replicas[replica].add_worker(self.now, WorkerId(worker), info_of(worker));
            self.probe(replica, WorkerId(worker));
        }
    }

    fn probe(&mut self, replica: usize, worker: WorkerId) {
        let condition = self.conditions[worker.0 as usize];
        let dispatcher = &mut self.replicas[replica];
        if condition == Condition::Dead {
            return dispatcher.probed(self.now, worker, ProbeResult::Refused(String::new()));
        }
        let pause = (condition == Condition::Paused).then_some(PAUSE);
        dispatcher.engine_read(self.now, worker, EngineReading { pause, ..Default::default() });
        dispatcher.probed(self.now, worker, ProbeResult::Passed);
    }

    fn arrive(&mut self) {
        self.arrivals += 1;
        let request = RequestId(self.arrivals);
        let random = &mut self.random;
        let arrival = self.to_repeat.pop().unwrap_or_else(|| {
            let session = random.random_range(0..30);
            let tokens = *[200, 5000, 30_000, 70_000].choose(random).unwrap();
            let tenant = TenantId(session % 3);
            Arrival {
                session: random.random_bool(0.7).then_some(SessionId(session)),
                streamed: random.random_bool(0.8),
                class: Class {
                    priority: -i32::from(session == 0),
                    tenant,
                    weight: 1.0 + tenant.0 as f32,
                },
                needs: Needs {
                    model: [0, 0, 0, 1, 2].choose(random).map(|&id| ModelId(id)),
                    ..Needs::default()
                },
                ..Arrival::new(request, Arc::new(branch(99, 1024, session, tokens)))
            }
        });
        let arrival = Arrival { request, status_due: self.now + seconds(5), ..arrival };
        let replica = self.random.random_range(0..self.replicas.len());
        let answer = self.replicas[replica].arrive(self.now, arrival.clone());
        self.live.insert(request, Live { replica, arrival, running: None, has_output: false });
        self.answer(request, answer);
    }

    fn answer(&mut self, request: RequestId, answer: Answer) {
        let live = self.live.get_mut(&request).expect("a request that has ended was answered");
        assert_eq!(live.running, None, "a request is on two workers");
        match answer {
            Answer::Wait => self.note("waited"),
            Answer::Denied(denial, _) => {
                self.live.remove(&request);
                self.note(denial.into());
            }
            Answer::Send(Dispatch { worker, .. }) => {
                let dispatcher = &self.replicas[live.replica];
                assert!(!dispatcher.state_of(worker).unwrap().is_withdrawn());
                assert!(info_of(worker.0).context_for(live.arrival.needs.model).is_some());
                live.running = Some((worker.0, self.now));
                live.has_output = false;
            }
        }
    }

    fn end(&mut self, request: RequestId, end: Result<(), AttemptError>) {
        let live = self.live.get_mut(&request).unwrap();
        live.running = None;
        let end = match end {
            Ok(()) => AttemptEnd::Completed,
            Err(error) if live.has_output => AttemptEnd::BrokeOff(error),
            Err(error) => AttemptEnd::Failed(error),
        };
        let is_served = end == AttemptEnd::Completed;
        match self.replicas[live.replica].attempt_ended(self.now, request, end, Usage::default()) {
            Next::Retry(answer) => {
                self.note("retried");
                self.answer(request, answer);
            }
            Next::Done | Next::GiveUp => {
                self.live.remove(&request);
                self.note(if is_served { "served" } else { "failed" });
            }
        }
    }

    /// Moves a request on by one tick, as its worker and its client would.
    fn advance(&mut self, request: RequestId) {
        let Some(live) = self.live.get_mut(&request) else { return };
        let dispatcher = &mut self.replicas[live.replica];
        if self.random.random_bool(0.003) {
            let waiting = dispatcher.withdraw(self.now, request);
            assert!(waiting.is_none() || live.running.is_none());
            self.to_repeat.extend(self.live.remove(&request).map(|live| live.arrival));
            return self.note("left");
        }
        let Some((worker, sent)) = live.running else { return };
        let is_new = self.now - sent <= TICK;
        let end = match self.conditions[worker as usize] {
            Condition::Dead if is_new => Err(AttemptError::NotListening),
            Condition::Dead => Err(broken()),
            Condition::Paused if is_new => Err(AttemptError::Paused),
            Condition::Full if is_new => Err(AttemptError::Full),
            Condition::Erring => Err(status(*[429, 500, 401].choose(&mut self.random).unwrap())),
            Condition::Hung => match dispatcher.check_silence(self.now, request, None, true) {
                Ok(_) => return,
                Err(error) => Err(error),
            },
            _ if self.random.random_bool(0.85) => return,
            _ if live.arrival.streamed && !live.has_output => {
                live.has_output = true;
                return dispatcher.first_token(self.now, request);
            }
            _ => Ok(()),
        };
        self.end(request, end);
    }

    fn disturb(&mut self) {
        use Condition::*;
        let now = self.now;
        let worker = self.random.random_range(0..WORKERS);
        let id = WorkerId(worker);
        let all = self.replicas.iter_mut();
        match self.random.random_range(0..12) {
            0 => all.for_each(|dispatcher| dispatcher.remove_worker(now, id)),
            1 => all.for_each(|dispatcher| dispatcher.set_draining(now, id, true)),
            2 => {
                let policy =
                    PolicySpec::preset(POLICIES.choose(&mut self.random).unwrap()).unwrap();
                all.for_each(|dispatcher| dispatcher.set_policy(now, policy.build()));
            }
            3..=6 => {
                let faults = [Dead, Hung, Paused, Erring, Full];
                self.conditions[worker as usize] = *faults.choose(&mut self.random).unwrap();
            }
            _ => {
                all.for_each(|dispatcher| dispatcher.set_draining(now, id, false));
                self.conditions[worker as usize] = Well;
                self.add(worker);
            }
        }
    }

    /// Polls each replica whenever it wants, up to the next tick.
    fn pass_a_tick(&mut self) {
        let end = self.now + TICK;
        for polls in 0.. {
            assert!(polls < 10_000, "the dispatcher spins");
            let wakes = self.replicas.iter().enumerate();
            let next = wakes.filter_map(|(replica, one)| Some((one.next_wake()?, replica))).min();
            let Some((wake, replica)) = next.filter(|&(wake, _)| wake <= end) else { break };
            self.now = self.now.max(wake);
            for (request, answer) in self.replicas[replica].poll(self.now) {
                self.answer(request, answer);
            }
        }
        self.now = end;
    }

    fn exchange(&mut self, loss: f64) {
        for from in 0..self.replicas.len() {
            let bytes = self.replicas[from].delta(self.now).unwrap().encode();
            let delta = StateDelta::decode(&bytes).unwrap();
            if !self.random.random_bool(loss) {
                self.replicas.iter_mut().for_each(|one| one.hear(self.now, &delta, true));
            }
        }
    }

    fn check(&self) {
        let QueueLimits { max_in_flight, max_queued, queue_timeout, max_held, max_hold } =
            self.limits;
        for (replica, dispatcher) in self.replicas.iter().enumerate() {
            let own = || self.live.iter().filter(|(_, live)| live.replica == replica);
            let running = own().filter(|(_, live)| live.running.is_some()).count();
            assert_eq!(
                (dispatcher.in_flight(), dispatcher.requests.len()),
                (running, own().count())
            );
            assert!(running <= max_in_flight || dispatcher.is_shutting_down);
            assert!(dispatcher.queue.len() <= max_queued + max_held + max_in_flight);
            assert!(dispatcher.waiting_for(WaitReason::Slot) == 0 || running >= max_in_flight);
            assert!(dispatcher.queue.is_empty() || !dispatcher.is_shutting_down);
            for (&request, _) in own().filter(|(_, live)| live.running.is_none()) {
                let Waiting { waited, reason, .. } = dispatcher.waiting(self.now, request).unwrap();
                assert!(waited.held() <= max_hold && waited.of(WaitReason::Slot) <= queue_timeout);
                assert!(
                    reason != WaitReason::Worker || !self.has_a_good_worker(dispatcher, request)
                );
            }
        }
    }

    /// Whether a request that has failed nowhere could use a worker that is serving.
    fn has_a_good_worker(&self, dispatcher: &Dispatcher, request: RequestId) -> bool {
        let request = &dispatcher.requests[&request];
        let is_good = |worker: u64| {
            dispatcher.state_of(WorkerId(worker)) == Some(WorkerState::Serving)
                && info_of(worker).context_for(request.arrival.needs.model).is_some()
        };
        request.failures.is_empty() && (0..WORKERS).any(is_good)
    }

    /// The held requests that the policy, asked now, would send to a worker with nothing to do.
    fn held_beside_idle_workers(&mut self) -> Vec<(RequestId, Option<Place>)> {
        let mut found = Vec::new();
        for dispatcher in &mut self.replicas {
            dispatcher.catch_up(self.now);
            let ids = Vec::from_iter(dispatcher.requests.keys().copied());
            for id in ids {
                let is_held =
                    dispatcher.queue.place(id).is_some_and(|at| at.line.reason.is_the_policys());
                let request = dispatcher.requests.get_mut(&id).unwrap();
                let reach = dispatcher.members.reach(self.now, request);
                if !is_held || reach.fitness != Some(members::Fitness::Good) {
                    continue;
                }
                let request = &dispatcher.requests[&id];
                let shape = dispatcher.requests[&id].arrival.shape();
                let question = dispatcher.question(request, &shape, &reach.best);
                let choice =
                    dispatcher.router.explain(self.now, &question, &dispatcher.queue).choice;
                if let Choice::Send { worker, .. } = choice
                    && dispatcher.worker(worker).unwrap().requests() == 0
                {
                    found.push((id, dispatcher.queue.place(id).cloned()));
                }
            }
        }
        found
    }

    fn run(&mut self) {
        let mut overlooked = BTreeMap::new();
        for tick in 0.. {
            if tick < TICKS {
                (0..self.random.random_range(0..3)).for_each(|_| self.arrive());
                if self.random.random_bool(0.08) {
                    self.disturb();
                }
            } else if self.live.is_empty() {
                break;
            }
            if tick == TICKS - 20 && self.random.random_bool(0.3) {
                self.replicas[0].shut_down(self.now);
            }
            assert!(tick < 3 * TICKS, "these never end: {:?}", self.live);
            Vec::from_iter(self.live.keys().copied()).into_iter().for_each(|id| self.advance(id));
            for replica in 0..self.replicas.len() {
                let due = self.replicas[replica].due_probes(self.now);
                due.into_iter().for_each(|worker| self.probe(replica, worker));
            }
            self.exchange(0.05);
            self.pass_a_tick();
            self.check();
            if tick % 4 == 0 {
                // A policy's answer can change with time alone, and replicas take turns.
                let found = self.held_beside_idle_workers();
                overlooked.retain(|id, _| found.iter().any(|(still, _)| still == id));
                for (id, place) in found {
                    let since = *overlooked.entry(id).or_insert(self.now);
                    assert!(self.now - since < seconds(3), "{id:?} is overlooked at {place:?}");
                }
            }
        }
    }

    fn check_that_nothing_is_left(&mut self) {
        self.now += seconds(2);
        self.exchange(0.0);
        for dispatcher in &self.replicas {
            assert!(dispatcher.requests.is_empty() && dispatcher.queue.is_empty());
            assert_eq!(dispatcher.next_wake(), None);
            for worker in dispatcher.workers() {
                let tokens =
                    worker.pending_prefill() + worker.decoding_tokens() + worker.live_tokens();
                assert_eq!((worker.requests(), worker.prefilling(), tokens), (0, 0, 0));
            }
        }
    }
}

#[test]
fn every_request_ends_once_and_in_time_and_nothing_is_left() {
    let mut seen = BTreeMap::<_, u64>::new();
    for seed in (0..8).chain(SEEDS_THAT_FOUND_FAULTS) {
        let mut world = World::new(seed);
        let ran = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            world.run();
            world.check_that_nothing_is_left();
        }));
        assert!(ran.is_ok(), "seed {seed}, at {:?}", world.now);
        let is_an_end = |what: &&str| !["waited", "retried"].contains(what);
        let ends = world.seen.iter().filter(|(what, _)| is_an_end(what)).map(|(_, count)| count);
        assert_eq!(ends.sum::<u64>(), world.arrivals, "seed {seed}");
        world.seen.into_iter().for_each(|(what, count)| *seen.entry(what).or_default() += count);
    }
    for what in
        ["served", "waited", "retried", "failed", "left", "no_worker", "hold_full", "queue_full"]
    {
        assert!(seen.get(what) > Some(&10), "{what}: {seen:?}");
    }
}
