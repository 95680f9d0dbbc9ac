//! The clients' port: HTTP on both sides of the picker.
//!
//! A request comes in by [`routes`], and [`inference`] reads its body and its [`facts`]. Then
//! [`forward`] makes an [`attempt`] at each worker that the dispatcher gives, until it has a [`conclusion`].
//! A [`split`] one goes to its prefill worker first.
//! A reply is passed on by a [`relay`]. A stream whose answer is slow to come is a [`waiting`] one.

mod attempt;
pub(crate) mod browser;
mod conclusion;
mod errors;
mod facts;
mod forward;
mod headers;
mod inbound;
mod inference;
mod keep_alive;
mod limiter;
mod models;
mod relay;
mod route;
mod routes;
mod sessions;
mod sglang;
mod split;
mod state;
mod upload;
mod waiting;
mod whole_events;
mod worker_reply;

pub(crate) use self::errors::{error_response, refusal_response};
pub(crate) use self::facts::read_facts;
pub(crate) use self::headers::is_authorized;
pub(crate) use self::limiter::Limiter;
pub(crate) use self::route::Route;
pub(crate) use self::routes::app;
pub(crate) use self::state::Frontend;
