//! Instant workers and a closed-loop client, for `scripts/proxy_cost.py`. Both stay on loopback.
//!
//! They use blocking sockets and fixed replies, so that they cost little beside the proxy measured.

mod bodies;
mod client;
mod message;
mod worker;

use std::io::{self, Write};
use std::time::Duration;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Answer on these ports until killed
    Workers { ports: Vec<u16> },
    /// Send requests for a time, and print their count and latencies as JSON
    Load { port: u16, scenario: bodies::Scenario, connections: u64, millis: u64, seed: u64 },
}

fn main() -> io::Result<()> {
    match Command::parse() {
        Command::Workers { ports } => worker::serve(&ports),
        Command::Load { port, scenario, connections, millis, seed } => {
            let time = Duration::from_millis(millis);
            writeln!(io::stdout(), "{}", client::load(port, scenario, connections, time, seed)?)
        }
    }
}
