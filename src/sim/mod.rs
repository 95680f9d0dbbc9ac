//! The schedule, the routing core and a fleet of engines, driven in virtual time.

mod routers;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio_util::sync::CancellationToken;

pub(crate) use self::routers::Routers;
use crate::engine::{Engine, Event, Profile};
use crate::prefix::hash_pair;
use crate::routing::{Answer, Arrival, Fact, Outcome, RequestId, SessionId, Usage, WorkerId};
use crate::run::{Record, Workload, millis, seconds};
use crate::trace::Schedule;

/// The stop signal is looked at once in this many events.
const EVENTS_BETWEEN_CHECKS: u64 = 4096;

pub(crate) struct Simulation<'a> {
    workload: &'a Workload,
    schedule: Schedule<'a>,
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
            let kv_tokens = profiles[index % profiles.len()].kv_tokens;
            routers.tell_all(Duration::ZERO, &Fact::WorkerAdded { worker, kv_tokens });
            index_of.insert(worker, index);
        }
        let engines = profiles.iter().cycle().take(order.len()).cloned().map(Engine::new).collect();
        Self {
            workload,
            schedule,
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

    /// Runs to the end or until stopped, and returns the records in the order that they ended.
    pub fn run(mut self, stop: &CancellationToken) -> Vec<Record> {
        let mut now = Duration::ZERO;
        let mut events = Vec::new();
        for step in 0_u64.. {
            let engine_wake = self.wakes.first().map(|&(wake, _)| wake);
            let router_wake = self.routers.next_wake();
            let Some(next) =
                [engine_wake, router_wake, self.schedule.next_due()].into_iter().flatten().min()
            else {
                break;
            };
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
            if engine_wake == Some(next) {
                self.advance_engine(now, &mut events);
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
        let Workload { trace, tree, .. } = self.workload;
        let blank = self.workload.blank_record(index, self.profiles);
        self.in_flight.insert(index, Record { due_s: seconds(due), sent_s: seconds(now), ..blank });
        let request = RequestId(index as u64);
        let session = trace.has_sessions.then(|| {
            SessionId(hash_pair(!self.routers.seed, trace.requests[index].session as u64))
        });
        let answer = self.routers.of(request).arrive(
            now,
            Arrival { session, ..Arrival::new(request, Arc::new(tree.router_prefix(index))) },
        );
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
        self.engines[worker].submit(
            now,
            request.0,
            prefix,
            self.workload.trace.requests[index].output_tokens,
        );
        self.reschedule(worker);
    }

    fn advance_engine(&mut self, now: Duration, events: &mut Vec<Event>) {
        let Some(&(_, worker)) = self.wakes.first() else { return };
        self.engines[worker].advance(now, events);
        self.reschedule(worker);
        for event in events.drain(..) {
            match event {
                Event::FirstToken { request, at, cached_tokens } => {
                    if let Some(record) = self.in_flight.get_mut(&(request as usize)) {
                        (record.first_token_s, record.cached_tokens) =
                            (Some(seconds(at)), Some(cached_tokens));
                    }
                    let request = RequestId(request);
                    self.routers.of(request).apply(now, Fact::FirstToken { request });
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
        let usage = Usage { prompt_tokens, cached_tokens: record.cached_tokens, output_tokens };
        let (request, outcome) = (RequestId(index as u64), Outcome::Completed);
        self.routers.of(request).apply(now, Fact::Ended { request, outcome, usage });
        self.schedule.finished(index, at);
        self.finished.push(Record {
            last_token_s: Some(seconds(at)),
            end_s: seconds(at),
            prompt_tokens,
            output_tokens,
            ..record
        });
    }

    fn reschedule(&mut self, worker: usize) {
        let wake = self.engines[worker].next_wake();
        if let Some(old) = std::mem::replace(&mut self.wake_of[worker], wake) {
            self.wakes.remove(&(old, worker));
        }
        self.wakes.extend(wake.map(|wake| (wake, worker)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::{PolicySpec, RouterSettings};
    use crate::run::Replication;
    use crate::trace::{DispatchMode, synthesize};

    fn simulate(policy: &str, workload: &Workload, workers: usize) -> Vec<Record> {
        simulate_on(
            &Profile::preset("h20").unwrap(),
            policy,
            workload,
            workers,
            Replication::default(),
        )
    }

    fn simulate_on(
        profile: &Profile,
        policy: &str,
        workload: &Workload,
        workers: usize,
        replication: Replication,
    ) -> Vec<Record> {
        let schedule = Schedule::new(&workload.trace, DispatchMode::Thinktime, 1.0, None);
        let policy = PolicySpec::preset(policy).unwrap();
        let routers = Routers::new(&policy, RouterSettings::default(), replication);
        let (profiles, order) = ([profile.clone()], Vec::from_iter(0..workers));
        Simulation::new(workload, schedule, routers, &profiles, &order)
            .run(&CancellationToken::new())
    }

    #[test]
    fn replicas_that_share_keep_a_single_routers_hits_and_isolated_ones_lose_them() {
        let workload = Workload::new(String::new(), synthesize(120, 3));
        for policy in ["leastdelay", "leastwork"] {
            let [single, sharing, isolated] =
                [(1, None), (4, Some(5.0)), (4, None)].map(|(replicas, delay_ms)| {
                    let h20 = Profile::preset("h20").unwrap();
                    let records =
                        simulate_on(&h20, policy, &workload, 8, Replication { replicas, delay_ms });
                    assert_eq!(records.len(), workload.trace.requests.len());
                    let total = |tokens: fn(&Record) -> Option<u32>| {
                        records.iter().filter_map(tokens).map(f64::from).sum::<f64>()
                    };
                    total(|record| record.cached_tokens) / total(|record| record.prompt_tokens)
                });
            assert!(
                sharing > single - 0.02 && isolated < single - 0.05,
                "{policy}: {single} {sharing} {isolated}"
            );
        }
    }

    #[test]
    fn every_policy_serves_every_request_the_same_way_each_time() {
        let workload = Workload::new(String::new(), synthesize(40, 3));
        for policy in PolicySpec::preset_names() {
            let records = simulate(policy, &workload, 2);
            assert_eq!(records.len(), workload.trace.requests.len(), "{policy}");
            assert_eq!(records, simulate(policy, &workload, 2), "{policy}");
        }
    }

    #[test]
    fn leastdelay_does_not_starve_workers_whose_prefills_overlap() {
        let free = Profile::untimed(10_000_000, 9000, 1_000_000, 1000);
        let (distant, slow) =
            (Profile { front: 1.0, ..free.clone() }, Profile { step: 0.5, ..free });
        for (profile, output, rate) in [
            (&distant, 1, 40.0),
            (&slow, 1, 40.0),
            (&slow, 6, 40.0),
            (&slow, 2, 9.0),
            (&distant, 6, 9.0),
        ] {
            let row = |n: u32| {
                let row = serde_json::json!({"timestamp": f64::from(n) / rate, "chat_id": n, "hash_ids": [n],
                    "input_length": 8000, "output_length": output, "block_size": 8000});
                format!("{row}\n")
            };
            let workload = Workload::new(
                String::new(),
                crate::trace::parse(&(0..1500).map(row).collect::<String>()),
            );
            let records = simulate_on(profile, "leastdelay", &workload, 2, Replication::default());
            let held = records.iter().map(|record| record.held_ms / 1000.0).fold(0.0, f64::max);
            assert!(held < 15.0, "{held} s with {output} tokens at {rate} on {profile:?}");
        }
    }

    #[test]
    fn a_lone_session_on_one_worker_runs_at_its_floor() {
        let trace = crate::trace::parse(
            r#"{"chat_id":1,"timestamp":0,"input_length":1100,"output_length":40,"hash_ids":[1,2,3]}
               {"chat_id":2,"parent_chat_id":1,"timestamp":9,"time_to_parent_chat":2,"input_length":2000,"output_length":9,"hash_ids":[1,2,4,5]}"#,
        );
        let records = simulate("leastwork", &Workload::new(String::new(), trace), 1);
        assert_eq!(records[1].cached_tokens, Some(1024));
        assert!((records[1].due_s - records[0].end_s - 2.0).abs() < 1e-5);
        assert!(
            records
                .iter()
                .all(|record| (record.e2e_ms() - record.floor_e2e_ms.unwrap()).abs() < 0.01)
        );
    }
}
