//! What one replica tells the others, and its bytes: MessagePack, with hashes and counts and no text.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::routing::{Backlogs, Fact, RequestId};

/// One process's identity. A router that restarts takes a new one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ReplicaId(pub u64);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct StateDelta {
    pub from: ReplicaId,
    /// When its first fact happened, or else when it was sent, on the sender's own clock.
    pub dated: Duration,
    /// What became of its own requests since its last delta.
    pub facts: Vec<Fact>,
    /// The facts are too old to say what is running, though they still say what is cached.
    pub is_late: bool,
    /// Now and then, all its requests in flight, which mends the load that lost deltas left.
    pub(super) snapshot: Option<Vec<InFlight>>,
    pub(super) holding: Option<Holding>,
    /// What it holds for each pool. Only a delta with a snapshot says.
    pub backlogs: Backlogs,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct InFlight {
    pub request: RequestId,
    pub is_decoding: bool,
}

/// The requests that a replica holds. They stay there, and the others only give way to them.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Holding {
    pub requests: u32,
    /// The first one's rank, in seconds after the time of sending.
    pub first_rank: f64,
}

impl StateDelta {
    /// Names the layout of the bytes. Any change to the types in a delta needs a new name.
    pub const FORMAT: &str = "v5";

    pub fn encode(&self) -> Vec<u8> {
        rmp_serde::to_vec(self).expect("a delta holds only the facts that can be written")
    }

    /// `None` for bytes that no replica could have written.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let is_sound = |fact: &Fact| match fact {
            Fact::Dispatched { shape, .. } => shape.prefix.is_well_formed() && shape.sequences > 0,
            _ => true,
        };
        rmp_serde::from_slice(bytes).ok().filter(|delta: &Self| delta.facts.iter().all(is_sound))
    }

    pub fn has_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    /// What is still true of it after it has been kept back.
    pub fn made_late(self) -> Self {
        Self { is_late: true, snapshot: None, holding: None, ..self }
    }
}
