//! The built-in rules, one to a file.
//!
//! They use only the crate's public items, so a user's policy can do all that they do.
//! `examples/copied_rules.rs` holds them to that, by compiling this folder from outside.

pub(crate) mod cache_aware;
pub(crate) mod consistent_hash;
pub(crate) mod dynamo;
pub(crate) mod dynamo_queue;
pub(crate) mod formula;
pub(crate) mod least_requests;
pub(crate) mod leastdelay;
pub(crate) mod leastwork;
pub(crate) mod llmd;
pub(crate) mod llmd_affinity;
pub(crate) mod llmd_gate;
pub(crate) mod lmetric;
pub(crate) mod power_of_two;
mod program;
pub(crate) mod random;
pub(crate) mod round_robin;
pub(crate) mod sticky;
pub(crate) mod sticky_least_loaded;
pub(crate) mod thunderagent;
pub(crate) mod unified;

use std::time::Duration;

/// The most sessions that a policy keeps in a table of its own.
const MAX_SESSIONS: usize = 25_000;

/// Seconds from a file or an estimate, which may be absurd, as a time that can be added to.
fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.clamp(0.0, 1e9)).unwrap_or_default()
}
