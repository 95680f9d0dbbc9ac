//! A scenario as the steps that a driver takes, with the ends of hangs and slowdowns written out.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::{Action, DEFAULT_FACTOR, Scenario, ScenarioEvent};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Change {
    Crash,
    /// The new engine has the normal pace.
    Restart,
    /// The engine's seconds of work in a second: 0 when it is hung, and 1 when it is well.
    Pace(f64),
    Drain,
    Join,
}

/// What a log says of the worker.
impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Crash => formatter.write_str("crashed"),
            Self::Restart => formatter.write_str("restarted"),
            Self::Pace(0.0) => formatter.write_str("is hung"),
            Self::Pace(1.0) => formatter.write_str("runs at its normal pace"),
            Self::Pace(pace) => write!(formatter, "takes {} times as long", (1.0 / pace) as f32),
            Self::Drain => formatter.write_str("is draining"),
            Self::Join => formatter.write_str("joined"),
        }
    }
}

impl ScenarioEvent {
    /// The pace that it imposes while it lasts.
    fn pace(&self) -> f64 {
        if self.action == Action::Hang { 0.0 } else { 1.0 / self.factor.unwrap_or(DEFAULT_FACTOR) }
    }
}

/// A stored run's scenario may have been edited since it was checked.
fn duration(secs: f64) -> Duration {
    Duration::try_from_secs_f64(secs.max(0.0)).unwrap_or(Duration::MAX)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Edge {
    End,
    Start,
}

impl Scenario {
    /// When each change happens and to which worker, in order of time.
    ///
    /// Where they overlap, a hang outranks a slowdown, and a later slowdown outranks an earlier
    /// one. A crash or a restart ends them all.
    pub fn changes(&self) -> Vec<(Duration, usize, Change)> {
        let mut edges = Vec::new();
        for (index, event) in self.events.iter().enumerate() {
            let start = duration(event.at_secs);
            let end = event.for_secs.map(|secs| start.saturating_add(duration(secs)));
            edges.push((start, Edge::Start, index));
            edges.extend(end.map(|end| (end, Edge::End, index)));
        }
        edges.sort_unstable();

        let mut in_force_by_worker = BTreeMap::<usize, Vec<usize>>::new();
        let mut changes = Vec::new();
        for (time, edge, index) in edges {
            let event = &self.events[index];
            let in_force = in_force_by_worker.entry(event.worker).or_default();
            let change = match (edge, event.action) {
                (Edge::End, _) if !in_force.contains(&index) => continue,
                (Edge::End, _) => {
                    in_force.retain(|&other| other != index);
                    Change::Pace(self.pace_under(in_force))
                }
                (_, Action::Hang | Action::Slow) => {
                    in_force.push(index);
                    Change::Pace(self.pace_under(in_force))
                }
                (_, Action::Crash) => Change::Crash,
                (_, Action::Restart) => Change::Restart,
                (_, Action::Drain) => Change::Drain,
                (_, Action::Join) => Change::Join,
            };
            if matches!(change, Change::Crash | Change::Restart) {
                in_force.clear();
            }
            changes.push((time, event.worker, change));
        }
        changes
    }

    fn pace_under(&self, in_force: &[usize]) -> f64 {
        let mut events = in_force.iter().map(|&index| &self.events[index]);
        let hang = events.clone().find(|event| event.action == Action::Hang);
        hang.or(events.next_back()).map_or(1.0, ScenarioEvent::pace)
    }
}
