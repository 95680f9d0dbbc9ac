//! A run's description, which `run.json` holds.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Autoscale, FleetSizes, Lineup, Objective, Slo, SweepPoint, WorkingSet};
use crate::engine::Profile;
use crate::scenario::Scenario;
use crate::trace::{Cut, DispatchMode};

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Source {
    Simulated,
    Mock,
    Live,
}

/// A run is `Partial` on disk from its start, so that one that is killed says so.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    Complete,
    Partial,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TraceInfo {
    pub name: String,
    pub digest: String,
    pub requests: usize,
    pub sessions: usize,
    /// 0 in runs of 0.1.0.
    #[serde(default)]
    pub longest_prompt: u32,
    pub synthetic: bool,
    /// How many sessions were to run at once, in a closed loop.
    pub concurrent_sessions: Option<usize>,
    /// When the last of those first sessions starts, in the trace's seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ramp_s: Option<f64>,
    pub cut: Option<Cut>,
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

/// Something that real clients often don't give a router.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Withheld {
    /// Replies have no token counts, though a stream's events are still counted
    Usage,
    /// Replies come whole, so their first token isn't seen
    Streaming,
    /// Requests name no session
    Sessions,
    /// Prompts are text, whose length is known only to within 15%
    Tokens,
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
    #[serde(serialize_with = "zero_as_null", deserialize_with = "null_as_zero")]
    pub workers: usize,
    /// The first so many of those only prefill, with a profile of their own if one is given.
    #[serde(default)]
    pub prefill_workers: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_profile: Option<Profile>,
    pub worker_urls: Vec<String>,
    /// Workers take these in turn.
    pub profiles: Vec<Profile>,
    /// What each was called. Runs of 0.2.0 and earlier don't say.
    #[serde(default)]
    pub profile_names: Vec<String>,
    /// The pool assumed for a running worker that doesn't publish its own.
    pub kv_tokens: Option<u32>,
    /// `None` for the router's default.
    pub max_hold_secs: Option<f64>,
    #[serde(default)]
    pub replication: Replication,
    /// What the router isn't told.
    #[serde(default)]
    pub withheld: BTreeSet<Withheld>,
    /// A tenant that isn't listed has a weight of 1.
    #[serde(default)]
    pub tenant_weights: BTreeMap<String, f64>,
    /// How long a simulated client waits for a token. `None` for ever, and for real clients.
    pub token_timeout_secs: Option<f64>,
    pub speed: f64,
    /// The speed was that of the whole clock, and not only of the schedule.
    pub scaled_clock: bool,
    /// How prompts were sent, if they were.
    pub prompts: Option<PromptSettings>,
    pub slo: Option<Slo>,
    /// The tenants that have limits of their own.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tenant_slos: BTreeMap<String, Slo>,
    /// The key of the verdict's metric. `None` for mean E2E.
    pub rank_by: Option<String>,
    /// Requests that are due before this are served, but not judged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warmup_secs: Option<f64>,
    pub sweep: Option<SweepPoint>,
    /// What befalls the workers. Those that it adds are not among `workers`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scenario: Option<Scenario>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub autoscale: Option<Autoscale>,
    /// Each run writes `timeline.json`.
    #[serde(default)]
    pub timeline: bool,
    pub command: Vec<String>,
}

impl RunSettings {
    /// One run of each arm, with nothing else set.
    pub fn plain(policies: Vec<String>, mode: DispatchMode, command: Vec<String>) -> Self {
        Self {
            policies,
            modes: vec![mode],
            repeats: 1,
            workers: 0,
            prefill_workers: 0,
            prefill_profile: None,
            worker_urls: Vec::new(),
            profiles: Vec::new(),
            profile_names: Vec::new(),
            kv_tokens: None,
            max_hold_secs: None,
            replication: Replication::default(),
            withheld: BTreeSet::new(),
            tenant_weights: BTreeMap::new(),
            token_timeout_secs: None,
            speed: 1.0,
            scaled_clock: false,
            prompts: None,
            slo: None,
            tenant_slos: BTreeMap::new(),
            rank_by: None,
            warmup_secs: None,
            sweep: None,
            scenario: None,
            autoscale: None,
            timeline: false,
            command,
        }
    }

    pub fn objective(&self) -> Option<Objective<'_>> {
        Some(Objective { slo: self.slo?, tenants: &self.tenant_slos })
    }

    pub fn lineup(&self) -> Lineup<'_> {
        Lineup {
            profiles: &self.profiles,
            prefill_workers: self.prefill_workers,
            prefill_profile: self.prefill_profile.as_ref(),
        }
    }

    /// The workers at the start, and those that join.
    pub fn all_workers(&self) -> usize {
        self.workers + self.scenario.as_ref().map_or(0, Scenario::joins)
    }

    /// When a closed loop has all its sessions, on the run's clock.
    pub fn ramp_end(&self, trace: &TraceInfo) -> f64 {
        trace.ramp_s.unwrap_or(0.0) / if self.scaled_clock { 1.0 } else { self.speed }
    }

    pub fn warmup_end(&self) -> f64 {
        self.warmup_secs.unwrap_or(0.0)
    }

    pub fn planned_runs(&self) -> usize {
        self.modes.len() * self.policies.len() * self.repeats as usize
    }

    /// If the workers' profile is an estimate, the usual error of those in percent.
    pub fn estimate_error(&self) -> Option<f64> {
        self.profiles.iter().find_map(|profile| profile.estimate_error)
    }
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
    /// The workers' KV pools together, if all are known.
    pub pool_tokens: Option<u64>,
    /// Worked out when the run ends, since it needs the prompts, which records don't hold.
    pub working_set: Option<WorkingSet>,
    /// Only an autoscaled run has any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fleet_sizes: FleetSizes,
}

fn zero_as_null<S: Serializer>(count: &usize, serializer: S) -> Result<S::Ok, S::Error> {
    NonZeroUsize::new(*count).serialize(serializer)
}

fn null_as_zero<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(0))
}
