//! The sockets and protocols that the proxy, the mock and the measuring client share.

mod address;
mod client;
mod connection;
mod framing;
mod pool;
mod port;
mod reply_body;
mod server;
mod socket;
mod tls;
pub(crate) mod zmtp;

pub(crate) use address::Address;
pub(crate) use client::{Call, Client, ClientSettings, FetchError, SendError, root_cause};
#[cfg(fuzzing)]
pub(crate) use framing::read_in_pieces;
pub(crate) use port::Port;
pub(crate) use reply_body::ReplyBody;
pub(crate) use server::{BindError, Server, accept, bind, resolve};
pub(crate) use tls::{Identity, Renewal, TlsError, client_tls};

/// A bearer token, kept where it can't reach a log by accident.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret(http::HeaderValue);

impl Secret {
    /// The value of an `Authorization` header.
    pub fn bearer(&self) -> http::HeaderValue {
        self.0.clone()
    }

    /// Compares in time that doesn't depend on where the two differ.
    pub fn matches(&self, offered: &[u8]) -> subtle::Choice {
        subtle::ConstantTimeEq::ct_eq(&self.0.as_bytes()["Bearer ".len()..], offered)
    }

    /// `None` if the key is empty, or has characters that a header can't carry.
    pub fn new(key: &str) -> Option<Self> {
        let mut value = http::HeaderValue::try_from(format!("Bearer {}", key.trim())).ok()?;
        value.set_sensitive(true);
        (!key.trim().is_empty()).then_some(Self(value))
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Secret")
    }
}
