//! The seconds that one request would cost on one worker.

use std::time::Duration;

use super::residents::{Resident, Residents, State};
use super::returns::Returns;
use crate::routing::{Candidate, CostModel, Scene};

/// A blocked session can go elsewhere, at this many times the cost of computing its prompt again,
/// since that prefill harms others in turn.
const FLIGHT_COST: f64 = 2.0;
/// A session counts as alive by its chance of returning within this time.
const HORIZON_SECONDS: f64 = 64.0;
/// A held request that hasn't been heard of for this long has lost its client.
const HOLD_FORGOTTEN: Duration = Duration::from_secs(64);

/// What is known of the sessions on a worker.
#[derive(Clone, Copy)]
pub(super) struct Outlook<'a> {
    pub residents: &'a Residents,
    pub returns: &'a Returns,
}

/// What a request's delay on any worker is reckoned with.
#[derive(Clone, Copy)]
pub(super) struct Yardstick<'a> {
    reply_tokens: f64,
    /// The costs that stand for every worker's, if they don't each have their own.
    common_costs: Option<&'a CostModel>,
}

impl<'a> Yardstick<'a> {
    /// Twin workers' learned costs always differ, at first by enough to outweigh a hit. So a session
    /// that is warm at home takes every worker to be as fast as that, and leaves only for its load.
    pub fn new(scene: &Scene<'a>, reply_tokens: f64) -> Self {
        let warm_home = scene.home().filter(|home| home.hit > 0);
        Self { reply_tokens, common_costs: warm_home.map(|home| home.worker.costs()) }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Delay<'a> {
    pub costs: &'a CostModel,
    /// The request's own: waiting for earlier prefills, its prefill, and a typical reply.
    pub queue: f64,
    pub prefill: f64,
    decode: f64,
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
        self.queue + self.prefill + self.decode + self.stalled + self.blocked + self.evicted
    }

    /// The terms that need only the worker's counts.
    pub fn direct(scene: &Scene<'_>, candidate: &Candidate<'a>, yardstick: Yardstick<'a>) -> Self {
        let worker = candidate.worker;
        let costs = yardstick.common_costs.unwrap_or(worker.costs());
        let prefill = costs.compute_seconds(scene.tokens(), candidate.hit);
        let step = costs
            .step_seconds(worker.requests() + 1, worker.live_tokens() + u64::from(scene.tokens()));
        Self {
            costs,
            queue: worker.backlog_seconds(scene.now()),
            prefill,
            decode: yardstick.reply_tokens * step,
            stalled: prefill * f64::from(worker.requests()),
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
        let (costs, pool) = (self.costs, f64::from(candidate.worker.kv_tokens()));
        let uncached = f64::from(candidate.uncached);
        let recompute_tail = |resident: &Resident, tokens: u32| {
            costs.compute_seconds(resident.tokens, resident.tokens.saturating_sub(tokens))
        };
        let mut to_evict = outlook.residents.used_tokens() as f64 + uncached - pool;
        let mut working_set =
            f64::from(outlook.residents.own_hit(scene.session(), candidate.hit)) + uncached;
        for resident in outlook.residents.iter() {
            to_evict -= f64::from(resident.waste_before);
            if resident.is(scene.session()) {
                continue;
            }
            let worst =
                self.prefill.min(FLIGHT_COST * recompute_tail(resident, resident.own_tokens));
            let (alive, share_of_worst) =
                self.prospects(resident.state, worst, scene.now(), outlook.returns);
            self.blocked += worst * share_of_worst;
            working_set += alive * f64::from(resident.own_tokens);
            if to_evict > 0.0 && resident.state != State::Running {
                self.evicted +=
                    alive * recompute_tail(resident, resident.own_tokens.min(to_evict as u32));
                to_evict -= f64::from(resident.own_tokens);
            }
        }
        // Live sessions that don't fit together go on evicting one another.
        self.evicted += self.prefill * ((working_set - pool) / uncached.max(1.0)).clamp(0.0, 1.0);
        self
    }

    /// A session's chance of being alive, and the share of `worst` that it can expect to lose.
    fn prospects(self, state: State, worst: f64, now: Duration, returns: &Returns) -> (f64, f64) {
        match state {
            State::Running => (1.0, 0.0),
            State::Held { seen } if now.saturating_sub(seen) < HOLD_FORGOTTEN => (1.0, 1.0),
            State::Held { .. } | State::Gone => (0.0, 0.0),
            State::Resting { since, kind } => {
                let rested = now.saturating_sub(since).as_secs_f64();
                let away = returns.away(kind, rested);
                let back_within = |seconds: f64| 1.0 - returns.away(kind, rested + seconds) / away;
                // It loses what is left of the prefill when it returns: a mean over the last `worst` seconds.
                let end = self.queue + self.prefill;
                let share =
                    back_within(end - 0.25 * worst).midpoint(back_within(end - 0.75 * worst));
                (back_within(HORIZON_SECONDS), share)
            }
        }
    }
}
