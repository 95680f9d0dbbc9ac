//! Searches, in simulation, for the most load and the fewest workers that meet an SLO.

use rayon::prelude::*;
use tokio_util::sync::CancellationToken;

use super::{Arm, Experiment, Job};
use crate::report::{Bound, Capacity, CapacityRow, SloReport};
use crate::run::{Slo, Window, Workload};
use crate::trace::DispatchMode;

/// Loads are tried on a ladder with this many rungs to a doubling, from 1/16 to 32.
const RUNGS: f64 = 8.0;
const LOWEST_RUNG: i64 = -32;
const HIGHEST_RUNG: i64 = 40;
/// The ladder ends sooner where the trace would grow past this.
const MOST_REQUESTS: f64 = 1e6;
const MOST_WORKERS: usize = 1024;
const REPEATS: u32 = 3;

/// `at_load` gives the trace at a multiple of its load. `None` if stopped.
pub(crate) fn search_capacity(
    experiment: &Experiment,
    slo: Slo,
    at_load: &(dyn Fn(f64) -> Option<Workload> + Sync),
    stop: &CancellationToken,
) -> Option<Capacity> {
    let Experiment { workload, settings, seed, .. } = experiment;
    let search = |(mode, arm): (DispatchMode, &Arm)| {
        let meets = |workload: &Workload, workers: usize| {
            let jobs = (0..settings.repeats.min(REPEATS)).map(|repeat| Job {
                mode,
                arm,
                repeat,
                seed: *seed,
            });
            let (mut passed, mut judged) = (0, 0);
            for job in jobs {
                let records = experiment.simulate(&job, workload, workers, stop);
                let window = Window::at_full_load(&records, workload.info.concurrent_sessions);
                let report = SloReport::of(slo, &records, window);
                (passed, judged) = (passed + report.passed, judged + report.judged);
            }
            passed as f64 / judged as f64 >= slo.target
        };
        let load = |rung: i64| ((rung as f64 / RUNGS).exp2() * 100.0).round() / 100.0;
        let room = (MOST_REQUESTS / workload.info.requests as f64).log2() * RUNGS;
        let top = (room as i64).clamp(0, HIGHEST_RUNG);
        let rung = last_passing(0, LOWEST_RUNG, top, |rung| {
            at_load(load(rung)).is_some_and(|scaled| meets(&scaled, settings.workers))
        });
        // Fewer workers are harder, so the search is over their negative.
        let most = settings.workers.max(MOST_WORKERS) as i64;
        let fewest = last_passing(-(settings.workers as i64), -most, -1, |negative| {
            meets(workload, negative.unsigned_abs() as usize)
        });
        CapacityRow {
            mode,
            policy: arm.name().to_owned(),
            highest_load: rung.map(|rung| Bound { value: load(rung), end_of_range: rung == top }),
            fewest_workers: fewest
                .map(|negative| Bound { value: -negative as f64, end_of_range: false }),
        }
    };
    let pairs =
        settings.modes.iter().flat_map(|&mode| experiment.arms.iter().map(move |arm| (mode, arm)));
    let rows = pairs.collect::<Vec<_>>().into_par_iter().map(search).collect();
    (!stop.is_cancelled()).then(|| Capacity::new(slo, rows))
}

/// The greatest number in the range that passes, taking those below it to pass too.
/// It strides out from `start`, since the far ends are the dearest to try.
fn last_passing(start: i64, least: i64, most: i64, passes: impl Fn(i64) -> bool) -> Option<i64> {
    let (mut passing, mut failing) = (least - 1, most + 1);
    let (mut next, mut stride) = (start, 2);
    while failing - passing > 1 {
        *if passes(next) { &mut passing } else { &mut failing } = next;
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
