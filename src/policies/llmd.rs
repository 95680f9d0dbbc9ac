//! llm-d's weighted scorers: a prefix match, a short queue and free KV space, each from 0 to 1.

use serde::Deserialize;

use crate::routing::{Appraisal, Candidate, Policy, Scene, Score, Term};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Llmd {
    prefix_weight: f64,
    queue_weight: f64,
    kv_weight: f64,
}

impl Default for Llmd {
    fn default() -> Self {
        Self { prefix_weight: 2.0, queue_weight: 1.0, kv_weight: 1.0 }
    }
}

impl Llmd {
    /// Each is negative, since the lowest score wins.
    fn merits(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> [Term; 3] {
        let (worker, (shortest, longest)) = (candidate.worker, scene.queue_range());
        let short_queue = 1.0
            - f64::from(worker.prefilling() - shortest) / f64::from((longest - shortest).max(1));
        let in_use = scene.occupancy(candidate).in_use as f64;
        let free = (1.0 - in_use / f64::from(worker.kv_tokens().max(1))).max(0.0);
        [
            ("prefix", -self.prefix_weight * candidate.hit_share()),
            ("queue", -self.queue_weight * short_queue),
            ("kv", -self.kv_weight * free),
        ]
    }
}

impl Policy for Llmd {
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        Score::sum_of(self.merits(scene, candidate))
    }

    fn appraise(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Appraisal {
        Appraisal::new(self.score(scene, candidate), self.merits(scene, candidate))
    }

    fn pins_prompts_in_flight(&self) -> bool {
        true
    }
}
