//! NVIDIA Dynamo's cost: prefill work left, weighted, plus the tokens that are live there.

use serde::Deserialize;

use crate::routing::{Appraisal, Candidate, Policy, Scene, Score, Term};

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

    fn appraise(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Appraisal {
        Appraisal::new(self.score(scene, candidate), terms(self.scale, candidate))
    }
}

pub(super) fn terms(scale: f64, candidate: &Candidate<'_>) -> [Term; 2] {
    let live_tokens = candidate.worker.live_tokens() as f64;
    [("prefill", scale * candidate.prefill_left()), ("live_tokens", live_tokens)]
}

pub(super) fn cost(scale: f64, candidate: &Candidate<'_>) -> Score {
    Score::sum_of(terms(scale, candidate))
}
