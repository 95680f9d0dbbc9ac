//! What one replica tells the others.

use std::time::Duration;

use crate::routing::{Fact, RequestId};

/// One process's identity. A router that restarts takes a new one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ReplicaId(pub u64);

#[derive(Debug, Clone)]
pub(crate) struct StateDelta {
    pub from: ReplicaId,
    /// When its first fact happened, or else when it was sent, on the sender's own clock.
    pub dated: Duration,
    /// What became of its own requests since its last delta.
    pub facts: Vec<Fact>,
    /// The facts are too old to say what is running, though they still say what is cached.
    pub is_late: bool,
    /// Now and then, all its requests in flight, which mends the load that lost deltas left.
    pub snapshot: Option<Vec<InFlight>>,
    pub holding: Option<Holding>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct InFlight {
    pub request: RequestId,
    pub is_decoding: bool,
}

/// The requests that a replica holds. They stay there, and the others only give way to them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Holding {
    pub requests: u32,
    /// The first one's rank, in seconds after the time of sending.
    pub first_rank: f64,
}
