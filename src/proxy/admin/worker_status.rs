//! What is known of each worker at one moment, for `/workers`, `/status` and `/metrics`.

use std::sync::Arc;

use serde::Serialize;

use crate::gpu::Reading;
use crate::proxy::fleet::{Fleet, HitCounts, Worker};
use crate::routing::Standing;

/// Unlike its index, it follows from the worker's URL and is never given to another.
pub(super) fn id_of(worker: &Worker) -> String {
    format!("w{:016x}", worker.id.0)
}

#[derive(Serialize)]
pub(super) struct WorkerStatus {
    pub index: usize,
    pub id: String,
    pub url: String,
    pub state: &'static str,
    pub trouble: Option<String>,
    pub models: Option<Vec<String>>,
    pub in_flight_requests: u32,
    pub unseen_requests: u32,
    pub pending_prefill_tokens: u64,
    pub decoding_tokens: u64,
    pub indexed_tokens: u64,
    pub working_set_tokens: u64,
    pub kv_tokens: u32,
    pub engine_kv_usage_ratio: Option<f64>,
    #[serde(skip)]
    pub engine_hits: Option<HitCounts>,
    #[serde(skip)]
    pub ejections: u64,
    #[serde(skip)]
    pub standing: Standing,
    #[serde(skip)]
    pub gpu: Reading,
    #[serde(skip)]
    pub worker: Arc<Worker>,
}

impl WorkerStatus {
    /// In index order. The routing lock is taken for one worker at a time.
    pub fn of_all(fleet: &Fleet) -> Vec<Self> {
        fleet.router.with(|router, now| router.catch_up(now));
        fleet.registry.all().iter().filter_map(|worker| Self::of(worker, fleet)).collect()
    }

    fn of(worker: &Arc<Worker>, fleet: &Fleet) -> Option<Self> {
        let state = worker.state.lock();
        let (standing, word) = state.health().standing(fleet.clock.now());
        let (id, url, trouble) = (id_of(worker), worker.url.clone(), state.explanation(word));
        let models =
            state.models.as_ref().map(|all| all.iter().map(|one| one.id.clone()).collect());
        fleet.router.with(|router, now| {
            let load = router.worker(worker.id)?;
            Some(Self {
                index: worker.index,
                id,
                url,
                state: word,
                trouble,
                models,
                in_flight_requests: load.booked_requests(),
                unseen_requests: load.unseen_requests(),
                pending_prefill_tokens: load.pending_prefill(),
                decoding_tokens: load.decoding_tokens(),
                indexed_tokens: router.cached_tokens(load),
                working_set_tokens: router.working_set_tokens(now, load),
                kv_tokens: load.kv_tokens(),
                engine_kv_usage_ratio: state.engine.kv_usage,
                engine_hits: state.engine_hits(),
                ejections: state.health().breaker.ejections,
                standing,
                gpu: if state.gpus.is_some() { state.gpu } else { Reading::default() },
                worker: worker.clone(),
            })
        })
    }

    pub fn gpu_utilization_ratio(&self) -> Option<f64> {
        self.gpu.utilization.map(|percent| percent / 100.0)
    }
}
