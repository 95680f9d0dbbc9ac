//! A session's worker follows from its id alone.
//!
//! This is rendezvous hashing: a worker that comes or goes moves only its own share of sessions,
//! and routers that list the workers in different orders agree.

use serde::Deserialize;

use crate::routing::{Candidate, Policy, Scene, Score};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ConsistentHash {}

impl Policy for ConsistentHash {
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        Score::new(scene.session().draw_for(candidate.worker.id()))
    }
}
