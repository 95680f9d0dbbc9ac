//! How long after an event the fleet served as well as it did before the scenario began.
//!
//! Requests differ a hundredfold in length, so a mean latency says more of the traffic than of the
//! fleet. A stretch of time is judged by its slowdown instead: its requests' latency over their floor.

use crate::formats::summary::ratio;
use crate::run::Record;

/// The stretch that must be calm is this share of the time for which the fleet was loaded.
const STRETCH_SHARE: f64 = 0.1;
const LONGEST_STRETCH_S: f64 = 30.0;
/// Once this share of the requests has been due the load tails off, and any fleet looks well.
const LOADED_SHARE: f64 = 0.9;
/// A calm stretch has at most this multiple of the usual slowdown.
const TOLERANCE: f64 = 1.5;

/// Sums over some requests.
#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    requests: usize,
    failed: usize,
    e2e_ms: f64,
    floor_ms: f64,
}

/// The tally of all the requests up to each, in order of one of their times.
struct RunningTally(Vec<(f64, Tally)>);

impl RunningTally {
    fn by(records: &[Record], time: fn(&Record) -> f64) -> Self {
        let mut sorted = Vec::from_iter(records);
        sorted.sort_by(|a, b| time(a).total_cmp(&time(b)));
        let mut tally = Tally::default();
        let add = |record: &Record| {
            tally.requests += 1;
            if record.is_ok() {
                tally.e2e_ms += record.e2e_ms();
                tally.floor_ms += record.floor_e2e_ms.unwrap_or_default();
            } else {
                tally.failed += 1;
            }
            (time(record), tally)
        };
        Self(sorted.into_iter().map(add).collect())
    }

    fn up_to(&self, limit: f64) -> Tally {
        let count = self.0.partition_point(|&(time, _)| time <= limit);
        self.0[..count].last().map(|&(_, tally)| tally).unwrap_or_default()
    }
}

pub(super) struct Recovery {
    due: RunningTally,
    ended: RunningTally,
    loaded_until_s: f64,
    stretch_s: f64,
    most_slowdown: f64,
    /// The requests' ends at which a calm stretch begins, in order.
    calm_from: Vec<f64>,
}

impl Recovery {
    pub fn of(records: &[Record], first_event_s: f64) -> Self {
        let due = RunningTally::by(records, |record| record.due_s);
        let ended = RunningTally::by(records, |record| record.end_s);
        let loaded = &due.0[..(LOADED_SHARE * records.len() as f64).ceil() as usize];
        let first_due_s = loaded.first().map_or(0.0, |&(time, _)| time);
        let loaded_until_s = loaded.last().map_or(0.0, |&(time, _)| time);
        let stretch_s = (STRETCH_SHARE * (loaded_until_s - first_due_s)).min(LONGEST_STRETCH_S);
        let before = ended.up_to(first_event_s);
        let most_slowdown = TOLERANCE * ratio(before.e2e_ms, before.floor_ms).unwrap_or(1.0);
        let judge =
            Self { due, ended, loaded_until_s, stretch_s, most_slowdown, calm_from: Vec::new() };
        let ends = judge.ended.0.iter().map(|&(time, _)| time);
        Self { calm_from: ends.filter(|&time| judge.is_calm_from(time)).collect(), ..judge }
    }

    /// Judges the requests that were in flight at any time in the stretch.
    fn is_calm_from(&self, start: f64) -> bool {
        let end = start + self.stretch_s;
        let come = self.due.up_to(end);
        let gone = self.ended.up_to(start);
        end <= self.loaded_until_s
            && come.requests > gone.requests
            && come.failed == gone.failed
            && come.e2e_ms - gone.e2e_ms <= self.most_slowdown * (come.floor_ms - gone.floor_ms)
    }

    /// The seconds from an event to the first calm stretch. `None` if there is none.
    pub fn after(&self, event_s: f64) -> Option<f64> {
        if self.is_calm_from(event_s) {
            return Some(0.0);
        }
        let next = self.calm_from.partition_point(|&time| time < event_s);
        Some(self.calm_from.get(next)? - event_s)
    }
}
