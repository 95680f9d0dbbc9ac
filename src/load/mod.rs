//! The measuring client, and the replayer built on it.

mod access;
mod body;
mod discover;
mod measure;
mod replay;

pub(crate) use access::Access;
pub(crate) use body::PromptFormat;
pub(crate) use discover::{DiscoveryError, Served};
pub(crate) use measure::{Probe, Target};
pub(crate) use replay::Replay;
