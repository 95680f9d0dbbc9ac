//! A session as the published session schedulers count it, which they call a program.

use std::time::Duration;

use crate::routing::{Booking, Usage, WorkerId};

#[derive(Debug, Clone, Copy)]
pub(super) struct Program {
    /// Where it runs, or last ran if it is paused.
    pub worker: WorkerId,
    pub is_paused: bool,
    /// Prompt and output of its last turn, and when that ended.
    last_tokens: u32,
    last_end: Duration,
    turns_in_flight: u32,
    tokens_in_flight: u64,
}

impl Program {
    pub fn on(worker: WorkerId) -> Self {
        Self {
            worker,
            is_paused: false,
            last_tokens: 0,
            last_end: Duration::ZERO,
            turns_in_flight: 0,
            tokens_in_flight: 0,
        }
    }

    /// Prefixes that it shares with others count in full.
    pub fn tokens(&self) -> u64 {
        self.tokens_in_flight.max(self.last_tokens.into())
    }

    pub fn idle_since(&self) -> Option<Duration> {
        (self.turns_in_flight == 0).then_some(self.last_end)
    }

    pub fn begin(self, booking: &Booking) -> Self {
        Self {
            worker: booking.worker(),
            is_paused: false,
            turns_in_flight: self.turns_in_flight + 1,
            tokens_in_flight: self.tokens_in_flight + u64::from(booking.tokens()),
            ..self
        }
    }

    pub fn end(self, now: Duration, booking: &Booking, usage: Usage) -> Self {
        let prompt = usage.prompt_tokens.unwrap_or(booking.tokens());
        Self {
            last_tokens: prompt
                .saturating_add(usage.output_tokens.unwrap_or(0))
                .min(booking.kv_tokens()),
            last_end: now,
            turns_in_flight: self.turns_in_flight.saturating_sub(1),
            tokens_in_flight: self.tokens_in_flight.saturating_sub(booking.tokens().into()),
            ..self
        }
    }
}
