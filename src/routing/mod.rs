//! What a policy sees and decides: workers' load, their caches, conversations and the queue.
//!
//! A [`Policy`] is shown a [`Scene`], which is one request with the workers that it may use, and
//! answers with a [`Choice`]. The [`Dispatcher`](crate::dispatch::Dispatcher) asks it, and keeps
//! the picture of the fleet up to date. Nothing here has a socket or a clock.

mod booking;
mod class;
mod costs;
mod demand;
mod facts;
mod index;
mod miss;
mod picture;
mod policy;
mod pool;
mod queue;
mod queueing;
mod replicas;
mod retention;
mod router;
mod scene;
mod sessions;
mod slow_start;
mod spec;
mod split;
mod sub_agents;
#[cfg(test)]
pub(crate) mod tests;
mod transfers;
mod unseen;
mod waited;
mod worker;
mod worker_set;
mod working_set;

pub use booking::Booking;
pub use class::{Class, TenantId};
pub use costs::CostModel;
pub(crate) use demand::{Backlog, Backlogs, Held};
pub(crate) use facts::{BlockChange, CacheReport, Fact, Shape};
pub use facts::{ConversationId, Outcome, PoolId, RequestId, SessionId, WorkerId};
pub use index::{IdleContext, Occupancy, Owner};
pub use miss::{Miss, MissCause, Reuse};
pub use policy::{Appraisal, Choice, Event, HoldReason, Policy, Score, Term};
pub(crate) use queue::{Line, Place, Queue};
pub use queueing::Queueing;
pub(crate) use replicas::{ReplicaId, StateDelta};
pub use router::Explanation;
pub(crate) use router::{Decision, Question, Router, Selection};
pub use scene::{Candidate, Scene};
pub(crate) use spec::{FORMULA, Rule, Rules, rule};
pub use spec::{PolicyError, PolicySpec};
pub(crate) use split::Leg;
pub use split::{PrefillPlace, Role};
pub use waited::{WaitReason, Waited};
pub use worker::Worker;
pub(crate) use worker_set::WorkerSet;

pub use crate::prefix::Usage;
