//! Each worker in turn.

use serde::Deserialize;

use crate::routing::{Candidate, Policy, Scene, Score};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RoundRobin {}

impl Policy for RoundRobin {
    // Unlike a counter, this stays fair when requests may use different sets of workers.
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        Score::new(candidate.worker.last_dispatch() as f64).then(candidate.worker.index() as f64)
    }
}
