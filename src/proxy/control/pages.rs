//! Reads what a worker says of itself: what it serves, its KV pool, its load and whether it is paused.

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use http::uri::PathAndQuery;

use crate::proxy::fleet::{Fleet, HitCounts, Pause, Worker, pool_serving};
use crate::proxy::settings::Settings;
use crate::routing::Fact;
use crate::transport::{Client, FetchError};
use crate::wire::{EngineMetrics, Model, Sleep, parse_models};

pub(super) struct Pages<'a> {
    pub fleet: &'a Fleet,
    pub client: &'a Client,
    pub worker: &'a Arc<Worker>,
    pub settings: &'a Settings,
}

impl Pages<'_> {
    /// Returns true if they show that the engine has lost its cache.
    pub async fn read(&self) -> bool {
        if !has_answered(&self.read_models().await) {
            return false;
        }
        let (before, metrics) = self.read_metrics().await;
        // The start time is worked out from the host's boot time, which can move by a second.
        let has_restarted = before
            .started_at
            .zip(metrics.started_at)
            .is_some_and(|(old, new)| (new - old).abs() > 1.5);
        self.worker.state.lock().lacks_pause_route &= !has_restarted;
        // An experiment's policies must see only what they would in the simulator.
        let pause = match self.settings.probes.interval {
            Some(_) => self.read_pause(&metrics).await,
            None => None,
        };
        // Its first health check may take many seconds, and would fail at once if it weren't ready.
        let is_sglang = self.worker.state.lock().is_sglang();
        let lost_cache = self.fleet.registry.update_health(self.worker, |health, now| {
            health.is_presumed_up = is_sglang;
            health.note_pause(now, pause)
        });
        has_restarted || lost_cache
    }

    async fn fetch(&self, path: &'static str) -> Result<Bytes, FetchError> {
        let (path, key) = (PathAndQuery::from_static(path), self.settings.keys.worker.as_ref());
        self.client.fetch(&self.worker.spec.address, &path, key, self.settings.probes.timeout).await
    }

    /// Says whether its list has changed.
    pub async fn read_models(&self) -> Result<bool, FetchError> {
        let (worker, page) = (self.worker, self.fetch("/v1/models").await);
        if let Err(FetchError::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) = page
            && !std::mem::replace(&mut worker.state.lock().warned_of_models, true)
        {
            tracing::warn!(worker = %worker.spec, "it won't list its models without the right --api-key");
        }
        let is_new =
            |models: &Vec<Model>| !is_same_list(worker.state.lock().models.as_deref(), models);
        let Some(models) = parse_models(&page?).filter(is_new) else { return Ok(false) };
        let fact = Fact::WorkerPool { worker: worker.id, pool: pool_serving(&models) };
        worker.state.lock().models = Some(models.into());
        self.fleet.registry.tell_router(worker, fact);
        self.fleet.registry.models_changed().await;
        Ok(true)
    }

    /// Returns the reading before, and this one.
    async fn read_metrics(&self) -> (EngineMetrics, EngineMetrics) {
        let (worker, page) = (self.worker, self.fetch("/metrics").await);
        let metrics = page.as_ref().map(|page| EngineMetrics::parse(page, worker.spec.rank));
        let metrics = metrics.unwrap_or_default();
        if has_answered(&page)
            && metrics.kv_usage.is_none()
            && !std::mem::replace(&mut worker.state.lock().warned_of_metrics, true)
        {
            tracing::warn!(worker = %worker.spec, "its metrics give no KV usage, so that stays unknown; its pool size is --kv-tokens unless they give one");
        }
        let before = self.keep(metrics, page.is_ok());
        let tell_router = |fact| self.fleet.registry.tell_router(worker, fact);
        if let Some(kv_tokens) = metrics.kv_tokens
            && metrics.kv_tokens != before.kv_tokens
        {
            tell_router(Fact::WorkerAdded { worker: worker.id, kv_tokens });
        }
        if page.is_ok() && metrics.offload_tokens != before.offload_tokens {
            let tokens = metrics.offload_tokens.unwrap_or(0);
            tell_router(Fact::WorkerOffload { worker: worker.id, tokens });
        }
        if let Some(requests) = metrics.requests()
            && self.settings.probes.interval.is_some()
        {
            tell_router(Fact::LoadReported { worker: worker.id, requests: requests as u32 });
        }
        if metrics.is_sglang && !before.is_sglang {
            self.fleet.registry.models_changed().await;
        }
        (before, metrics)
    }

    /// Returns the reading that it replaces.
    fn keep(&self, metrics: EngineMetrics, was_read: bool) -> EngineMetrics {
        let mut state = self.worker.state.lock();
        let before = state.engine;
        // What an engine is doesn't change because one reading failed.
        let EngineMetrics { started_at, first_rank, is_sglang, offload_tokens, .. } =
            if was_read { metrics } else { before };
        state.engine = EngineMetrics {
            started_at: started_at.or(before.started_at),
            first_rank,
            is_sglang,
            offload_tokens,
            ..metrics
        };
        if before.output_tokens.is_some() && metrics.output_tokens > before.output_tokens {
            state.last_seen_generating = Some(self.fleet.clock.now());
        }
        if let Some((queried, cached)) = metrics.queried_tokens.zip(metrics.cached_tokens) {
            state.note_engine_hits(HitCounts { queried: queried as u64, cached: cached as u64 });
        }
        before
    }

    /// Only an engine with a gauge for sleep can be paused, which that gauge doesn't show.
    async fn read_pause(&self, metrics: &EngineMetrics) -> Option<Pause> {
        match metrics.sleep? {
            Sleep::Awake if self.worker.state.lock().lacks_pause_route => None,
            Sleep::Awake => {
                let page = self.fetch("/is_paused").await;
                self.worker.state.lock().lacks_pause_route =
                    matches!(page, Err(FetchError::Status(StatusCode::NOT_FOUND)));
                let page: serde_json::Value = serde_json::from_slice(&page.ok()?).ok()?;
                // Every kind of pause clears the cache but the one that keeps requests running.
                let lost_cache = metrics.running.is_none_or(|running| running == 0.0);
                (page["is_paused"] == true).then_some(Pause { is_sleep: false, lost_cache })
            }
            sleep => Some(Pause { is_sleep: true, lost_cache: sleep == Sleep::WithoutCache }),
        }
    }
}

fn has_answered<T>(page: &Result<T, FetchError>) -> bool {
    matches!(page, Ok(_) | Err(FetchError::Status(_)))
}

/// An entry's `created` is the time of asking, so entries themselves always differ.
fn is_same_list(known: Option<&[Model]>, listed: &[Model]) -> bool {
    fn outline(model: &Model) -> impl PartialEq {
        (&model.id, &model.aliases, model.max_tokens, model.is_sglangs())
    }
    known.is_some_and(|known| known.iter().map(outline).eq(listed.iter().map(outline)))
}
