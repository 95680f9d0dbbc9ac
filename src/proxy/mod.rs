//! The production router: the routing core behind an HTTP server.
//!
//! ```text
//! frontend ─► request facts ─► Picker::arrive ─► Lease ─► attempt ─► relay
//!                 └───── one RequestRecord, from arrival to end ─► accounting
//! ```
//!
//! Each part uses only those listed before it:
//!
//! - [`settings`], [`series`] and [`supervisor`] are what all of them stand on.
//! - [`fleet`] has the workers, and the dispatcher that all threads share.
//! - [`request`] has the record of a request, and [`accounting`] its consumers.
//! - [`picker`] carries a request through the dispatcher. It knows nothing of HTTP.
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

pub(crate) use accounting::{AccessLogFile, Outputs, RecordKey, TraceFile, Tracing};
pub(crate) use control::{Reloaded, Reloader};
pub(crate) use server::{AdminPort, Launch, Running};
pub(crate) use settings::{
    ApiServer, Discovery, DnsName, EventSource, ExtraRoute, HealthCheck, Keys, KvEvents, Limits,
    Link, Pods, Settings, Source, Tenant, WorkerFile, WorkerSpec,
};
