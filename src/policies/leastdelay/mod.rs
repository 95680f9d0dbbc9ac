//! Minimises the total delay of all requests, in which a wait counts for more the longer it lasts.
//!
//! A request goes where it adds the least [`delay`], its own and others' alike. It is held only while
//! sending it would harm others faster than waiting harms it: for [`room`] in a KV pool, or for
//! the [`pacing`] of long prefills. Where there are prefill workers, a [`split`] is one more way to
//! send it. `docs/leastdelay.md` has the rule and a worked decision.

mod delay;
mod eviction;
mod knowledge;
mod pacing;
mod precedence;
mod returns;
mod room;
mod split;

use std::ops::Range;
use std::time::Duration;

use serde::Deserialize;

use self::delay::Delay;
use self::knowledge::{Knowledge, Traffic};
use crate::routing::{Appraisal, Candidate, Choice, Event, HoldReason, Policy, Role, Scene, Score};

/// Of a large fleet, the workers are weighed in full this many at a time, until one has room.
const SHORTLIST: usize = 32;
/// A pool is fully overloaded when this many requests are held for each worker, or as the share of
/// later turns' tokens that miss the cache rises through this range.
const FULL_BACKLOG: f64 = 2.0;
const MISSED_SHARE: Range<f64> = 0.25..0.35;

/// `policies/leastdelay.toml` says what each parameter means.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct LeastDelay {
    patience: f64,
    base_wait_secs: f64,
    base_wait_prefills: f64,
    eviction_weight: f64,
    headroom: f64,
    negligible_share: f64,
    hit_credit: f64,
    long_prefill_share: f64,
    prefill_patience: f64,
    pause_for_running: f64,
    pause_for_idle: f64,
    move_margin: f64,
    #[serde(skip)]
    knowledge: Knowledge,
}

impl Default for LeastDelay {
    fn default() -> Self {
        Self {
            patience: 1.0,
            base_wait_secs: 14.0,
            base_wait_prefills: 4.0,
            eviction_weight: 1.0,
            headroom: 0.14,
            negligible_share: 0.015,
            hit_credit: 0.2,
            long_prefill_share: 0.7,
            prefill_patience: 1.0,
            pause_for_running: 1.0,
            pause_for_idle: 0.2,
            move_margin: 0.25,
            knowledge: Knowledge::default(),
        }
    }
}

/// The rule, as it applies to one request now.
struct Decision<'a> {
    rule: &'a LeastDelay,
    scene: &'a Scene<'a>,
    traffic: &'a Traffic,
    /// The requests that are held, for each worker.
    backlog: f64,
    /// The longest that it waits for room, and for long prefills, in seconds since it came.
    room_limit: f64,
    prefill_limit: f64,
    /// From 0 to 1, how far holds are too short to keep evicted sessions from evicting others.
    unguarded: f64,
    has_warm_home: bool,
}

impl<'a> Decision<'a> {
    fn new(rule: &'a LeastDelay, scene: &'a Scene<'a>) -> Self {
        let traffic = rule.knowledge.traffic(scene.pool());
        let backlog = scene.held() as f64 / scene.candidates().len() as f64;
        let own_prefill =
            || scene.candidates()[0].worker.pool_costs().compute_seconds(scene.tokens(), 0);
        let prefill = traffic.held_prefill_seconds().unwrap_or_else(own_prefill);
        let max_hold = scene.max_hold().as_secs_f64();
        let share = precedence::share_of_limit(scene);
        // A router that holds nothing has about this queue at each worker.
        let limit = |overload: f64| {
            let base = rule.base_wait_secs + rule.base_wait_prefills * prefill;
            let queue = (1.0 + backlog) * prefill + overload * base;
            ((rule.patience * queue).min(max_hold) * share).min(max_hold)
        };
        let missed =
            (traffic.missed_share() - MISSED_SHARE.start) / (MISSED_SHARE.end - MISSED_SHARE.start);
        Self {
            rule,
            scene,
            traffic,
            backlog,
            room_limit: limit(missed.max(backlog / FULL_BACKLOG).min(1.0)),
            prefill_limit: limit(1.0),
            unguarded: 1.0 - rule.patience.min(max_hold / rule.base_wait_secs).min(1.0),
            has_warm_home: scene.home().is_some_and(Candidate::is_warm_home),
        }
    }

    /// How much longer it may be held for a reason, in seconds.
    fn left(&self, reason: HoldReason) -> f64 {
        let limit = if reason == HoldReason::Room { self.room_limit } else { self.prefill_limit };
        (limit - self.scene.waited().as_secs_f64()).max(0.0)
    }

    /// What a further second of waiting for room counts for: 1 at first, and with no bound at its limit.
    fn weight(&self) -> f64 {
        let left = self.left(HoldReason::Room);
        if left > 0.0 { self.room_limit / left } else { f64::INFINITY }
    }

