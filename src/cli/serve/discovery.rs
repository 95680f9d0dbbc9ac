//! The flags by which `serve` finds its workers.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use indexmap::IndexSet;

use super::kubernetes::KubernetesFlags;
use crate::cli::values::{in_seconds, seconds, within};
use crate::experiment::failure::Failure;
use crate::proxy::{Discovery, DnsName, Source, WorkerFile};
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
    #[command(flatten)]
    kubernetes: KubernetesFlags,
    /// The time between look-ups of those names, that file and those Pods
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = in_seconds(Discovery::DEFAULT.interval))]
    discovery_interval_secs: Duration,
    /// Slow start: how long a new worker takes to reach its full share; 0 for at once
    #[arg(long, value_name = "SECS", value_parser = within(0.0..=1e6), default_value = in_seconds(Discovery::DEFAULT.slow_start))]
    ease_in_secs: f64,
}

impl DiscoveryFlags {
    /// `ca_file` is what the router trusts for its workers.
    pub fn discovery(&self, ca_file: Option<&Path>) -> Result<Discovery, Failure> {
        let mut sources = Vec::<Arc<dyn Source>>::new();
        for name in IndexSet::<_>::from_iter(&self.worker_dns) {
            sources.push(Arc::new(DnsName(name.clone())));
        }
        if let Some(path) = &self.worker_file {
            sources.push(Arc::new(WorkerFile(path.clone())));
        }
        for pods in self.kubernetes.pods(ca_file)? {
            sources.push(Arc::new(pods));
        }
        Ok(Discovery {
            sources,
            interval: self.discovery_interval_secs,
            slow_start: Duration::from_secs_f64(self.ease_in_secs),
        })
    }
}
