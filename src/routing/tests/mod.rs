//! Policies and the picture of the fleet, driven by hand on a clock that the tests move.

mod admission;
mod bookkeeping;
mod changing_fleet;
mod conversations;
mod corrections;
mod doubts;
mod leastdelay;
mod policies;
mod pools;
mod properties;
mod replicas;
mod rivals;
mod session_gates;

use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::dispatch::*;
use crate::prefix::{Prefix, hash_pair};

/// The first `tokens` of an endless prompt. Different families share nothing.
pub fn prompt(family: u64, tokens: u32) -> Prefix {
    branch(family, tokens, family, tokens)
}

/// A prompt that follows family `stem` for `shared` tokens and then goes its own way.
pub fn branch(stem: u64, shared: u32, twig: u64, tokens: u32) -> Prefix {
    Prefix::from_hashes(tokens, |end| {
        hash_pair(if end <= shared { stem } else { twig }, end.into())
    })
}

const KV_TOKENS: u32 = 100_000;

struct Rig {
    dispatcher: Dispatcher,
    now: Duration,
    next_request: u64,
}

impl Rig {
    fn new(policy: &str, workers: u64) -> Self {
        Self::with(
            PolicySpec::preset(policy).unwrap().build(),
            DispatchSettings::default(),
            workers,
        )
    }

    fn with(policy: Box<dyn Policy>, settings: DispatchSettings, workers: u64) -> Self {
        let mut rig = Self {
            dispatcher: Dispatcher::new(policy, settings),
            now: Duration::ZERO,
            next_request: 0,
        };
        for worker in 0..workers {
            rig.add_worker(worker, WorkerInfo::with_kv_tokens(KV_TOKENS));
        }
        rig
    }

    fn add_worker(&mut self, worker: u64, info: WorkerInfo) {
        self.dispatcher.add_worker(self.now, WorkerId(worker), info);
        self.dispatcher.probed(self.now, WorkerId(worker), ProbeResult::Passed);
    }

    fn apply(&mut self, fact: Fact) {
        self.dispatcher.apply(self.now, fact);
    }

    fn arrival(&mut self, prefix: Prefix) -> Arrival {
        self.next_request += 1;
        Arrival::new(RequestId(self.next_request), Arc::new(prefix))
    }

    fn send(&mut self, arrival: Arrival) -> (RequestId, Dispatch) {
        let request = arrival.request;
        match self.dispatcher.arrive(self.now, arrival) {
            Answer::Send(dispatch) => (request, dispatch),
            answer => panic!("not sent: {answer:?}"),
        }
    }

    /// Where the policy sends a prompt of a session. The request stays in flight.
    fn route(&mut self, session: u64, prefix: Prefix) -> (u64, &'static str) {
        let arrival = Arrival { session: Some(SessionId(session)), ..self.arrival(prefix) };
        let (_, dispatch) = self.send(arrival);
        (dispatch.worker.0, dispatch.decision)
    }

    /// Puts a request on a worker without asking the policy, and leaves it prefilling.
    fn prefilling(&mut self, worker: u64, session: u64, prefix: Prefix) -> RequestId {
        let arrival = Arrival { session: Some(SessionId(session)), ..self.arrival(prefix) };
        let request = arrival.request;
        self.apply(Fact::Dispatched { request, worker: WorkerId(worker), shape: arrival.shape() });
        request
    }

    fn decoding(&mut self, worker: u64, session: u64, prefix: Prefix) -> RequestId {
        let request = self.prefilling(worker, session, prefix);
        self.apply(Fact::FirstToken { request });
        request
    }

    fn served(&mut self, worker: u64, session: u64, prefix: Prefix) {
        let request = self.decoding(worker, session, prefix);
        self.end(request, Outcome::Completed);
    }

    fn end(&mut self, request: RequestId, outcome: Outcome) {
        self.apply(Fact::Ended { request, outcome, usage: Usage::default() });
    }

    /// Lets time pass until the router releases something.
    fn next_release(&mut self) -> (RequestId, Dispatch) {
        loop {
            self.now = self.now.max(self.dispatcher.next_wake().unwrap());
            if let Some(&(request, Answer::Send(dispatch))) = self.dispatcher.poll(self.now).first()
            {
                return (request, dispatch);
            }
        }
    }

    fn hold(&mut self, prefix: Prefix) -> RequestId {
        let arrival = self.arrival(prefix);
        let request = arrival.request;
        assert_eq!(self.dispatcher.arrive(self.now, arrival), Answer::Wait);
        request
    }

    /// A session's turn, with what the router says to it.
    fn ask(&mut self, session: u64, prefix: Prefix) -> (RequestId, Answer) {
        let arrival = Arrival { session: Some(SessionId(session)), ..self.arrival(prefix) };
        (arrival.request, self.dispatcher.arrive(self.now, arrival))
    }

    fn pass(&mut self, seconds: f64) {
        self.now += Duration::from_secs_f64(seconds);
        self.dispatcher.catch_up(self.now);
    }

    fn worker(&self, worker: u64) -> &Worker {
        self.dispatcher.worker(WorkerId(worker)).unwrap()
    }

    /// Requests, pending prefill and decoding tokens.
    fn load(&self, worker: u64) -> (u32, u64, u64) {
        let worker = self.worker(worker);
        (worker.requests(), worker.pending_prefill(), worker.decoding_tokens())
    }

    fn hits(&mut self, prefix: Prefix) -> Vec<u32> {
        let arrival = self.arrival(prefix);
        let explanation = self.dispatcher.explain(self.now, arrival).unwrap();
        explanation.appraisals.iter().map(|(candidate, _)| candidate.hit).collect()
    }
}

/// Holds every request until some worker is idle, shortest prompt first.
pub struct WaitForIdle;

impl Policy for WaitForIdle {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        Score::new(candidate.worker.requests())
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        match scene.lowest(|candidate| self.score(scene, candidate)) {
            idle if idle.worker.requests() == 0 => Choice::send(idle, "idle"),
            _ => Choice::hold_for(
                HoldReason::Room,
                Duration::MAX,
                Duration::from_millis(scene.tokens().into()),
            ),
        }
    }
}
