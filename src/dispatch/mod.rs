//! The router, as a state machine with no sockets and no clock.
//!
//! The proxy, the simulator and the tests all drive the same [`Dispatcher`]. It keeps every request
//! from its arrival to its end, in one queue while it waits. It asks the [`Policy`] where requests
//! go, and decides for itself which workers are healthy, who is to blame for a failure, and what
//! is tried again.
//!
//! 1. Feed events in: [`arrive`], [`prefill_ended`], [`first_token`], [`attempt_ended`],
//!    [`withdraw`], [`probed`].
//! 2. After any of those, ask [`next_wake`] when it next wants attention.
//! 3. At that time, call [`poll`] for the waiting requests that now have an answer.
//!
//! Times are durations since any fixed origin, and must not go backwards.
//!
//! ```
//! use std::sync::Arc;
//! use std::time::Duration;
//!
//! use warmlane::Prefix;
//! use warmlane::dispatch::*;
//! use warmlane::routing::{PolicySpec, RequestId, Usage, WorkerId};
//!
//! let policy = PolicySpec::preset("leastdelay")?.build();
//! let mut dispatcher = Dispatcher::new(policy, DispatchSettings::default());
//! let (now, request) = (Duration::ZERO, RequestId(1));
//! for worker in [WorkerId(1), WorkerId(2)] {
//!     dispatcher.add_worker(now, worker, WorkerInfo::with_kv_tokens(100_000));
//!     dispatcher.probed(now, worker, ProbeResult::Passed);
//! }
//!
//! let arrival = Arrival::new(request, Arc::new(Prefix::from_token_ids(&[1, 2, 3])));
//! let Answer::Send(first) = dispatcher.arrive(now, arrival) else { panic!() };
//! let refused = AttemptEnd::Failed(AttemptError::NotListening);
//! let next = dispatcher.attempt_ended(now, request, refused, Usage::default());
//! assert!(matches!(next, Next::Retry(Answer::Send(second)) if second.worker != first.worker));
//! # Ok::<(), warmlane::routing::PolicyError>(())
//! ```
//!
//! [`Policy`]: crate::routing::Policy
//! [`arrive`]: Dispatcher::arrive
//! [`prefill_ended`]: Dispatcher::prefill_ended
//! [`first_token`]: Dispatcher::first_token
//! [`attempt_ended`]: Dispatcher::attempt_ended
//! [`withdraw`]: Dispatcher::withdraw
//! [`probed`]: Dispatcher::probed
//! [`next_wake`]: Dispatcher::next_wake
//! [`poll`]: Dispatcher::poll

mod answer;
mod arrival;
mod attempts;
mod blame;
mod breaker;
mod budget;
mod dispatcher;
mod error;
mod health;
mod history;
mod members;
mod offer;
mod patience;
mod request;
mod settings;
mod split;
#[cfg(test)]
mod tests;
mod waiting;
mod wanted;
mod workers;

pub use answer::{Answer, AttemptEnd, Denial, Dispatch, Next, RemotePrefill, Waiting};
pub use arrival::{Arrival, ModelId, Needs};
pub(crate) use arrival::{ClientKey, RouteId};
pub use dispatcher::Dispatcher;
pub use error::AttemptError;
pub(crate) use error::AttemptOutcome;
pub(crate) use health::Pause;
pub use health::WorkerState;
pub use members::{ModelList, WorkerInfo};
pub use settings::{DispatchSettings, Failover, Probes, QueueLimits, Timeout, Timeouts};
pub(crate) use split::KV_LEASE;
pub(crate) use wanted::WorkersWanted;
pub use workers::ProbeResult;
pub(crate) use workers::{EngineReading, StateChange};
