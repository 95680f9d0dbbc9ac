//! What priorities and tenants change. Among requests of one class, nothing.

use std::cmp::Ordering;

use crate::routing::{Candidate, Class, HoldReason, Scene};

/// Delay to a more urgent request counts this many times, and to a less urgent one this part.
const URGENCY_WEIGHT: f64 = 4.0;
/// After this share of the longest hold, a request no longer gives way to others that wait.
const GIVES_WAY_UNTIL: f64 = 0.8;

/// What delaying a request of this priority costs, beside delaying the scene's own.
pub(super) fn weight(scene: &Scene<'_>, priority: i32) -> f64 {
    match priority.cmp(&scene.class.priority) {
        Ordering::Less => URGENCY_WEIGHT,
        Ordering::Equal => 1.0,
        Ordering::Greater => URGENCY_WEIGHT.recip(),
    }
}

/// The requests in flight on a worker, each by its weight.
pub(super) fn weighted_requests(scene: &Scene<'_>, candidate: &Candidate<'_>) -> f64 {
    let worker = candidate.worker;
    if scene.class.priority == 0 && !worker.has_priorities() {
        return worker.requests().into();
    }
    let extra =
        |(priority, requests): (i32, u32)| (weight(scene, priority) - 1.0) * f64::from(requests);
    f64::from(worker.requests()) + worker.priorities().map(extra).sum::<f64>()
}

/// Whether most of the requests in flight on a worker are less urgent than the scene's.
pub(super) fn outranks_most(scene: &Scene<'_>, candidate: &Candidate<'_>) -> bool {
    let less_urgent =
        candidate.worker.priorities().filter(|&(priority, _)| priority > scene.class.priority);
    2 * less_urgent.map(|(_, requests)| requests).sum::<u32>() > candidate.worker.booked_requests()
}

/// How much an idle session's claim to its room counts against the scene's request.
pub(super) fn claim_weight(scene: &Scene<'_>, owner: Class) -> f64 {
    match scene.precedence(owner) {
        Ordering::Less => 0.0,
        _ => weight(scene, owner.priority),
    }
}

/// Whether the request must leave what room there is to one that goes before it. A session that is
/// mostly cached has its room already.
pub(super) fn gives_way(scene: &Scene<'_>, candidate: &Candidate<'_>) -> bool {
    candidate.hit < candidate.uncached
        && scene.waited() < scene.max_hold.mul_f64(GIVES_WAY_UNTIL)
        && scene.is_outranked(HoldReason::Room, candidate)
}
