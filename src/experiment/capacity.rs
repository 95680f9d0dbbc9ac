//! Searches, in simulation, for the most load and the fewest workers that meet an SLO.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::HashMap;
use rayon::prelude::*;
use tokio_util::sync::CancellationToken;

use super::{Arm, Experiment, Job};
use crate::report::{Bound, Capacity, CapacityRow};
use crate::run::{Attainment, Objective, Record, Slo, Window, Workload};
use crate::trace::DispatchMode;

/// Loads are tried on a ladder with this many rungs to a doubling, from 1/16 to 32.
const RUNGS: f64 = 8.0;
const LOWEST_RUNG: i64 = -32;
const HIGHEST_RUNG: i64 = 40;
/// The ladder ends sooner where the trace would grow past this.
const MOST_REQUESTS: f64 = 1e6;
pub(crate) const MOST_WORKERS: usize = 1024;
pub(crate) const SEARCH_REPEATS: u32 = 3;

/// One arm's runs on fleets of any size.
#[derive(Clone, Copy)]
struct Trial<'a> {
    experiment: &'a Experiment,
    arm: &'a Arm,
    mode: DispatchMode,
    slo: Slo,
    stop: &'a CancellationToken,
}

impl Trial<'_> {
    /// Judges some repeats together. `None` as soon as they have too many misses to pass.
    fn run(self, workload: &Workload, workers: usize, repeats: Range<u32>) -> Option<Attainment> {
        let Self { experiment, arm, mode, slo, stop } = self;
        let is_closed = workload.info.concurrent_sessions.is_some();
        let settings = &experiment.settings;
        let objective = Objective { slo, tenants: &settings.tenant_slos };
        let judged_from = settings.ramp_end(&workload.info).max(settings.warmup_end());
        let allowed = (1.0 - slo.target) * (workload.info.requests * repeats.end as usize) as f64;
        let mut tally = Attainment::default();
        let mut misses = 0.0;
        for repeat in repeats {
            // A closed loop is judged only until its last session starts.
            let mut sessions_seen = 0;
            let mut judged_until = 0.0_f64;
            let goes_on = |record: &Record| {
                if record.session >= sessions_seen {
                    (sessions_seen, judged_until) =
                        (record.session + 1, judged_until.max(record.due_s));
                }
                let is_judged =
                    record.due_s >= judged_from && (!is_closed || record.due_s <= judged_until);
                misses += f64::from(is_judged && !objective.is_met_by(record));
                misses <= allowed + 1.0 && arm.check().is_ok()
            };
            let job = Job { mode, arm, repeat, seed: experiment.seed };
            let records = experiment
                .simulation(&job, workload, workers, |policy| policy)?
                .run_while(stop, goes_on);
            if records.len() < workload.info.requests {
                return None;
            }
            let window = Window::judged(&records, &workload.info, settings);
            tally = tally.and(&Attainment::of(objective, &records, window, settings.speed));
        }
        Some(tally)
    }

    fn repeats(self) -> u32 {
        self.experiment.settings.repeats.min(SEARCH_REPEATS)
    }

    fn meets(self, workload: &Workload, workers: usize) -> bool {
        self.run(workload, workers, 0..self.repeats())
            .is_some_and(|tally| tally.holds(self.slo.target))
    }
}

/// Fewer workers are harder, so the search is over their negative.
fn fewest(start: usize, most: usize, passes: impl Fn(usize) -> bool) -> Option<usize> {
    let start = start.min(most) as i64;
    let most = most as i64;
    let found =
        last_passing(-start, -most, -1, |negative| passes(negative.unsigned_abs() as usize));
    found.map(|negative| negative.unsigned_abs() as usize)
}

/// The fewest workers, up to `most`, with which an arm meets the SLO in the experiment's first mode.
pub(crate) fn fewest_workers(
    experiment: &Experiment,
    arm: &Arm,
    slo: Slo,
    most: usize,
    stop: &CancellationToken,
) -> Option<usize> {
    fewest_for(Trial { experiment, arm, mode: experiment.settings.modes[0], slo, stop }, most)
}

