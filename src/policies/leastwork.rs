//! Least Prefill Work Left: the worker that would have the fewest prompt tokens left to compute.

use serde::Deserialize;

use crate::routing::{Appraisal, Candidate, Policy, Scene, Score};

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LeastWork {
    /// How much each token held by a decoding request inflates the score.
    kappa: f64,
}

impl Policy for LeastWork {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        let slowdown = 1.0 + self.kappa * candidate.worker.decoding_tokens() as f64;
        Score::new(candidate.prefill_left() * slowdown).then(candidate.worker.requests())
    }

    fn appraise(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Appraisal {
        let decoding = self.kappa * candidate.worker.decoding_tokens() as f64;
        let terms = [
            ("pending_prefill", candidate.worker.pending_prefill() as f64),
            ("uncached", candidate.uncached.into()),
            ("decoding", candidate.prefill_left() * decoding),
        ];
        Appraisal::new(self.score(scene, candidate), terms)
    }
}
