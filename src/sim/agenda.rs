//! All that is due to happen in a simulation, in order of time.

use std::collections::BTreeSet;
use std::time::Duration;

/// Those at one instant happen in this order, so a router hears what has happened before it decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Step {
    /// Replicas send or hear deltas.
    Exchange,
    /// A worker's engine has an event, or may have.
    Engine(usize),
    /// The lease on a request's pinned blocks runs out.
    Expiry(usize),
    /// The scenario's next change.
    Change,
    Probes,
    /// The autoscaler reads its gauge, and workers that it started or drained come and go.
    Scale,
    /// The router looks whether a request's worker has been silent for too long.
    Silence(usize),
    /// A request's client looks whether it has waited too long for a token.
    Patience(usize),
    /// Waiting requests are offered again.
    Poll,
    Arrival,
}

/// When one step is due, if it is. Each step has one of these, and so one entry at most.
#[derive(Debug, Default)]
pub(super) struct Timer(Option<Duration>);

impl Timer {
    pub fn is_set(&self) -> bool {
        self.0.is_some()
    }
}

#[derive(Debug, Default)]
pub(super) struct Agenda(BTreeSet<(Duration, Step)>);

impl Agenda {
    /// Moves a step to a time, or takes it off.
    pub fn set(&mut self, timer: &mut Timer, step: Step, time: Option<Duration>) {
        if timer.0 != time {
            if let Some(old) = std::mem::replace(&mut timer.0, time) {
                self.0.remove(&(old, step));
            }
            self.0.extend(time.map(|time| (time, step)));
        }
    }

    /// The first of its own steps and some others. One of its own stays until it is set again.
    pub fn next(&self, others: [(Step, Option<Duration>); 5]) -> Option<(Duration, Step)> {
        let others = others.into_iter().filter_map(|(step, time)| Some((time?, step)));
        others.chain(self.0.first().copied()).min()
    }
}
