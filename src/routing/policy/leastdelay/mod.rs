//! Sends a request where it adds the least delay, to itself and to others.
//!
//! It asks three questions in turn. Has any worker room for the session ([`admission`])? Of those,
//! where does the request cost least ([`placement`])? And if its prefill is long, when should that
//! start ([`pacing`])? `docs/leastdelay.md` has the rule and its results.

mod admission;
mod delay;
mod outlook;
mod pacing;
mod placement;
mod precedence;
mod residents;
mod returns;
mod traffic;

use std::time::Duration;

use serde::Deserialize;

use self::outlook::Knowledge;
use self::placement::{Quote, Search};
use super::duration;
use crate::routing::{
    Appraisal, Candidate, Choice, Event, HoldReason, Policy, Scene, Score, WaitReason,
};

/// Claims on room lapse with no event to say so. A request that waits for room is looked at again
/// after this share of its prefill, or this part of its wait so far, which keeps a backlog cheap.
const LOOK_AGAIN: f64 = 0.25;
const LOOKS_PER_WAIT: u32 = 16;

/// It has no settings.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LeastDelay {
    #[serde(skip)]
    knowledge: Knowledge,
}

fn wait_for_room(scene: &Scene<'_>) -> Choice {
    let prefill = scene.candidates()[0].worker.pool_costs().prefill_seconds_of(&scene.prefix, 0);
    let look_again = duration(LOOK_AGAIN * prefill).max(scene.waited() / LOOKS_PER_WAIT);
    Choice::hold_for(HoldReason::Room, scene.now() + look_again, scene.arrived())
}

fn send(scene: &Scene<'_>, candidate: &Candidate<'_>, by_length: &'static str) -> Choice {
    let decision = if !scene.waited.of(WaitReason::Room).is_zero() {
        "waited_for_room"
    } else if !candidate.is_home && scene.home().is_some_and(Candidate::is_warm_home) {
        "moved"
    } else {
        by_length
    };
    Choice::send(candidate, decision)
}

impl Policy for LeastDelay {
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        Score::new(Search::new(scene, &self.knowledge).weigh(candidate).cost())
    }

    fn appraise(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Appraisal {
        let quote = Search::new(scene, &self.knowledge).weigh(candidate);
        let has_room = Some(admission::has_room(scene, candidate, quote.outlook));
        Appraisal { has_room, ..Appraisal::new(Score::new(quote.cost()), quote.terms()) }
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let mut search = Search::new(scene, &self.knowledge);
        let Some(mut best) = search.best(None) else {
            return wait_for_room(scene);
        };
        let Quote { delay, outlook, .. } = best;
        if !outlook
            .traffic
            .is_long(delay.prefill, delay.costs.step_seconds(1, scene.tokens().into()))
        {
            return send(scene, best.candidate, "short_prefill");
        }
        let patience = pacing::patience(best);
        if delay.queue > pacing::SLACK_SECONDS {
            best = search.best(Some(patience)).unwrap_or(best);
        }
        pacing::hold(scene, best, patience)
            .unwrap_or_else(|| send(scene, best.candidate, "long_prefill"))
    }

    fn on_event(&mut self, now: Duration, event: Event<'_>) {
        self.knowledge.learn(now, event);
    }

    fn pins_prompts_in_flight(&self) -> bool {
        true
    }
}
