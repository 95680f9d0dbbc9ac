//! The sessions whose prompts fill one worker's KV pool, in the order that it would evict them.

use std::time::Duration;

use super::returns::Kind;
use crate::routing::{Booking, SessionId};

/// Bounds a decision's cost. Past it the smallest session is forgotten, and only its room counts.
const MAX_RESIDENTS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum State {
    /// It has a request in flight here.
    Running,
    /// It has a request that the router is holding.
    Held {
        seen: Duration,
    },
    Resting {
        since: Duration,
        kind: Kind,
    },
    /// It has moved to another worker, and what it left is of no use.
    Gone,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Resident {
    session: SessionId,
    pub state: State,
    /// Where its cached prompt ends.
    pub tokens: u32,
    /// The part of that which it brought itself, and doesn't owe to another session.
    pub own_tokens: u32,
    /// Tokens of no further use that would be evicted just before it.
    pub waste_before: u32,
}

impl Resident {
    pub fn is(&self, session: SessionId) -> bool {
        self.session == session && self.state != State::Gone
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Residents {
    /// Least recently used first.
    list: Vec<Resident>,
    pub long_prefill_ended: Option<Duration>,
}

impl Residents {
    pub fn iter(&self) -> impl Iterator<Item = &Resident> {
        self.list.iter()
    }

    pub fn used_tokens(&self) -> u64 {
        self.iter().map(|r| u64::from(r.own_tokens) + u64::from(r.waste_before)).sum()
    }

    /// The part of a prompt's hit that the session itself had brought.
    pub fn own_hit(&self, session: SessionId, hit: u32) -> u32 {
        let resident = self.iter().find(|resident| resident.is(session));
        resident.map_or(0, |r| r.own_tokens.saturating_sub(r.tokens.saturating_sub(hit)))
    }

    pub fn set_state(&mut self, session: SessionId, state: State) {
        if let Some(resident) = self.list.iter_mut().find(|resident| resident.is(session)) {
            resident.state = state;
        }
    }

    pub fn begin(&mut self, booking: &Booking) {
        let kept = self.own_hit(booking.session(), booking.tokens() - booking.uncached());
        self.renew(booking, State::Running, kept, kept.saturating_add(booking.uncached()), 0);
    }

    /// The reply is waste, since the next prompt's estimate counts it as new.
    pub fn end(&mut self, booking: &Booking, state: State, output_tokens: u32) {
        let kept = self.own_hit(booking.session(), booking.tokens());
        self.renew(booking, state, kept, kept, output_tokens);
    }

    /// Takes back what a request would have brought, had the worker served it.
    pub fn retract(&mut self, booking: &Booking, state: State) {
        let session = booking.session();
        self.list.retain_mut(|resident| {
            if !resident.is(session) {
                return true;
            }
            resident.tokens = booking.tokens() - booking.uncached();
            resident.own_tokens = resident.own_tokens.saturating_sub(booking.uncached());
            resident.state = state;
            resident.own_tokens > 0 || resident.waste_before > 0
        });
    }

    /// Makes a session the most recently used. Of what it had, all but `kept` becomes waste.
    fn renew(
        &mut self,
        booking: &Booking,
        state: State,
        kept: u32,
        own_tokens: u32,
        waste_before: u32,
    ) {
        let session = booking.session();
        let before = self.list.iter().position(|resident| resident.is(session));
        self.list.push(Resident {
            session,
            state,
            tokens: booking.tokens(),
            own_tokens,
            waste_before,
        });
        if let Some(place) = before {
            self.list[place].own_tokens -= kept;
            self.make_waste(place);
        }
        if self.list.len() > MAX_RESIDENTS {
            let worth = |&place: &usize| {
                (self.list[place].state != State::Gone, self.list[place].own_tokens)
            };
            self.make_waste((0..MAX_RESIDENTS).min_by_key(worth).unwrap_or(0));
        }
        self.evict(self.used_tokens().saturating_sub(booking.kv_tokens.into()));
    }

    /// It must not be the last.
    fn make_waste(&mut self, place: usize) {
        let Resident { own_tokens, waste_before, .. } = self.list.remove(place);
        let waste = &mut self.list[place].waste_before;
        *waste = waste.saturating_add(own_tokens).saturating_add(waste_before);
    }

    fn evict(&mut self, mut excess: u64) {
        let mut take = |tokens: &mut u32| {
            let taken = excess.min((*tokens).into()) as u32;
            (excess, *tokens) = (excess - u64::from(taken), *tokens - taken);
            taken
        };
        self.list.retain_mut(|resident| {
            take(&mut resident.waste_before);
            if resident.state != State::Running {
                resident.tokens = resident.tokens.saturating_sub(take(&mut resident.own_tokens));
            }
            resident.state == State::Running || resident.own_tokens > 0 || resident.waste_before > 0
        });
    }
}
