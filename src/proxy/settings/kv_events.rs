//! Where a worker's KV events are to be had: as the flags say, or as the worker does.

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;

use super::worker_spec::WorkerSpec;
use crate::wire::kv::{Endpoint, Publisher};

/// Which end of the connection the router is.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Link {
    Connect(Endpoint),
    Listen(Endpoint),
    /// Listens at the first or, if that address isn't ours to take, connects to the second.
    Either(Endpoint, Endpoint),
}

impl FromStr for Link {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_prefix("listen:") {
            Some(endpoint) => endpoint.parse().map(Self::Listen),
            None => text.parse().map(Self::Connect),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct EventSource {
    pub events: Link,
    pub replay: Option<Endpoint>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct KvEvents {
    /// Ask the workers that aren't listed.
    pub ask: bool,
    /// One for each rank, by the address as displayed: one found by DNS isn't equal to one typed.
    pub listed: HashMap<String, Vec<EventSource>>,
}

impl KvEvents {
    pub fn listed_for(&self, worker: &WorkerSpec) -> Option<&EventSource> {
        self.listed.get(&worker.address.to_string())?.get(worker.rank.unwrap_or(0) as usize)
    }
}

impl EventSource {
    /// A worker's source among those that its server lists. Only the worker's own host is dialled.
    pub fn among(
        publishers: &BTreeMap<u32, Publisher>,
        worker: &WorkerSpec,
    ) -> Result<Self, String> {
        let publisher = match (worker.rank, publishers.len()) {
            // The page has ranks in the whole deployment, and a worker's counts within its node.
            (Some(rank), _) => publishers.values().nth(rank as usize),
            (None, ranks @ 2..) => {
                return Err(format!(
                    "it has {ranks} caches: set --intra-node-data-parallel-size {ranks}"
                ));
            }
            (None, _) => publishers.values().next(),
        };
        let Publisher { endpoint, replay_endpoint } =
            publisher.ok_or("it publishes none: start vLLM with --kv-events-config")?;
        let at = |host: &str, endpoint: &Endpoint| Endpoint { host: host.to_owned(), ..*endpoint };
        let on_worker = |endpoint| at(worker.address.host(), endpoint);
        // vLLM binds to wildcards and IPv6 addresses, and connects to the rest. But given
        // `tcp://*:0` it binds, and then lists its own address.
        let events = match &*endpoint.host {
            host if host == "*" || host.contains("::") => Link::Connect(on_worker(endpoint)),
            "0.0.0.0" => Link::Listen(at("127.0.0.1", endpoint)),
            _ => Link::Either(endpoint.clone(), on_worker(endpoint)),
        };
        Ok(Self { events, replay: replay_endpoint.as_ref().map(on_worker) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::kv::parse_sources;

    #[test]
    fn each_rank_is_reached_from_the_end_that_vllm_leaves_to_us() {
        let page = br#"{"0": {"endpoint": "tcp://*:1", "replay_endpoint": "tcp://elsewhere:2"},
            "1": {"endpoint": "tcp://10.0.0.9:3"}, "2": {"endpoint": "tcp://0.0.0.0:4"}}"#;
        let (publishers, address) = (parse_sources(page).unwrap(), "http://w:80".parse().unwrap());
        let source = |rank| {
            let worker = WorkerSpec::ranks_of(&address, 1).next().unwrap();
            EventSource::among(&publishers, &WorkerSpec { rank, ..worker })
        };
        let at = |text: &str| format!("tcp://{text}").parse::<Endpoint>().unwrap();
        let first = EventSource { events: Link::Connect(at("w:1")), replay: Some(at("w:2")) };
        assert_eq!(source(Some(0)), Ok(first));
        assert_eq!(source(Some(1)).unwrap().events, Link::Either(at("10.0.0.9:3"), at("w:3")));
        assert_eq!(source(Some(2)).unwrap().events, Link::Listen(at("127.0.0.1:4")));
        assert!(source(Some(3)).unwrap_err().contains("--kv-events-config"));
        assert!(source(None).unwrap_err().contains("--intra-node-data-parallel-size 3"));
    }
}
