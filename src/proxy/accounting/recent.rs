//! What the status page needs of requests: those that wait now, and those that have lately ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use strum::VariantArray;

use super::key::RecordKey;
use super::summary::Summary;
use crate::proxy::request::{
    Milestone, Observer, Prefill, RequestOutcome, RequestRecord, shortened,
};
use crate::routing::RequestId;

/// A request that is queued or held.
#[derive(Debug, Clone)]
pub(crate) struct Waiter {
    pub request: RequestId,
    pub id: String,
    pub model: Option<String>,
    pub tokens: u32,
    pub arrived: Duration,
}

#[derive(Debug)]
pub(crate) struct SlowRequest {
    pub e2e: Duration,
    /// Its line of the access log.
    pub summary: Box<RawValue>,
}

/// One way for a request to end badly. There are few, since no client chooses these words.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct Problem {
    outcome: &'static str,
    status: Option<u16>,
    /// A refusal's, or how far an abandoned request had got.
    cause: Option<&'static str>,
}

#[derive(Default)]
pub(crate) struct Recent {
    problems: Mutex<BTreeMap<Problem, u64>>,
    waiting: DashMap<RequestId, Waiter, foldhash::fast::RandomState>,
    outcomes: [AtomicU64; RequestOutcome::VARIANTS.len()],
    /// The tokens and the microseconds of each part of prefills.
    prefill: [[AtomicU64; 2]; Prefill::PARTS],
    /// Since they were last taken, the slowest first.
    slowest: Mutex<Vec<SlowRequest>>,
    /// What it takes to get into that list, so that most requests need no lock to find out.
    least_slow_micros: AtomicU64,
    key: Arc<RecordKey>,
}

impl Recent {
    /// The length of each list.
    pub const LISTED: usize = 10;

    pub(super) fn new(key: Arc<RecordKey>) -> Self {
        Self { key, ..Self::default() }
    }

    /// The longest first.
    pub fn longest_waiting(&self) -> Vec<Waiter> {
        let mut all: Vec<_> = self.waiting.iter().map(|one| (one.arrived, one.request)).collect();
        all.sort_unstable();
        let waiters =
            all.iter().filter_map(|(_, request)| Some(self.waiting.get(request)?.clone()));
        waiters.take(Self::LISTED).collect()
    }

    /// The requests that have ever ended so.
    pub fn count(&self, outcome: RequestOutcome) -> u64 {
        self.outcomes[outcome as usize].load(Relaxed)
    }

    pub fn problems(&self) -> BTreeMap<Problem, u64> {
        self.problems.lock().clone()
    }

    pub fn prefill(&self) -> [[u64; 2]; Prefill::PARTS] {
        self.prefill.each_ref().map(|totals| totals.each_ref().map(|total| total.load(Relaxed)))
    }

    /// The slowest to have ended since the last call.
    pub fn take_slowest(&self) -> Vec<SlowRequest> {
        let mut slowest = self.slowest.lock();
        self.least_slow_micros.store(0, Relaxed);
        std::mem::take(&mut slowest)
    }

    fn note_if_slow(&self, record: &RequestRecord) {
        let e2e = record.ended.map(|(at, _)| at.saturating_sub(record.arrived)).unwrap_or_default();
        if e2e.as_micros() as u64 >= self.least_slow_micros.load(Relaxed)
            && let Ok(summary) = to_raw_value(&Summary::of(record, &self.key))
        {
            let mut slowest = self.slowest.lock();
            let rank = slowest.partition_point(|other| other.e2e >= e2e);
            slowest.insert(rank, SlowRequest { e2e, summary });
            slowest.truncate(Self::LISTED);
            if let Some(last) = slowest.get(Self::LISTED - 1) {
                self.least_slow_micros.store(last.e2e.as_micros() as u64 + 1, Relaxed);
            }
        }
    }
}

impl Observer for Recent {
    fn observe(&self, milestone: Milestone<'_>, record: &RequestRecord) {
        match milestone {
            Milestone::WaitBegan(request) => {
                let waiter = Waiter {
                    request,
                    id: record.id.clone(),
                    model: record.model.as_deref().map(|model| shortened(model).to_owned()),
                    tokens: record.estimated_tokens.unwrap_or(0),
                    arrived: record.arrived,
                };
                self.waiting.insert(request, waiter);
            }
            Milestone::WaitEnded(request, _) => drop(self.waiting.remove(&request)),
            Milestone::Ended(outcome) => {
                self.outcomes[outcome as usize].fetch_add(1, Relaxed);
                if outcome != RequestOutcome::Ok {
                    let status = record.status;
                    let cause = record.cause();
                    let problem = Problem { outcome: outcome.into(), status, cause };
                    *self.problems.lock().entry(problem).or_default() += 1;
                }
                for (part, computed) in record.prefill.iter().flat_map(Prefill::parts) {
                    let [tokens, micros] = &self.prefill[part];
                    tokens.fetch_add(computed.tokens.into(), Relaxed);
                    micros.fetch_add(computed.time.as_micros() as u64, Relaxed);
                }
                self.note_if_slow(record);
            }
            _ => {}
        }
    }
}
