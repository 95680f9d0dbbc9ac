//! The seconds that one request would cost on one worker, to itself and to others.

use super::Decision;
use crate::routing::{Candidate, CostModel, HoldReason, Term};

/// An idle session is harmed by an eviction only if it returns within this many seconds.
const SOON_SECONDS: f64 = 64.0;
/// A session that returns behind a long prefill moves, at about this many times its own.
const COST_OF_A_MOVE: f64 = 2.0;
/// With no holds, an evicted session evicts another on its return, and so on: about this many.
const CHAIN_OF_EVICTIONS: f64 = 3.0;
/// A smaller gain is no reason to give up a hit, whatever the estimates.
const LEAST_SECONDS_TO_MOVE: f64 = 0.05;

#[derive(Debug, Clone, Copy)]
pub(super) struct Delay<'a> {
    pub candidate: &'a Candidate<'a>,
    /// The prefill worker, if the request is split.
    pub prefill_on: Option<&'a Candidate<'a>>,
    pub costs: &'a CostModel,
    /// Its own wait behind prefills, and for replies to free their KV space.
    pub queue: f64,
    pub kv_wait: f64,
    /// Its own work.
    pub load: f64,
    pub prefill: f64,
    pub transfer: f64,
    pub decode: f64,
    /// To the requests in flight, by its prefill and by lengthening their steps.
    pub stalled: f64,
    pub slowed: f64,
    /// To idle sessions that return during its prefill, or find their prompts gone.
    pub blocked: f64,
    pub evicted: f64,
    /// In favour of the worker where its conversation is cached, by the error of the estimates.
    pub bias: f64,
}

impl Delay<'_> {
    pub fn terms(&self) -> [Term; 11] {
        [
            ("queue", self.queue),
            ("kv_wait", self.kv_wait),
            ("load", self.load),
            ("prefill", self.prefill),
            ("transfer", self.transfer),
            ("decode", self.decode),
            ("stalled", self.stalled),
            ("slowed", self.slowed),
            ("blocked", self.blocked),
            ("evicted", self.evicted),
            ("bias", self.bias),
        ]
    }

    pub fn total(&self) -> f64 {
        self.terms().iter().map(|(_, seconds)| seconds).sum()
    }
}

impl<'a> Decision<'a> {
    /// A worker that seems quick is believed only so far: no session gives up a hit to try it, and
    /// it draws no more than twice its share.
    fn costs(&self, candidate: &'a Candidate<'a>) -> &'a CostModel {
        let worker = candidate.worker;
        let is_over_its_share = || {
            let own = f64::from(worker.requests());
            let workers = self.scene.candidates().len() as f64;
            own > 4.0
                && own > 2.0 * (self.scene.mean_requests() * workers - own) / (workers - 1.0) + 4.0
        };
        if !candidate.is_warm_home() && (self.has_warm_home || is_over_its_share()) {
            worker.cautious_costs()
        } else {
            worker.costs()
        }
    }

    /// All but the harm to idle sessions.
    pub(super) fn direct_delay(&self, candidate: &'a Candidate<'a>) -> Delay<'a> {
        let scene = self.scene;
        let worker = candidate.worker;
        let costs = self.costs(candidate);
        let reply = self.traffic.reply_tokens();
        let prefill = costs.compute_seconds_of(scene.prefix(), candidate.hit);
        let step_before = costs.step_seconds(worker.sequences(), worker.live_tokens());
        let batch = worker.sequences().saturating_add(scene.sequences());
        let step = costs.step_seconds(batch, worker.live_tokens() + u64::from(scene.tokens()));
        let queue = worker.backlog_seconds(scene.now());
        let decode = reply * step;
        // The replies in flight are half written, and free their space over the time of one.
        let half_replies = reply * f64::from(worker.sequences()) / 2.0;
        let running = scene.occupancy(candidate).in_use as f64 + half_replies;
        let loaded = scene.tokens_to_load(candidate);
        let capacity = scene.running_capacity(candidate).max(1.0);
        let missing = running + f64::from(candidate.uncached + loaded) - capacity;
        let error = (self.rule.move_margin * (queue + decode)).max(LEAST_SECONDS_TO_MOVE);
        Delay {
            candidate,
            prefill_on: None,
            costs,
            queue,
            kv_wait: decode * missing.max(0.0) / capacity,
            load: costs.load_seconds(loaded),
            prefill,
            transfer: 0.0,
            decode,
            stalled: prefill * self.weighted_requests(candidate),
            slowed: (step - step_before) * half_replies,
            blocked: 0.0,
            evicted: 0.0,
            bias: if candidate.is_warm_home() { -error } else { 0.0 },
        }
    }

    pub(super) fn with_harm_to_idle_sessions(&self, mut delay: Delay<'a>) -> Delay<'a> {
        let Delay { candidate, costs, queue, .. } = delay;
        let prefill = if delay.prefill_on.is_some() { 0.0 } else { delay.prefill };
        let scene = self.scene;
        let returns = &self.traffic.returns;
        for loss in self.losses(candidate, candidate.uncached.into()) {
            let owner = loss.owner;
            let each = loss.tokens_each();
            let back_within = |seconds: f64| match scene.holds(owner) {
                Some(reason) => f64::from(reason == HoldReason::Prefill),
                None => returns.chance_within(owner.turns, loss.idle_seconds(scene), seconds),
            };
            let weight = self.weight_of(owner.class);
            let own_prefill = costs
                .compute_seconds(owner.prompt_tokens, owner.prompt_tokens.saturating_sub(each));
            // It waits for what is left of this prefill when it returns, unless moving costs less.
            let wait = prefill.min(COST_OF_A_MOVE * own_prefill);
            let sessions = loss.tokens / f64::from(each);
            delay.blocked += weight * sessions * wait * back_within(queue + prefill - wait / 2.0);
            if loss.lost > 0.0 {
                let recompute = self.recompute_seconds(candidate, loss);
                delay.evicted += weight * recompute * back_within(SOON_SECONDS);
            }
        }
        let chain = CHAIN_OF_EVICTIONS * f64::from(candidate.worker.requests() + 1);
        delay.evicted *= (self.unguarded * chain).max(1.0);
        delay
    }
}
