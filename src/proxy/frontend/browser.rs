//! Tells a web page's requests from a program's.
//!
//! Loopback keeps out other hosts, but not a page that is open in a browser on this one. A page from
//! another site shows in `Origin` or `Sec-Fetch-Site`. One whose name has been pointed at our address
//! (DNS rebinding) is of our own origin, so its GETs have neither, and show only in `Host`.

use std::net::IpAddr;

use http::header::{ACCEPT_LANGUAGE, HOST, ORIGIN, REFERER};
use http::uri::Authority;
use http::{HeaderMap, Method};

const FETCH_MODE: &str = "sec-fetch-mode";
const FETCH_SITE: &str = "sec-fetch-site";
const FORWARDING: [&str; 5] =
    ["forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip"];

/// For the clients' port, which programs and proxies call by any name.
pub(crate) fn is_web_page(method: &Method, headers: &HeaderMap) -> bool {
    if let Some(origin) = headers.get(ORIGIN) {
        // Desktop applications and extensions have schemes of their own.
        return origin.as_bytes().starts_with(b"http") || origin == "null";
    }
    // `none` is a URL that the user typed.
    headers.get(FETCH_SITE).is_some_and(|site| site != "none")
        || method.is_safe() && has_browser_headers(headers) && names_a_domain(headers)
}

/// For the admin port, where only a proxy has reason to give a domain's name. A page can forge a
/// proxy's headers, but can't leave out the browser's.
pub(crate) fn may_be_rebound(headers: &HeaderMap) -> bool {
    let is_forwarded = FORWARDING.iter().any(|&name| headers.contains_key(name));
    names_a_domain(headers) && (has_browser_headers(headers) || !is_forwarded)
}

fn has_browser_headers(headers: &HeaderMap) -> bool {
    // Node's `fetch` sends a language too, with a mode, which a browser gives only beside a site.
    // A page can change the language but can't drop it, and can't set the mode.
    headers.contains_key(ACCEPT_LANGUAGE) && !headers.contains_key(FETCH_MODE)
        || headers.contains_key(REFERER)
        || headers.contains_key(FETCH_SITE)
}

/// Whether `Host` is a name that a stranger's DNS could answer for. An address isn't, nor is a name
/// with no dot or one under `localhost`.
fn names_a_domain(headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(HOST) else { return false };
    let Ok(authority) = Authority::try_from(host.as_bytes()) else { return true };
    let name = authority.host().trim_matches(['[', ']', '.']).to_ascii_lowercase();
    name.contains('.') && !name.ends_with(".localhost") && name.parse::<IpAddr>().is_err()
}
