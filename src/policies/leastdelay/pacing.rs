//! When a long prefill goes.
//!
//! Behind a queue it would gain nothing, and would keep short requests waiting. Straight after
//! another, it would stall the same replies again. So it waits for a free worker and a pause, but
//! never for more than a multiple of the harm that it does.

use super::Decision;
use super::delay::Delay;
use crate::routing::HoldReason;

/// It is sent this long before the queue ends, so that the engine never stands idle.
const SLACK_SECONDS: f64 = 0.2;
/// To find whether prefills queue at all, this many are let through together now and then, if so
/// many are held for each worker. Past the second number, earlier tests put off no later one.
const TEST_QUEUE: u32 = 6;
const HELD_FOR_A_TEST: [f64; 2] = [0.5, 8.0];

impl Decision<'_> {
    pub(super) fn is_long(&self, delay: &Delay<'_>) -> bool {
        let step = delay.costs.step_seconds(1, self.scene.tokens().into());
        self.traffic.is_long(delay.prefill, step, self.rule.long_prefill_share)
    }

    /// How much longer it should wait, if at all.
    pub(super) fn wait_for_prefills(&self, delay: &Delay<'_>) -> Option<f64> {
        let rule = self.rule;
        let scene = self.scene;
        let candidate = delay.candidate;
        if !self.is_long(delay) || delay.prefill_on.is_some() || self.outranks_most(candidate) {
            return None;
        }
        let worker = candidate.worker;
        let to_idle = delay.blocked + delay.evicted;
        let held = scene.held_for(HoldReason::Prefill) / scene.candidates().len() as f64;
        let is_a_test = held >= HELD_FOR_A_TEST[0]
            && worker.queueing().wants_a_test(held >= HELD_FOR_A_TEST[1])
            && (1..TEST_QUEUE).contains(&worker.prefilling());
        if is_a_test || !worker.queueing().is_serial() {
            return None;
        }
        // A pause delays every held request, so it shrinks as they pile up.
        let for_running = delay.stalled.min(delay.prefill) / (1.0 + held);
        let pause = rule.pause_for_running * for_running + rule.pause_for_idle * to_idle;
        let pause_left = (rule.knowledge.long_prefill_ended(worker.id()))
            .map_or(0.0, |ended| pause - scene.now().saturating_sub(ended).as_secs_f64());
        let waited = scene.waited_for(HoldReason::Prefill).as_secs_f64();
        let patience_left = rule.prefill_patience * (delay.stalled + to_idle) - waited;
        let wait = pause_left
            .max(delay.queue - SLACK_SECONDS)
            .min(patience_left)
            .min(self.left(HoldReason::Prefill));
        (wait > 0.0).then_some(wait)
    }
}
