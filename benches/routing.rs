//! The cost of one routing decision, booking included, once a request's body has been scanned.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion};
use warmlane::Prefix;
use warmlane::dispatch::{
    Answer, Arrival, AttemptEnd, DispatchSettings, Dispatcher, ProbeResult, WorkerInfo,
};
use warmlane::routing::{PolicyError, PolicySpec, RequestId, SessionId, Usage, WorkerId};

const PROMPT_TOKENS: usize = 32_768;
const KV_TOKENS: u32 = 288_000;
/// Sessions to a worker. Six fit in its pool, and twelve evict one another.
const CROWDS: [(&str, u64); 2] = [("warm", 6), ("evicting", 12)];

/// Sessions that take turns, with about one request in flight on each worker.
struct Traffic {
    dispatcher: Dispatcher,
    prompts: Vec<Arc<Prefix>>,
    in_flight: VecDeque<RequestId>,
    workers: u64,
    sent: u64,
}

impl Traffic {
    fn new(policy: &PolicySpec, workers: u64, sessions: u64) -> Self {
        let mut dispatcher = Dispatcher::new(policy.build(), DispatchSettings::default());
        for worker in (0..workers).map(WorkerId) {
            dispatcher.add_worker(Duration::ZERO, worker, WorkerInfo::with_kv_tokens(KV_TOKENS));
            dispatcher.probed(Duration::ZERO, worker, ProbeResult::Passed);
        }
        let prompt =
            |session| Arc::new(Prefix::from_token_ids(&vec![session as u32; PROMPT_TOKENS]));
        let prompts = (0..sessions).map(prompt).collect();
        let mut traffic =
            Self { dispatcher, prompts, in_flight: VecDeque::new(), workers, sent: 0 };
        for _ in 0..2 * sessions {
            traffic.next();
        }
        traffic
    }

    fn now(&self) -> Duration {
        Duration::from_secs(4 * self.sent) / self.workers as u32
    }

    fn arrival(&mut self) -> Arrival {
        self.sent += 1;
        let session = self.sent % self.prompts.len() as u64;
        let mut arrival =
            Arrival::new(RequestId(self.sent), self.prompts[session as usize].clone());
        arrival.session = Some(SessionId(session));
        arrival
    }

    /// Routes one request and ends the oldest. Returns the time that the decision took.
    fn next(&mut self) -> Duration {
        let arrival = self.arrival();
        let now = self.now();
        let request = arrival.request;
        let started = Instant::now();
        let answer = self.dispatcher.arrive(now, arrival);
        let taken = started.elapsed();
        if answer == Answer::Wait {
            self.dispatcher.withdraw(now, request);
        }
        self.dispatcher.first_token(now, request);
        self.in_flight.push_back(request);
        if self.in_flight.len() as u64 > self.workers
            && let Some(request) = self.in_flight.pop_front()
        {
            self.dispatcher.attempt_ended(now, request, AttemptEnd::Completed, Usage::default());
        }
        taken
    }
}

fn decisions(criterion: &mut Criterion, policy: &PolicySpec) {
    let mut group = criterion.benchmark_group(policy.name());
    for (workers, (name, crowd)) in
        [8, 1000].into_iter().flat_map(|workers| CROWDS.map(|crowd| (workers, crowd)))
    {
        let mut traffic = None;
        group.bench_function(BenchmarkId::new(name, workers), |bencher| {
            let traffic =
                traffic.get_or_insert_with(|| Traffic::new(policy, workers, workers * crowd));
            bencher.iter_custom(|count| (0..count).map(|_| traffic.next()).sum());
        });
    }
}

/// What a decision, and a change in the fleet, cost while many requests are held.
fn while_holding(criterion: &mut Criterion, policy: &PolicySpec) {
    let mut group = criterion.benchmark_group("while_holding");
    for held in [10, 1000] {
        let mut traffic = Traffic::new(policy, 8, 2000);
        let now = traffic.now();
        while traffic.dispatcher.held() < held {
            let arrival = traffic.arrival();
            traffic.dispatcher.arrive(now, arrival);
        }
        group.bench_function(BenchmarkId::new("decision", held), |bencher| {
            bencher.iter(|| {
                let arrival = traffic.arrival();
                let request = arrival.request;
                // It leaves at once, held or not, to keep the load even.
                traffic.dispatcher.arrive(now, arrival);
                traffic.dispatcher.withdraw(now, request);
                assert_eq!(traffic.dispatcher.held(), held);
            });
        });
        group.bench_function(BenchmarkId::new("change", held), |bencher| {
            bencher.iter(|| {
                traffic.dispatcher.first_token(now, traffic.in_flight[0]);
                traffic.dispatcher.poll(now)
            });
        });
    }
}

fn main() -> Result<(), PolicyError> {
    let quick = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1));
    let mut criterion = quick.configure_from_args();
    let leastdelay = PolicySpec::preset("leastdelay")?;
    decisions(&mut criterion, &leastdelay);
    decisions(&mut criterion, &PolicySpec::preset("leastwork")?);
    while_holding(&mut criterion, &leastdelay);
    criterion.final_summary();
    Ok(())
}
