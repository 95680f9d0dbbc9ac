//! Whether a worker has room for a request now.
//!
//! An engine makes room by evicting what has idled longest. While the running sessions fit, that is
//! waste, or belongs to sessions that won't be back. Once they don't, it is the next turn's prompt,
//! and each miss causes another. So a request is admitted only where little of what it would evict
//! is claimed. Nobody has to be sent out: a session that has lost most of its prompt needs room like
//! a new one, and waits for it.

use super::outlook::Outlook;
use super::precedence;
use super::residents::State;
use super::returns::{Kind, Returns};
use crate::routing::{Candidate, HoldReason, Scene};

/// A request that adds less than this share of the pool never waits for room.
const NEGLIGIBLE: f64 = 0.015;
/// A request may evict claimed tokens up to these shares of its new tokens and of its hit. The hit
/// counts because holding the request would lose it.
const ALLOWED_PER_NEW_TOKEN: f64 = 0.25;
const ALLOWED_PER_CACHED_TOKEN: f64 = 0.3;
/// A newcomer leaves this share of the pool for sessions to grow into, or its own size if less.
const HEADROOM: f64 = 0.06;
/// Room is kept idle for at most this many times as long as computing a whole pool would take.
const KEEP_FOR_POOLS: f64 = 2.0;
/// The further waits, as shares of that, for which keeping a session's room is considered.
const WAITS: [f64; 5] = [0.1, 0.25, 0.5, 1.0, 1.5];

pub(super) fn has_room(scene: &Scene<'_>, candidate: &Candidate<'_>, outlook: Outlook<'_>) -> bool {
    let Candidate { worker, hit, uncached, .. } = *candidate;
    if f64::from(uncached) < NEGLIGIBLE * scene.running_capacity(candidate) {
        return true;
    }
    if precedence::gives_way(scene, candidate) {
        return false;
    }
    let replies = outlook.traffic.reply_tokens * f64::from(worker.requests() + 1);
    let needed = f64::from(uncached) + replies;
    let headroom =
        (HEADROOM * scene.capacity(candidate) * (1.0 - candidate.hit_share())).min(needed);
    let allowed = ALLOWED_PER_NEW_TOKEN * needed + ALLOWED_PER_CACHED_TOKEN * f64::from(hit);
    claimed_tokens_evicted(scene, candidate, outlook, needed + headroom, allowed) <= allowed
}

/// What the worker would evict to find `wanted` tokens, each token weighted by its owner's claim.
/// It stops counting once that is over `allowed`.
fn claimed_tokens_evicted(
    scene: &Scene<'_>,
    candidate: &Candidate<'_>,
    outlook: Outlook<'_>,
    wanted: f64,
    allowed: f64,
) -> f64 {
    let (worker, returns) = (candidate.worker, &outlook.traffic.returns);
    // Claims shrink to nothing as the request nears its longest hold, so the oldest goes first and
    // none has to be forced in at a bad moment.
    let urgency = scene.waited().div_duration_f64(scene.max_hold).min(1.0);
    let keep_seconds = |prompt_tokens: u32| {
        let prompts_per_pool = scene.capacity(candidate) / f64::from(prompt_tokens.max(1));
        let whole_pool = prompts_per_pool * worker.pool_costs().compute_seconds(prompt_tokens, 0);
        KEEP_FOR_POOLS * whole_pool * (1.0 - urgency * urgency)
    };
    let mut evictions = outlook.worker.residents.evictions(scene, candidate, wanted);
    let mut claimed = 0.0;
    while evictions.has_more()
        && let Some(prospect) = evictions.next()
    {
        let resident = prospect.resident;
        claimed += prospect.lost_tokens
            * precedence::claim_weight(scene, resident.class)
            * match resident.state {
                _ if prospect.is_own || prospect.lost_tokens == 0.0 => 0.0,
                State::Resting => {
                    let rested = resident.rested_seconds(scene.now());
                    claim(returns, resident.kind, rested, keep_seconds(resident.prompt_tokens))
                }
                held => f64::from(held.waits_for(HoldReason::Prefill, scene.now())),
            };
        if claimed > allowed {
            return claimed;
        }
    }
    // It would wait in the engine, and then evict a running session as soon as its reply ends.
    if let Some(prompt_tokens) = worker.live_tokens().checked_div(worker.booked_requests().into())
        && evictions.has_more()
        && !precedence::outranks_most(scene, candidate)
    {
        let keep = keep_seconds(prompt_tokens as u32);
        claimed +=
            evictions.shortfall().min(wanted) * claim(returns, returns.commonest_kind(), 0.0, keep);
    }
    claimed
}

/// How much a resting session's room is worth keeping, from 0 to 1: its chance of returning within
/// some further wait, less the time that the room would stand idle as a share of `keep_seconds`.
fn claim(returns: &Returns, kind: Kind, rested: f64, keep_seconds: f64) -> f64 {
    let away_now = returns.away(kind, rested);
    let (mut best, mut idle_share) = (0.0_f64, 0.0);
    let (mut wait_before, mut away_before) = (0.0, 1.0_f64);
    for wait in WAITS {
        let away = returns.away(kind, rested + wait * keep_seconds) / away_now;
        idle_share += (wait - wait_before) * away_before.midpoint(away);
        best = best.max(1.0 - away - idle_share);
        (wait_before, away_before) = (wait, away);
    }
    best
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::routing::ConversationId;

    /// Of 400 sessions, `returning` in each four come back after three seconds.
    fn learned(returning: u64) -> Returns {
        let mut returns = Returns::default();
        for session in 0..400 {
            let ended = Duration::from_secs(session * 10);
            returns.rest(ended, ConversationId(session));
            if session % 4 < returning {
                returns.wake(ended + Duration::from_secs(3), ConversationId(session));
            }
        }
        returns
    }

    #[test]
    fn a_claim_is_the_chance_of_a_return_less_the_room_that_waiting_for_it_wastes() {
        let claim =
            |returning, rested, keep| claim(&learned(returning), Kind::default(), rested, keep);
        assert!((claim(3, 0.0, 60.0) - 0.69).abs() < 0.02, "{}", claim(3, 0.0, 60.0));
        assert_eq!(claim(0, 0.0, 60.0), 0.0, "none returns");
        assert_eq!(claim(3, 10.0, 60.0), 0.0, "it would be back by now");
        assert_eq!(claim(3, 0.0, 2.0), 0.0, "computing it again is cheaper");
    }
}
