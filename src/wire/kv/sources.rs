//! ZeroMQ endpoints, and vLLM's `/kv_event_sources` page, which lists its own.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Endpoint {
    /// A name, an address without brackets, or `*`.
    pub host: String,
    pub port: u16,
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.strip_prefix("tcp://").and_then(|rest| rest.rsplit_once(':'));
        match parts.map(|(host, port)| (host, port.parse())) {
            Some((host, Ok(port @ 1..))) if !host.is_empty() => {
                Ok(Self { host: host.trim_matches(['[', ']']).to_owned(), port })
            }
            _ => Err(format!("`{text}` is not a TCP endpoint such as tcp://10.0.0.1:5557")),
        }
    }
}

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { host, port } if host.contains(':') => write!(formatter, "tcp://[{host}]:{port}"),
            Self { host, port } => write!(formatter, "tcp://{host}:{port}"),
        }
    }
}

/// One engine's publisher. Its ports already have its rank added.
#[derive(Debug, Deserialize)]
pub(crate) struct Publisher {
    pub endpoint: Endpoint,
    pub replay_endpoint: Option<Endpoint>,
}

/// Each publisher, by its data-parallel rank.
pub(crate) fn parse_sources(page: &[u8]) -> serde_json::Result<BTreeMap<u32, Publisher>> {
    serde_json::from_slice(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vllms_page_gives_both_endpoints() {
        let publishers = parse_sources(&crate::wire::captured("kv-event-sources.json")).unwrap();
        let Publisher { endpoint, replay_endpoint } = &publishers[&0];
        assert_eq!(endpoint.to_string(), "tcp://127.0.0.1:18101");
        assert_eq!(replay_endpoint.as_ref().unwrap().port, 18102);
    }

    #[test]
    fn only_a_tcp_host_and_port_is_an_endpoint() {
        let endpoint: Endpoint = "tcp://[::1]:5".parse().unwrap();
        assert_eq!((&*endpoint.host, &*endpoint.to_string()), ("::1", "tcp://[::1]:5"));
        for text in ["ipc:///run/kv", "host:5", "tcp://host", "tcp://:5", "tcp://host:0"] {
            assert!(text.parse::<Endpoint>().unwrap_err().contains(text));
        }
    }
}
