//! What a run leaves behind, whether simulated or live: a record a request, and a description.
//! Every report is a function of these alone.

mod store;
mod sweep;
mod workload;

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
pub(crate) use store::{
    FileError, LineWriter, RunWriter, read_json, read_text, write_file, write_json,
};
pub(crate) use sweep::{Axis, SweepPoint};
pub(crate) use workload::Workload;

use crate::engine::Profile;
use crate::trace::{DispatchMode, Label};

/// Of `run.json` and of the records beside it.
pub(crate) const FORMAT_VERSION: u32 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Source {
    Simulated,
    Mock,
    Live,
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Simulated => "simulated",
            Self::Mock => "mock",
            Self::Live => "live",
        })
    }
}

/// A run is `Partial` on disk from its start, so that one that is killed says so.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    Complete,
    Partial,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RequestError {
    /// A word that requests which failed alike have in common.
    pub cause: String,
    pub message: String,
}

/// Times in seconds count from the run's start.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// Its place in the trace, in timestamp order.
    pub index: usize,
    pub chat_id: Label,
    /// Sessions are numbered in order of their first request.
    pub session: usize,
    pub turn: u32,
    pub worker: Option<usize>,
    pub decision: Option<std::borrow::Cow<'static, str>>,
    /// When the dispatch mode said to send it. Latencies count from here.
    pub due_s: f64,
    pub sent_s: f64,
    /// How long the router held it.
    pub held_ms: f64,
    pub first_token_s: Option<f64>,
    pub last_token_s: Option<f64>,
    pub end_s: f64,
    /// As the trace has it. The next three are as the engine reported them.
    pub input_length: u32,
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
    /// The hit and the latencies that it would have alone on a worker that forgot nothing.
    pub best_cached_tokens: u32,
    pub floor_ttft_ms: Option<f64>,
    pub floor_e2e_ms: Option<f64>,
    pub error: Option<RequestError>,
}

impl Record {
    pub fn is_ok(&self) -> bool {
        self.error.is_none()
    }

    pub fn ttft_ms(&self) -> Option<f64> {
        Some((self.first_token_s? - self.due_s) * 1000.0)
    }

    pub fn e2e_ms(&self) -> f64 {
        (self.end_s - self.due_s) * 1000.0
    }

    /// A reply of one token has none.
    pub fn tpot_ms(&self) -> Option<f64> {
        let gaps = self.output_tokens?.checked_sub(1).filter(|&gaps| gaps > 0)?;
        Some((self.last_token_s? - self.first_token_s?) * 1000.0 / f64::from(gaps))
    }

    pub fn meets(&self, slo: Slo) -> bool {
        self.is_ok() && slo.is_met(self.ttft_ms(), self.tpot_ms())
    }

    pub fn input_tokens(&self) -> u32 {
        self.prompt_tokens.unwrap_or(self.input_length)
    }
}

/// To the microsecond, which keeps records short.
pub(crate) fn seconds(time: Duration) -> f64 {
    (time.as_secs() as f64 * 1e6 + f64::from(time.subsec_micros())) / 1e6
}

pub(crate) fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct GpuSample {
    pub time_s: f64,
    pub worker: usize,
    pub utilization_percent: Option<f64>,
    pub memory_mib: Option<f64>,
}

/// What a request must meet, and the share of requests that must meet it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Slo {
    pub ttft_ms: Option<f64>,
    pub tpot_ms: Option<f64>,
    pub target: f64,
}

impl Slo {
    /// A request with no TPOT, having one token, can't miss that limit.
    pub fn is_met(&self, ttft_ms: Option<f64>, tpot_ms: Option<f64>) -> bool {
        self.ttft_ms.is_none_or(|limit| ttft_ms.is_some_and(|ttft| ttft <= limit))
            && self.tpot_ms.zip(tpot_ms).is_none_or(|(limit, tpot)| tpot <= limit)
    }
}

impl fmt::Display for Slo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits = [("TTFT", self.ttft_ms), ("TPOT", self.tpot_ms)];
        let limits: Vec<_> = limits
            .iter()
            .filter_map(|(name, limit)| Some(format!("{name} ≤ {} ms", (*limit)?)))
            .collect();
        write!(
            formatter,
            "{} for {}% of requests",
            limits.join(" and "),
            (self.target * 1e6).round() / 1e4
        )
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TraceInfo {
    pub name: String,
    pub digest: String,
    pub requests: usize,
    pub sessions: usize,
    pub synthetic: bool,
    /// What was assumed in reading it and what was done to it.
    pub notes: Vec<String>,
}

/// What a worker's own counters say that it did during a run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct WorkerTotals {
    pub requests: Option<f64>,
    pub new_prefill_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
}

/// The routers in front of a simulated fleet.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Replication {
    pub replicas: u32,
    /// How long one takes to hear what another did. With none, it never does.
    pub delay_ms: Option<f64>,
}

impl Default for Replication {
    fn default() -> Self {
        Self { replicas: 1, delay_ms: None }
    }
}

/// What all runs of one comparison have in common.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunSettings {
    /// Every arm's name, in the order given.
    pub policies: Vec<String>,
    #[serde(rename = "dispatch_modes")]
    pub modes: Vec<DispatchMode>,
    pub repeats: u32,
    /// 0 if the server's workers aren't known.
    pub workers: usize,
    pub worker_urls: Vec<String>,
    /// Workers take these in turn.
    pub profiles: Vec<Profile>,
    #[serde(default)]
    pub replication: Replication,
    pub speed: f64,
    /// The speed was that of the whole clock, and not only of the schedule.
    pub scaled_clock: bool,
    /// How prompts were sent, if they were.
    pub prompts: Option<PromptSettings>,
    pub slo: Option<Slo>,
    pub sweep: Option<SweepPoint>,
    pub command: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct PromptSettings {
    pub model: Option<String>,
    pub format: String,
    pub token_range: String,
}

/// The contents of `run.json`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunInfo {
    pub version: u32,
    pub warmlane: String,
    pub status: Status,
    pub source: Source,
    #[serde(rename = "dispatch_mode")]
    pub mode: DispatchMode,
    pub policy: String,
    /// The policy's file or, for an outside router, its URL.
    pub definition: serde_json::Value,
    pub repeat: u32,
    pub seed: u64,
    pub trace: TraceInfo,
    pub settings: RunSettings,
    /// Whether every worker reported no requests at the start. `None` if that wasn't to be had.
    pub started_idle: Option<bool>,
    /// For runs whose replies don't name their worker.
    pub worker_totals: Option<Vec<WorkerTotals>>,
}

#[derive(Debug, Clone)]
pub(crate) struct Run {
    pub info: RunInfo,
    /// In order of index.
    pub records: Vec<Record>,
    pub gpu: Vec<GpuSample>,
}
