//! The routing core: a state machine with no sockets and no clock.
//!
//! [`Fact`]s update a [`Router`]'s picture of the fleet, and its [`Policy`] reads that picture to
//! answer each [`Arrival`]. The proxy and the simulator drive it the same way:
//!
//! 1. Feed events in with [`Router::arrive`], [`Router::apply`] and [`Router::withdraw`].
//! 2. After any of those, ask [`Router::next_wake`] when it next wants attention.
//! 3. At that time, call [`Router::poll`] for the held requests that now have an answer.
//!
//! Times are durations since any fixed origin, and must not go backwards.

mod arrival;
mod booking;
mod capacity;
mod class;
mod costs;
mod facts;
mod fleet;
mod held;
mod index;
mod policy;
mod pool;
mod queueing;
mod replicas;
mod router;
mod scene;
mod sessions;
mod slow_start;
#[cfg(test)]
mod tests;
mod unseen;
mod view;
mod worker;
mod working_set;

pub use arrival::{Allowed, Answer, Arrival, Dispatch, Explanation};
pub use booking::{Booking, Milestone};
pub use class::{Class, TenantId};
pub use costs::CostModel;
pub(crate) use facts::{BlockChange, CacheReport};
pub use facts::{Fact, Outcome, PoolId, RequestId, SessionId, Standing, WorkerId};
pub(crate) use held::{Waited, Waiting};
pub use policy::{Choice, HoldReason, Policy, PolicyError, PolicySpec, Score, Term};
pub(crate) use replicas::{Holding, InFlight, ReplicaId, StateDelta};
pub use router::{Router, RouterSettings};
pub use scene::{Candidate, Scene};
pub use worker::Worker;

pub use crate::usage::Usage;
