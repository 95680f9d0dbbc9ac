//! When sessions come back after a reply, learned as a life table.
//!
//! A session that has ended looks like one that is still thinking, so every rest counts for as
//! long as it has lasted, whether or not it has ended (as in a Kaplan-Meier estimate).

use std::collections::VecDeque;
use std::time::Duration;

use hashlink::LruCache;

use crate::routing::policy::MAX_SESSIONS;
use crate::routing::{ConversationId, WorkerId};

/// A session that is back within this time is taken to have been running all along.
pub(super) const SOON: Duration = Duration::from_secs(64);
/// Rests are counted in spans that double, from a thirtieth of a second to about 17 minutes.
const SPANS: usize = 16;
const FIRST_SPAN: Duration = Duration::from_micros(31_250);
/// Sessions after their first turn, their second, their third or fourth, and any later one.
const KINDS: usize = 4;
/// The weight of the latest rest in each kind's share.
const KIND_WEIGHT: f64 = 0.01;
/// Before anything is seen, this share of the first kind is taken to return in each span, and each
/// later kind to be like the one before. Either guess counts as this many rests.
const PRIOR_HAZARD: f64 = 0.1;
const PRIOR_RESTS: f64 = 2.0;
/// A span's counts are halved when they reach this, so that the table follows the traffic.
const MEMORY_RESTS: f64 = 2000.0;
/// Rests watched in the first span, and in any. More would teach nothing, and each costs time.
const WATCHED_AT_FIRST: usize = 16;
const MAX_WATCHED: usize = 4096;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Kind(usize);

#[derive(Debug, Clone, Copy, Default)]
struct History {
    home: Option<WorkerId>,
    turns: u32,
    resting_since: Option<Duration>,
    came_back_soon: bool,
}

impl History {
    fn kind(self) -> Kind {
        Kind((self.turns.max(1).next_power_of_two().ilog2() as usize).min(KINDS - 1))
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    rests: f64,
    returns: f64,
}

#[derive(Debug, Clone)]
pub(super) struct Returns {
    sessions: LruCache<ConversationId, History>,
    /// The rests that are in each span now, oldest first.
    watched: [VecDeque<(ConversationId, Duration)>; SPANS],
    /// No later than when the next of those outlasts its span.
    next_ageing: Duration,
    tallies: [[Tally; SPANS]; KINDS],
    /// The share of recent rests that were of each kind.
    kinds: [f64; KINDS],
    /// Of the sessions that are away at the start of each span, the share that return in it.
    hazards: [[f64; SPANS]; KINDS],
    /// The share of sessions still away at the start of each span, and after the last.
    away: [[f64; SPANS + 1]; KINDS],
}

/// Each span's start in seconds, and the reciprocal of its length. Decisions look these up so often
/// that working them out would show.
const SPAN_BOUNDS: [(f64, f64); SPANS] = {
    let mut bounds = [(0.0, FIRST_SPAN.as_secs_f64().recip()); SPANS];
    let mut span = 1;
    while span < SPANS {
        let start = FIRST_SPAN.as_secs_f64() * (1 << (span - 1)) as f64;
        bounds[span] = (start, start.recip());
        span += 1;
    }
    bounds
};

const SPAN_ENDS: [Duration; SPANS] = {
    let mut ends = [FIRST_SPAN; SPANS];
    let mut span = 1;
    while span < SPANS {
        ends[span] = FIRST_SPAN.saturating_mul(1 << span);
        span += 1;
    }
    ends
};

fn span_of(seconds: f64) -> usize {
    ((seconds / FIRST_SPAN.as_secs_f64()) as u32)
        .checked_ilog2()
        .map_or(0, |power| power as usize + 1)
}

impl Default for Returns {
    fn default() -> Self {
        Self {
            sessions: LruCache::new(MAX_SESSIONS),
            watched: Default::default(),
            next_ageing: Duration::MAX,
            tallies: Default::default(),
            kinds: Default::default(),
            hazards: [[PRIOR_HAZARD; SPANS]; KINDS],
            away: [std::array::from_fn(|span| (1.0 - PRIOR_HAZARD).powi(span as i32)); KINDS],
        }
    }
}

impl Returns {
    fn history(&self, session: ConversationId) -> History {
        self.sessions.peek(&session).copied().unwrap_or_default()
    }

    /// Where its last request went.
    pub fn home(&self, session: ConversationId) -> Option<WorkerId> {
        self.history(session).home
    }

    pub fn kind_of(&self, session: ConversationId) -> Kind {
        self.history(session).kind()
    }

    /// Whether its latest request followed a reply within [`SOON`].
    pub fn came_back_soon(&self, session: ConversationId) -> bool {
        self.history(session).came_back_soon
    }

    /// Notes where its request went, and returns where the one before did.
    pub fn set_home(&mut self, session: ConversationId, worker: WorkerId) -> Option<WorkerId> {
        let before = self.history(session);
        self.sessions.insert(session, History { home: Some(worker), ..before });
        before.home
    }

