//! The flags that say where the workers' KV events are.

use std::collections::HashMap;
use std::str::FromStr;

use clap::Args;

use crate::experiment::failure::Failure;
use crate::proxy::{EventSource, KvEvents, Link};
use crate::transport::Address;
use crate::wire::kv::Endpoint;

#[derive(Debug, Args)]
#[command(next_help_heading = "KV events")]
pub(super) struct KvEventFlags {
    /// Follow every worker's KV events, asking each where it publishes them
    #[arg(long, alias = "pd-kv-events")]
    kv_events: bool,
    /// A worker's KV event endpoints, one per rank; use `listen:tcp://..` if vLLM connects out
    #[arg(long, value_name = "URL=ENDPOINT,..")]
    kv_event_source: Vec<ByRank<Link>>,
    /// A worker's replay endpoints, from which missed events are fetched
    #[arg(long, value_name = "URL=ENDPOINT,..")]
    kv_event_replay_source: Vec<ByRank<Endpoint>>,
}

/// A server, and something for each of its data-parallel ranks.
#[derive(Debug, Clone)]
struct ByRank<T>(Address, Vec<T>);

impl<T: FromStr<Err = String>> FromStr for ByRank<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (url, list) = text.split_once('=').ok_or(
            "expected a worker and its endpoint, such as http://10.0.0.1:8000=tcp://10.0.0.1:5557",
        )?;
        if list.contains('*') {
            return Err("give the host's name or address in place of `*`".to_owned());
        }
        Ok(Self(url.parse()?, list.split(',').map(str::parse).collect::<Result<_, _>>()?))
    }
}

fn by_server<'a, T>(
    flag: &str,
    given: &'a [ByRank<T>],
    ranks: u32,
) -> Result<HashMap<&'a Address, &'a [T]>, Failure> {
    let mut servers = HashMap::new();
    for ByRank(url, list) in given {
        if list.len() != ranks as usize {
            return Err(Failure::input(format!(
                "{flag}: {url} needs one endpoint a rank, and --intra-node-data-parallel-size is {ranks}"
            )));
        }
        if servers.insert(url, &list[..]).is_some() {
            return Err(Failure::input(format!("{flag}: {url} is given twice")));
        }
    }
    Ok(servers)
}

impl KvEventFlags {
    pub fn settings(&self, ranks: u32) -> Result<KvEvents, Failure> {
        let links = by_server("--kv-event-source", &self.kv_event_source, ranks)?;
        let replays = by_server("--kv-event-replay-source", &self.kv_event_replay_source, ranks)?;
        if let Some(url) = replays.keys().find(|url| !links.contains_key(*url)) {
            return Err(Failure::input(format!(
                "--kv-event-replay-source: {url} has no --kv-event-source"
            )));
        }
        let listed = links.into_iter().map(|(url, links)| {
            let source = |(rank, link): (usize, &Link)| EventSource {
                events: link.clone(),
                replay: replays.get(url).map(|replays| replays[rank].clone()),
            };
            (url.to_string(), links.iter().enumerate().map(source).collect())
        });
        Ok(KvEvents { ask: self.kv_events, listed: listed.collect() })
    }
}
