//! The stretches of a run over which its figures are taken.

use foldhash::HashMap;

use super::{Record, RunSettings, TraceInfo};
use crate::formats::summary::ratio;

/// In seconds of the run.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Window {
    pub start: f64,
    pub end: f64,
}

/// A session's life, think time included.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SessionSpan {
    pub due_s: f64,
    pub sent_s: f64,
    pub end_s: f64,
    pub is_ok: bool,
}

impl SessionSpan {
    pub fn all_of(records: &[Record]) -> impl Iterator<Item = Self> + use<> {
        let mut sessions = HashMap::<usize, Self>::default();
        for record @ &Record { due_s, sent_s, end_s, .. } in records {
            let first = Self { due_s, sent_s, end_s, is_ok: true };
            let session = sessions.entry(record.session).or_insert(first);
            *session = Self {
                due_s: session.due_s.min(due_s),
                sent_s: session.sent_s.min(sent_s),
                end_s: session.end_s.max(end_s),
                is_ok: session.is_ok && record.is_ok(),
            };
        }
        sessions.into_values()
    }
}

impl Window {
    /// From when the first request was due to the last finish.
    pub fn of(records: &[Record]) -> Option<Self> {
        let start = records.iter().map(|record| record.due_s).reduce(f64::min)?;
        let end = records.iter().map(|record| record.end_s).reduce(f64::max)?;
        Some(Self { start, end })
    }

    /// The part of a run that had the load asked for. A closed loop fills, has that load until its
    /// last session starts, and then drains.
    pub fn at_full_load(
        records: &[Record],
        trace: &TraceInfo,
        settings: &RunSettings,
    ) -> Option<Self> {
        let whole = Self::of(records)?;
        if trace.concurrent_sessions.is_none() {
            return Some(whole);
        }
        let start = whole.start.max(settings.ramp_end(trace));
        let end = SessionSpan::all_of(records).map(|span| span.due_s).reduce(f64::max)?;
        Some(if end > start { Self { start, end } } else { whole })
    }

    /// That part, less any warm-up.
    pub fn judged(records: &[Record], trace: &TraceInfo, settings: &RunSettings) -> Option<Self> {
        let Self { start, end } = Self::at_full_load(records, trace, settings)?;
        Some(Self { start: start.max(settings.warmup_end()), end }).filter(|it| it.start <= end)
    }

    pub fn seconds(self) -> f64 {
        self.end - self.start
    }

    pub fn rate(self, count: f64) -> Option<f64> {
        ratio(count, self.seconds())
    }

    pub fn contains(self, time: f64) -> bool {
        (self.start..=self.end).contains(&time)
    }

    /// The seconds that it has in common with another stretch.
    pub fn overlap(self, from: f64, to: f64) -> f64 {
        (to.min(self.end) - from.max(self.start)).max(0.0)
    }
}
