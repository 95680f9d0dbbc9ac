//! A request whose prompt is computed on one worker, and whose reply is generated on another.

use serde::{Deserialize, Serialize};

use super::{PoolId, RequestId, WorkerId};

/// What a worker is given to do.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    /// It generates replies, and computes the prompts that no prefill worker has.
    #[default]
    Decode,
    /// It only computes prompts, whose KV a decode worker then pulls.
    Prefill,
}

/// Where a request's prompt is computed, if its scene has a prefill side.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum PrefillPlace {
    /// On the prefill worker that the policy chooses when it is shown that side.
    #[default]
    Remote,
    /// On this prefill worker.
    On(WorkerId),
    /// On the worker that generates the reply.
    Local,
}

/// The part of a request that one worker is given.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Leg {
    #[default]
    Whole,
    Prefill,
    Decode {
        prefill_worker: WorkerId,
        prefill_hit: u32,
    },
}

impl Leg {
    pub fn prefill_worker(self) -> Option<WorkerId> {
        if let Self::Decode { prefill_worker, .. } = self { Some(prefill_worker) } else { None }
    }
}

impl PoolId {
    /// A model's prefill workers are a pool of their own, since they are timed, judged and scaled
    /// apart. Applied twice, this gives the model's pool back.
    pub(crate) fn in_role(self, role: Role) -> Self {
        if role == Role::Prefill { Self(!self.0) } else { self }
    }
}

impl RequestId {
    /// The name under which its prefill leg is booked.
    pub(crate) fn prefill_leg(self) -> Self {
        Self(!self.0)
    }
}
