//! What a plan finds.

use serde::Serialize;

use super::candidates::{Candidate, Choices, Rejected};
use crate::experiment::{Arm, Experiment};
use crate::run::Slo;

pub(super) struct Plan<'a> {
    pub slo: Slo,
    pub base: &'a Experiment,
    /// What `--policy` takes for each of the base's arms.
    pub policies: &'a [String],
    pub choices: &'a Choices,
    /// The cheapest first.
    pub fleets: Vec<SizedFleet<'a>>,
    pub rejected: Vec<Rejected>,
    pub range: Option<Range>,
    /// The share of requests that met the SLO on the cheapest fleet.
    pub pass_rate: Option<f64>,
}

/// A fleet that meets the SLO, and that wouldn't with a worker less.
#[derive(Debug, Clone, Serialize)]
pub(super) struct SizedFleet<'a> {
    pub gpus: usize,
    pub workers: usize,
    /// As `--policy` takes it.
    pub policy: &'a str,
    #[serde(skip)]
    pub arm: &'a Arm,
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

pub(super) fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
