//! What the targets in `fuzz/` call. Each feeds a parser, and panics if its result is wrong.

mod kv;
mod metrics;
mod replies;
mod requests;
mod traces;

pub use kv::kv_events;
pub use metrics::metrics_pages;
pub use replies::replies;
pub use requests::request_view;
pub use traces::traces;
