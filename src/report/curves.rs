//! What figures draw of a run, thinned so that its records can be let go.

use super::workers::{WorkerRecords, by_worker};
use crate::run::{Record, Run, Window};
use crate::summary::Samples;

const TIME_BINS: usize = 48;
/// Larger fleets are drawn as this many groups of neighbours.
const MAX_ROWS: usize = 32;

/// A row per worker, and a column per stretch of time.
pub(super) type Grid = Vec<Vec<Option<f64>>>;

#[derive(Debug, Clone, Default)]
pub(super) struct Curves {
    pub ttft_ms: Vec<(f64, f64)>,
    pub e2e_ms: Vec<(f64, f64)>,
    pub floor_ttft_ms: Vec<(f64, f64)>,
    pub floor_e2e_ms: Vec<(f64, f64)>,
    pub requests_in_flight: Grid,
    /// In percent: of the GPUs if they were read, otherwise of time with a request.
    pub utilization: Grid,
    /// When the grids begin, in seconds into the run.
    pub start_s: f64,
    /// Only a run with a scenario has one.
    pub course: Option<Course>,
}

/// How a run went over time. Each point's x is in seconds into the run.
#[derive(Debug, Clone)]
pub(super) struct Course {
    /// Means over the requests that were due in each bin, and that succeeded.
    pub ttft_s: Vec<(f64, f64)>,
    pub e2e_s: Vec<(f64, f64)>,
    /// Counts of the requests that had ended by each bin's end.
    pub failed: Vec<(f64, f64)>,
    pub retried: Vec<(f64, f64)>,
    pub end_s: f64,
}

impl Course {
    fn of(records: &[Record], window: Window) -> Self {
        let time_at = |bins: f64| window.start + window.seconds() * bins / TIME_BINS as f64;
        let means = |latency_ms: fn(&Record) -> Option<f64>| {
            let mut bins = vec![Vec::new(); TIME_BINS];
            for record in records.iter().filter(|record| record.is_ok()) {
                bins[bin_of(record.due_s, window)].extend(latency_ms(record));
            }
            let point = |(bin, latencies): (usize, Vec<f64>)| {
                Some((time_at(bin as f64 + 0.5), Samples::from_iter(latencies).mean()? / 1000.0))
            };
            bins.into_iter().enumerate().filter_map(point).collect()
        };
        let so_far = |counts: fn(&Record) -> bool| {
            let counted = records.iter().filter(|record| counts(record));
            let bins = Vec::from_iter(counted.map(|record| bin_of(record.end_s, window)));
            let before = |edge: usize| bins.iter().filter(|&&bin| bin < edge).count() as f64;
            (0..=TIME_BINS).map(|edge| (time_at(edge as f64), before(edge))).collect()
        };
        Self {
            ttft_s: means(Record::ttft_ms),
            e2e_s: means(|record| Some(record.e2e_ms())),
            failed: so_far(|record| !record.is_ok()),
            retried: so_far(|record| record.attempts > 1),
            end_s: window.end,
        }
    }
}

/// Each percentile's value, with the percent.
pub(super) fn cumulative(samples: &Samples) -> Vec<(f64, f64)> {
    (0..=100).filter_map(|percent| Some((samples.percentile(percent)?, percent as f64))).collect()
}

impl Curves {
    pub fn of(run: &Run, gpu_captured: bool) -> Self {
        let Some(window) = Window::of(&run.records).filter(|window| window.seconds() > 0.0) else {
            return Self::default();
        };
        let measured = run.after_warmup();
        let curve = |latency: fn(&Record) -> Option<f64>| {
            cumulative(&measured.iter().filter(|r| r.is_ok()).filter_map(latency).collect())
        };
        let shares: Vec<_> = by_worker(run, Some(window)).into_values().collect();
        let placed = shares.iter().any(|share| !share.records.is_empty());
        let grid = |known: bool, row: &dyn Fn(&WorkerRecords<'_>) -> Vec<Option<f64>>| match known {
            true => grouped(&shares.iter().map(row).collect::<Vec<_>>()),
            false => Grid::new(),
        };
        Self {
            ttft_ms: curve(Record::ttft_ms),
            e2e_ms: curve(|record| Some(record.e2e_ms())),
            floor_ttft_ms: curve(|record| record.floor_ttft_ms),
            floor_e2e_ms: curve(|record| record.floor_e2e_ms),
            start_s: window.start,
            course: run.info.settings.scenario.as_ref().map(|_| Course::of(&run.records, window)),
            requests_in_flight: grid(placed, &|share| coverage(share.stays(), window, 1.0)),
            utilization: match gpu_captured {
                true => grid(true, &|share| gpu_row(share, window)),
                false => grid(placed, &|s| coverage(s.busy_periods().into_iter(), window, 100.0)),
            },
        }
    }
}

fn in_bins(time: f64, window: Window) -> f64 {
    (time - window.start) / window.seconds() * TIME_BINS as f64
}

fn bin_of(time: f64, window: Window) -> usize {
    (in_bins(time, window) as usize).min(TIME_BINS - 1)
}

/// The mean number of spans that cover each bin, times `scale`.
fn coverage(
    spans: impl Iterator<Item = (f64, f64)>,
    window: Window,
    scale: f64,
) -> Vec<Option<f64>> {
    let mut bins = [0.0; TIME_BINS];
    for (from, to) in spans.map(|(from, to)| (in_bins(from, window), in_bins(to, window))) {
        for (bin, sum) in bins.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize) {
            *sum += to.min(bin as f64 + 1.0) - from.max(bin as f64);
        }
    }
    bins.map(|sum| Some(sum * scale)).into()
}

fn gpu_row(share: &WorkerRecords<'_>, window: Window) -> Vec<Option<f64>> {
    let mut bins = vec![Vec::new(); TIME_BINS];
    for sample in &share.gpu {
        bins[bin_of(sample.time_s, window)].extend(sample.utilization_percent);
    }
    bins.into_iter().map(|readings| Samples::from_iter(readings).mean()).collect()
}

fn grouped(rows: &[Vec<Option<f64>>]) -> Grid {
    let mean = |group: &[Vec<Option<f64>>], bin: usize| {
        group.iter().filter_map(|row| row[bin]).collect::<Samples>().mean()
    };
    let groups = rows.chunks(rows.len().div_ceil(MAX_ROWS).max(1));
    groups.map(|group| (0..TIME_BINS).map(|bin| mean(group, bin)).collect()).collect()
}
