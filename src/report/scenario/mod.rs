//! The tables and figures that a comparison has only under a scenario.

mod panels;
mod tables;
#[cfg(test)]
mod tests;

pub(super) use self::tables::results;
use crate::scenario::ScenarioEvent;

/// An event with its number, by which figures mark it.
fn event_name(place: usize, event: &ScenarioEvent) -> String {
    let ScenarioEvent { at_secs, worker, action, .. } = event;
    format!("{}: {action} of worker {worker} at {at_secs} s", place + 1)
}
