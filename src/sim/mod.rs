//! The schedule, the dispatcher and a fleet of engines, driven in virtual time.

mod agenda;
mod autoscaler;
mod clients;
mod flights;
mod routers;
mod split;
#[cfg(test)]
mod tests;
mod workers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use foldhash::HashMap;
use tokio_util::sync::CancellationToken;

use self::agenda::{Agenda, Step};
use self::autoscaler::Autoscaler;
use self::clients::Clients;
use self::flights::Flight;
pub(crate) use self::routers::Routers;
use self::split::Pinned;
use self::workers::SimulatedWorker;
use crate::dispatch::Probes;
use crate::engine::Event;
use crate::routing::WorkerId;
use crate::run::{Lineup, Record, Timeline, Withheld, Workload};
use crate::scenario::{Change, Scenario};
use crate::trace::Schedule;

/// The stop signal is looked at once in this many steps.
const STEPS_BETWEEN_CHECKS: u64 = 4096;

pub(crate) struct Simulation<'a> {
    workload: &'a Workload,
    schedule: Schedule<'a>,
    clients: Clients,
    tenant_weights: BTreeMap<String, f64>,
    /// How long a client waits for a token.
    patience: Duration,
    routers: Routers,
    lineup: Lineup<'a>,
    workers: Vec<SimulatedWorker>,
    index_of: HashMap<WorkerId, usize>,
    /// What the scenario has still to do.
    changes: VecDeque<(Duration, usize, Change)>,
    /// There is a scenario, so workers are probed and their silences are timed.
    workers_fail: bool,
    autoscaler: Option<Box<Autoscaler<'a>>>,
    now: Duration,
    agenda: Agenda,
    flights: HashMap<usize, Flight>,
    pinned: HashMap<usize, Pinned>,
    finished: Vec<Record>,
    timeline: Option<&'a mut Timeline>,
    /// Kept only for its allocation.
    engine_events: Vec<Event>,
}

impl<'a> Simulation<'a> {
    /// Every request must fit every profile.
    /// `order` has every worker's index, as the router is to learn of them.
    pub fn new(
        workload: &'a Workload,
        schedule: Schedule<'a>,
        routers: Routers,
        lineup: impl Into<Lineup<'a>>,
        order: &[usize],
    ) -> Self {
        let mut simulation = Self {
            workload,
            schedule,
            clients: Clients::new(&BTreeSet::new(), routers.seed),
            tenant_weights: BTreeMap::new(),
            patience: Duration::MAX,
            routers,
            lineup: lineup.into(),
            workers: Vec::new(),
            index_of: HashMap::default(),
            changes: VecDeque::new(),
            workers_fail: false,
            autoscaler: None,
            now: Duration::ZERO,
            agenda: Agenda::default(),
            flights: HashMap::default(),
            pinned: HashMap::default(),
            finished: Vec::with_capacity(workload.trace.requests.len()),
            timeline: None,
            engine_events: Vec::new(),
        };
        order.iter().for_each(|_| simulation.start_worker());
        order.iter().for_each(|&worker| simulation.announce_worker(worker, Duration::ZERO));
        simulation
    }

    pub fn withholding(self, withheld: &BTreeSet<Withheld>) -> Self {
        Self { clients: Clients::new(withheld, self.routers.seed), ..self }
    }

    pub fn with_tenant_weights(self, weights: &BTreeMap<String, f64>) -> Self {
        Self { tenant_weights: weights.clone(), ..self }
    }

    /// Clients give up on a request that waits this long for a token, its first or a later one.
    pub fn with_token_timeout(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    pub fn with_timeline(self, timeline: Option<&'a mut Timeline>) -> Self {
        Self { timeline, ..self }
    }

    /// The scenario must have been checked against the number of workers.
    pub fn with_scenario(self, scenario: Option<&Scenario>) -> Self {
        let changes = scenario.map(Scenario::changes).unwrap_or_default().into();
        Self { changes, workers_fail: scenario.is_some(), ..self }
    }

    #[cfg(test)]
    pub fn run(self, stop: &CancellationToken) -> Vec<Record> {
        self.run_while(stop, |_| true)
    }

    /// Runs to the end, until stopped, or to the first record that `goes_on` is false for. The
    /// records are in the order that they ended.
    pub fn run_while(
        mut self,
        stop: &CancellationToken,
        mut goes_on: impl FnMut(&Record) -> bool,
    ) -> Vec<Record> {
        let mut next_probes = self.workers_fail.then_some(Probes::TICK);
        for steps in 0_u64.. {
            let next_arrival = self.schedule.next_due();
            let is_over = self.flights.is_empty() && next_arrival.is_none();
            if is_over || steps.is_multiple_of(STEPS_BETWEEN_CHECKS) && stop.is_cancelled() {
                break;
            }
            // Any step can move these, so they have no timers.
            let due = [
                (Step::Exchange, self.routers.next_exchange()),
                (Step::Change, self.changes.front().map(|&(at, ..)| at)),
                (Step::Probes, next_probes),
                (Step::Poll, self.routers.next_wake().map(|wake| wake.max(self.now))),
                (Step::Arrival, next_arrival),
            ];
            let Some((time, step)) = self.agenda.next(due) else { break };
            self.now = self.now.max(time);
            if step == Step::Probes {
                next_probes = Some(self.now + Probes::TICK);
            }
            let seen = self.finished.len();
            self.take(step);
            if !self.finished[seen..].iter().all(&mut goes_on) {
                break;
            }
        }
        self.finished
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Exchange => self.routers.exchange(self.now),
            Step::Engine(worker) => self.advance_engine(worker),
            Step::Change => {
                if let Some((_, worker, change)) = self.changes.pop_front() {
                    self.change(worker, change);
                }
            }
            Step::Expiry(index) => self.unpin(index),
            Step::Probes => self.probe(),
            Step::Scale => self.scale(),
            Step::Silence(index) => self.check_silence(index),
            Step::Patience(index) => self.check_patience(index),
            Step::Poll => {
                for (request, answer) in self.routers.poll(self.now) {
                    self.answer(request.0 as usize, answer);
                }
            }
            Step::Arrival => {
                if let Some((due, index)) = self.schedule.pop_due(self.now) {
                    self.arrive(due, index);
                }
            }
        }
    }
}
