//! A policy written in Rust, and a router driven by hand to show what it does.
//!
//! The policy keeps worker 0 for short prefills, and lets long ones wait for another to be free.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use warmlane::Prefix;
use warmlane::routing::{
    Answer, Arrival, Candidate, Choice, Fact, Policy, RequestId, Router, RouterSettings, Scene,
    Score, WorkerId,
};

struct ExpressLane {
    most_tokens: u32,
}

impl Policy for ExpressLane {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        let barred = candidate.worker.index() == 0 && candidate.uncached > self.most_tokens;
        Score::new(u8::from(barred)).then(candidate.prefill_left())
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        match scene.lowest(|candidate| self.score(scene, candidate)) {
            best if best.uncached <= self.most_tokens => Choice::send(best, "short"),
            best if best.worker.prefilling() == 0 => Choice::send(best, "long"),
            _ => Choice::Hold { until: Duration::MAX, rank: scene.now() - scene.waited() },
        }
    }
}

fn describe(answer: Answer) -> String {
    match answer {
        Answer::Send(dispatch) => {
            format!("to worker {} ({})", dispatch.worker.0, dispatch.decision)
        }
        Answer::Held => "held".to_owned(),
        Answer::NoWorker => "refused".to_owned(),
    }
}

fn main() -> io::Result<()> {
    let mut out = io::stdout();
    let mut router =
        Router::new(Box::new(ExpressLane { most_tokens: 2000 }), RouterSettings::default());
    for worker in [WorkerId(0), WorkerId(1)] {
        router.apply(Duration::ZERO, Fact::WorkerAdded { worker, kv_tokens: 100_000 });
    }
    for (request, tokens) in [(1, 30_000), (2, 40_000), (3, 500)] {
        let prompt = Prefix::from_token_ids(&vec![request as u32; tokens]);
        let answer =
            router.arrive(Duration::ZERO, Arrival::new(RequestId(request), Arc::new(prompt)));
        writeln!(out, "request {request}, {tokens} tokens: {}", describe(answer))?;
    }

    let later = Duration::from_secs(4);
    router.apply(later, Fact::FirstToken { request: RequestId(1) });
    for (request, answer) in router.poll(later) {
        writeln!(out, "request {}, once request 1 is decoding: {}", request.0, describe(answer))?;
    }
    Ok(())
}
