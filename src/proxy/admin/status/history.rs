//! The last minutes of a worker's figures, or of the whole fleet's.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;

use crate::proxy::fleet::HitCounts;

/// Between points.
pub(super) const STEP: Duration = Duration::from_secs(5);
/// What the charts and the list of slow requests cover.
pub(super) const SPAN: Duration = Duration::from_secs(300);
/// What rates and counts cover.
pub(super) const MINUTE: Duration = Duration::from_secs(60);

/// Values with their times, the oldest first and at least [`STEP`] apart.
pub(super) struct History<T>(VecDeque<(Duration, T)>);

impl<T> Default for History<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> History<T> {
    /// Keeps the value if a point is due, and drops those older than `kept_for`.
    pub fn offer(&mut self, now: Duration, value: T, kept_for: Duration) {
        if self.0.back().is_none_or(|(last, _)| now >= *last + STEP) {
            self.0.push_back((now, value));
            self.0.retain(|(at, _)| *at + kept_for >= now);
        }
    }

    pub fn oldest(&self) -> Option<&T> {
        self.0.front().map(|(_, value)| value)
    }

    /// The earliest value of the last minute.
    pub fn minute_before(&self, now: Duration) -> Option<&T> {
        self.0.iter().find(|(at, _)| *at + MINUTE >= now).map(|(_, value)| value)
    }
}

/// One worker's figures at a moment, or the sum of all workers'.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Point {
    pub requests: u64,
    /// Only the fleet has any.
    pub waiting: u64,
    pub hit_rate: Option<f64>,
    pub gpu_utilization_ratio: Option<f64>,
    pub working_set_ratio: Option<f64>,
}

/// A list for each figure, the oldest first.
#[derive(Serialize)]
pub(super) struct Columns {
    requests: Vec<u64>,
    waiting: Vec<u64>,
    hit_rate: Vec<Option<f64>>,
    gpu_utilization_ratio: Vec<Option<f64>>,
    working_set_ratio: Vec<Option<f64>>,
}

impl History<Point> {
    pub fn columns(&self) -> Columns {
        let points = || self.0.iter().map(|(_, point)| point);
        let ratios = |of: fn(&Point) -> Option<f64>| points().map(of).map(rounded).collect();
        Columns {
            requests: points().map(|point| point.requests).collect(),
            waiting: points().map(|point| point.waiting).collect(),
            hit_rate: ratios(|point| point.hit_rate),
            gpu_utilization_ratio: ratios(|point| point.gpu_utilization_ratio),
            working_set_ratio: ratios(|point| point.working_set_ratio),
        }
    }
}

pub(super) fn rounded(ratio: Option<f64>) -> Option<f64> {
    ratio.map(|ratio| (ratio * 1000.0).round() / 1000.0)
}

/// A worker's running totals, from which those of the last minute are worked out.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Totals {
    pub engine_hits: HitCounts,
    pub reply_hits: HitCounts,
    pub failures: u64,
}

impl Totals {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            engine_hits: self.engine_hits.since(earlier.engine_hits),
            reply_hits: self.reply_hits.since(earlier.reply_hits),
            failures: self.failures.saturating_sub(earlier.failures),
        }
    }

    /// The engine's own counters come first, since they also cover replies that carry no usage.
    pub fn hits(self) -> Option<(HitCounts, &'static str)> {
        let sources = [(self.engine_hits, "engine"), (self.reply_hits, "replies")];
        sources.into_iter().find(|(hits, _)| hits.queried > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn points_are_a_step_apart_and_lapse() {
        let mut history = History::default();
        (0..=400).for_each(|second| history.offer(Duration::from_secs(second), second, SPAN));
        let kept: Vec<u64> = history.0.iter().map(|&(_, second)| second).collect();
        assert_eq!(kept, Vec::from_iter((100..=400).step_by(5)));
        assert_eq!(history.minute_before(Duration::from_secs(402)), Some(&345));
    }
}
