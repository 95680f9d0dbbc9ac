//! The dispatcher driven by hand, on a clock that the tests move.

mod blame;
mod chaos;
mod patience;
mod pauses;
mod retries;
mod slots;
mod split;
mod waiting;
mod wanted;

use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::routing::tests::{WaitForIdle, branch, prompt};
use crate::routing::*;

const KV_TOKENS: u32 = 100_000;
const PAUSE: Pause = Pause { is_sleep: false, lost_cache: false };

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn status(code: u16) -> AttemptError {
    AttemptError::Status { code, retry_after: None }
}

fn broken() -> AttemptError {
    AttemptError::Broken("reset".to_owned())
}

/// A worker that serves these models, of which the first names its pool.
fn serving(models: &[u64]) -> WorkerInfo {
    let list = models.iter().map(|&model| (ModelId(model), None)).collect();
    let any = WorkerInfo::with_kv_tokens(KV_TOKENS);
    WorkerInfo { pool: PoolId(models[0]), models: Some(list), ..any }
}

fn with_context(model: u64, tokens: u32) -> WorkerInfo {
    let models = Some([(ModelId(model), Some(tokens))].into_iter().collect());
    WorkerInfo { models, ..serving(&[model]) }
}

#[track_caller]
fn worker_of(answer: Answer) -> u64 {
    let Answer::Send(dispatch) = answer else { panic!("not sent: {answer:?}") };
    dispatch.worker.0
}

fn denial_of(answer: Answer) -> Option<Denial> {
    if let Answer::Denied(denial, _) = answer { Some(denial) } else { None }
}

struct Rig {
    dispatcher: Dispatcher,
    now: Duration,
    requests: u64,
}

impl Rig {
    fn new(workers: u64, policy: &str) -> Self {
        Self::with(workers, policy, |_| ())
    }

    /// Its workers serve model 0, and have passed a probe. The policy `idle` is [`WaitForIdle`].
    fn with(workers: u64, policy: &str, change: impl FnOnce(&mut DispatchSettings)) -> Self {
        let policy = match policy {
            "idle" => Box::new(WaitForIdle),
            name => PolicySpec::preset(name).unwrap().build(),
        };
        let mut settings = DispatchSettings::default();
        change(&mut settings);
        let dispatcher = Dispatcher::new(policy, settings);
        let mut rig = Self { dispatcher, now: Duration::ZERO, requests: 0 };
        (0..workers).for_each(|worker| rig.add(worker, serving(&[0])));
        rig
    }

    fn add(&mut self, worker: u64, info: WorkerInfo) {
        self.dispatcher.add_worker(self.now, WorkerId(worker), info);
        self.probe(worker, ProbeResult::Passed);
    }

    fn probe(&mut self, worker: u64, result: ProbeResult) {
        self.dispatcher.probed(self.now, WorkerId(worker), result);
    }

    fn set_pause(&mut self, worker: u64, pause: Option<Pause>) {
        let reading = EngineReading { pause, ..EngineReading::default() };
        self.dispatcher.engine_read(self.now, WorkerId(worker), reading);
    }

    /// For model 0, with a prompt that shares nothing with another's.
    fn arrival(&mut self, tokens: u32) -> Arrival {
        self.requests += 1;
        let prefix = Arc::new(prompt(self.requests, tokens));
        let needs = Needs { model: Some(ModelId(0)), ..Needs::default() };
        Arrival { needs, ..Arrival::new(RequestId(self.requests), prefix) }
    }

    /// The same request, as its client would send it again.
    fn again(&mut self, arrival: &Arrival) -> Arrival {
        Arrival { request: self.arrival(0).request, ..arrival.clone() }
    }

    fn ask(&mut self, arrival: &Arrival) -> Answer {
        self.dispatcher.arrive(self.now, arrival.clone())
    }

    #[track_caller]
    fn send(&mut self, tokens: u32) -> (RequestId, u64) {
        let arrival = self.arrival(tokens);
        (arrival.request, worker_of(self.ask(&arrival)))
    }

    #[track_caller]
    fn hold(&mut self, tokens: u32) -> RequestId {
        let arrival = self.arrival(tokens);
        assert_eq!(self.ask(&arrival), Answer::Wait);
        arrival.request
    }

    fn end(&mut self, request: RequestId, end: AttemptEnd) -> Next {
        self.dispatcher.attempt_ended(self.now, request, end, Usage::default())
    }

    fn fail(&mut self, request: RequestId, error: AttemptError) -> Next {
        self.end(request, AttemptEnd::Failed(error))
    }

    fn serve(&mut self, request: RequestId) {
        self.dispatcher.first_token(self.now, request);
        self.end(request, AttemptEnd::Completed);
    }

    /// Carries a request to its end. Returns the workers that it was tried on, and whether one served.
    fn carry_as(
        &mut self,
        arrival: &Arrival,
        error_of: impl Fn(u64) -> Option<AttemptError>,
    ) -> (Vec<u64>, bool) {
        let mut next = Next::Retry(self.ask(arrival));
        let mut tried = Vec::new();
        while let Next::Retry(Answer::Send(Dispatch { worker, .. })) = next {
            tried.push(worker.0);
            let Some(error) = error_of(worker.0) else {
                self.serve(arrival.request);
                return (tried, true);
            };
            next = self.fail(arrival.request, error);
        }
        (tried, false)
    }

    fn carry(&mut self, error_of: impl Fn(u64) -> Option<AttemptError>) -> Vec<u64> {
        let arrival = self.arrival(100);
        self.carry_as(&arrival, error_of).0
    }

    /// Lets time pass, and returns the answers that came in it.
    fn pass(&mut self, time: Duration) -> Vec<(RequestId, Answer)> {
        let end = self.now + time;
        let mut answers = Vec::new();
        while let Some(wake) = self.dispatcher.next_wake().filter(|&wake| wake <= end) {
            self.now = self.now.max(wake);
            answers.extend(self.dispatcher.poll(self.now));
        }
        self.now = end;
        self.dispatcher.catch_up(end);
        answers
    }

    /// The requests that are sent now, each with its worker.
    #[track_caller]
    fn released(&mut self) -> Vec<(RequestId, u64)> {
        let answers = self.pass(Duration::ZERO).into_iter();
        answers.map(|(request, answer)| (request, worker_of(answer))).collect()
    }

    fn states(&self) -> String {
        let state = |worker: &Worker| self.dispatcher.state_of(worker.id()).unwrap().to_string();
        Vec::from_iter(self.dispatcher.workers().map(state)).join(" ")
    }

    fn ejections(&self) -> u64 {
        self.dispatcher.workers().map(|worker| self.dispatcher.ejections_of(worker.id())).sum()
    }
}
