//! LMetric: prefill work left, times the requests that it would delay.

use serde::Deserialize;

use crate::routing::{Candidate, Policy, Scene, Score};

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LMetric {
    /// Count the arriving request too. Without it an idle worker scores 0 whatever it caches.
    count_self: bool,
}

impl Policy for LMetric {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        let requests = candidate.worker.requests() + u32::from(self.count_self);
        Score::new(candidate.prefill_left() * f64::from(requests))
            .then(candidate.worker.index() as f64)
    }
}
