//! What a scenario cost one run: attempts, losses and the time to recover.

use std::collections::BTreeMap;

use serde::Serialize;

use super::recovery::Recovery;
use super::words::counts;
use crate::run::{Run, Status};
use crate::scenario::{Action, ScenarioEvent};

#[derive(Debug, Clone, Serialize)]
pub(crate) struct ScenarioReport {
    pub attempts: u64,
    /// The requests that had more than one attempt.
    pub retried: usize,
    /// The requests that failed once the scenario had begun to harm the fleet.
    pub lost: usize,
    /// Those by cause.
    pub losses: BTreeMap<String, usize>,
    pub events: Vec<EventReport>,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct EventReport {
    #[serde(flatten)]
    pub event: ScenarioEvent,
    /// `None` if the fleet never recovered, or if the run is partial.
    pub recovery_s: Option<f64>,
}

impl ScenarioReport {
    pub(super) fn of(Run { info, records, .. }: &Run) -> Option<Self> {
        let events = &info.settings.scenario.as_ref()?.events;
        let first_harm = events.iter().find(|event| event.action != Action::Join);
        let harmed_from = first_harm.map_or(f64::INFINITY, |event| event.at_secs);
        let exposed = records.iter().filter(|record| record.end_s >= harmed_from);
        let losses = counts(exposed.filter_map(|record| Some(&*record.error.as_ref()?.cause)));
        // A partial run has no record of the requests that were stuck when it stopped.
        let is_complete = info.status == Status::Complete;
        let recovery = Recovery::of(records, events.first()?.at_secs);
        let report = |&event: &ScenarioEvent| EventReport {
            event,
            recovery_s: recovery.after(event.at_secs).filter(|_| is_complete),
        };
        Some(Self {
            attempts: records.iter().map(|record| u64::from(record.attempts)).sum(),
            retried: records.iter().filter(|record| record.attempts > 1).count(),
            lost: losses.values().sum(),
            losses,
            events: events.iter().map(report).collect(),
        })
    }
}
