//! What figures draw of a run, thinned so that its records can be let go.

use super::workers::{WorkerRecords, by_worker};
use crate::formats::summary::{Samples, ratio};
use crate::run::{Record, Run, Window};

const TIME_BINS: usize = 48;
/// Grids are kept finer than they are drawn, since only their start may be.
const GRID_BINS: usize = 20 * TIME_BINS;
/// A few long sessions can go on for far longer than all the rest.
const BUSY_PERCENTILE: usize = 95;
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
    /// How long from then until only stragglers are left, and any scenario is over.
    pub busy_s: f64,
    /// Only a run with a scenario or an autoscaler has one.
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
    /// Empty unless the fleet is autoscaled.
    pub workers: Vec<(f64, f64)>,
    /// Of the whole run, which may outlast the curves.
    pub end_s: f64,
}

impl Course {
    fn of(run: &Run, whole: Window) -> Self {
        let records = &run.records;
        let sizes = &run.info.fleet_sizes;
        // Stragglers are left off, unless something befell them.
        let troubled = records.iter().filter(|record| !record.is_ok() || record.attempts > 1);
        let end = troubled.map(|record| record.end_s).fold(busy_until(run), f64::max);
        let window = Window { end: end.min(whole.end), ..whole };
        let time_at = |bins: f64| window.start + window.seconds() * bins / TIME_BINS as f64;
        let means = |latency_ms: fn(&Record) -> Option<f64>| {
            let mut bins = vec![Vec::new(); TIME_BINS];
            for record in records.iter().filter(|one| one.is_ok() && window.contains(one.due_s)) {
                bins[bin_of(record.due_s, window, TIME_BINS)].extend(latency_ms(record));
            }
            let point = |(bin, latencies): (usize, Vec<f64>)| {
                Some((time_at(bin as f64 + 0.5), Samples::from_iter(latencies).mean()? / 1000.0))
            };
            bins.into_iter().enumerate().filter_map(point).collect()
        };
        let so_far = |counts: fn(&Record) -> bool| {
            let counted = records.iter().filter(|record| counts(record));
            let bins =
                Vec::from_iter(counted.map(|record| bin_of(record.end_s, window, TIME_BINS)));
            let before = |edge: usize| bins.iter().filter(|&&bin| bin < edge).count() as f64;
            (0..=TIME_BINS).map(|edge| (time_at(edge as f64), before(edge))).collect()
        };
        let size_at = |edge: usize| {
            let time = time_at(edge as f64);
            let &(_, size) = sizes[..sizes.partition_point(|&(at, _)| at <= time)].last()?;
            Some((time, size as f64))
        };
        Self {
            workers: (0..=TIME_BINS).filter_map(size_at).collect(),
            ttft_s: means(Record::ttft_ms),
            e2e_s: means(|record| Some(record.e2e_ms())),
            failed: so_far(|record| !record.is_ok()),
            retried: so_far(|record| record.attempts > 1),
            end_s: whole.end,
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
        let grid = |known: bool, row: &dyn Fn(&WorkerRecords<'_>) -> Vec<Option<f64>>| {
            if known { grouped(&shares.iter().map(row).collect::<Vec<_>>()) } else { Grid::new() }
        };
        Self {
            ttft_ms: curve(Record::ttft_ms),
            e2e_ms: curve(|record| Some(record.e2e_ms())),
            floor_ttft_ms: curve(|record| record.floor_ttft_ms),
            floor_e2e_ms: curve(|record| record.floor_e2e_ms),
            start_s: window.start,
            busy_s: busy_until(run).min(window.end) - window.start,
            course: (run.info.settings.scenario.is_some() || run.info.settings.autoscale.is_some())
                .then(|| Course::of(run, window)),
            requests_in_flight: grid(placed, &|share| coverage(share.stays(), window, 1.0)),
            utilization: if gpu_captured {
                grid(true, &|share| gpu_row(share, window))
            } else {
                grid(placed, &|s| coverage(s.busy_periods().into_iter(), window, 100.0))
            },
        }
    }
}

fn busy_until(Run { info, records, .. }: &Run) -> f64 {
    let ends: Samples = records.iter().map(|record| record.end_s).collect();
    let events = info.settings.scenario.iter().flat_map(|scenario| &scenario.events);
    // What follows an event is the point of marking it.
    let aftermaths = events.map(|event| 1.25 * event.at_secs);
    aftermaths.chain(ends.percentile(BUSY_PERCENTILE)).fold(0.0, f64::max)
}

/// The start of a grid that covers `whole_s`, in as many columns as are drawn, and the seconds
/// that it covers.
pub(super) fn first_seconds(grid: &Grid, whole_s: f64, wanted_s: f64) -> (Grid, f64) {
    let bins = ((wanted_s / whole_s * GRID_BINS as f64) as usize).clamp(1, GRID_BINS);
    let columns = bins.min(TIME_BINS);
    let merged = |row: &Vec<Option<f64>>| {
        let part = |column: usize| &row[column * bins / columns..(column + 1) * bins / columns];
        let mean = |column| part(column).iter().flatten().copied().collect::<Samples>().mean();
        (0..columns).map(mean).collect()
    };
    (grid.iter().map(merged).collect(), whole_s * bins as f64 / GRID_BINS as f64)
}

fn share_of(time: f64, window: Window) -> f64 {
    (time - window.start) / window.seconds()
}

fn bin_of(time: f64, window: Window, bins: usize) -> usize {
    ((share_of(time, window) * bins as f64) as usize).min(bins - 1)
}

/// The mean number of spans that cover each bin, times `scale`.
fn coverage(
    spans: impl Iterator<Item = (f64, f64)>,
    window: Window,
    scale: f64,
) -> Vec<Option<f64>> {
    let in_bins = |time| share_of(time, window) * GRID_BINS as f64;
    let mut bins = [0.0; GRID_BINS];
    for (from, to) in spans.map(|(from, to)| (in_bins(from), in_bins(to))) {
        for (bin, sum) in bins.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize) {
            *sum += to.min(bin as f64 + 1.0) - from.max(bin as f64);
        }
    }
    bins.map(|sum| Some(sum * scale)).into()
}

fn gpu_row(share: &WorkerRecords<'_>, window: Window) -> Vec<Option<f64>> {
    let mut bins = vec![Vec::new(); GRID_BINS];
    for sample in &share.gpu {
        bins[bin_of(sample.time_s, window, GRID_BINS)].extend(sample.utilization_percent);
    }
    bins.into_iter().map(|readings| Samples::from_iter(readings).mean()).collect()
}

fn grouped(rows: &[Vec<Option<f64>>]) -> Grid {
    let mean = |group: &[Vec<Option<f64>>], bin: usize| {
        let values = || group.iter().filter_map(|row| row[bin]);
        ratio(values().sum(), values().count() as f64)
    };
    let groups = rows.chunks(rows.len().div_ceil(MAX_ROWS).max(1));
    groups.map(|group| (0..GRID_BINS).map(|bin| mean(group, bin)).collect()).collect()
}
