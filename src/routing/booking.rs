//! One request's claim on a worker, from dispatch to its end.

use std::sync::Arc;
use std::time::Duration;

use super::index::LastUse;
use super::retention::Expectation;
use super::sessions::Ending;
use super::{
    Class, ConversationId, CostModel, Leg, Outcome, PoolId, RequestId, SessionId, Usage, WorkerId,
};
use crate::prefix::Prefix;

/// A hit that is read from a prefill's time may be out by one step of another's prefill, or by this
/// share of the tokens that it was expected to compute.
const TIMED_ERROR_TOKENS: f64 = 8192.0;
const TIMED_ERROR_SHARE: f64 = 0.5;

/// The worker's state when a request began to decode, to be compared with that at its end.
#[derive(Debug, Clone, Copy)]
pub(super) struct DecodeStart {
    pub at: Duration,
    pub seen: bool,
    /// Since it was sent or the prefill before it ended, whichever was later.
    pub prefill_seconds: f64,
    pub batch: u32,
    pub context_tokens: u64,
    pub prefill_odometer: f64,
}

/// A request in flight.
#[derive(Debug)]
pub struct Booking {
    pub(super) request: RequestId,
    pub(super) worker: WorkerId,
    pub(super) pool: PoolId,
    pub(super) slot: usize,
    pub(super) kv_tokens: u32,
    pub(super) prefix: Arc<Prefix>,
    pub(super) sequences: u32,
    pub(super) session: SessionId,
    pub(super) conversation: ConversationId,
    pub(super) class: Class,
    pub(super) leg: Leg,
    /// It is a decode leg that its worker has not been sent yet.
    pub(super) awaits_prefill: bool,
    pub(super) transfer_seconds: f64,
    pub(super) shows_first_token: bool,
    pub(super) hit: u32,
    /// The part of the hit that is thought to come from the CPU tier.
    pub(super) loaded: u32,
    pub(super) hit_last_used: Option<LastUse>,
    pub(super) expectation: Expectation,
    /// Its number in its conversation, from 1.
    pub(super) turn: u32,
    /// Its prompt, less the prefix that its session shares with others.
    pub(crate) own_tokens: u32,
    pub(super) dispatched_at: Duration,
    pub(crate) prefill_seconds: f64,
    pub(super) queued_seconds: f64,
    pub(super) compute_seconds: f64,
    pub(super) step_seconds: f64,
    /// Its timing says nothing of costs if it had to wait in the engine, or if news of it was late.
    pub(super) waits_for_kv_space: bool,
    pub(super) was_heard_late: bool,
    pub(super) prefill_odometer: f64,
    pub(super) decode: Option<DecodeStart>,
}

impl Booking {
    /// The request, as its scene named it.
    pub fn request(&self) -> RequestId {
        self.request
    }

    /// The worker that it was sent to.
    pub fn worker(&self) -> WorkerId {
        self.worker
    }

    /// The worker that computes its prompt, if that is another.
    pub fn prefill_worker(&self) -> Option<WorkerId> {
        self.leg.prefill_worker()
    }

    pub(super) fn is_decode_leg(&self) -> bool {
        self.prefill_worker().is_some()
    }

    /// The session that it named or was found to continue.
    pub fn session(&self) -> SessionId {
        self.session
    }

    /// The line of prompts that it continues, of which a named session may have several.
    pub fn conversation(&self) -> ConversationId {
        self.conversation
    }

    /// Its priority and its tenant.
    pub fn class(&self) -> Class {
        self.class
    }

    /// The pool of its worker.
    pub fn pool(&self) -> PoolId {
        self.pool
    }

    /// Its number in its conversation, from 1.
    pub fn turn(&self) -> u32 {
        self.turn
    }

    /// Its worker's KV pool.
    pub fn kv_tokens(&self) -> u32 {
        self.kv_tokens
    }

    /// The length of its prompt.
    pub fn tokens(&self) -> u32 {
        self.prefix.tokens()
    }

    /// The tokens of its prompt that the worker was expected to compute or to pull.
    pub fn uncached(&self) -> u32 {
        self.tokens() - self.hit
    }

    /// The tokens of its prompt that were expected to be computed, by its prefill worker if it has one.
    pub fn computed(&self) -> u32 {
        match self.leg {
            Leg::Decode { prefill_hit, .. } => self.tokens().saturating_sub(prefill_hit),
            Leg::Whole | Leg::Prefill => self.uncached(),
        }
    }

    /// How long its prefill was expected to keep the engine busy.
    pub fn compute_seconds(&self) -> f64 {
        self.compute_seconds
    }

    /// How long a step of its decoding was expected to take, with no other request beside it.
    pub fn step_seconds(&self) -> f64 {
        self.step_seconds
    }

    /// Whether, with this outcome, the worker can be taken never to have computed it.
    pub(super) fn was_refused(&self, outcome: Outcome) -> bool {
        outcome == Outcome::Failed && !self.decode.is_some_and(|start| start.seen)
    }

    pub(super) fn ending(&self, outcome: Outcome) -> Ending {
        match outcome {
            Outcome::Completed => Ending::Served,
            _ if self.decode.is_some_and(|start| start.seen) => Ending::AfterPrefill,
            _ => Ending::BeforePrefill,
        }
    }

    /// Whether most of its prompt was expected to hit, from the older half of the cache.
    pub(super) fn may_well_miss(&self) -> bool {
        self.hit > self.uncached() && self.expectation.depth > 0.5
    }

    /// The hit that the engine reports, taken as a share, since our counts may come from bytes.
    /// A decode leg's reply gives the prefill worker's hit, which says nothing of this worker.
    pub(super) fn found(&self, usage: Usage) -> Option<f64> {
        let prompt = usage.prompt_tokens.filter(|&prompt| prompt > 0 && !self.is_decode_leg())?;
        let cached = usage.cached_tokens?.min(prompt);
        Some(f64::from(self.tokens()) * f64::from(cached) / f64::from(prompt))
    }

    /// The hit that it found and how far out that may be, from usage or else from its prefill's time.
    pub(super) fn found_or_timed(&self, usage: Usage, costs: &CostModel) -> Option<(f64, f64)> {
        if let Some(found) = self.found(usage) {
            return Some((found, 0.0));
        }
        let is_timed = !self.was_heard_late && !self.is_decode_leg();
        let seconds = self.decode.filter(|start| start.seen && is_timed)?.prefill_seconds;
        let found = costs.hit_that_takes(self.tokens(), seconds);
        Some((found, TIMED_ERROR_TOKENS.max(TIMED_ERROR_SHARE * f64::from(self.uncached()))))
    }

    /// When its first token should come, if the worker is as fast as it has been.
    pub(super) fn expected_first_token(&self) -> Duration {
        let seconds = Duration::try_from_secs_f64(self.queued_seconds + self.prefill_seconds);
        self.dispatched_at.saturating_add(seconds.unwrap_or(Duration::MAX))
    }
}
