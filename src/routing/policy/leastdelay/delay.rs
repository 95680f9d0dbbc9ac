//! The seconds that one request would cost on one worker.

use std::time::Duration;

use super::outlook::Outlook;
use super::precedence;
use super::residents::{Prospect, Resident, State};
use super::returns::{Returns, SOON};
use crate::routing::{Candidate, CostModel, HoldReason, Scene};

/// A blocked session can go elsewhere, at this many times the cost of computing its prompt again,
/// since that prefill harms others in turn.
const MIGRATION_PENALTY: f64 = 2.0;

#[derive(Debug, Clone, Copy)]
pub(super) struct Delay<'a> {
    pub costs: &'a CostModel,
    /// The request's own: waiting for earlier prefills and for KV space, a load from the CPU tier,
    /// its prefill, and a typical reply.
    pub queue: f64,
    pub kv_wait: f64,
    pub load: f64,
    pub prefill: f64,
    pub decode: f64,
    /// Of the requests in flight, which its prefill stalls.
    pub stalled: f64,
    /// Of the resting sessions that would return to find its prefill in their way.
    pub blocked: f64,
    /// Of the sessions that would have to compute again what it pushes out of the cache, or that
    /// would no longer fit there together.
    pub evicted: f64,
}

impl<'a> Delay<'a> {
    pub fn total(self) -> f64 {
        self.direct_total() + self.harm_to_sessions()
    }

    pub fn direct_total(self) -> f64 {
        self.queue + self.kv_wait + self.load + self.prefill + self.decode + self.stalled
    }

    pub fn harm_to_sessions(self) -> f64 {
        self.blocked + self.evicted
    }

    /// The terms that need only the worker's counts.
    pub fn direct(
        scene: &Scene<'_>,
        candidate: &Candidate<'_>,
        outlook: Outlook<'_>,
        costs: &'a CostModel,
    ) -> Self {
        let worker = candidate.worker;
        let prefill = costs.compute_seconds_of(&scene.prefix, candidate.hit);
        let batch = worker.sequences().saturating_add(scene.sequences);
        let step = costs.step_seconds(batch, worker.live_tokens() + u64::from(scene.tokens()));
        let decode = outlook.traffic.reply_tokens * step;
        // The replies in flight are half written, and free their space over the time of one.
        let replies = outlook.traffic.reply_tokens * f64::from(worker.sequences()) / 2.0;
        let running = scene.occupancy(candidate).in_use as f64 + replies;
        let loaded = scene.tokens_to_load(candidate);
        let missing =
            running + f64::from(candidate.uncached + loaded) - scene.running_capacity(candidate);
        Self {
            costs,
            kv_wait: decode * (missing / running.max(1.0)).clamp(0.0, 1.0),
            queue: outlook.queue_seconds(scene, candidate),
            load: costs.load_seconds(loaded),
            prefill,
            decode,
            stalled: prefill * precedence::weighted_requests(scene, candidate),
            blocked: 0.0,
            evicted: 0.0,
        }
    }

    pub fn with_harm_to_sessions(
        mut self,
        scene: &Scene<'_>,
        candidate: &Candidate<'_>,
        outlook: Outlook<'_>,
    ) -> Self {
        let costs = self.costs;
        let recompute_tail = |resident: &Resident, tokens: u32| {
            let prompt = resident.prompt_tokens;
            costs.compute_seconds(prompt, prompt.saturating_sub(tokens))
        };
        let uncached = f64::from(candidate.uncached);
        let mut working_set = scene.occupancy(candidate).in_use as f64 + uncached;
        for prospect in outlook.worker.residents.evictions(scene, candidate, uncached) {
            let Prospect { resident, is_own, lost_tokens } = prospect;
            if is_own {
                working_set += f64::from(resident.tokens.min(candidate.hit));
                continue;
            }
            let each = resident.tokens_each();
            let worst = self.prefill.min(MIGRATION_PENALTY * recompute_tail(resident, each));
            let (alive, share_of_worst) =
                self.prospects(resident, worst, scene.now(), &outlook.traffic.returns);
            let weight = precedence::weight(scene, resident.class.priority);
            self.blocked += weight * resident.sessions() * worst * share_of_worst;
            working_set += alive * f64::from(resident.tokens);
            if lost_tokens >= 1.0 {
                let lost_each = each.min(lost_tokens as u32);
                let sessions = lost_tokens / f64::from(lost_each);
                self.evicted += weight * alive * sessions * recompute_tail(resident, lost_each);
            }
        }
        // Live sessions that don't fit together go on evicting one another.
        let excess = working_set - scene.capacity(candidate);
        self.evicted += self.prefill * (excess / uncached.max(1.0)).clamp(0.0, 1.0);
        self
    }

    /// A session's chance of running again soon, and the share of `worst` that it can expect to lose.
    fn prospects(
        self,
        resident: &Resident,
        worst: f64,
        now: Duration,
        returns: &Returns,
    ) -> (f64, f64) {
        if resident.state != State::Resting {
            let is_next = f64::from(resident.state.waits_for(HoldReason::Prefill, now));
            return (is_next, is_next);
        }
        let rested = resident.rested_seconds(now);
        let away = returns.away(resident.kind, rested);
        let back_within = |seconds: f64| 1.0 - returns.away(resident.kind, rested + seconds) / away;
        // It loses what is left of the prefill when it returns: a mean over the last `worst` seconds.
        let end = self.queue + self.prefill;
        let share = back_within(end - 0.25 * worst).midpoint(back_within(end - 0.75 * worst));
        (back_within(SOON.as_secs_f64()), share)
    }
}
