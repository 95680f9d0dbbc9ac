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
        let curve = |latency: fn(&Record) -> Option<f64>| {
            cumulative(&run.records.iter().filter(|r| r.is_ok()).filter_map(latency).collect())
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
        bins[(in_bins(sample.time_s, window) as usize).min(TIME_BINS - 1)]
            .extend(sample.utilization_percent);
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
