//! A request's place in a distributed trace.

use opentelemetry::trace::{SpanContext, SpanId};

use crate::prefix::hash_pair;

#[derive(Debug, Clone)]
pub(crate) struct Traced {
    /// Of the span for the whole request.
    pub own: SpanContext,
    /// The client's span, or the invalid id if the trace starts here.
    pub parent: SpanId,
}

impl Traced {
    pub fn child(&self, id: u64) -> SpanContext {
        let own = &self.own;
        let state = own.trace_state().clone();
        SpanContext::new(own.trace_id(), id.max(1).into(), own.trace_flags(), false, state)
    }

    /// Attempts count from 1. A span is made at its end, but its worker must be told its id before.
    pub fn attempt(&self, number: usize) -> SpanContext {
        self.child(hash_pair(u64::from_be_bytes(self.own.span_id().to_bytes()), number as u64))
    }
}
