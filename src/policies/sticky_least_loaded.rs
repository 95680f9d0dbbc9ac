//! vllm-router's rule for RL: a session starts on the worker with the fewest sessions, and stays.

use std::time::Duration;

use foldhash::HashMap;
use hashlink::LinkedHashMap;
use serde::Deserialize;

use super::MAX_SESSIONS;
use crate::routing::{Candidate, Choice, Event, Policy, Scene, Score, SessionId, WorkerId};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct StickyLeastLoaded {
    /// A session has ended once it has sent nothing for this long.
    session_timeout_secs: f64,
    /// Each live session's worker and last request, the longest idle first.
    #[serde(skip)]
    sessions: LinkedHashMap<SessionId, (WorkerId, Duration)>,
    #[serde(skip)]
    counts: HashMap<WorkerId, u32>,
}

impl Default for StickyLeastLoaded {
    fn default() -> Self {
        Self {
            session_timeout_secs: 7200.0,
            sessions: Default::default(),
            counts: Default::default(),
        }
    }
}

impl StickyLeastLoaded {
    fn expire(&mut self, now: Duration) {
        while let Some((&session, &(_, seen))) = self.sessions.front()
            && (self.sessions.len() > MAX_SESSIONS
                || now.saturating_sub(seen).as_secs_f64() > self.session_timeout_secs)
        {
            self.end(session);
        }
    }

    fn end(&mut self, session: SessionId) {
        if let Some((worker, _)) = self.sessions.remove(&session)
            && let Some(count) = self.counts.get_mut(&worker)
        {
            *count -= 1;
            if *count == 0 {
                self.counts.remove(&worker);
            }
        }
    }
}

impl Policy for StickyLeastLoaded {
    fn score(&self, _: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        Score::new(self.counts.get(&candidate.worker.id()).copied().unwrap_or(0))
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let own =
            self.sessions.get(&scene.session()).and_then(|&(worker, _)| scene.candidate(worker));
        match own {
            Some(own) => Choice::send(own, "affinity"),
            None => Choice::send(scene.lowest(|c| self.score(scene, c)), "new_session"),
        }
    }

    fn on_event(&mut self, now: Duration, event: Event<'_>) {
        match event {
            Event::Tick => self.expire(now),
            Event::Dispatched(booking) if booking.tokens() > 0 => {
                self.end(booking.session());
                self.sessions.insert(booking.session(), (booking.worker(), now));
                *self.counts.entry(booking.worker()).or_default() += 1;
            }
            Event::SessionEnded(session) => self.end(session),
            _ => {}
        }
    }
}
