//! Where replicas meet.

use std::fmt;
use std::str::FromStr;

use redis::io::tcp::TcpSettings;
use redis::{Client, ConnectionInfo};

/// A Redis server. Its password is never shown.
#[derive(Debug, Clone)]
pub(crate) struct RedisUrl(pub Client);

impl FromStr for RedisUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let open = |info: ConnectionInfo| {
            Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
        };
        let client = text.trim().parse().and_then(open);
        client
            .map(Self)
            .map_err(|_| "expected redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS")
    }
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let info = self.0.get_connection_info();
        write!(formatter, "{}/{}", info.addr(), info.redis_settings().db())
    }
}