    /// The least delay on any worker that has room. Harm to idle sessions is dear to work out and
    /// only adds, so workers are tried in order of the rest.
    fn least_delay(&self) -> Option<Delay<'a>> {
        let candidates = self.scene.candidates();
        // Of equals, the first after a random one wins.
        let (last, first) = candidates
            .split_at((self.scene.random(&candidates[0]) * candidates.len() as f64) as usize);
        let mut delays = Vec::from_iter(first.iter().chain(last).map(|one| self.direct_delay(one)));
        if let Some(side) = self.scene.prefill_side() {
            let remote = self.least_remote_prefill(side);
            let split = Vec::from_iter(delays.iter().map(|&local| self.when_split(local, remote)));
            delays.extend(split);
        }
        let mut all = Vec::from_iter(delays.iter().map(Delay::total).zip(0..));
        let order = |a: &(f64, usize), b: &(f64, usize)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
        let mut untried = &mut all[..];
        let mut best = None::<Delay<'a>>;
        while best.is_none() && !untried.is_empty() {
            if untried.len() > SHORTLIST {
                untried.select_nth_unstable_by(SHORTLIST, order);
            }
            let (shortlist, rest) = untried.split_at_mut(untried.len().min(SHORTLIST));
            shortlist.sort_unstable_by(order);
            for &(direct_total, index) in &*shortlist {
                let direct = delays[index];
                if best.is_some_and(|best| best.total() <= direct_total) {
                    break;
                }
                if self.has_room(direct.candidate)
                    && let delay = self.with_harm_to_idle_sessions(direct)
                    && best.is_none_or(|best| delay.total() < best.total())
                {
                    best = Some(delay);
                }
            }
            untried = rest;
        }
        best
    }

    /// The less of its delay there when split and when not.
    fn delay(&self, candidate: &'a Candidate<'a>) -> Delay<'a> {
        let direct = self.direct_delay(candidate);
        let local = self.with_harm_to_idle_sessions(direct);
        let remote = self.scene.prefill_side().map(|side| self.least_remote_prefill(side));
        let split = remote.map(|it| self.with_harm_to_idle_sessions(self.when_split(direct, it)));
        split.filter(|split| split.total() < local.total()).unwrap_or(local)
    }

    /// Sessions grow less likely to return with no event to say so, hence the time to look again.
    /// Looking less often at a request that has waited long keeps a large backlog cheap.
    fn hold(&self, reason: HoldReason, look_again: f64) -> Choice {
        let scene = self.scene;
        let look_again = look_again.max(scene.waited().as_secs_f64() / 8.0).min(self.left(reason));
        Choice::hold_for(reason, scene.now() + super::duration(look_again), scene.arrived())
    }

    fn send(&self, delay: &Delay<'_>) -> Choice {
        let decision = if !self.scene.waited_for(HoldReason::Room).is_zero() {
            "waited_for_room"
        } else if self.has_warm_home && !delay.candidate.is_home {
            "moved"
        } else if delay.prefill_on.is_some() {
            "split"
        } else if self.is_long(delay) {
            "long_prefill"
        } else {
            "short_prefill"
        };
        Choice::send(delay.candidate, decision).prefilling_on(delay.prefill_on)
    }
}

impl Policy for LeastDelay {
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        self.appraise(scene, candidate).score
    }

    fn appraise(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Appraisal {
        let decision = Decision::new(self, scene);
        if scene.role() == Role::Prefill {
            let remote = decision.remote_prefill(candidate);
            return Appraisal::new(Score::new(remote.total()), remote.terms());
        }
        let delay = decision.delay(candidate);
        let mut appraisal = Appraisal::new(Score::new(delay.total()), delay.terms());
        appraisal.has_room = Some(decision.has_room(candidate));
        appraisal
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let decision = Decision::new(self, scene);
        if scene.role() == Role::Prefill {
            return Choice::send(decision.least_remote_prefill(scene).candidate, "split");
        }
        let Some(best) = decision.least_delay() else {
            return decision.hold(HoldReason::Room, decision.room_limit / 32.0);
        };
        match decision.wait_for_prefills(&best) {
            Some(seconds) => decision.hold(HoldReason::Prefill, seconds.min(1.0)),
            None => decision.send(&best),
        }
    }

    fn on_event(&mut self, now: Duration, event: Event<'_>) {
        self.knowledge.learn(now, event, self.long_prefill_share);
    }

    fn pins_prompts_in_flight(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_file_states_every_default() {
        let mut file: toml::Table =
            include_str!("../../../policies/leastdelay.toml").parse().unwrap();
        file.retain(|key, _| !["version", "description", "rule"].contains(&key));
        assert_eq!(file.len(), 12);
        let stated: LeastDelay = file.try_into().unwrap();
        assert_eq!(format!("{stated:?}"), format!("{:?}", LeastDelay::default()));
    }
}
