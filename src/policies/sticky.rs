//! A session starts on the least loaded worker and never moves while that worker can be used.

use serde::Deserialize;

use crate::routing::{Candidate, Choice, Policy, Scene, Score};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Sticky {}

impl Policy for Sticky {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        Score::new(candidate.worker.requests()).then(candidate.worker.index() as f64)
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        match scene.home() {
            Some(home) => Choice::send(home, "affinity"),
            None => Choice::send(scene.lowest(|c| self.score(scene, c)), "new_session"),
        }
    }
}
