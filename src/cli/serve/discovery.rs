//! The flags by which `serve` finds its workers.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use indexmap::IndexSet;

use crate::cli::values::{in_seconds, seconds, within};
use crate::proxy::{Discovery, Source};
use crate::transport::Address;

#[derive(Debug, Args)]
#[command(next_help_heading = "Discovery")]
pub(super) struct DiscoveryFlags {
    /// URLs whose host name has an address for each worker, as a headless service does
    #[arg(long, value_name = "URL", num_args = 1.., value_delimiter = ',')]
    worker_dns: Vec<Address>,
    /// A TOML file to watch, which lists workers as `worker_urls = ["http://..."]`
    #[arg(long, value_name = "FILE")]
    worker_file: Option<PathBuf>,
    /// The time between look-ups of those names and that file
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = in_seconds(Discovery::DEFAULT.interval))]
    discovery_interval_secs: Duration,
    /// Slow start: how long a new worker takes to reach its full share; 0 for at once
    #[arg(long, value_name = "SECS", value_parser = within(0.0..=1e6), default_value = in_seconds(Discovery::DEFAULT.slow_start))]
    ease_in_secs: f64,
}

impl DiscoveryFlags {
    pub fn discovery(&self) -> Discovery {
        let names = self.worker_dns.iter().cloned().map(Source::Dns);
        let sources: IndexSet<_> =
            names.chain(self.worker_file.clone().map(Source::File)).collect();
        Discovery {
            sources: sources.into_iter().collect(),
            interval: self.discovery_interval_secs,
            slow_start: Duration::from_secs_f64(self.ease_in_secs),
        }
    }
}
