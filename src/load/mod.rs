//! The measuring client, and the replayer built on it.

mod access;
mod body;
mod discover;
mod measure;
mod replay;

pub(crate) use access::Access;
pub(crate) use body::{Forced, PromptFormat, forced_completion};
pub(crate) use discover::{DiscoveryError, Served};
pub(crate) use measure::{Measurement, Probe, Target, UNREACHABLE};
pub(crate) use replay::Replay;
