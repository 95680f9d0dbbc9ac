//! What a live process needs and a simulation doesn't: the real clock, and output that may be slow.

pub(crate) mod clock;
pub(crate) mod line_queue;
