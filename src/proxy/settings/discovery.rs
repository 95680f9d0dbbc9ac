//! The places that list workers, and one look-up in each. Look-ups block.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::worker_spec::WorkerSpec;
use crate::dispatch::DispatchSettings;
use crate::transport::Address;
use crate::version;

const FORMAT_VERSION: i64 = 1;
const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Debug, Clone)]
pub(crate) struct Discovery {
    pub sources: Vec<Source>,
    pub interval: Duration,
    /// How long a worker that joins a running router takes to get its full share.
    pub slow_start: Duration,
}

impl Discovery {
    pub const DEFAULT: Self = Self {
        sources: Vec::new(),
        interval: Duration::from_secs(5),
        slow_start: DispatchSettings::SLOW_START,
    };
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    /// Each IP address of the URL's host is a server.
    Dns(Address),
    File(PathBuf),
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(name) => name.fmt(formatter),
            Self::File(path) => path.display().fmt(formatter),
        }
    }
}

impl Source {
    /// `ranks` is the number of workers behind each server.
    pub fn look_up(&self, ranks: u32) -> Result<Vec<WorkerSpec>, String> {
        match self {
            Self::Dns(name) => {
                let sockets = (name.host(), 0).to_socket_addrs().map_err(|e| e.to_string())?;
                let servers = servers_at(name, sockets.map(|socket| socket.ip()))?;
                WorkerSpec::list(&servers, ranks, &[])
            }
            Self::File(path) => workers_in(&read(path)?, ranks),
        }
    }
}

/// In an order that doesn't depend on the resolver's.
fn servers_at(name: &Address, ips: impl Iterator<Item = IpAddr>) -> Result<Vec<Address>, String> {
    // A link-local address needs a zone, which a URL can't hold.
    let is_usable = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let mut ips: Vec<IpAddr> = ips.map(|ip| ip.to_canonical()).filter(is_usable).collect();
    // A dual-stack server has an address in each family, and must not count twice.
    if ips.iter().any(IpAddr::is_ipv4) {
        ips.retain(IpAddr::is_ipv4);
    }
    ips.sort_unstable();
    ips.dedup();
    if ips.is_empty() {
        return Err("it has no usable address".to_owned());
    }
    ips.into_iter().map(|ip| name.at(ip).map_err(|error| error.to_string())).collect()
}

/// The path is opened afresh each time, so a swapped link or a renamed file is followed.
fn read(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    let file = File::open(path);
    match file.and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)) {
        Ok(bytes) if bytes as u64 > MAX_FILE_BYTES => {
            Err(format!("it is over the limit of {} MiB", MAX_FILE_BYTES >> 20))
        }
        Ok(_) => Ok(text),
        Err(error) => Err(error.to_string()),
    }
}

/// TOML and not a URL to a line, since half of such a list would pass for a whole one.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Listing {
    version: Option<i64>,
    worker_urls: Vec<String>,
    #[serde(default)]
    gpus: Vec<String>,
}

fn workers_in(text: &str, ranks: u32) -> Result<Vec<WorkerSpec>, String> {
    let listing: Listing = toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        // A value of the wrong type is quoted, and may be a URL with a password.
        let cause = Some(error.message()).filter(|cause| !cause.contains('@'));
        format!("line {}: {}", before.matches('\n').count() + 1, cause.unwrap_or("expected a list"))
    })?;
    if let Some(found) = listing.version {
        version::check(&found, FORMAT_VERSION)?;
    }
    let (urls, gpus) =
        (parse_each("worker_urls", &listing.worker_urls)?, parse_each("gpus", &listing.gpus)?);
    WorkerSpec::list(&urls, ranks, &gpus)
}

/// An entry is named by its place, since a wrong URL may hold a password.
fn parse_each<T>(key: &str, entries: &[String]) -> Result<Vec<T>, String>
where
    T: std::str::FromStr<Err: fmt::Display>,
{
    let parse = |(place, entry): (usize, &String)| {
        entry.parse().map_err(|cause| format!("entry {place} of `{key}`: {cause}"))
    };
    (1..).zip(entries).map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn servers(name: &str, ips: &str) -> Result<String, String> {
        let ips = ips.split_whitespace().map(|ip| ip.parse().unwrap());
        let servers = servers_at(&name.parse().unwrap(), ips)?;
        Ok(Vec::from_iter(servers.iter().map(Address::to_string)).join(" "))
    }

    #[test]
    fn each_server_of_a_name_counts_once_and_keeps_the_rest_of_the_url() {
        for (name, ips, expected) in [
            ("http://w:1", "10.0.0.2 10.0.0.1 10.0.0.2", "http://10.0.0.1:1 http://10.0.0.2:1"),
            ("http://w:1", "fd00::1 ::ffff:10.0.0.1 10.0.0.1", "http://10.0.0.1:1"),
            ("http://w:1", "fd00::2 fe80::1 fd00::1", "http://[fd00::1]:1 http://[fd00::2]:1"),
            ("https://w/llm", "fd00::1", "https://[fd00::1]/llm"),
        ] {
            assert_eq!(servers(name, ips).unwrap(), expected);
        }
        assert!(servers("http://w", "").is_err() && servers("http://w", "fe80::1").is_err());
    }

    #[test]
    fn no_part_of_a_list_passes_for_the_whole() {
        let text = "version = 1\nworker_urls = [\n  \"http://a:8000\",\n  \"http://b:8000\",\n]";
        assert_eq!(workers_in(text, 1).unwrap().len(), 2);
        for end in 0..text.len() {
            assert!(workers_in(&text[..end], 1).is_err(), "{end}");
        }
    }

    #[test]
    fn a_wrong_list_is_told_what_is_wrong() {
        let many = format!("worker_urls = {:?}", ["a", "b"].map(|host| format!("http://{host}")));
        for (text, ranks, cause) in [
            ("", 1, "`worker_urls`"),
            ("worker_urls = []\nurls = []", 1, "line 2: unknown field `urls`"),
            ("worker_urls = 'http://me:key@a'", 1, "line 1: expected a list"),
            ("worker_urls = []\nversion = 2", 1, "reads version 1"),
            ("worker_urls = ['http://a', 'b:1']", 1, "entry 2 of `worker_urls`: expected a URL"),
            ("worker_urls = ['http://a', 'http://A/']", 1, "http://a is listed twice"),
            ("worker_urls = ['http://a']\ngpus = ['0']", 2, "1 GPU entries for 2 workers"),
            (&many, 5001, "the limit is 10000"),
        ] {
            let error = workers_in(text, ranks).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert_eq!(workers_in("worker_urls = []", 1), Ok(Vec::new()));
    }
}
