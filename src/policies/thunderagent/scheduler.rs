//! One pool's sessions, and the tick that pauses and resumes them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hashlink::LinkedHashMap;

use crate::policies::MAX_SESSIONS;
use crate::policies::program::Program;
use crate::routing::{Booking, Scene, SessionId, Usage, WorkerId};

/// Each session takes this many tokens beyond its own.
const BUFFER_TOKENS: u64 = 100;

#[derive(Debug, Clone, Copy)]
pub(super) struct Marks {
    pub resume_up_to: f64,
    pub pause_above: f64,
    pub pause_down_to: f64,
    pub idle_half_life_secs: f64,
    pub session_timeout: Duration,
    pub interval: Duration,
}

#[derive(Debug, Clone, Copy)]
struct Session {
    program: Program,
    /// The prompt of the request that it has waiting.
    waiting_tokens: Option<u32>,
    is_new: bool,
    pauses_after_reply: bool,
    seen: Duration,
}

impl Session {
    fn new(now: Duration, worker: WorkerId) -> Self {
        let program = Program::on(worker);
        Self { program, waiting_tokens: None, is_new: true, pauses_after_reply: false, seen: now }
    }

    fn room(&self) -> u64 {
        Scheduler::room_for(self.waiting_tokens.map_or(self.program.tokens(), u64::from))
    }

    fn idle_since(&self) -> Option<Duration> {
        if self.waiting_tokens.is_some() { None } else { self.program.idle_since() }
    }

    /// Returning turns resume first, then new sessions, then idle ones.
    fn resume_order(&self) -> (u8, u64) {
        let class = if self.waiting_tokens.is_some() { u8::from(self.is_new) } else { 2 };
        (class, self.room())
    }
}

#[derive(Debug, Clone, Default)]
struct Backend {
    pool_tokens: f64,
    /// The sessions that aren't paused, and their room.
    sessions: BTreeSet<SessionId>,
    used: u64,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Scheduler {
    /// The least recently seen first.
    sessions: LinkedHashMap<SessionId, Session>,
    backends: BTreeMap<WorkerId, Backend>,
    paused: BTreeSet<SessionId>,
}

impl Scheduler {
    pub fn room_for(tokens: u64) -> u64 {
        tokens + BUFFER_TOKENS
    }

    pub fn program(&self, session: SessionId) -> Option<&Program> {
        self.sessions.get(&session).map(|session| &session.program)
    }

    pub fn has_paused(&self) -> bool {
        !self.paused.is_empty()
    }

    pub fn used(&self, worker: WorkerId) -> u64 {
        self.backends.get(&worker).map_or(0, |backend| backend.used)
    }

    pub fn decayed_use(&self, now: Duration, worker: WorkerId, half_life_secs: f64) -> f64 {
        let on_it = self.backends.get(&worker).into_iter().flat_map(|backend| &backend.sessions);
        let decayed = |session: &Session| {
            let idle =
                session.idle_since().map_or(Duration::ZERO, |since| now.saturating_sub(since));
            let weight = (-idle.as_secs_f64() / half_life_secs.max(f64::MIN_POSITIVE)).exp2();
            (session.room() - BUFFER_TOKENS) as f64 * weight + BUFFER_TOKENS as f64
        };
        on_it.map(|id| decayed(&self.sessions[id])).sum()
    }

    pub fn begin(&mut self, now: Duration, booking: &Booking) {
        self.backends.entry(booking.worker()).or_default().pool_tokens = booking.kv_tokens().into();
        self.see(now, booking.session(), booking.worker(), |session| {
            session.program = session.program.begin(booking);
            (session.waiting_tokens, session.is_new) = (None, false);
        });
    }

    pub fn end(&mut self, now: Duration, booking: &Booking, usage: Usage) {
        self.see(now, booking.session(), booking.worker(), |session| {
            session.program = session.program.end(now, booking, usage);
            session.program.is_paused |= std::mem::take(&mut session.pauses_after_reply);
        });
    }

    pub fn wait(&mut self, scene: &Scene<'_>) {
        for worker in scene.candidates().iter().map(|candidate| candidate.worker) {
            self.backends.entry(worker.id()).or_default().pool_tokens = worker.kv_tokens().into();
        }
        self.see(scene.now(), scene.session(), scene.candidates()[0].worker.id(), |session| {
            (session.waiting_tokens, session.program.is_paused) = (Some(scene.tokens()), true);
        });
    }

