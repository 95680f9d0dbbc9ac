//! One worker, as the proxy knows it. Its load and its cache are the routing core's to know.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::counts::{HitCounts, WorkerCounts};
use super::health::Health;
use super::kv_counts::KvCounts;
use crate::gpu::{GpuGroup, Reading};
use crate::proxy::settings::WorkerSpec;
use crate::routing::{Standing, WorkerId};
use crate::wire::{EngineMetrics, Model};

#[derive(Debug)]
pub(crate) struct Worker {
    pub id: WorkerId,
    pub index: usize,
    pub spec: WorkerSpec,
    /// The spec as it is shown.
    pub url: String,
    pub counts: WorkerCounts,
    pub kv_counts: Arc<KvCounts>,
    /// Has the follower of its KV events connect afresh, and tell the router what it then knows.
    pub kv_resync: Notify,
    pub state: Mutex<WorkerState>,
}

#[derive(Debug, Default)]
pub(crate) struct WorkerState {
    pub(super) health: Health,
    /// What the routing core was last told.
    pub(super) announced: Option<(Standing, &'static str)>,
    /// The length of its slow start, until it first serves.
    pub(super) slow_start: Option<Duration>,
    pub models: Option<Arc<[Model]>>,
    pub engine: EngineMetrics,
    /// The engine's own counters as last read, and what they have gained since they first were.
    engine_hits: Option<(HitCounts, HitCounts)>,
    /// When its count of generated tokens was last found to have risen.
    pub last_seen_generating: Option<Duration>,
    /// It has answered that it has no `/is_paused`.
    pub lacks_pause_route: bool,
    pub warned_of_metrics: bool,
    pub warned_of_models: bool,
    /// Why it last missed a probe or could not be reached, until it passes one.
    pub trouble: Option<String>,
    /// The last error that counted against it.
    pub last_failure: Option<String>,
    /// Something has happened that the next probe may explain, so that comes at once.
    pub wants_probe: bool,
    /// `None` while a probe is under way.
    pub next_probe: Option<Duration>,
    pub gpus: Option<GpuGroup>,
    pub gpu: Reading,
}

impl Worker {
    pub(super) fn new(spec: WorkerSpec, index: usize, slow_start: Duration) -> Self {
        let slow_start = (!slow_start.is_zero()).then_some(slow_start);
        Self {
            id: spec.id(),
            index,
            url: spec.to_string(),
            spec,
            counts: WorkerCounts::default(),
            kv_counts: Arc::default(),
            kv_resync: Notify::new(),
            state: Mutex::new(WorkerState { slow_start, ..WorkerState::default() }),
        }
    }
}

impl WorkerState {
    pub fn health(&self) -> &Health {
        &self.health
    }

    pub fn is_sglang(&self) -> bool {
        self.engine.is_sglang
            || self.models.iter().flat_map(|all| all.first()).any(Model::is_sglangs)
    }

    /// Why it gets no requests, where its state alone doesn't say.
    pub fn explanation(&self, state: &str) -> Option<String> {
        match (state, &self.last_failure) {
            ("ejected" | "on_trial", Some(last)) => {
                Some(format!("{}; the last: {last}", self.health.breaker.record()))
            }
            ("ejected" | "on_trial", None) => Some(self.health.breaker.record()),
            _ => self.trouble.clone(),
        }
    }

    pub fn note_engine_hits(&mut self, read: HitCounts) {
        let gained = self.engine_hits.map(|(last, gained)| gained.plus(read.since(last)));
        self.engine_hits = Some((read, gained.unwrap_or_default()));
    }

    /// It never falls, though the engine restarts.
    pub fn engine_hits(&self) -> Option<HitCounts> {
        self.engine_hits.map(|(_, gained)| gained)
    }
}
