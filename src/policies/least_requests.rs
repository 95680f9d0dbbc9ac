//! The worker with the fewest requests in flight.

use serde::Deserialize;

use crate::routing::{Candidate, Policy, Scene, Score};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LeastRequests {}

impl Policy for LeastRequests {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        Score::new(candidate.worker.requests())
    }
}
