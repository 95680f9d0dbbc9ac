//! NVIDIA Dynamo's cost: prefill work left, weighted, plus the distinct tokens that would be in use.

use serde::Deserialize;

use crate::routing::{Appraisal, Candidate, Policy, Scene, Score, Term};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Dynamo {
    /// What a token to prefill counts as, against a live one.
    scale: f64,
}

impl Default for Dynamo {
    fn default() -> Self {
        Self { scale: 1.0 }
    }
}

impl Policy for Dynamo {
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        cost(self.scale, scene, candidate)
    }

    fn appraise(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Appraisal {
        Appraisal::new(self.score(scene, candidate), terms(self.scale, scene, candidate))
    }

    fn pins_prompts_in_flight(&self) -> bool {
        true
    }
}

pub(super) fn terms(scale: f64, scene: &Scene<'_>, candidate: &Candidate<'_>) -> [Term; 2] {
    let added = scene.tokens() - scene.hit_in_use(candidate);
    let live_tokens = scene.occupancy(candidate).in_use + u64::from(added);
    [("prefill", scale * candidate.prefill_left()), ("live_tokens", live_tokens as f64)]
}

pub(super) fn cost(scale: f64, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
    Score::sum_of(terms(scale, scene, candidate))
}
