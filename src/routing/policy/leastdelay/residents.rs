//! Whose prompts lie idle in one worker's KV pool, in the order that it would evict them.

use std::time::Duration;

use super::returns::Kind;
use crate::routing::index::{IdleRun, LastUse};
use crate::routing::{Booking, Candidate, Class, ConversationId, HoldReason, Outcome, Scene};

/// Bounds a decision's cost. Past it, the two neighbours that are smallest together become one.
const MAX_RESIDENTS: usize = 16;
/// A held request that is this late in being offered again has lost its client.
const HOLD_OVERDUE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum State {
    /// Its reply has ended, and it may come back.
    Resting,
    /// It is back, and the router is holding its request.
    Held { reason: HoldReason, until: Duration },
}

impl State {
    pub fn waits_for(self, wanted: HoldReason, now: Duration) -> bool {
        matches!(self, Self::Held { reason, until } if reason == wanted && now <= until + HOLD_OVERDUE)
    }
}

/// A session, or several small ones that fell idle one after another.
#[derive(Debug, Clone, Copy)]
pub(super) struct Resident {
    /// `None` for several.
    session: Option<ConversationId>,
    /// The first and the last use that its blocks bear.
    uses: (LastUse, LastUse),
    pub state: State,
    since: Duration,
    pub kind: Kind,
    pub class: Class,
    /// Where its prompt ends.
    pub prompt_tokens: u32,
    /// What it has idle, which leaves out a prefix that a later request has used.
    pub tokens: u32,
    /// What one session had of that when it fell idle.
    first_tokens: u32,
    /// Tokens of no further use that would be evicted just before it.
    waste_before: u32,
}

impl Resident {
    fn has(&self, last_use: LastUse) -> bool {
        (self.uses.0..=self.uses.1).contains(&last_use)
    }

    fn is(&self, session: ConversationId) -> bool {
        self.session == Some(session)
    }

    pub fn tokens_each(&self) -> u32 {
        self.tokens.min(self.first_tokens).max(1)
    }

    pub fn sessions(&self) -> f64 {
        f64::from(self.tokens) / f64::from(self.tokens_each())
    }

    pub fn rested_seconds(&self, now: Duration) -> f64 {
        now.saturating_sub(self.since).as_secs_f64()
    }

    fn room(&self) -> u32 {
        self.tokens.saturating_add(self.waste_before)
    }

