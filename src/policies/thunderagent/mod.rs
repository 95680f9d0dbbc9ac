//! ThunderAgent, as Dynamo ports it: a timer pauses sessions on full workers, and resumes them
//! wherever there is the most room.

mod scheduler;

use std::time::Duration;

use foldhash::HashMap;
use serde::Deserialize;

use self::scheduler::{Marks, Scheduler};
use super::duration;
use crate::routing::{Candidate, Choice, Event, HoldReason, Policy, PoolId, Scene, Score};

const LEAST_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ThunderAgent {
    interval_secs: f64,
    /// Shares of a worker's pool: sessions resume up to the first, and above the second are paused
    /// down to the third.
    resume_up_to: f64,
    pause_above: f64,
    pause_down_to: f64,
    /// For resuming, an idle session's tokens count half after this long.
    idle_half_life_secs: f64,
    force_after_secs: f64,
    /// Stands in for the signal that a session has ended.
    session_timeout_secs: f64,
    #[serde(skip)]
    pools: HashMap<PoolId, Scheduler>,
    #[serde(skip)]
    next_tick: Duration,
}

impl Default for ThunderAgent {
    fn default() -> Self {
        Self {
            interval_secs: 5.0,
            resume_up_to: 0.85,
            pause_above: 0.95,
            pause_down_to: 0.8,
            idle_half_life_secs: 1.0,
            force_after_secs: 1800.0,
            session_timeout_secs: 1800.0,
            pools: HashMap::default(),
            next_tick: Duration::ZERO,
        }
    }
}

impl ThunderAgent {
    fn used(&self, candidate: &Candidate<'_>) -> f64 {
        let pool = self.pools.get(&candidate.worker.pool());
        pool.map_or(0, |pool| pool.used(candidate.worker.id())) as f64
    }

    fn tick_if_due(&mut self, now: Duration) {
        if now < self.next_tick {
            return;
        }
        let interval = duration(self.interval_secs).max(LEAST_INTERVAL);
        let marks = Marks {
            resume_up_to: self.resume_up_to,
            pause_above: self.pause_above,
            pause_down_to: self.pause_down_to,
            idle_half_life_secs: self.idle_half_life_secs,
            session_timeout: duration(self.session_timeout_secs),
            interval,
        };
        // Of the ticks that passed with no event between them, the last stands for all.
        let late =
            Duration::from_nanos_u128((now - self.next_tick).as_nanos() % interval.as_nanos());
        self.pools.values_mut().for_each(|pool| pool.tick(now - late, marks));
        self.next_tick = now - late + interval;
    }

    fn has_room(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> bool {
        let needed = Scheduler::room_for(scene.tokens().into()) as f64;
        self.used(candidate) + needed <= f64::from(candidate.worker.kv_tokens())
    }
}

impl Policy for ThunderAgent {
    /// For a request that is forced in: the most room, with idle sessions discounted.
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        let worker = candidate.worker;
        let used = self.pools.get(&worker.pool()).map_or(0.0, |pool| {
            pool.decayed_use(scene.now(), worker.id(), self.idle_half_life_secs)
        });
        Score::new(used - f64::from(worker.kv_tokens()))
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let pool = self.pools.get(&scene.pool());
        let program = pool.and_then(|pool| pool.program(scene.session()));
        let is_paused = program.is_some_and(|program| program.is_paused);
        if !is_paused && let Some(own) = program.and_then(|program| scene.candidate(program.worker))
        {
            return Choice::send(
                own,
                if scene.waited().is_zero() { "affinity" } else { "resumed" },
            );
        }
        let least_used = scene.lowest(|c| Score::new(!self.has_room(scene, c)).then(self.used(c)));
        // A session that has only lost its worker doesn't queue behind the paused ones.
        let may_start = match program {
            Some(_) => !is_paused,
            None => !pool.is_some_and(Scheduler::has_paused) && self.has_room(scene, least_used),
        };
        let forced_at = scene.arrived() + duration(self.force_after_secs);
        if may_start {
            Choice::send(least_used, "new_session")
        } else if scene.now() >= forced_at {
            Choice::send(scene.lowest(|candidate| self.score(scene, candidate)), "forced")
        } else {
            Choice::hold_for(HoldReason::Room, self.next_tick.min(forced_at), scene.arrived())
        }
    }

    fn on_event(&mut self, now: Duration, event: Event<'_>) {
        match event {
            Event::Tick => self.tick_if_due(now),
            Event::Held(scene, _) => self.pools.entry(scene.pool()).or_default().wait(scene),
            Event::Dispatched(booking) if booking.tokens() > 0 => {
                self.pools.entry(booking.pool()).or_default().begin(now, booking);
            }
            Event::Ended(booking, _, usage) if booking.tokens() > 0 => {
                if let Some(pool) = self.pools.get_mut(&booking.pool()) {
                    pool.end(now, booking, usage);
                }
            }
            Event::SessionEnded(id) => self.pools.values_mut().for_each(|pool| pool.remove(id)),
            Event::CacheLost(id) => self.pools.values_mut().for_each(|pool| pool.forget(id)),
            Event::PoolForgotten(pool) => _ = self.pools.remove(&pool),
            _ => {}
        }
    }
}
