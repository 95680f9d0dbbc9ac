//! When a long prefill goes: once its worker is free and has had a pause, or its patience runs out.

use std::time::Duration;

use super::placement::Quote;
use super::precedence;
use crate::routing::policy::duration;
use crate::routing::{Choice, HoldReason, Scene, WaitReason};

/// A long prefill is sent when the worker has this much prefill left, so that it never runs dry.
pub(super) const SLACK_SECONDS: f64 = 0.2;
/// Between long prefills a worker gets a pause: these shares of the harm that the next would do to
/// running requests and to resting sessions, up to this many times its own length.
const PAUSE_FOR_RUNNING: f64 = 0.8;
const PAUSE_FOR_RESTING: f64 = 0.4;
const LONGEST_PAUSE: f64 = 4.0;
/// A request waits for others' sake this many times its own prefill, up to this many seconds.
const PATIENCE: f64 = 1.5;
const MOST_PATIENCE_SECONDS: f64 = 17.0;
/// Among agents, whose own turns gain by it, it also waits this many times the harm that it would do
/// to their sessions, up to this many times its own prefill.
const PATIENCE_FOR_SESSIONS: f64 = 200.0;
const MOST_PATIENCE_FOR_SESSIONS: f64 = 6.0;
/// For a prefill of this many times a typical reply's decoding, a worker is left that many to finish
/// its replies, unless returning sessions would lose this share of what the replies gain.
const LEAST_DRAINED_PREFILL: f64 = 2.0;
const DRAIN_REPLIES: f64 = 1.5;
const MOST_BLOCKED_IN_A_DRAIN: f64 = 0.5;
/// The queue that is let form on a worker, to see whether its prefills wait for one another.
const TEST_QUEUE: u32 = 6;
/// Requests held for each worker at which that is worth doing, and at which it can't wait.
const HELD_FOR_A_TEST: f64 = 0.5;
const HELD_FOR_AN_URGENT_TEST: f64 = 8.0;
/// Held requests go shortest first: each second of prefill ranks as arriving this much later.
const SECONDS_LATER: f64 = 8.0;

/// The most seconds for which a request is held for others' prefills and replies.
pub(super) fn patience(Quote { delay, outlook, .. }: Quote<'_>) -> f64 {
    let for_sessions =
        PATIENCE_FOR_SESSIONS * outlook.traffic.agent_share.powi(2) * delay.harm_to_sessions();
    (PATIENCE * delay.prefill).min(MOST_PATIENCE_SECONDS)
        + for_sessions.min(MOST_PATIENCE_FOR_SESSIONS * delay.prefill)
}

/// `None` if the request should go now.
pub(super) fn hold(scene: &Scene<'_>, quote: Quote<'_>, patience: f64) -> Option<Choice> {
    let waited = scene.waited.of(WaitReason::Prefill);
    let patience_left = patience - waited.as_secs_f64();
    let held_each = scene.held_for(HoldReason::Prefill) / scene.candidates().len() as f64;
    if patience_left <= 0.0
        || precedence::outranks_most(scene, quote.candidate)
        || !is_known_to_queue(quote, held_each)
    {
        return None;
    }
    let delay = quote.delay;
    let left = pause_left(scene, quote, held_each).max(delay.queue - SLACK_SECONDS);
    if left > 0.0 {
        // Resting sessions grow less likely to return with no event to say so. Looking less often
        // at a request that has waited long keeps a large backlog cheap.
        let look_again = duration(left.min(1.0)).max(waited / 8).min(duration(patience_left));
        let rank = scene.arrived() + duration(SECONDS_LATER * delay.prefill);
        return Some(Choice::hold_for(HoldReason::Prefill, scene.now() + look_again, rank));
    }
    is_worth_draining(scene, quote, waited).then(|| Choice::Hold {
        until: scene.now() + duration((delay.decode / 4.0).min(patience_left)),
        rank: scene.arrived(),
        reason: HoldReason::Prefill,
        worker: Some(quote.candidate.worker.id()),
    })
}

/// Time taken for prefill may be time that requests can share, and then holding only starves the
/// worker. Holding would also hide that, so a backlog is now and then put to the test, which only
/// a worker that is in a prefill can take.
fn is_known_to_queue(quote: Quote<'_>, held_each: f64) -> bool {
    let worker = quote.candidate.worker;
    let is_a_test = held_each >= HELD_FOR_A_TEST
        && worker.queueing().wants_a_test(held_each >= HELD_FOR_AN_URGENT_TEST)
        && (1..TEST_QUEUE).contains(&worker.prefilling());
    worker.queueing().is_serial() && !is_a_test
}

fn pause_left(scene: &Scene<'_>, Quote { delay, outlook, .. }: Quote<'_>, held_each: f64) -> f64 {
    let Some(last) = outlook.worker.long_prefill_ended else { return 0.0 };
    // A pause delays every held request, so it shrinks as they pile up.
    let pause = PAUSE_FOR_RUNNING * delay.stalled / (1.0 + held_each)
        + PAUSE_FOR_RESTING * delay.harm_to_sessions();
    pause.min(LONGEST_PAUSE * delay.prefill) - scene.now().saturating_sub(last).as_secs_f64()
}

/// Whether to send the worker nothing new for a while, so that the prefill stalls nobody.
fn is_worth_draining(scene: &Scene<'_>, quote: Quote<'_>, waited: Duration) -> bool {
    let Quote { candidate, delay, .. } = quote;
    let mut others = scene.candidates().iter().filter(|c| c.worker.id() != candidate.worker.id());
    delay.prefill > LEAST_DRAINED_PREFILL * delay.decode
        && delay.blocked < MOST_BLOCKED_IN_A_DRAIN * delay.stalled
        && waited.as_secs_f64() < DRAIN_REPLIES * delay.decode
        && others.any(|other| other.worker.backlog_seconds(scene.now()) < delay.decode)
}
