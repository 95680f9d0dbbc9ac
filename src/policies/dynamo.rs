//! NVIDIA Dynamo's cost: prefill work left, weighted, plus the distinct tokens that would be in use.

use serde::Deserialize;

use crate::routing::{Appraisal, Candidate, Choice, Policy, Scene, Score, Term};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Dynamo {
    /// What a token to prefill counts as, against a live one.
    scale: f64,
    /// A prompt stays on its decode worker if that lacks fewer tokens than this, and a smaller share.
    local_prefill_tokens: f64,
    local_prefill_share: f64,
}

impl Default for Dynamo {
    fn default() -> Self {
        Self { scale: 1.0, local_prefill_tokens: 0.0, local_prefill_share: 1.0 }
    }
}

impl Policy for Dynamo {
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        cost(self.scale, scene, candidate)
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let best = scene.lowest(|candidate| self.score(scene, candidate));
        let choice = Choice::send(best, "lowest_score");
        let stays = f64::from(best.uncached) < self.local_prefill_tokens
            && 1.0 - best.hit_share() < self.local_prefill_share;
        if stays { choice.prefilling_on(None) } else { choice }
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
