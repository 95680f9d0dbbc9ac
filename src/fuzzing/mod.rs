//! What the targets in `fuzz/` call. Each feeds a parser, and panics if its result is wrong.

mod metrics;

pub use metrics::metrics_pages;
