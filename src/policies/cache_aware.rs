//! SGLang's and vllm-router's rule: the best prefix match, unless the load is out of balance.

use serde::Deserialize;

use crate::routing::{Candidate, Choice, Policy, Scene, Score};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct CacheAware {
    /// A match counts only if it covers more than this share of the prompt.
    cache_threshold: f64,
    /// The load is out of balance if the busiest and the idlest differ by both of these.
    balance_abs_threshold: f64,
    balance_rel_threshold: f64,
}

impl Default for CacheAware {
    fn default() -> Self {
        Self { cache_threshold: 0.3, balance_abs_threshold: 64.0, balance_rel_threshold: 1.5 }
    }
}

impl Policy for CacheAware {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        let matched = Some(candidate.hit_share()).filter(|&share| share > self.cache_threshold);
        Score::new(1.0 - matched.unwrap_or(0.0)).then(candidate.worker.requests())
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let loads = || scene.candidates().iter().map(|c| f64::from(c.worker.requests()));
        let least = loads().fold(f64::MAX, f64::min);
        let most = loads().fold(0.0, f64::max);
        if most - least > self.balance_abs_threshold && most > least * self.balance_rel_threshold {
            return Choice::send(scene.lowest(|c| Score::new(c.worker.requests())), "rebalance");
        }
        let best = scene.lowest(|candidate| self.score(scene, candidate));
        Choice::send(
            best,
            if best.hit_share() > self.cache_threshold { "prefix_match" } else { "least_loaded" },
        )
    }
}
