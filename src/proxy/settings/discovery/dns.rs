//! Workers behind a DNS name.

use std::fmt;
use std::net::{IpAddr, ToSocketAddrs};

use tower::BoxError;

use super::source::{Found, Source};
use crate::proxy::settings::worker_spec::WorkerSpec;
use crate::transport::Address;

/// Each IP address of the URL's host is a server.
#[derive(Debug)]
pub(crate) struct DnsName(pub Address);

impl fmt::Display for DnsName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Source for DnsName {
    fn look_up(&self, ranks: u32) -> Result<Found, BoxError> {
        let sockets = (self.0.host(), 0).to_socket_addrs()?;
        let servers = servers_at(&self.0, sockets.map(|socket| socket.ip()))?;
        Ok(WorkerSpec::list(&servers, ranks, &[])?.into())
    }
}

/// In an order that doesn't depend on the resolver's.
fn servers_at(name: &Address, ips: impl Iterator<Item = IpAddr>) -> Result<Vec<Address>, BoxError> {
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
        return Err("it has no usable address".into());
    }
    ips.into_iter().map(|ip| Ok(name.at(ip)?)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn servers(name: &str, ips: &str) -> Result<String, BoxError> {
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
}
