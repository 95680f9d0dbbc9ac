//! What the policy learns from the requests that pass.
//!
//! A request counts by the length of its prompt, since that is the room and the work that it takes.
//! So probes and other tiny requests teach next to nothing.

use std::time::Duration;

use foldhash::HashMap;

use super::returns::Returns;
use crate::routing::{Booking, Event, Outcome, PoolId, Scene, Usage, WorkerId};

/// A mean follows about this many of the latest values.
const MEMORY: f64 = 500.0;
/// Misses are followed more closely, since overload comes on quickly.
const MEMORY_OF_MISSES: f64 = 80.0;
/// The first guesses count as one request of this prompt and this reply.
const FIRST_PROMPT_TOKENS: f64 = 1000.0;
const FIRST_REPLY_TOKENS: f64 = 200.0;
/// No prefill that takes less is long.
const SHORT_SECONDS: f64 = 0.25;
/// One prompt counts as at most this many typical ones in the table of returns.
const HEAVIEST_REST: f64 = 4.0;

#[derive(Debug, Clone, Copy, Default)]
struct RunningMean {
    mean: f64,
    weight: f64,
}

impl RunningMean {
    fn add(&mut self, value: f64, weight: f64, memory: f64) {
        self.weight = self.weight * (1.0 - memory.recip()) + weight;
        self.mean += (value - self.mean) * weight / self.weight;
    }
}

/// What the requests for one pool are like.
#[derive(Debug, Clone)]
pub(super) struct Traffic {
    pub returns: Returns,
    prompt_tokens: RunningMean,
    reply_tokens: RunningMean,
    held_prefill_seconds: RunningMean,
    missed_share: RunningMean,
    recomputed_share: RunningMean,
}

impl Default for Traffic {
    fn default() -> Self {
        let guess = |mean| RunningMean { mean, weight: FIRST_PROMPT_TOKENS };
        Self {
            returns: Returns::default(),
            prompt_tokens: guess(FIRST_PROMPT_TOKENS),
            reply_tokens: guess(FIRST_REPLY_TOKENS),
            held_prefill_seconds: RunningMean::default(),
            missed_share: RunningMean::default(),
            recomputed_share: guess(1.0),
        }
    }
}

impl Traffic {
    pub fn reply_tokens(&self) -> f64 {
        self.reply_tokens.mean
    }

    /// What the requests that have lately been held take to prefill with no hit.
    pub fn held_prefill_seconds(&self) -> Option<f64> {
        (self.held_prefill_seconds.weight > 0.0).then_some(self.held_prefill_seconds.mean)
    }

    /// Of recent prompt tokens, those that a conversation's later turn was expected to compute.
    pub fn missed_share(&self) -> f64 {
        self.missed_share.mean
    }

    /// Of what split turns have lately lacked on their decode workers, the part that had to be computed.
    /// Their prefill workers had the rest.
    pub fn recomputed_share(&self) -> f64 {
        self.recomputed_share.mean
    }

    /// Whether a prefill takes over this share of a typical reply's decoding.
    pub fn is_long(&self, compute_seconds: f64, step_seconds: f64, share: f64) -> bool {
        compute_seconds > (share * self.reply_tokens() * step_seconds).max(SHORT_SECONDS)
    }

    fn note_held(&mut self, scene: &Scene<'_>) {
        self.returns.wake(scene.now(), scene.conversation());
        if scene.waited().is_zero() {
            let costs = scene.candidates()[0].worker.pool_costs();
            self.held_prefill_seconds.add(costs.compute_seconds_of(scene.prefix(), 0), 1.0, MEMORY);
        }
    }

    fn note_dispatch(&mut self, now: Duration, booking: &Booking) {
        self.returns.wake(now, booking.conversation());
        let tokens = f64::from(booking.tokens());
        let lacking = f64::from(if booking.turn() > 1 { booking.uncached() } else { 0 });
        let missed = lacking.min(booking.computed().into());
        self.missed_share.add(missed / tokens, tokens, MEMORY_OF_MISSES);
        if booking.prefill_worker().is_some() && lacking > 0.0 {
            self.recomputed_share.add(missed / lacking, lacking, MEMORY_OF_MISSES);
        }
    }

    fn note_reply(&mut self, now: Duration, booking: &Booking, usage: Usage) {
        let tokens = f64::from(booking.tokens());
        self.prompt_tokens.add(tokens, tokens, MEMORY);
        if let Some(output @ 1..) = usage.output_tokens {
            self.reply_tokens.add(output.into(), tokens, MEMORY);
        }
        let weight = (tokens / self.prompt_tokens.mean).min(HEAVIEST_REST);
        self.returns.rest(now, booking.conversation(), booking.turn(), weight);
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Knowledge {
    /// The router says when to forget a pool or a worker, which bounds both tables.
    pools: HashMap<PoolId, Traffic>,
    long_prefills_ended: HashMap<WorkerId, Duration>,
    /// It stands in for a pool that has had no request.
    no_traffic: Traffic,
}

impl Knowledge {
    pub fn traffic(&self, pool: PoolId) -> &Traffic {
        self.pools.get(&pool).unwrap_or(&self.no_traffic)
    }

    pub fn long_prefill_ended(&self, worker: WorkerId) -> Option<Duration> {
        self.long_prefills_ended.get(&worker).copied()
    }

    pub fn learn(&mut self, now: Duration, event: Event<'_>, long_share: f64) {
        match event {
            Event::Held(scene, _) => self.pools.entry(scene.pool()).or_default().note_held(scene),
            // A request with no prompt is no turn of its session.
            Event::Dispatched(booking) if booking.tokens() > 0 => {
                self.pools.entry(booking.pool()).or_default().note_dispatch(now, booking);
            }
            Event::FirstToken(booking) => {
                let compute = booking.compute_seconds();
                let step = booking.step_seconds();
                if self.traffic(booking.pool()).is_long(compute, step, long_share) {
                    self.long_prefills_ended.insert(booking.worker(), now);
                }
            }
            // A reply that was cut short would make every prefill look long, and what follows it
            // is a retry, which would make every session look quick to return.
            Event::Ended(booking, Outcome::Completed, usage) if booking.tokens() > 0 => {
                // A request can outlast its pool, which must stay forgotten.
                if let Some(traffic) = self.pools.get_mut(&booking.pool()) {
                    traffic.note_reply(now, booking, usage);
                }
            }
            Event::ConversationEnded(conversation) => {
                self.pools.values_mut().for_each(|traffic| traffic.returns.forget(conversation));
            }
            Event::CacheLost(worker) => _ = self.long_prefills_ended.remove(&worker),
            Event::PoolForgotten(pool) => _ = self.pools.remove(&pool),
            _ => {}
        }
    }
}
