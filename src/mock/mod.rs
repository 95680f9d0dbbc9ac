//! The engine model behind vLLM's or SGLang's HTTP interface, on the real clock.

mod control;
mod events;
mod generate;
mod lifecycle;
mod pages;
mod publisher;
mod reply;
mod request;
mod routes;
mod settings;
#[cfg(test)]
mod tests;
mod tokens;
mod transfer;
mod worker;

pub(crate) use self::lifecycle::{KvPorts, Mock, MockError, MockFleet};
pub(crate) use self::settings::{DEFAULT_MODEL, EngineKind, MockSettings};
