//! Whether a worker has room for a request now.
//!
//! An engine makes room by evicting what has idled longest. While the running sessions fit, that is
//! waste, or belongs to sessions that won't be back. Once they don't, it is the next turn's prompt,
//! and each miss causes another. So one session too many has a worker recomputing for a share of its
//! time, which delays every request that depends on it. There is room if that rate of harm is no
//! more than the weight of the request's own wait.

use super::Decision;
use crate::routing::{Candidate, HoldReason};

impl Decision<'_> {
    pub(super) fn has_room(&self, candidate: &Candidate<'_>) -> bool {
        let rule = self.rule;
        let scene = self.scene;
        let returns = &self.traffic.returns;
        let Candidate { worker, uncached, .. } = *candidate;
        if f64::from(uncached) < rule.negligible_share * scene.running_capacity(candidate)
            || self.weight().is_infinite()
        {
            return true;
        }
        if self.gives_way(candidate) {
            return false;
        }
        let requests = f64::from(worker.requests() + 1);
        let needed = f64::from(uncached) + self.traffic.reply_tokens() * requests;
        let headroom = rule.headroom * scene.capacity(candidate) * (1.0 - candidate.hit_share());
        let wanted = needed + headroom.min(needed);
        // While it waits, its own hit takes room and risks eviction.
        let mut allowed = self.weight() / (rule.eviction_weight * (requests + self.backlog))
            + rule.hit_credit * candidate.hit_share();

        for loss in self.losses(candidate, wanted).take_while(|loss| loss.lost > 0.0) {
            let away = match scene.holds(loss.owner) {
                None => returns.seconds_per_return(loss.owner.turns, loss.idle_seconds(scene)),
                Some(HoldReason::Prefill) => 0.0,
                // It needs new room in any case.
                Some(_) => continue,
            };
            let cycle = away + worker.pool_costs().prefill_seconds(loss.owner.prompt_tokens, 0);
            let recomputing = self.recompute_seconds(candidate, loss) / cycle;
            allowed -= self.claim_of(loss.owner.class) * recomputing;
            if allowed < 0.0 {
                return false;
            }
        }
        self.recomputing_for_those_in_flight(candidate, wanted) <= allowed
    }

    /// What doesn't fit beside the requests in flight waits in the engine, and then evicts each of
    /// them as soon as its reply ends.
    fn recomputing_for_those_in_flight(&self, candidate: &Candidate<'_>, wanted: f64) -> f64 {
        let scene = self.scene;
        let worker = candidate.worker;
        let returns = &self.traffic.returns;
        let free = scene.capacity(candidate) - scene.occupancy(candidate).in_use as f64 - wanted;
        if free >= candidate.hit.into()
            || worker.live_tokens() == 0
            || self.outranks_most(candidate)
        {
            return 0.0;
        }
        let shortfall = f64::from(candidate.hit - scene.hit_in_use(candidate)) - free;
        let prompt = worker.live_tokens() as f64 / f64::from(worker.booked_requests());
        let sessions = shortfall.max(0.0) / prompt;
        let sessions = if scene.needs_checkpoints(candidate) { sessions.ceil() } else { sessions };
        let prefill = worker.pool_costs().prefill_seconds(prompt as u32, 0);
        let restoring = self.seconds_to_restore(candidate, prompt as u32, 0, prefill);
        sessions * restoring
            / (returns.seconds_per_return(returns.commonest_turns(), 0.0) + prefill)
    }
}
