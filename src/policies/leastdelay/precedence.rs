//! What priorities and tenants change. Among requests of one class, nothing.

use std::cmp::Ordering;

use super::Decision;
use crate::routing::{Candidate, Class, HoldReason, Scene};

/// Delay to a request that goes before counts this many times, and to one that goes after this part.
const URGENCY_WEIGHT: f64 = 4.0;
/// For each 1% by which a tenant has had more service than those that wait, it waits this many
/// percent longer. So one that has had a third less doesn't wait.
const FAIRNESS: f64 = 3.0;

fn weight(own_order: Ordering) -> f64 {
    match own_order {
        Ordering::Greater => URGENCY_WEIGHT,
        Ordering::Equal => 1.0,
        Ordering::Less => URGENCY_WEIGHT.recip(),
    }
}

/// What the limit on a request's wait is multiplied by.
pub(super) fn share_of_limit(scene: &Scene<'_>) -> f64 {
    (1.0 + FAIRNESS * (scene.relative_service() - 1.0)).clamp(0.0, 1e6)
}

impl Decision<'_> {
    /// What delaying a request of a class costs, beside delaying this one.
    pub(super) fn weight_of(&self, class: Class) -> f64 {
        weight(self.scene.precedence(class))
    }

    /// How much an idle session's claim to its room counts against this request.
    pub(super) fn claim_of(&self, owner: Class) -> f64 {
        Some(self.scene.precedence(owner)).filter(|order| order.is_ge()).map_or(0.0, weight)
    }

    /// The requests in flight on a worker, each by the weight of its priority.
    pub(super) fn weighted_requests(&self, candidate: &Candidate<'_>) -> f64 {
        let worker = candidate.worker;
        let own = self.scene.class().priority;
        if own == 0 && !worker.has_priorities() {
            return worker.requests().into();
        }
        let extra = |(priority, requests): (i32, u32)| {
            (weight(own.cmp(&priority)) - 1.0) * f64::from(requests)
        };
        f64::from(worker.requests()) + worker.priorities().map(extra).sum::<f64>()
    }

    /// Whether most of the requests in flight on a worker are less urgent than this one.
    pub(super) fn outranks_most(&self, candidate: &Candidate<'_>) -> bool {
        let worker = candidate.worker;
        let own = self.scene.class().priority;
        let less_urgent = worker.priorities().filter(|&(priority, _)| priority > own);
        2 * less_urgent.map(|(_, requests)| requests).sum::<u32>() > worker.booked_requests()
    }

    /// Whether the request must leave what room there is to one that goes before it. A session that
    /// is mostly cached has its room already.
    pub(super) fn gives_way(&self, candidate: &Candidate<'_>) -> bool {
        candidate.hit < candidate.uncached && self.scene.is_outranked(HoldReason::Room, candidate)
    }
}
