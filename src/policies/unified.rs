//! Session affinity while the session's worker is warm and not overloaded; otherwise LMetric.

use serde::Deserialize;

use crate::routing::{Candidate, Choice, Policy, Scene, Score};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Unified {
    /// A session stays only if more than this share of its prompt is cached.
    min_hit_share: f64,
    /// A session leaves a worker that has more than this many times the mean load.
    overload_factor: f64,
    /// What a token held by a decoding request counts as, against a token to prefill.
    decode_weight: f64,
}

impl Default for Unified {
    fn default() -> Self {
        Self { min_hit_share: 0.5, overload_factor: 2.0, decode_weight: 0.0 }
    }
}

impl Policy for Unified {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        let worker = candidate.worker;
        let work = candidate.prefill_left() + self.decode_weight * worker.decoding_tokens() as f64;
        Score::new(work * f64::from(worker.requests().max(1)))
            .then(candidate.uncached)
            .then(worker.requests())
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let most_requests = self.overload_factor * scene.mean_requests().max(1.0);
        match scene.home() {
            Some(home)
                if home.hit_share() > self.min_hit_share
                    && f64::from(home.worker.requests()) <= most_requests =>
            {
                Choice::send(home, "affinity")
            }
            _ => Choice::send(scene.lowest(|c| self.score(scene, c)), "lmetric_fallback"),
        }
    }
}
