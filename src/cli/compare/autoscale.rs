//! The flags for a simulated fleet that grows and shrinks.

use clap::Args;

use crate::cli::values::{MAX_WORKERS, within};
use crate::run::{Autoscale, ScalingRule};

fn bounds(text: &str) -> Result<(usize, usize), String> {
    let (min, max) = text.split_once("..").ok_or("expected MIN..MAX, such as 2..8")?;
    let workers = |text: &str| {
        let number = text
            .parse()
            .ok()
            .filter(|&number: &usize| (1..=MAX_WORKERS).contains(&(number as u64)));
        number.ok_or_else(|| format!("`{text}` is not a number of workers from 1 to {MAX_WORKERS}"))
    };
    let (min, max): (usize, usize) = (workers(min)?, workers(max)?);
    if min <= max { Ok((min, max)) } else { Err("MIN is above MAX".to_owned()) }
}

#[derive(Debug, Args)]
pub(super) struct AutoscaleFlags {
    /// Start with MIN simulated workers, and follow a gauge as a Kubernetes autoscaler would
    #[arg(long, value_name = "MIN..MAX", value_parser = bounds, conflicts_with_all = ["workers", "scenario"], help_heading = "Fleet")]
    autoscale: Option<(usize, usize)>,
    /// How long such a worker takes to start
    #[arg(long, value_name = "SECS", value_parser = within(0.0..=1e6), default_value_t = 120.0, requires = "autoscale", help_heading = "Fleet")]
    worker_startup_secs: f64,
    /// The gauge that is followed
    #[arg(
        long,
        value_name = "GAUGE",
        value_enum,
        default_value_t,
        requires = "autoscale",
        help_heading = "Fleet"
    )]
    autoscale_on: ScalingRule,
}

impl AutoscaleFlags {
    pub fn max_workers(&self) -> Option<usize> {
        self.autoscale.map(|(_, max)| max)
    }

    pub fn settings(&self) -> Option<Autoscale> {
        let (min_workers, _) = self.autoscale?;
        Some(Autoscale {
            min_workers,
            startup_secs: self.worker_startup_secs,
            rule: self.autoscale_on,
        })
    }
}
