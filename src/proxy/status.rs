//! What is known of each worker at one moment, for `/workers` and `/metrics`.

use std::sync::Arc;

use serde::Serialize;

use super::Proxy;
use super::registry::Worker;
use crate::gpu::Reading;
use crate::routing::Standing;

#[derive(Serialize)]
pub(super) struct WorkerStatus {
    pub index: usize,
    pub url: String,
    pub state: &'static str,
    pub trouble: Option<String>,
    pub models: Option<Vec<String>>,
    pub in_flight_requests: u32,
    pub unseen_requests: u32,
    pub pending_prefill_tokens: u64,
    pub decoding_tokens: u64,
    pub indexed_tokens: u64,
    pub kv_tokens: u32,
    pub engine_kv_usage_ratio: Option<f64>,
    #[serde(skip)]
    pub standing: Standing,
    #[serde(skip)]
    pub gpu: Reading,
    #[serde(skip)]
    pub worker: Arc<Worker>,
}

impl Proxy {
    pub(super) fn worker_statuses(&self) -> Vec<WorkerStatus> {
        let status = |worker: Arc<Worker>| {
            let state = worker.state.lock();
            let (standing, word) = state.health().standing(self.clock.now());
            let models = state
                .models
                .as_ref()
                .map(|models| models.iter().map(|model| model.id.clone()).collect());
            self.dispatcher.with_router(|router, now| {
                router.catch_up(now);
                let load = router.worker(worker.id)?;
                Some(WorkerStatus {
                    index: worker.index,
                    url: worker.spec.to_string(),
                    state: word,
                    trouble: state.trouble.clone(),
                    models,
                    in_flight_requests: load.booked_requests(),
                    unseen_requests: load.unseen_requests(),
                    pending_prefill_tokens: load.pending_prefill(),
                    decoding_tokens: load.decoding_tokens(),
                    indexed_tokens: router.cached_tokens(load),
                    kv_tokens: load.kv_tokens(),
                    engine_kv_usage_ratio: state.engine.kv_usage,
                    standing,
                    gpu: if state.gpus.is_some() { state.gpu } else { Reading::default() },
                    worker: worker.clone(),
                })
            })
        };
        self.registry.all().into_iter().filter_map(status).collect()
    }
}
