//! The interface that policies implement, and the built-in rules, one to a file.

mod cache_aware;
mod consistent_hash;
mod dynamo;
mod formula;
mod least_requests;
mod leastdelay;
mod leastwork;
mod llmd;
mod lmetric;
mod power_of_two;
mod random;
mod round_robin;
mod spec;
mod sticky;
mod unified;

use std::time::Duration;

pub use spec::{PolicyError, PolicySpec};

use super::{Booking, Candidate, Milestone, Scene, SessionId, WorkerId};

/// A rule for placing requests.
///
/// Deciding takes `&self`, so any decision can be explained without being made.
pub trait Policy: Send {
    /// How poor a place the candidate is for the request. The lowest score wins.
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score;

    /// What to do with the request. By default, send it to the lowest score.
    fn choose(&self, scene: &Scene<'_>) -> Choice {
        Choice::send(scene.lowest(|candidate| self.score(scene, candidate)), "lowest_score")
    }

    /// Told of each step in each booked request's life, for a policy that keeps its own state.
    fn observe(&mut self, _now: Duration, _milestone: Milestone, _booking: &Booking) {}

    /// Told each time that it has held a request of this session.
    fn observe_hold(&mut self, _now: Duration, _session: SessionId) {}

    /// Told that a worker has left or has lost its cache.
    fn forget(&mut self, _worker: WorkerId) {}
}

/// What a policy wants done with a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Choice {
    /// Send it now.
    #[non_exhaustive]
    Send {
        /// One of the scene's candidates. Any other is replaced by the lowest score.
        worker: WorkerId,
        /// A word for why, which appears in a header, a metric label and reports.
        decision: &'static str,
    },
    /// Keep it, and ask again when the fleet changes.
    #[non_exhaustive]
    Hold {
        /// Ask again by this time, even if nothing has changed.
        until: Duration,
        /// Its place among held requests, as if it had arrived at this time.
        rank: Duration,
    },
}

impl Choice {
    /// Sends the request to a candidate.
    pub fn send(candidate: &Candidate<'_>, decision: &'static str) -> Self {
        Self::Send { worker: candidate.worker.id(), decision }
    }

    /// Keeps the request until a time at the latest, in the place that `rank` gives it.
    pub fn hold(until: Duration, rank: Duration) -> Self {
        Self::Hold { until, rank }
    }
}

/// A value and up to three tie-breaks, compared in that order. Lower is better.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub struct Score {
    keys: [f64; Self::KEYS],
    len: u8,
}

impl Score {
    const KEYS: usize = 4;
    pub(super) const WORST: Self =
        Self { keys: [f64::INFINITY; Self::KEYS], len: Self::KEYS as u8 };

    /// A score with no tie-breaks. A value that is not a number is the worst possible.
    pub fn new(value: impl Into<f64>) -> Self {
        Self { keys: [0.0; Self::KEYS], len: 0 }.then(value)
    }

    /// Adds a tie-break. A fourth is ignored.
    #[must_use]
    pub fn then(mut self, tie_break: impl Into<f64>) -> Self {
        if let Some(key) = self.keys.get_mut(usize::from(self.len)) {
            // `min` turns NaN into infinity, which keeps scores totally ordered.
            *key = tie_break.into().min(f64::INFINITY);
            self.len += 1;
        }
        self
    }

    /// The value, then its tie-breaks.
    pub fn keys(&self) -> &[f64] {
        &self.keys[..usize::from(self.len)]
    }
}