    /// Itself and the one before it, taken to be like whichever has more.
    fn joined_to(self, older: Self) -> Self {
        let larger = if older.tokens > self.tokens { older } else { self };
        Self {
            session: None,
            uses: (older.uses.0, self.uses.1),
            state: State::Resting,
            tokens: self.tokens.saturating_add(older.tokens),
            waste_before: self.waste_before.saturating_add(older.waste_before),
            ..larger
        }
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Residents {
    /// Least recently used first. The oldest may have been evicted since the last reply ended.
    list: Vec<Resident>,
    /// Tokens of no further use that are newer than them all.
    waste_after: u32,
}

impl Residents {
    /// Each resident, with what it would lose if the request took `wanted` more tokens of the pool.
    pub fn evictions(
        &self,
        scene: &Scene<'_>,
        candidate: &Candidate<'_>,
        wanted: f64,
    ) -> Evictions<'_> {
        let (occupancy, listed) = (scene.occupancy(candidate), self.tokens() as f64);
        Evictions {
            residents: self.list.iter(),
            session: scene.conversation(),
            hit: candidate.hit,
            hit_last_used: scene.last_use_of_hit(candidate),
            gone: (listed - occupancy.idle as f64).max(0.0),
            to_evict: listed + occupancy.in_use as f64 + wanted - scene.capacity(candidate),
            waste_after: self.waste_after.into(),
        }
    }

    fn tokens(&self) -> u64 {
        let rooms = self.list.iter().map(Resident::room).chain([self.waste_after]);
        rooms.map(u64::from).sum()
    }

    pub fn set_state(&mut self, session: ConversationId, state: State) {
        if let Some(resident) = self.list.iter_mut().rfind(|resident| resident.is(session)) {
            resident.state = state;
        }
    }

    /// Takes out the idle blocks that a request has taken up.
    pub fn reuse(&mut self, run: IdleRun) {
        let position = self.list.partition_point(|resident| resident.uses.1 < run.last_use);
        let tokens = match self.list.get_mut(position) {
            Some(resident) if resident.has(run.last_use) => &mut resident.tokens,
            Some(resident) => &mut resident.waste_before,
            None => &mut self.waste_after,
        };
        *tokens = tokens.saturating_sub(run.tokens);
    }

    /// Notes that a session has gone on, so that what it still has here is of no use.
    pub fn abandon(&mut self, session: ConversationId) {
        if let Some(position) = self.list.iter().position(|resident| resident.is(session)) {
            let room = self.list.remove(position).room();
            let next = self.list.get_mut(position);
            let waste = next.map_or(&mut self.waste_after, |next| &mut next.waste_before);
            *waste = waste.saturating_add(room);
        }
    }

    /// Adds what an ended request left. Its reply is waste, since the next prompt counts it as new.
    pub fn add(&mut self, now: Duration, booking: &Booking, outcome: Outcome, kind: Kind) {
        let IdleRun { last_use, tokens } = booking.left.prompt;
        self.waste_after = self.waste_after.saturating_add(booking.left.reply_tokens);
        if tokens > 0 {
            self.list.push(Resident {
                session: Some(booking.conversation()),
                class: booking.class,
                uses: (last_use, last_use),
                state: State::Resting,
                since: now,
                kind,
                prompt_tokens: if booking.was_refused(outcome) {
                    booking.hit
                } else {
                    booking.tokens()
                },
                tokens,
                first_tokens: tokens,
                waste_before: std::mem::take(&mut self.waste_after),
            });
        }
        self.evict(self.tokens().saturating_sub(booking.left.idle_tokens));
        if self.list.len() > MAX_RESIDENTS {
            let together = |&newer: &usize| {
                self.list[newer - 1].tokens.saturating_add(self.list[newer].tokens)
            };
            let newer = (1..self.list.len()).min_by_key(together).unwrap_or(1);
            self.list[newer - 1] = self.list.remove(newer).joined_to(self.list[newer - 1]);
        }
    }

    fn evict(&mut self, mut excess: u64) {
        let mut take = |tokens: &mut u32| {
            let taken = excess.min((*tokens).into()) as u32;
            (excess, *tokens) = (excess - u64::from(taken), *tokens - taken);
            taken
        };
        self.list.retain_mut(|resident| {
            take(&mut resident.waste_before);
            let evicted = take(&mut resident.tokens);
            if resident.session.is_some() {
                resident.prompt_tokens = resident.prompt_tokens.saturating_sub(evicted);
            }
            resident.room() > 0
        });
        take(&mut self.waste_after);
    }
}

/// What a request would do to one resident.
#[derive(Debug, Clone, Copy)]
pub(super) struct Prospect<'a> {
    pub resident: &'a Resident,
    /// The request goes on from it, under that session's name or not.
    pub is_own: bool,
    pub lost_tokens: f64,
}

/// A walk through a worker's residents, in the order of eviction.
#[derive(Debug)]
pub(super) struct Evictions<'a> {
    residents: std::slice::Iter<'a, Resident>,
    session: ConversationId,
    hit: u32,
    hit_last_used: Option<LastUse>,
    /// Of the tokens ahead, those that are evicted already, and those that will be with them.
    gone: f64,
    to_evict: f64,
    waste_after: f64,
}

impl Evictions<'_> {
    /// Whether the residents so far have not made room enough.
    pub fn has_more(&self) -> bool {
        self.to_evict > self.gone.max(0.0)
    }

    /// The tokens that are still missing once the walk is over.
    pub fn shortfall(&self) -> f64 {
        (self.to_evict - self.waste_after).max(0.0)
    }

    /// Goes past some tokens, and says how many of them the request evicts.
    fn pass(&mut self, tokens: u32) -> f64 {
        let lost = (self.to_evict.min(tokens.into()) - self.gone.max(0.0)).max(0.0);
        self.to_evict -= f64::from(tokens);
        self.gone -= f64::from(tokens);
        lost
    }
}

impl<'a> Iterator for Evictions<'a> {
    type Item = Prospect<'a>;

    fn next(&mut self) -> Option<Prospect<'a>> {
        let resident = self.residents.next()?;
        let has_hit = self.hit_last_used.is_some_and(|last_use| resident.has(last_use));
        let is_continued = resident.session.is_some() && self.hit > resident.prompt_tokens / 2;
        let is_own = resident.is(self.session) || has_hit && is_continued;
        // What the request takes up is not evicted, and so makes no room.
        let taken_up = if is_own || has_hit { resident.tokens.min(self.hit) } else { 0 };
        self.pass(resident.waste_before);
        Some(Prospect { resident, is_own, lost_tokens: self.pass(resident.tokens - taken_up) })
    }
}
