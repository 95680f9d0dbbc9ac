//! The `warmlane` command with one more policy, which lets a worker run one long prefill at a time.
//!
//! `policies/examples/program.py` is the same policy in Python.

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::Duration;

use warmlane::routing::{
    Candidate, Choice, Event, HoldReason, Policy, RequestId, Scene, Score, WorkerId,
};

#[derive(Clone, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct OneLongPrefill {
    long_tokens: u32,
    #[serde(skip)]
    long_prefills: HashMap<RequestId, WorkerId>,
}

impl Default for OneLongPrefill {
    fn default() -> Self {
        Self { long_tokens: 8000, long_prefills: HashMap::new() }
    }
}

impl Policy for OneLongPrefill {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        Score::new(candidate.prefill_left()).then(candidate.worker.index() as f64)
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let best = scene.lowest(|candidate| self.score(scene, candidate));
        if best.uncached < self.long_tokens {
            Choice::send(best, "short")
        } else if self.long_prefills.values().any(|&worker| worker == best.worker.id()) {
            Choice::hold_for(HoldReason::Prefill, Duration::MAX, scene.arrived())
        } else {
            Choice::send(best, "long")
        }
    }

    fn on_event(&mut self, _: Duration, event: Event<'_>) {
        match event {
            Event::Dispatched(sent) if sent.uncached() >= self.long_tokens => {
                self.long_prefills.insert(sent.request(), sent.worker());
            }
            Event::FirstToken(sent) | Event::Ended(sent, ..) => {
                self.long_prefills.remove(&sent.request());
            }
            _ => {}
        }
    }
}

fn main() -> ExitCode {
    warmlane::Cli::new().rule::<OneLongPrefill>("one_long_prefill").main()
}
