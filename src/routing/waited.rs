//! What a request can wait for in the router, and how long it has waited for each.

use std::ops::{Add, Sub};
use std::time::Duration;

use strum::{EnumCount, IntoStaticStr, VariantArray};

use super::HoldReason;

/// What a request waits for. The policy gives the first two reasons, and the dispatcher the others.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, EnumCount, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum WaitReason {
    /// See [`HoldReason::Room`].
    Room,
    /// See [`HoldReason::Prefill`].
    Prefill,
    /// A worker that takes requests, as during a pause or a restart.
    Worker,
    /// A slot under the limit on requests in flight. Such a request is *queued*, and not *held*.
    #[strum(serialize = "queue")]
    Slot,
}

impl WaitReason {
    pub(crate) const OF_HOLDS: [Self; 3] = [Self::Room, Self::Prefill, Self::Worker];

    pub(crate) fn is_the_policys(self) -> bool {
        matches!(self, Self::Room | Self::Prefill)
    }
}

impl From<HoldReason> for WaitReason {
    fn from(reason: HoldReason) -> Self {
        match reason {
            HoldReason::Room => Self::Room,
            HoldReason::Prefill => Self::Prefill,
        }
    }
}

/// How long a request has waited, for each reason.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Waited([Duration; WaitReason::COUNT]);

impl Waited {
    /// The time for one reason.
    pub fn of(&self, reason: WaitReason) -> Duration {
        self.0[reason as usize]
    }

    /// The time for any reason but a slot, which is what the longest hold limits.
    pub fn held(&self) -> Duration {
        WaitReason::OF_HOLDS.iter().map(|&reason| self.of(reason)).sum()
    }

    /// The time for all reasons.
    pub fn total(&self) -> Duration {
        self.0.iter().sum()
    }

    pub(crate) fn and(mut self, reason: WaitReason, more: Duration) -> Self {
        self.0[reason as usize] += more;
        self
    }
}

impl Add for Waited {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self(std::array::from_fn(|reason| self.0[reason] + more.0[reason]))
    }
}

impl Sub for Waited {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|reason| self.0[reason].saturating_sub(earlier.0[reason])))
    }
}
