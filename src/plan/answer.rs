//! What a plan finds.

use serde::Serialize;

use super::candidates::Candidate;

/// A fleet that meets the SLO, and that wouldn't with a worker less.
#[derive(Debug, Clone, Serialize)]
pub(super) struct Fleet<'a> {
    pub gpus: usize,
    pub workers: usize,
    pub policy: &'a str,
    #[serde(flatten)]
    pub candidate: &'a Candidate,
}

/// What the answer would be if the workers' timing were off by its usual error.
#[derive(Debug, Clone, Copy, Serialize)]
pub(super) struct Range {
    pub error_percent: f64,
    pub gpus_if_faster: Option<usize>,
    pub gpus_if_slower: Option<usize>,
}
