//! A server's base URL.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use http::Uri;
use http::uri::{Authority, Scheme};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    scheme: Scheme,
    authority: Authority,
    /// The name that led to the authority's IP address, and that the server must prove over TLS.
    found_as: Option<Authority>,
    /// A path that the server's routes lie under, without a final slash.
    base_path: String,
}

impl Address {
    pub fn of_socket(socket: SocketAddr) -> Self {
        // Only an IPv6 zone is not valid in a URL, and loopback has none.
        let authority = socket.to_string().parse().unwrap_or(Authority::from_static("localhost"));
        Self { scheme: Scheme::HTTP, authority, found_as: None, base_path: String::new() }
    }

    /// Without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    /// The same URL, at one of its host's addresses. Over TLS the server must still have its name.
    pub fn at(&self, ip: IpAddr) -> Result<Self, http::Error> {
        let host = if ip.is_ipv6() { format!("[{ip}]") } else { ip.to_string() };
        let port = self.authority.port().map(|port| format!(":{port}")).unwrap_or_default();
        let is_named = self.scheme == Scheme::HTTPS && self.host().parse::<IpAddr>().is_err();
        let found_as = is_named.then(|| self.authority.clone());
        Ok(Self { authority: format!("{host}{port}").parse()?, found_as, ..self.clone() })
    }

    /// What to connect to.
    pub(super) fn origin(&self) -> Result<Uri, http::Error> {
        let uri = Uri::builder().scheme(self.scheme.clone()).authority(self.authority.clone());
        uri.path_and_query("/").build()
    }

    /// The name that its certificate must have, if it is reached over TLS.
    pub fn tls_name(&self) -> Option<&str> {
        let host = self.named_authority().host().trim_matches(['[', ']']);
        (self.scheme == Scheme::HTTPS).then_some(host.trim_end_matches('.'))
    }

    /// A server may refuse one that differs from the name in the handshake.
    pub(super) fn host_header(&self) -> &str {
        self.named_authority().as_str()
    }

    fn named_authority(&self) -> &Authority {
        self.found_as.as_ref().unwrap_or(&self.authority)
    }

    pub(super) fn base_path(&self) -> &str {
        &self.base_path
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a URL such as http://127.0.0.1:8000";
        let uri: Uri = text.trim().parse().map_err(|_| EXPECTED)?;
        let scheme = uri
            .scheme()
            .filter(|scheme| [Scheme::HTTP, Scheme::HTTPS].contains(scheme))
            .ok_or(EXPECTED)?;
        let authority =
            uri.authority().filter(|authority| !authority.host().is_empty()).ok_or(EXPECTED)?;
        if authority.as_str().contains('@') || uri.query().is_some() {
            return Err(
                "a URL can't hold a user name, a password or a query: give a key with --api-key",
            );
        }
        if authority.as_str() != authority.host() && authority.port_u16().is_none() {
            return Err("the port must be a number up to 65535");
        }
        // OpenAI's clients are given a base URL that ends in /v1, so people give that here too.
        let path = uri.path().trim_end_matches('/');
        Ok(Self {
            scheme: scheme.clone(),
            authority: authority.as_str().to_ascii_lowercase().parse().map_err(|_| EXPECTED)?,
            found_as: None,
            base_path: path.strip_suffix("/v1").unwrap_or(path).to_owned(),
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}://{}{}", self.scheme, self.authority, self.base_path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_server_are_one_address() {
        for text in ["http://host:1", "http://HOST:1/", "http://host:1/v1/"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), "http://host:1");
        }
        let under: Address = "https://host/llm".parse().unwrap();
        assert_eq!((under.base_path(), under.tls_name()), ("/llm", Some("host")));
        for text in ["host:1", "ftp://host", "http://me:key@host", "http://host:99999", ""] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
