//! A run's figures for whole sessions: how many ran at once, what they needed and how often they moved.

use foldhash::{HashMap, HashSet};
use serde::Serialize;

use crate::formats::summary::{Samples, ratio};
use crate::run::{Record, Run, RunInfo, SessionSpan, Status, Window, WorkingSet};

/// A closed loop, from when it was full and warm until its last session started.
#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct Concurrency {
    pub asked: usize,
    /// The mean number of sessions between their first sending and their last end.
    pub reached: Option<f64>,
    pub span_s: f64,
    pub decode_tps: Option<f64>,
}

impl Concurrency {
    pub(super) fn of(Run { info, records, .. }: &Run, window: Window) -> Option<Self> {
        let asked = info.trace.concurrent_sessions?;
        // Sorted, so that the sum doesn't depend on the order of a hash table.
        let durations: Samples =
            SessionSpan::all_of(records).map(|s| window.overlap(s.sent_s, s.end_s)).collect();
        let reached = match info.status {
            Status::Complete => window.rate(durations.values().iter().sum()),
            Status::Partial => None,
        };
        let succeeded = records.iter().filter(|record| record.is_ok());
        let tokens: Option<f64> = succeeded.map(|record| generated_in(window, record)).sum();
        let decode_tps = tokens.and_then(|tokens| window.rate(tokens));
        Some(Self { asked, reached, span_s: window.seconds(), decode_tps })
    }
}

/// A reply's tokens are taken to have come evenly.
fn generated_in(window: Window, record: &Record) -> Option<f64> {
    let first = record.first_token_s?;
    let last = record.last_token_s?;
    let share = ratio(window.overlap(first, last), last - first);
    Some(f64::from(record.output_tokens?) * share.unwrap_or(window.contains(last).into()))
}

#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct WorkingSetReport {
    #[serde(flatten)]
    pub needed: WorkingSet,
    pub pool_tokens: Option<u64>,
    pub mean_over_pools: Option<f64>,
    pub peak_over_pools: Option<f64>,
}

impl WorkingSetReport {
    pub(super) fn of(info: &RunInfo) -> Option<Self> {
        let needed = info.working_set?;
        let pool_tokens = info.pool_tokens;
        let over_pools = |tokens: f64| ratio(tokens, pool_tokens? as f64);
        Some(Self {
            needed,
            pool_tokens,
            mean_over_pools: over_pools(needed.mean_tokens),
            peak_over_pools: over_pools(needed.peak_tokens as f64),
        })
    }
}

/// Later turns that went to another worker than the turn before, and the sessions that had one.
#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct Moves {
    pub turns: usize,
    /// Of the later turns, and of the sessions that have one.
    pub turn_share: f64,
    pub sessions: usize,
    pub session_share: f64,
}

impl Moves {
    /// The records are in order of index. `None` if no turn and the one before both name a worker.
    pub(super) fn of(records: &[Record]) -> Option<Self> {
        let by_index = |index: usize| {
            let place = records.binary_search_by_key(&index, |record| record.index).ok()?;
            Some(&records[place])
        };
        // Records of an earlier release name no parent.
        let has_parents = records.iter().any(|record| record.parent.is_some());
        let mut latest = HashMap::<usize, &Record>::default();
        let mut later_turns = 0_usize;
        let mut turns = 0;
        let mut returned = HashSet::default();
        let mut moved = HashSet::default();
        for record in records {
            let before = if has_parents {
                record.parent.and_then(by_index)
            } else {
                latest.insert(record.session, record).filter(|r| r.turn < record.turn)
            };
            let Some((from, to)) = before.and_then(|before| before.worker).zip(record.worker)
            else {
                continue;
            };
            later_turns += 1;
            returned.insert(record.session);
            if from != to {
                turns += 1;
                moved.insert(record.session);
            }
        }
        Some(Self {
            turns,
            turn_share: ratio(turns as f64, later_turns as f64)?,
            sessions: moved.len(),
            session_share: ratio(moved.len() as f64, returned.len() as f64)?,
        })
    }
}
