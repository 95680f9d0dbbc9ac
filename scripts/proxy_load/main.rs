//! Instant workers and a closed-loop client, for `scripts/proxy_cost.py`. Both stay on loopback.
//!
//! They use blocking sockets and fixed replies, so that they cost little beside the proxy measured,
//! and only the standard library, so that the script can build them with rustc.

mod bodies;
mod client;
mod message;
mod worker;

use std::io::{self, Write};
use std::time::Duration;

use bodies::Scenario;

const USAGE: &str = "usage: workers PORT.. | load PORT SCENARIO CONNECTIONS MILLISECONDS SEED";

fn number<T: std::str::FromStr>(word: &str) -> io::Result<T> {
    word.parse().map_err(|_| io::Error::other(USAGE))
}

fn main() -> io::Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["workers", ref ports @ ..] => {
            worker::serve(&ports.iter().map(|port| number(port)).collect::<io::Result<Vec<_>>>()?)
        }
        ["load", port, scenario, connections, millis, seed] => {
            let scenario = Scenario::named(scenario).ok_or(io::Error::other(USAGE))?;
            let time = Duration::from_millis(number(millis)?);
            let figures =
                client::load(number(port)?, scenario, number(connections)?, time, number(seed)?)?;
            writeln!(io::stdout(), "{figures}")
        }
        _ => Err(io::Error::other(USAGE)),
    }
}
