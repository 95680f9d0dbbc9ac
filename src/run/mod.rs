//! What a run leaves behind, whether simulated or live: a record a request, and a description.
//! Every report is a function of these alone.

mod attainment;
mod autoscale;
mod file;
mod info;
mod lineup;
mod misses;
mod record;
mod slo;
mod store;
mod sweep;
mod timeline;
mod window;
mod working_set;
mod workload;

use std::borrow::Cow;

pub(crate) use attainment::{Attainment, MOST_STALLED_SHARE, excess_growth};
pub(crate) use autoscale::{Autoscale, FleetSizes, ScalingRule};
pub(crate) use file::{FileError, LineWriter, read_json, read_text, write_file, write_json};
pub(crate) use info::{
    PromptSettings, Replication, RunInfo, RunSettings, Source, Status, TraceInfo, Withheld,
    WorkerTotals,
};
pub(crate) use lineup::Lineup;
pub(crate) use misses::Misses;
pub(crate) use record::{Decoding, GpuSample, Record, RequestError, Split, millis, seconds};
pub(crate) use slo::{Objective, Slo};
pub(crate) use store::RunWriter;
pub(crate) use sweep::{Axis, SweepPoint};
pub(crate) use timeline::{Load, Stay, Timeline};
pub(crate) use window::{SessionSpan, Window};
pub(crate) use working_set::WorkingSet;
pub(crate) use workload::Workload;

pub(crate) use crate::routing::MissCause;

/// Of `run.json` and of the records beside it.
pub(crate) const FORMAT_VERSION: u32 = 1;

#[derive(Debug, Clone)]
pub(crate) struct Run {
    pub info: RunInfo,
    /// In order of index.
    pub records: Vec<Record>,
    pub gpu: Vec<GpuSample>,
}

impl Run {
    /// The records that latencies and hit rates are taken from.
    pub fn after_warmup(&self) -> Cow<'_, [Record]> {
        let Some(end) = self.info.settings.warmup_secs else { return Cow::from(&self.records) };
        self.records.iter().filter(|record| record.due_s >= end).cloned().collect()
    }
}
