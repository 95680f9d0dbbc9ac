//! llm-d's affinity filter: stay with the warm workers unless their prefill queue is far longer.

use serde::Deserialize;

use crate::routing::{Candidate, Choice, Policy, Scene, Score};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LlmdAffinity {
    /// A worker is warm if it caches at least this share of the prompt.
    affinity_threshold: f64,
    /// Affinity is given up when the best warm worker has this much more prefill pending than the
    /// best other, at this rate.
    max_ttft_penalty_secs: f64,
    prefill_tokens_per_sec: f64,
}

impl Default for LlmdAffinity {
    fn default() -> Self {
        Self {
            affinity_threshold: 0.8,
            max_ttft_penalty_secs: 18.0,
            prefill_tokens_per_sec: 15_928.0,
        }
    }
}

impl Policy for LlmdAffinity {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        Score::new(candidate.prefill_left())
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let is_warm = |candidate: &Candidate<'_>| candidate.hit_share() >= self.affinity_threshold;
        let least_pending = |warm: bool| {
            let alike = scene.candidates().iter().filter(|candidate| is_warm(candidate) == warm);
            alike.map(|candidate| candidate.worker.pending_prefill()).min()
        };
        let most_excess = self.max_ttft_penalty_secs * self.prefill_tokens_per_sec;
        let decision = match (least_pending(true), least_pending(false)) {
            (None, _) => "least_loaded",
            (Some(warm), Some(cold)) if warm.saturating_sub(cold) as f64 > most_excess => {
                "rebalance"
            }
            (Some(_), _) => {
                let warm_first = |candidate: &Candidate<'_>| {
                    Score::new(!is_warm(candidate)).then(candidate.prefill_left())
                };
                return Choice::send(scene.lowest(warm_first), "affinity");
            }
        };
        Choice::send(scene.lowest(|candidate| self.score(scene, candidate)), decision)
    }
}
