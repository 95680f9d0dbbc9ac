//! A fleet whose size follows a gauge.

use serde::{Deserialize, Serialize};

use super::{RunInfo, Window};
use crate::scenario::Action;

#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(crate) enum ScalingRule {
    /// The router's warmlane_workers_wanted
    #[default]
    Wanted,
    /// A worker for every 5 requests that wait in the engines
    Queue,
    /// A worker for every 0.8 of the engines' summed KV usage
    Kv,
}

/// The most workers are the run's `workers`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Autoscale {
    pub min_workers: usize,
    pub startup_secs: f64,
    pub rule: ScalingRule,
}

/// Each time at which the number of workers changed, with the new number. Those that are starting
/// or draining count, since they are paid for.
pub(crate) type FleetSizes = Vec<(f64, usize)>;

impl RunInfo {
    /// `None` if the workers aren't known. One that has crashed still counts.
    pub fn worker_seconds(&self, window: Window) -> Option<f64> {
        let from = |start: f64| window.overlap(start, f64::INFINITY);
        if self.settings.autoscale.is_some() {
            let mut before = 0.0;
            let change = |&(at, size): &(f64, usize)| {
                from(at) * (size as f64 - std::mem::replace(&mut before, size as f64))
            };
            return self.fleet_sizes.iter().map(change).reduce(|sum, more| sum + more);
        }
        let events = self.settings.scenario.iter().flat_map(|scenario| &scenario.events);
        let joined =
            events.filter(|event| event.action == Action::Join).map(|join| from(join.at_secs));
        let workers = self.settings.workers;
        (workers > 0).then(|| workers as f64 * window.seconds() + joined.sum::<f64>())
    }
}
