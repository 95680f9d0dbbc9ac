//! Any worker, each as likely.

use serde::Deserialize;

use crate::routing::{Candidate, Policy, Scene, Score};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Random {}

impl Policy for Random {
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        Score::new(scene.random(candidate))
    }
}
