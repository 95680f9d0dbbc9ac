//! Simulated workers: their engines, what a scenario does to them, and what their probes find.

use std::time::Duration;

use super::Simulation;
use super::agenda::{Step, Timer};
use crate::dispatch::{AttemptError, DispatchSettings, EngineReading, ProbeResult, WorkerInfo};
use crate::engine::{Engine, Event, Gauges, Output, Profile};
use crate::prefix::hash_pair;
use crate::routing::{Role, WorkerId};
use crate::run::{Load, seconds};
use crate::scenario::{Change, EngineClock};

pub(super) struct SimulatedWorker {
    pub id: WorkerId,
    /// `None` from a crash until the restart.
    pub engine: Option<Engine>,
    pub clock: EngineClock,
    /// When its pace last changed.
    paced_at: Duration,
    timer: Timer,
    /// The output of the requests that it has finished.
    pub finished_tokens: u64,
    /// Its count of generated tokens as each replica last read it, unless it has restarted since.
    readings: Vec<Option<u64>>,
}

impl SimulatedWorker {
    /// What a request has generated so far, on the run's clock.
    pub fn output_of(&self, index: usize) -> Option<Output> {
        let output = self.engine.as_ref()?.output_of(index as u64)?;
        Some(Output { last_at: self.run_time(output.last_at), ..output })
    }

    fn run_time(&self, engine_time: Duration) -> Duration {
        self.clock.run_time(engine_time).unwrap_or(self.paced_at)
    }
}

