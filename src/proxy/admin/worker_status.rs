//! What is known of each worker at one moment, for `/workers`, `/status` and `/metrics`.

use std::sync::Arc;

use serde::Serialize;

use crate::dispatch::{Dispatcher, WorkerState};
use crate::gpu::Reading;
use crate::proxy::fleet::{Fleet, HitCounts, Upstream};
use crate::routing::Role;

/// Unlike its index, it follows from the worker's URL and is never given to another.
pub(super) fn id_of(worker: &Upstream) -> String {
    format!("w{:016x}", worker.id.0)
}

#[derive(Serialize)]
pub(super) struct WorkerStatus {
    pub index: usize,
    pub id: String,
    /// Its server's, which its other ranks share.
    pub url: String,
    pub rank: Option<u32>,
    pub role: Role,
    pub state: WorkerState,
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
    /// It rises whenever the worker generates anything, for us or for others.
    #[serde(skip)]
    pub progress: u64,
    #[serde(skip)]
    pub ejections: u64,
    #[serde(skip)]
    pub gpu: Reading,
    #[serde(skip)]
    pub worker: Arc<Upstream>,
}

impl WorkerStatus {
    /// In index order. The routing lock is taken for one worker at a time.
    pub fn of_all(fleet: &Fleet) -> Vec<Self> {
        fleet.dispatcher.with(Dispatcher::catch_up);
        fleet.registry.all().iter().filter_map(|worker| Self::of(worker, fleet)).collect()
    }

    fn of(worker: &Arc<Upstream>, fleet: &Fleet) -> Option<Self> {
        let readings = worker.readings.lock();
        let id = id_of(worker);
        let url = worker.spec.address.to_string();
        let models =
            readings.models.as_ref().map(|all| all.iter().map(|one| one.id.clone()).collect());
        let relayed = worker.counts.relayed();
        let generated = readings.engine.output_tokens.unwrap_or(0.0) as u64;
        let progress = generated.saturating_add(relayed.token_events + relayed.requests);
        fleet.dispatcher.with(|dispatcher, now| {
            let load = dispatcher.worker(worker.id)?;
            let router = dispatcher.router();
            Some(Self {
                index: worker.index,
                id,
                url,
                rank: worker.spec.rank,
                role: worker.spec.role,
                state: dispatcher.state_of(worker.id)?,
                trouble: dispatcher.trouble_of(worker.id),
                models,
                in_flight_requests: load.booked_requests(),
                unseen_requests: load.unseen_requests(),
                pending_prefill_tokens: load.pending_prefill(),
                decoding_tokens: load.decoding_tokens(),
                indexed_tokens: router.cached_tokens(load),
                working_set_tokens: router.working_set_tokens(now, load),
                kv_tokens: load.kv_tokens(),
                engine_kv_usage_ratio: readings.engine.kv_usage,
                engine_hits: readings.engine_hits(),
                progress,
                ejections: dispatcher.ejections_of(worker.id),
                gpu: if readings.gpus.is_some() { readings.gpu } else { Reading::default() },
                worker: worker.clone(),
            })
        })
    }

    pub fn gpu_utilization_ratio(&self) -> Option<f64> {
        self.gpu.utilization.map(|percent| percent / 100.0)
    }
}
