//! When sessions come back after a reply, learned as a life table.
//!
//! A session that has ended looks like one that is still thinking, so every rest counts for as
//! long as it has lasted, whether or not it has ended (as in a Kaplan-Meier estimate).

use std::collections::VecDeque;
use std::time::Duration;

use hashlink::LruCache;

use crate::policies::MAX_SESSIONS;
use crate::routing::ConversationId;

/// Rests are counted in spans that double, from a quarter of a second to about 17 minutes.
const SPANS: usize = 13;
const FIRST_SPAN: Duration = Duration::from_millis(250);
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
const WATCHED_AT_FIRST: usize = 64;
const MAX_WATCHED: usize = 4096;

/// The time since a conversation's last reply.
#[derive(Debug, Clone, Copy)]
struct Rest {
    since: Duration,
    kind: usize,
    weight: f64,
}

fn kind_after(turns: u32) -> usize {
    (turns.clamp(1, 1 << KINDS).next_power_of_two().ilog2() as usize).min(KINDS - 1)
}

#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    rests: f64,
    returns: f64,
}

#[derive(Debug, Clone)]
pub(super) struct Returns {
    sessions: LruCache<ConversationId, Rest>,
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
    /// Notes that a conversation's reply has ended. A typical prompt's rest has a `weight` of 1.
    pub fn rest(&mut self, now: Duration, session: ConversationId, turns: u32, weight: f64) {
        self.age(now);
        let kind = kind_after(turns);
        self.sessions.insert(session, Rest { since: now, kind, weight });
        self.watch(0, (session, now));
        self.kinds = self.kinds.map(|share| share * (1.0 - KIND_WEIGHT * weight));
        self.kinds[kind] += KIND_WEIGHT * weight;
    }

    /// Notes that a conversation has sent a request.
    pub fn wake(&mut self, now: Duration, session: ConversationId) {
        self.age(now);
        if let Some(rest) = self.sessions.remove(&session) {
            self.count(rest, span_of(now.saturating_sub(rest.since).as_secs_f64()), true);
        }
    }

    /// Stops watching a conversation that has ended.
    pub fn forget(&mut self, session: ConversationId) {
        self.sessions.remove(&session);
    }

    /// About how many turns most conversations have had when they fall idle.
    pub fn commonest_turns(&self) -> u32 {
        1 << (0..KINDS).max_by(|&a, &b| self.kinds[a].total_cmp(&self.kinds[b])).unwrap_or(0)
    }

    /// The idle time that keeping such a context costs for each return that it gains, if it is kept
    /// for as long as makes that least.
    pub fn seconds_per_return(&self, turns: u32, idle: f64) -> f64 {
        let table = &self.away[kind_after(turns)];
        let away_now = self.away(turns, idle);
        let mut least = f64::INFINITY;
        let mut kept = 0.0;
        let mut before = (idle, away_now);
        for span in span_of(idle)..SPANS {
            let end = SPAN_ENDS[span].as_secs_f64();
            let away = table[span + 1];
            kept += (end - before.0) * before.1.midpoint(away);
            if kept >= least * away_now {
                break;
            }
            least = least.min(kept / (away_now - away).max(0.0));
            before = (end, away);
        }
        least
    }

    /// The chance that a conversation which has been `idle` so long returns within more `seconds`.
    pub fn chance_within(&self, turns: u32, idle: f64, seconds: f64) -> f64 {
        (1.0 - self.away(turns, idle + seconds) / self.away(turns, idle)).max(0.0)
    }

    /// The share of conversations that are still away this long after a reply.
    fn away(&self, turns: u32, seconds: f64) -> f64 {
        let table = &self.away[kind_after(turns)];
        let span = span_of(seconds);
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
            None => _ = self.sessions.remove(&rest.0),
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
                if let Some(&rest) = self.sessions.peek(&session).filter(|rest| rest.since == since)
                {
                    self.count(rest, span, false);
                    self.watch(span + 1, (session, since));
                }
            }
            if let Some(&(_, since)) = self.watched[span].front() {
                next_ageing = next_ageing.min(since + length);
            }
        }
        self.next_ageing = next_ageing;
    }

    fn count(&mut self, Rest { kind, weight, .. }: Rest, span: usize, returned: bool) {
        let Some(tally) = self.tallies[kind].get_mut(span) else { return };
        let kept = if tally.rests >= MEMORY_RESTS { 0.5 } else { 1.0 };
        *tally = Tally {
            rests: tally.rests * kept + weight,
            returns: tally.returns * kept + weight * f64::from(returned),
        };
        let mut hazard = kind.checked_sub(1).map_or(PRIOR_HAZARD, |k| self.hazards[k][span]);
        for kind in kind..KINDS {
            let Tally { rests, returns } = self.tallies[kind][span];
            hazard = (returns + hazard * PRIOR_RESTS) / (rests + PRIOR_RESTS);
            let hazards = &mut self.hazards[kind];
            let away = &mut self.away[kind];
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

    /// Of each four sessions, so many return after 5 s. Ten tiny ones that don't go beside each.
    fn learned(returning: u64) -> Returns {
        let mut returns = Returns::default();
        for session in 0..400 {
            let ended = Duration::from_secs(session * 10);
            returns.rest(ended, ConversationId(session), 1, 1.0);
            (1..=10).for_each(|n| returns.rest(ended, ConversationId(session + 1000 * n), 1, 1e-4));
            if session % 4 < returning {
                returns.wake(ended + Duration::from_secs(5), ConversationId(session));
            }
        }
        returns
    }

    #[test]
    fn learns_how_many_return_and_when_from_sessions_that_never_say_goodbye() {
        let returns = learned(3);
        let away = [3.0, 9.0, 200.0].map(|seconds| returns.away(1, seconds));
        assert!(
            away[0] > 0.98 && away[1..].iter().all(|away| (away - 0.25).abs() < 0.01),
            "{away:?}"
        );
        assert!((returns.away(2, 9.0) - away[1]).abs() < 1e-9, "it is unseen, so like the first");
    }

    #[test]
    fn a_return_costs_the_idle_time_of_those_that_are_kept_in_vain_too() {
        let seconds = |returning, idle| learned(returning).seconds_per_return(1, idle);
        // Returns are known only to lie between 4 s and 8 s.
        assert!((seconds(4, 0.0) - 6.0).abs() < 0.2, "{}", seconds(4, 0.0));
        assert!((seconds(2, 0.0) - 14.0).abs() < 0.5, "{}", seconds(2, 0.0));
        assert!(seconds(0, 0.0) > 300.0 && seconds(2, 10.0) > 300.0);
    }
}
