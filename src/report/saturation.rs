//! Whether a run mostly measured queues.

use crate::formats::summary::ratio;
use crate::run::Record;

/// TTFT this many times what it would be without queues, for a quarter of a run, is saturation.
const SATURATED_SLOWDOWN: f64 = 4.0;
const SATURATED_TTFT_MS: f64 = 1000.0;

/// With no floor, the run's opening quarter stands in for the time without queues.
pub(super) fn looks_saturated(records: &[Record]) -> bool {
    let mut by_due: Vec<&Record> = records.iter().filter(|record| record.is_ok()).collect();
    by_due.sort_unstable_by(|a, b| a.due_s.total_cmp(&b.due_s));
    let mean = |quarter: &[&Record], latency: fn(&Record) -> Option<f64>| {
        ratio(quarter.iter().map(|r| latency(r)).sum::<Option<f64>>()?, quarter.len() as f64)
    };
    let quarters = || by_due.chunks_exact((by_due.len() / 4).max(1));
    let opening = quarters().next().and_then(|quarter| mean(quarter, Record::ttft_ms));
    quarters().any(|quarter| {
        let unqueued = mean(quarter, |record| record.floor_ttft_ms).or(opening);
        let threshold = unqueued.map(|ttft| (SATURATED_SLOWDOWN * ttft).max(SATURATED_TTFT_MS));
        mean(quarter, Record::ttft_ms).zip(threshold).is_some_and(|(ttft, most)| ttft > most)
    })
}
