//! NVIDIA Dynamo's cost: prefill work left, weighted, plus the tokens that are live there.

use serde::Deserialize;

use crate::routing::{Candidate, Policy, Scene, Score};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Dynamo {
    /// What a token to prefill counts as, against a live one.
    scale: f64,
}

impl Default for Dynamo {
    fn default() -> Self {
        Self { scale: 1.0 }
    }
}

impl Policy for Dynamo {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        cost(self.scale, candidate)
    }
}

pub(super) fn cost(scale: f64, candidate: &Candidate<'_>) -> Score {
    Score::new(scale * candidate.prefill_left() + candidate.worker.live_tokens() as f64)
}
