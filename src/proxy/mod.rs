//! The production router: the routing core behind an HTTP server.
//!
//! ```text
//! frontend ─► request facts ─► Picker::pick ─► Lease ─► attempt ─► relay
//!                 └───── one RequestRecord, from arrival to end ─► accounting
//! ```
//!
//! Each part uses only those listed before it:
//!
//! - [`settings`], [`series`] and [`supervisor`] are what all of them stand on.
//! - [`fleet`] has the workers, and the routing core that all threads share.
//! - [`request`] has the record of a request, and [`accounting`] its consumers.
//! - [`picker`] chooses workers, and owns retries and timeouts. It knows nothing of HTTP.
//! - [`frontend`] is the clients' port.
//! - [`control`] keeps the fleet up to date, and [`admin`] is the operators' port.
//! - [`server`] puts them on their threads.

mod accounting;
mod admin;
mod control;
mod fleet;
mod frontend;
mod picker;
mod request;
mod series;
mod server;
mod settings;
mod supervisor;
#[cfg(test)]
mod tests;

pub(crate) use accounting::{AccessLogFile, Outputs, TraceFile};
pub(crate) use control::{Reloaded, Reloader};
pub(crate) use server::{AdminPort, Launch, Running};
pub(crate) use settings::{
    Discovery, EventSource, ExtraRoute, Failover, Keys, KvEvents, Limits, Link, Probes, Settings,
    Source, Tenant, Timeouts, WorkerSpec,
};
