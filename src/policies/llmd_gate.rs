//! llm-d's session gate: sessions stay on one worker, and wait while theirs has no room for them.
//!
//! A worker's room is its pool less the sessions that aren't paused. Those that have idled long are
//! spare: they are paused, the longest idle first, when a request needs their room.

use std::time::Duration;

use foldhash::HashMap;
use hashlink::{LinkedHashMap, LinkedHashSet};
use serde::Deserialize;

use super::program::Program;
use super::{MAX_SESSIONS, duration};
use crate::routing::{
    Candidate, Choice, Event, HoldReason, Policy, Scene, Score, SessionId, WorkerId,
};

/// Held requests are looked at no more often than this for sessions that have become spare.
const LEAST_HOLD: Duration = Duration::from_millis(250);
/// Ranks a new session after a paused one of any size.
const NEW_SESSIONS_RANK: Duration = Duration::from_millis(u32::MAX as u64);

/// The sessions on a worker that aren't paused.
#[derive(Debug, Clone, Default)]
struct Admitted {
    tokens: u64,
    spare_tokens: u64,
    /// The longest idle first.
    spare: LinkedHashSet<SessionId>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LlmdGate {
    spare_after_secs: f64,
    force_after_secs: f64,
    /// The least recently used first.
    #[serde(skip)]
    sessions: LinkedHashMap<SessionId, Program>,
    /// The idle sessions that aren't spare yet, with when each will be.
    #[serde(skip)]
    resting: LinkedHashMap<SessionId, Duration>,
    #[serde(skip)]
    workers: HashMap<WorkerId, Admitted>,
}

impl Default for LlmdGate {
    fn default() -> Self {
        Self {
            spare_after_secs: 30.0,
            force_after_secs: 300.0,
            sessions: Default::default(),
            resting: Default::default(),
            workers: Default::default(),
        }
    }
}

impl LlmdGate {
    /// A worker's room, and the same with its spare sessions paused.
    fn room(&self, candidate: &Candidate<'_>) -> (f64, f64) {
        let admitted = self.workers.get(&candidate.worker.id());
        let (tokens, spare) = admitted.map_or((0, 0), |on_it| (on_it.tokens, on_it.spare_tokens));
        let room = f64::from(candidate.worker.kv_tokens()) - tokens as f64;
        (room, room + spare as f64)
    }

    /// Takes a session out of every count.
    fn take(&mut self, session: SessionId) -> Option<Program> {
        let program = self.sessions.remove(&session)?;
        self.release_room(session, program);
        Some(program)
    }

    fn release_room(&mut self, session: SessionId, program: Program) {
        self.resting.remove(&session);
        if let Some(admitted) = self.workers.get_mut(&program.worker)
            && !program.is_paused
        {
            admitted.tokens -= program.tokens();
            if admitted.spare.remove(&session) {
                admitted.spare_tokens -= program.tokens();
            }
        }
    }

    fn admit(&mut self, session: SessionId, mut program: Program) {
        program.is_paused = false;
        self.workers.entry(program.worker).or_default().tokens += program.tokens();
        self.sessions.insert(session, program);
    }

    fn expire(&mut self, now: Duration) {
        while let Some((&session, &spare_at)) = self.resting.front()
            && spare_at <= now
        {
            self.resting.pop_front();
            if let Some(program) = self.sessions.get(&session)
                && let Some(admitted) = self.workers.get_mut(&program.worker)
            {
                admitted.spare.insert(session);
                admitted.spare_tokens += program.tokens();
            }
        }
        while self.sessions.len() > MAX_SESSIONS
            && let Some((&oldest, _)) = self.sessions.front()
        {
            self.take(oldest);
        }
    }

    fn pause_spare_beyond(&mut self, worker: WorkerId, pool_tokens: u32) {
        while let Some(admitted) = self.workers.get(&worker)
            && admitted.tokens > pool_tokens.into()
            && let Some(&session) = admitted.spare.front()
            && let Some(program) = self.sessions.get_mut(&session)
        {
            let before = *program;
            program.is_paused = true;
            self.release_room(session, before);
        }
    }
}

impl Policy for LlmdGate {
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        let (room, with_spare) = self.room(candidate);
        Score::new(with_spare < f64::from(scene.tokens())).then(-room)
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let known = self.sessions.get(&scene.session());
        let own = known.and_then(|program| Some((program, scene.candidate(program.worker)?)));
        let (candidate, size, decision) = match own {
            Some((program, own)) if !program.is_paused => return Choice::send(own, "affinity"),
            Some((program, own)) => (own, program.tokens().max(scene.tokens().into()), "resumed"),
            None => (scene.lowest(|c| self.score(scene, c)), scene.tokens().into(), "new_session"),
        };
        let forced_at = scene.arrived() + duration(self.force_after_secs);
        if self.room(candidate).1 >= size as f64 {
            return Choice::send(candidate, decision);
        } else if scene.now() >= forced_at {
            return Choice::send(candidate, "forced");
        }
        let next_spare = self.resting.front().map(|(_, &at)| at);
        let next_spare = next_spare.unwrap_or(scene.now() + duration(self.spare_after_secs));
        let class = if own.is_some() { Duration::ZERO } else { NEW_SESSIONS_RANK };
        let until = next_spare.max(scene.now() + LEAST_HOLD).min(forced_at);
        Choice::hold_for(HoldReason::Room, until, class + Duration::from_millis(size))
            .on(own.map(|(program, _)| program.worker))
    }

    fn on_event(&mut self, now: Duration, event: Event<'_>) {
        match event {
            Event::Tick => self.expire(now),
            Event::Dispatched(booking) if booking.tokens() > 0 => {
                let session = booking.session();
                let program = self.take(session).unwrap_or_else(|| Program::on(booking.worker()));
                self.admit(session, program.begin(booking));
                self.pause_spare_beyond(booking.worker(), booking.kv_tokens());
            }
            Event::Ended(booking, _, usage) if booking.tokens() > 0 => {
                let session = booking.session();
                let Some(program) = self.take(session) else { return };
                let program = program.end(now, booking, usage);
                self.admit(session, program);
                if program.idle_since().is_some() {
                    self.resting.insert(session, now + duration(self.spare_after_secs));
                }
            }
            Event::SessionEnded(session) => _ = self.take(session),
            Event::CacheLost(worker) => {
                self.workers.remove(&worker);
                self.sessions.retain(|_, program| program.worker != worker);
            }
            _ => {}
        }
    }
}
