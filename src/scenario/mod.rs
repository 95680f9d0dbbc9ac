//! What befalls a fleet's workers during a run. The simulator and the mock act out the same
//! scenario, so nothing here does I/O or reads a clock.

mod clock;
mod parse;
#[cfg(test)]
mod tests;
mod timeline;

use serde::{Deserialize, Serialize};

pub(crate) use clock::EngineClock;
pub(crate) use timeline::Change;

/// How many times as long a slow engine takes, unless its event says.
const DEFAULT_FACTOR: f64 = 4.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Action {
    /// Every open connection is reset, the port refuses, and the cache is lost.
    Crash,
    /// A fresh, empty worker listens at the same address. One that was running is killed first.
    Restart,
    /// The engine stands still, while its front end passes probes and accepts requests.
    Hang,
    /// The engine takes `factor` times as long.
    Slow,
    /// The worker finishes what it has, and takes nothing new.
    Drain,
    /// A new worker starts, with the next profile in rotation.
    Join,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct ScenarioEvent {
    pub at_secs: f64,
    pub worker: usize,
    pub action: Action,
    /// Only `slow` has a factor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub factor: Option<f64>,
    /// How long a `hang` or a `slow` lasts. Without this it lasts until a restart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub for_secs: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Scenario {
    /// In order of time. Events at one time keep the order of their file.
    pub events: Vec<ScenarioEvent>,
}

impl Scenario {
    /// How many workers it adds to the fleet.
    pub fn joins(&self) -> usize {
        self.events.iter().filter(|event| event.action == Action::Join).count()
    }
}
