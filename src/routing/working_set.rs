//! The contexts that a worker's running sessions would like kept, whether or not they fit its pool.

use std::time::Duration;

/// An idle session counts for about a minute. Its tokens are filed under the span in which it fell
/// idle, so that they lapse together and nothing has to visit them.
const SPAN_SECONDS: u64 = 10;
const SPANS: u64 = 7;

/// An idle session's part.
#[derive(Debug, Clone, Copy)]
pub(super) struct IdleTokens {
    span: u64,
    tokens: u32,
}

impl IdleTokens {
    /// 0 once it has lapsed.
    pub fn counted(self, now: Duration) -> u32 {
        if self.span + SPANS > now.as_secs() / SPAN_SECONDS { self.tokens } else { 0 }
    }
}

#[derive(Debug, Default)]
pub(super) struct WorkingSet {
    pub in_flight: u64,
    /// A ring of spans, each with its number and its tokens.
    idle: [(u64, u64); SPANS as usize],
}

impl WorkingSet {
    pub fn add_idle(&mut self, now: Duration, tokens: u32) -> IdleTokens {
        let span = now.as_secs() / SPAN_SECONDS;
        let entry = &mut self.idle[(span % SPANS) as usize];
        *entry = (span, u64::from(tokens) + if entry.0 == span { entry.1 } else { 0 });
        IdleTokens { span, tokens }
    }

    pub fn remove_idle(&mut self, context: IdleTokens) {
        let (span, tokens) = &mut self.idle[(context.span % SPANS) as usize];
        if *span == context.span {
            *tokens = tokens.saturating_sub(context.tokens.into());
        }
    }

    pub fn idle_tokens(&self, now: Duration) -> u64 {
        let recent =
            self.idle.iter().filter(|(span, _)| span + SPANS > now.as_secs() / SPAN_SECONDS);
        recent.map(|(_, tokens)| tokens).sum()
    }
}
