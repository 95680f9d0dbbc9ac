//! A worker as the proxy knows it: its address, its pages and its counts.
//! Its health, load and cache are the dispatcher's to know.

use std::sync::Arc;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::catalog::{model_list, pool_serving};
use super::counts::{HitCounts, WorkerCounts};
use super::event_size::EventSize;
use super::kv_counts::KvCounts;
use crate::dispatch::WorkerInfo;
use crate::gpu::{GpuGroup, Reading};
use crate::prefix::Prefix;
use crate::proxy::settings::WorkerSpec;
use crate::routing::{Role, WorkerId};
use crate::wire::kv::Tag;
use crate::wire::{EngineMetrics, Model, PriorityScale};

pub(super) type Upstreams = DashMap<WorkerId, Arc<Upstream>, foldhash::fast::RandomState>;

#[derive(Debug)]
pub(crate) struct Upstream {
    pub id: WorkerId,
    pub index: usize,
    pub spec: WorkerSpec,
    /// The spec as it is shown.
    pub url: String,
    pub counts: WorkerCounts,
    pub kv_counts: Arc<KvCounts>,
    /// Has the follower of its KV events connect afresh, and tell the router what it then knows.
    pub kv_resync: Notify,
    /// Leads to that follower, for as long as it hears events.
    pub tagged_prompts: Mutex<Option<mpsc::Sender<TaggedPrompt>>>,
    pub readings: Mutex<Readings>,
}

/// A text that a worker has served under a tag.
#[derive(Debug)]
pub(crate) struct TaggedPrompt {
    pub tag: Tag,
    pub prefix: Arc<Prefix>,
    /// Its length as the engine counted it, if the reply said.
    pub tokens: Option<u32>,
}

/// What has been read from a worker's pages and its GPUs.
#[derive(Debug, Default)]
pub(crate) struct Readings {
    /// The size of its pool, as it last gave it or else as the settings assume.
    pub kv_tokens: u32,
    pub models: Option<Arc<[Model]>>,
    pub engine: EngineMetrics,
    pub event_size: EventSize,
    /// The engine's own counters as last read, and what they have gained since they first were.
    engine_hits: Option<(HitCounts, HitCounts)>,
    /// It has answered that it has no route that shows a pause.
    pub lacks_pause_route: bool,
    /// Its pages last showed a pause.
    pub is_paused: bool,
    /// How its last health check ended, leaving out those that a pause failed.
    pub passed_health_check: Option<bool>,
    /// SGLang has answered for its `/server_info` since it last may have started.
    pub has_server_info: bool,
    /// SGLang's, if it schedules by priority.
    pub priority_scale: Option<PriorityScale>,
    pub warned_of_metrics: bool,
    pub warned_of_models: bool,
    pub gpus: Option<GpuGroup>,
    pub gpu: Reading,
}

impl Upstream {
    pub(super) fn new(spec: WorkerSpec, index: usize, kv_tokens: u32) -> Self {
        Self {
            id: spec.id(),
            index,
            url: spec.to_string(),
            spec,
            counts: WorkerCounts::default(),
            kv_counts: Arc::default(),
            kv_resync: Notify::new(),
            tagged_prompts: Mutex::default(),
            readings: Mutex::new(Readings { kv_tokens, ..Readings::default() }),
        }
    }
}

impl Readings {
    pub(super) fn info(&self, role: Role) -> WorkerInfo {
        let models = self.models.as_deref().unwrap_or_default();
        WorkerInfo {
            pool: pool_serving(models),
            role,
            kv_tokens: self.kv_tokens,
            offload_tokens: self.engine.offload_tokens.unwrap_or(0),
            models: model_list(models),
            is_sglang: self.is_sglang(),
        }
    }

    pub fn is_sglang(&self) -> bool {
        self.engine.is_sglang
            || self.models.iter().flat_map(|all| all.first()).any(Model::is_sglangs)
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