impl<'a> Simulation<'a> {
    pub(super) fn profile_of(&self, worker: usize) -> &'a Profile {
        self.lineup.profile_of(worker)
    }

    /// Starts the next worker's engine. The routers don't know of it yet.
    pub(super) fn start_worker(&mut self) {
        let index = self.workers.len();
        let id = WorkerId(hash_pair(self.routers.seed, index as u64));
        self.index_of.insert(id, index);
        self.workers.push(SimulatedWorker {
            id,
            engine: Some(Engine::new(self.profile_of(index).clone())),
            clock: EngineClock::default(),
            paced_at: Duration::ZERO,
            timer: Timer::default(),
            finished_tokens: 0,
            readings: vec![Some(0); self.routers.replicas.len()],
        });
    }

    /// Adds a worker to every router, which probes it at once.
    pub(super) fn announce_worker(&mut self, worker: usize, slow_start: Duration) {
        let profile = self.profile_of(worker);
        let kv_tokens = profile.published_kv_tokens();
        let offload_tokens = profile.offload_tokens;
        let role = self.lineup.role_of(worker);
        let now = self.now;
        let id = self.workers[worker].id;
        for dispatcher in self.routers.dispatchers() {
            let info = WorkerInfo { offload_tokens, role, ..WorkerInfo::with_kv_tokens(kv_tokens) };
            dispatcher.add_worker(now, id, info);
            dispatcher.start_slowly(id, slow_start);
            dispatcher.probed(now, id, ProbeResult::Passed);
        }
    }

    /// Runs a worker's engine up to now, and passes on what its requests have done.
    pub(super) fn advance_engine(&mut self, worker: usize) {
        let mut events = std::mem::take(&mut self.engine_events);
        let SimulatedWorker { engine, clock, .. } = &mut self.workers[worker];
        if let Some(engine) = engine {
            engine.advance(clock.engine_time(self.now), &mut events);
        }
        self.reschedule(worker);
        let only_prefills = self.lineup.role_of(worker) == Role::Prefill;
        for event in events.drain(..) {
            match event {
                Event::FirstToken { request, cached_tokens, .. } if only_prefills => {
                    if let Some(flight) = self.flights.get_mut(&(request as usize)) {
                        flight.record.cached_tokens = Some(cached_tokens);
                    }
                }
                Event::Finished { request, spent, .. } if only_prefills => {
                    self.workers[worker].finished_tokens += 1;
                    self.hand_over(request as usize, worker, spent);
                }
                Event::FirstToken { request, at, cached_tokens } => {
                    let at = self.workers[worker].run_time(at);
                    self.first_token(request as usize, at, cached_tokens);
                }
                Event::Finished { request, at, spent } => {
                    self.complete(request as usize, self.workers[worker].run_time(at), spent);
                }
            }
        }
        self.engine_events = events;
    }

    pub(super) fn reschedule(&mut self, worker: usize) {
        let SimulatedWorker { engine, clock, timer, .. } = &mut self.workers[worker];
        let wake = engine.as_ref().and_then(|engine| clock.run_time(engine.next_wake()?));
        self.agenda.set(timer, Step::Engine(worker), wake);
        if let Some(timeline) = &mut self.timeline {
            let load = match engine.as_ref().map(Engine::gauges) {
                Some(Gauges { kv_usage, running, waiting, .. }) => {
                    Load { kv_usage, running, waiting }
                }
                None => Load { kv_usage: 0.0, running: 0, waiting: 0 },
            };
            timeline.note_load(worker, seconds(self.now), load);
        }
    }

    pub(super) fn change(&mut self, worker: usize, change: Change) {
        match change {
            Change::Join => {
                self.start_worker();
                self.announce_worker(worker, DispatchSettings::SLOW_START);
            }
            Change::Crash => self.replace_engine(worker, None),
            Change::Restart => {
                self.replace_engine(worker, Some(Engine::new(self.profile_of(worker).clone())));
                self.set_draining(worker, false);
            }
            Change::Pace(pace) => {
                self.advance_engine(worker);
                self.workers[worker].clock.set_pace(self.now, pace);
                self.workers[worker].paced_at = self.now;
                self.reschedule(worker);
            }
            Change::Drain => self.set_draining(worker, true),
        }
    }

    fn set_draining(&mut self, worker: usize, draining: bool) {
        let now = self.now;
        let id = self.workers[worker].id;
        self.routers.dispatchers().for_each(|one| one.set_draining(now, id, draining));
    }

    /// Every connection to the old engine breaks.
    fn replace_engine(&mut self, worker: usize, engine: Option<Engine>) {
        self.advance_engine(worker);
        let on_it = self.flights.iter().filter(|(_, flight)| flight.worker == Some(worker));
        let old = &self.workers[worker];
        let mut broken = Vec::from_iter(on_it.map(|(&index, _)| (index, old.output_of(index))));
        broken.sort_unstable_by_key(|&(index, _)| index);
        let replaced = &mut self.workers[worker];
        replaced.engine = engine;
        replaced.clock = EngineClock::default();
        replaced.readings.fill(None);
        self.reschedule(worker);
        for (index, output) in broken {
            self.fail(index, AttemptError::Broken("connection reset".to_owned()), output);
        }
        self.lose_pinned_blocks(worker);
    }

    /// Makes the probes that are due, each of which takes no time.
    pub(super) fn probe(&mut self) {
        let now = self.now;
        for replica in 0..self.routers.replicas.len() {
            for id in self.routers.replicas[replica].dispatcher.due_probes(now) {
                let worker = self.index_of[&id];
                self.advance_engine(worker);
                let reading = self.workers[worker].read(replica);
                let dispatcher = &mut self.routers.replicas[replica].dispatcher;
                let result = match reading {
                    Some(reading) => {
                        dispatcher.engine_read(now, id, reading);
                        ProbeResult::Passed
                    }
                    None => ProbeResult::Refused(AttemptError::NotListening.to_string()),
                };
                dispatcher.probed(now, id, result);
            }
        }
    }
}

impl SimulatedWorker {
    /// What its metrics page tells a replica, if anything listens.
    fn read(&mut self, replica: usize) -> Option<EngineReading> {
        let engine = self.engine.as_ref()?;
        let gauges = engine.gauges();
        let under_way = engine.progress().map(|(_, tokens)| u64::from(tokens));
        let generated = self.finished_tokens + under_way.sum::<u64>();
        let before = self.readings[replica].replace(generated);
        Some(EngineReading {
            has_restarted: before.is_none(),
            pause: None,
            requests: Some((gauges.running + gauges.waiting) as u32),
            is_generating: before.is_some_and(|before| generated > before),
        })
    }
}
