//! Keeps a worker that has just joined from being swamped while it is cold and looks idle.

use std::time::Duration;

use super::Candidate;

#[derive(Debug, Clone, Copy)]
pub(super) struct SlowStart {
    pub since: Duration,
    pub over: Duration,
}

/// How far through its slow start a candidate is, unless it is all the way.
fn progress(candidate: &Candidate<'_>, now: Duration) -> Option<f64> {
    let SlowStart { since, over } = candidate.worker.slow_start?;
    let elapsed = now.saturating_sub(since);
    (elapsed < over).then(|| elapsed.div_duration_f64(over))
}

/// Leaves out each worker in slow start that has its share of the others' mean load already. It may
/// always have one request, and keeps the sessions that it has.
pub(super) fn drop_those_at_their_share(candidates: &mut Vec<Candidate<'_>>, now: Duration) {
    let settled = candidates.iter().filter(|candidate| progress(candidate, now).is_none());
    let (count, requests) = settled.fold((0.0, 0.0), |(count, requests), candidate| {
        (count + 1.0, requests + f64::from(candidate.worker.requests()))
    });
    if count > 0.0 {
        candidates.retain(|candidate| {
            let has_room =
                |share| f64::from(candidate.worker.requests()) <= share * requests / count;
            candidate.is_home || progress(candidate, now).is_none_or(has_room)
        });
    }
}
