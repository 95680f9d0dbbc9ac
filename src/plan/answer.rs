//! What a plan finds.

use serde::Serialize;

use super::candidates::{Candidate, Choices, Rejected};
use crate::experiment::{Arm, Experiment};
use crate::report::Standing;
use crate::run::Objective;

pub(super) struct Plan<'a> {
    pub objective: Objective<'a>,
    pub base: &'a Experiment,
    /// What `--policy` takes for each of the base's arms.
    pub policies: &'a [String],
    pub choices: &'a Choices,
    /// The cheapest first.
    pub fleets: Vec<SizedFleet<'a>>,
    pub rejected: Vec<Rejected>,
    /// The numbers of prefill workers with which a smaller fleet was looked for.
    pub splits_tried: Vec<usize>,
    pub range: Option<Range>,
    /// How the cheapest fleet fared.
    pub standing: Option<Standing>,
    /// And with a worker less, if that leaves any.
    pub with_one_lost: Option<Standing>,
}

impl<'a> Plan<'a> {
    /// The cheapest fleet that has a worker to spare in each role. Smaller workers make for a cheaper spare.
    pub fn with_a_spare(&self) -> Option<SizedFleet<'a>> {
        let enlarged = self.fleets.iter().map(|fleet| {
            let for_prefill = usize::from(fleet.prefill_workers > 0);
            SizedFleet {
                gpus: fleet.gpus + (1 + for_prefill) * fleet.candidate.gpus_per_worker as usize,
                workers: fleet.workers + 1 + for_prefill,
                prefill_workers: fleet.prefill_workers + for_prefill,
                ..*fleet
            }
        });
        enlarged.min_by_key(|fleet| fleet.gpus)
    }
}

/// A fleet that holds the SLO, and that wouldn't with a worker less.
#[derive(Debug, Clone, Serialize)]
pub(super) struct SizedFleet<'a> {
    pub gpus: usize,
    pub workers: usize,
    /// Those of them that only prefill.
    pub prefill_workers: usize,
    /// As `--policy` takes it.
    pub policy: &'a str,
    #[serde(skip)]
    pub arm: &'a Arm,
    #[serde(flatten)]
    pub candidate: &'a Candidate,
}

impl SizedFleet<'_> {
    /// With a comma before it, if it is split.
    pub fn roles(&self) -> String {
        match self.prefill_workers {
            0 => String::new(),
            workers => format!(", {workers} only for prefill"),
        }
    }
}

/// What the answer would be if the workers' timing were off by its usual error.
#[derive(Debug, Clone, Copy, Serialize)]
pub(super) struct Range {
    pub error_percent: f64,
    pub gpus_if_faster: usize,
    pub gpus_if_slower: Option<usize>,
}

pub(super) fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