/// The SLO must be met on the trace as written, and over the repeats together. The search starts
/// from the experiment's own number of workers.
fn fewest_for(trial: Trial<'_>, most: usize) -> Option<usize> {
    let (Experiment { workload, settings, .. }, slo) = (trial.experiment, trial.slo);
    let as_written = RefCell::new(HashMap::default());
    let first_repeat = |workers: usize| {
        let run = || trial.run(workload, workers, 0..1).filter(|tally| tally.holds(slo.target));
        as_written.borrow_mut().entry(workers).or_insert_with(run).clone()
    };
    let all_repeats = |workers: usize| {
        let first = first_repeat(workers)?;
        let rest = trial.run(workload, workers, 1..trial.repeats())?;
        Some(first.and(&rest))
    };
    // Only the last steps of the search pay for the other repeats.
    let passes = |workers| workers > settings.prefill_workers && first_repeat(workers).is_some();
    let least = fewest(settings.workers, most, passes)?;
    fewest(least, most, |workers| {
        workers >= least && all_repeats(workers).is_some_and(|tally| tally.holds(slo.target))
    })
}

/// `at_load` gives the trace at a multiple of its load, and the search ends where it can't.
/// `None` if stopped.
pub(crate) fn search_capacity(
    experiment: &Experiment,
    slo: Slo,
    at_load: &(dyn Fn(f64) -> Option<Workload> + Sync),
    stop: &CancellationToken,
) -> Option<Capacity> {
    let Experiment { workload, settings, .. } = experiment;
    let searches = settings.modes.len() * experiment.arms.len();
    let done = AtomicUsize::new(0);
    let search = |(mode, arm): (DispatchMode, &Arm)| {
        let trial = Trial { experiment, arm, mode, slo, stop };
        let load = |rung: i64| ((rung as f64 / RUNGS).exp2() * 100.0).round() / 100.0;
        let room = (MOST_REQUESTS / workload.info.requests as f64).log2() * RUNGS;
        let top = Cell::new((room as i64).clamp(0, HIGHEST_RUNG));
        let rung = last_passing(0, LOWEST_RUNG, top.get(), |rung| {
            let scaled = at_load(load(rung));
            if scaled.is_none() && rung > 0 {
                top.set(rung - 1);
            }
            scaled.is_some_and(|scaled| trial.meets(&scaled, settings.workers))
        });
        let top = top.get();
        let fewest = fewest_for(trial, settings.workers.max(MOST_WORKERS));
        if !stop.is_cancelled() {
            let done = done.fetch_add(1, Ordering::Relaxed) + 1;
            tracing::info!("searched {} under {mode} ({done} of {searches})", arm.name());
        }
        CapacityRow {
            mode,
            policy: arm.name().to_owned(),
            highest_load: rung.map(|rung| Bound { value: load(rung), end_of_range: rung == top }),
            fewest_workers: fewest
                .map(|workers| Bound { value: workers as f64, end_of_range: false }),
        }
    };
    let pairs =
        settings.modes.iter().flat_map(|&mode| experiment.arms.iter().map(move |arm| (mode, arm)));
    let rows = pairs.collect::<Vec<_>>().into_par_iter().map(search).collect();
    let objective = Objective { slo, tenants: &settings.tenant_slos };
    (!stop.is_cancelled()).then(|| Capacity::new(objective, settings.estimate_error(), rows))
}

/// The greatest number in the range that passes, taking those below it to pass too.
/// It strides out from `start`, since the far ends are the dearest to try.
fn last_passing(start: i64, least: i64, most: i64, passes: impl Fn(i64) -> bool) -> Option<i64> {
    let mut passing = least - 1;
    let mut failing = most + 1;
    let mut next = start;
    let mut stride = 2;
    while failing - passing > 1 {
        if passes(next) {
            passing = next;
        } else {
            failing = next;
        }
        next = match (passing >= least, failing <= most) {
            (true, true) => passing.midpoint(failing),
            (true, false) => (passing + stride).min(most),
            (false, _) => (failing - stride).max(least),
        };
        stride *= 2;
    }
    (passing >= least).then_some(passing)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_any_boundary_from_any_start() {
        for (start, boundary) in (-9..=9).flat_map(|start| (-12..=12).map(move |b| (start, b))) {
            let expected = (boundary >= -9).then_some(boundary.min(9));
            assert_eq!(last_passing(start, -9, 9, |n| n <= boundary), expected);
        }
    }
}
