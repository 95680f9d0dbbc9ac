//! The less loaded of two workers drawn at random.

use serde::Deserialize;

use crate::routing::{Candidate, Choice, Policy, Scene, Score};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PowerOfTwo {}

impl Policy for PowerOfTwo {
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        Score::new(candidate.worker.requests()).then(scene.random(candidate))
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let first = scene.lowest(|candidate| Score::new(scene.random(candidate)));
        let is_first = |candidate: &Candidate<'_>| candidate.worker.id() == first.worker.id();
        let second = scene.lowest(|c| Score::new(u8::from(is_first(c))).then(scene.random(c)));
        let second_is_better = self.score(scene, second) < self.score(scene, first);
        Choice::send(if second_is_better { second } else { first }, "best_of_two")
    }
}
