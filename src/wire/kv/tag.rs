//! The name that an attempt goes by in `X-Session-ID`, and so in the events that it causes.

use std::fmt;

const PREFIX: &str = "warmlane-";

/// It is random, so that replicas' tags differ and no client can choose another's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Tag(pub u64);

impl Tag {
    pub fn random() -> Self {
        Self(rand::random())
    }

    /// `None` for a session that some client has named.
    pub fn of_session(session: &str) -> Option<Self> {
        u64::from_str_radix(session.strip_prefix(PREFIX)?, 16).ok().map(Self)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{PREFIX}{:016x}", self.0)
    }
}