    pub fn forget(&mut self, worker: WorkerId) {
        let on_it = self.backends.remove(&worker).unwrap_or_default().sessions;
        on_it.into_iter().for_each(|id| self.remove(id));
    }

    pub fn tick(&mut self, now: Duration, marks: Marks) {
        while let Some((&id, session)) = self.sessions.front()
            && now.saturating_sub(session.seen) > marks.session_timeout.max(2 * marks.interval)
        {
            self.remove(id);
        }
        // A waiting request is offered at every tick, so one that wasn't has lost its client.
        for id in &self.paused {
            if let Some(session) = self.sessions.get_mut(id)
                && now.saturating_sub(session.seen) > 2 * marks.interval
            {
                session.waiting_tokens = None;
            }
        }
        self.resume(now, marks);
        let workers = Vec::from_iter(self.backends.keys().copied());
        workers.into_iter().for_each(|worker| self.pause(worker, marks));
    }

    /// Picks as many as all workers together have room for, then places them largest first.
    fn resume(&mut self, now: Duration, marks: Marks) {
        let room_on = |(&worker, backend): (&WorkerId, &Backend)| {
            let used = self.decayed_use(now, worker, marks.idle_half_life_secs);
            ((marks.resume_up_to * backend.pool_tokens - used) as u64, worker)
        };
        let mut rooms = std::collections::BinaryHeap::from_iter(self.backends.iter().map(room_on));
        let mut left: u64 = rooms.iter().map(|&(room, _)| room).fold(0, u64::saturating_add);
        let mut picked =
            Vec::from_iter(self.paused.iter().map(|&id| (self.sessions[&id].resume_order(), id)));
        picked.sort_unstable();
        picked
            .retain(|&((_, needed), _)| left.checked_sub(needed).map(|rest| left = rest).is_some());
        picked.sort_by_key(|&((_, needed), _)| Reverse(needed));
        for ((_, needed), id) in picked {
            if let Some(mut most) = rooms.peek_mut().filter(|most| most.0 >= needed) {
                most.0 -= needed;
                let worker = most.1;
                self.change(id, |session| {
                    (session.program.worker, session.program.is_paused) = (worker, false);
                });
            }
        }
    }

    /// Idle sessions go first, smallest first. Marking a running one frees nothing yet.
    fn pause(&mut self, worker: WorkerId, marks: Marks) {
        let Backend { pool_tokens, ref sessions, used } = self.backends[&worker];
        if used as f64 <= marks.pause_above * pool_tokens {
            return;
        }
        let order = |&id: &SessionId| {
            let session = &self.sessions[&id];
            (session.idle_since().is_none(), session.room(), id)
        };
        for (is_running, _, id) in BTreeSet::from_iter(sessions.iter().map(order)) {
            if self.used(worker) as f64 <= marks.pause_down_to * pool_tokens {
                break;
            }
            self.change(id, |session| {
                if is_running {
                    session.pauses_after_reply = true
                } else {
                    session.program.is_paused = true
                }
            });
        }
    }

    /// Changes a session that has been heard from, which is new on `worker` if it isn't known.
    fn see(
        &mut self,
        now: Duration,
        id: SessionId,
        worker: WorkerId,
        change: impl FnOnce(&mut Session),
    ) {
        let mut session = self.uncount(id).unwrap_or_else(|| Session::new(now, worker));
        change(&mut session);
        self.sessions.insert(id, Session { seen: now, ..session });
        self.count(id);
        if self.sessions.len() > MAX_SESSIONS
            && let Some((&oldest, _)) = self.sessions.front()
        {
            self.remove(oldest);
        }
    }

    fn change(&mut self, id: SessionId, change: impl FnOnce(&mut Session)) {
        self.uncount(id);
        self.sessions.get_mut(&id).map(change);
        self.count(id);
    }

    pub fn remove(&mut self, id: SessionId) {
        self.uncount(id);
        self.sessions.remove(&id);
    }

    fn count(&mut self, id: SessionId) {
        let Some(session) = self.sessions.get(&id) else { return };
        if session.program.is_paused {
            self.paused.insert(id);
        } else if let Some(backend) = self.backends.get_mut(&session.program.worker) {
            backend.sessions.insert(id);
            backend.used += session.room();
        }
    }

    fn uncount(&mut self, id: SessionId) -> Option<Session> {
        let session = *self.sessions.get(&id)?;
        self.paused.remove(&id);
        if let Some(backend) = self.backends.get_mut(&session.program.worker)
            && backend.sessions.remove(&id)
        {
            backend.used -= session.room();
        }
        Some(session)
    }
}