    /// Notes that a session's reply has ended, and says what kind of session it is by now.
    pub fn rest(&mut self, now: Duration, session: ConversationId) -> Kind {
        self.age(now);
        let before = self.history(session);
        let history = History {
            turns: (before.turns + 1).min(1 << KINDS),
            resting_since: Some(now),
            came_back_soon: false,
            ..before
        };
        self.sessions.insert(session, history);
        self.watch(0, (session, now));
        self.kinds = self.kinds.map(|share| share * (1.0 - KIND_WEIGHT));
        self.kinds[history.kind().0] += KIND_WEIGHT;
        history.kind()
    }

    /// Notes that a session has sent a request.
    pub fn wake(&mut self, now: Duration, session: ConversationId) {
        self.age(now);
        let Some(history) = self.sessions.get_mut(&session) else { return };
        if let Some(since) = history.resting_since.take() {
            let kind = history.kind();
            history.came_back_soon = now.saturating_sub(since) <= SOON;
            self.count(kind, span_of(now.saturating_sub(since).as_secs_f64()), true);
        }
    }

    /// Stops watching a session that has ended, and returns where its last request went.
    pub fn forget(&mut self, session: ConversationId) -> Option<WorkerId> {
        self.sessions.remove(&session)?.home
    }

    /// The kind that most recent rests have been of.
    pub fn commonest_kind(&self) -> Kind {
        Kind((0..KINDS).max_by(|&a, &b| self.kinds[a].total_cmp(&self.kinds[b])).unwrap_or(0))
    }

    /// The share of sessions of a kind that are still away this long after a reply.
    pub fn away(&self, kind: Kind, seconds: f64) -> f64 {
        let (table, span) = (&self.away[kind.0], span_of(seconds));
        let Some((start, per_second)) = SPAN_BOUNDS.get(span) else { return table[SPANS] };
        table[span] + (table[span + 1] - table[span]) * (seconds - start) * per_second
    }

    /// A rest that there is no room to watch is dropped whole, or only its return would be counted.
    fn watch(&mut self, span: usize, rest: (ConversationId, Duration)) {
        let room = (WATCHED_AT_FIRST << span).min(MAX_WATCHED);
        match self.watched.get_mut(span).filter(|watched| watched.len() < room) {
            Some(watched) => {
                watched.push_back(rest);
                self.next_ageing = self.next_ageing.min(rest.1 + SPAN_ENDS[span]);
            }
            None => self
                .sessions
                .peek_mut(&rest.0)
                .into_iter()
                .for_each(|history| history.resting_since = None),
        }
    }

    /// Counts the rests that have outlasted their span, and moves them on to the next.
    fn age(&mut self, now: Duration) {
        if now < self.next_ageing {
            return;
        }
        let mut next_ageing = Duration::MAX;
        for (span, length) in SPAN_ENDS.into_iter().enumerate() {
            let outlasted = |(_, since): &mut (_, Duration)| now >= *since + length;
            while let Some((session, since)) = self.watched[span].pop_front_if(outlasted) {
                if let Some(history) =
                    self.sessions.peek(&session).filter(|h| h.resting_since == Some(since))
                {
                    self.count(history.kind(), span, false);
                    self.watch(span + 1, (session, since));
                }
            }
            if let Some(&(_, since)) = self.watched[span].front() {
                next_ageing = next_ageing.min(since + length);
            }
        }
        self.next_ageing = next_ageing;
    }

    fn count(&mut self, kind: Kind, span: usize, returned: bool) {
        let Some(tally) = self.tallies[kind.0].get_mut(span) else { return };
        let kept = if tally.rests >= MEMORY_RESTS { 0.5 } else { 1.0 };
        *tally = Tally {
            rests: tally.rests * kept + 1.0,
            returns: tally.returns * kept + f64::from(returned),
        };
        let mut hazard = kind.0.checked_sub(1).map_or(PRIOR_HAZARD, |k| self.hazards[k][span]);
        for kind in kind.0..KINDS {
            let Tally { rests, returns } = self.tallies[kind][span];
            hazard = (returns + hazard * PRIOR_RESTS) / (rests + PRIOR_RESTS);
            let (hazards, away) = (&mut self.hazards[kind], &mut self.away[kind]);
            hazards[span] = hazard;
            for later in span..SPANS {
                away[later + 1] = away[later] * (1.0 - hazards[later]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn learns_how_many_return_and_when_from_sessions_that_never_say_goodbye() {
        let mut returns = Returns::default();
        for session in 0..400 {
            let ended = Duration::from_secs(session * 10);
            returns.rest(ended, ConversationId(session));
            if session % 4 > 0 {
                returns.wake(ended + Duration::from_secs(5), ConversationId(session));
            }
        }
        let away = [3.0, 9.0, 200.0].map(|seconds| returns.away(Kind(0), seconds));
        assert!(
            away[0] > 0.98 && away[1..].iter().all(|away| (away - 0.25).abs() < 0.01),
            "{away:?}"
        );
        assert!(
            (returns.away(Kind(1), 9.0) - away[1]).abs() < 1e-9,
            "it is unseen, so like the first"
        );
    }
}
