//! The workers that serve one model, and what is learned of them together.

use std::time::Duration;

use indexmap::IndexSet;
use slab::Slab;

use super::Worker;
use super::costs::{ByPhase, CostFilter};
use super::retention::Retention;

/// Passing what was learned on to a pool's workers takes a visit to each, so a large fleet does it
/// once in as many replies as it has workers over this.
const WORKERS_VISITED_PER_REPLY: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Pool {
    pub costs: CostFilter,
    pub retention: Retention,
    /// Slots in the fleet's list.
    pub members: IndexSet<usize, foldhash::fast::RandomState>,
    replies_unshared: usize,
}

impl Pool {
    /// Notes that a reply was learned from, and now and then brings every member's costs up to date.
    pub fn note_reply(&mut self, now: Duration, workers: &mut Slab<Worker>) {
        self.replies_unshared += 1;
        if self.replies_unshared * WORKERS_VISITED_PER_REPLY < self.members.len() {
            return;
        }
        self.replies_unshared = 0;
        let median = self.median_slowdown(workers);
        self.costs.recentre(median);
        for &slot in &self.members {
            workers[slot].slowdown.recentre(median);
            workers[slot].take_costs(now, self.costs.model());
        }
    }

    /// Of an even number it is the quicker of the middle two, since workers go wrong by slowing.
    fn median_slowdown(&self, workers: &Slab<Worker>) -> ByPhase<f64> {
        std::array::from_fn(|phase| {
            let measured = self.members.iter().map(|&slot| &workers[slot].slowdown);
            let mut all: smallvec::SmallVec<[f64; 16]> = measured
                .filter(|slowdown| slowdown.is_measured())
                .map(|slowdown| slowdown.estimate()[phase])
                .collect();
            match all.len().checked_sub(1) {
                Some(last) => *all.select_nth_unstable_by(last / 2, f64::total_cmp).1,
                None => 0.0,
            }
        })
    }
}
