//! Reads what a worker says of itself: what it serves, its KV pool, its load and whether it is paused.

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use http::uri::PathAndQuery;

use crate::dispatch::{EngineReading, Pause};
use crate::proxy::fleet::{Fleet, HitCounts, Upstream};
use crate::proxy::settings::Settings;
use crate::transport::{Client, FetchError};
use crate::wire::{EngineMetrics, Model, PriorityScale, Sleep, parse_models};

pub(super) struct Pages<'a> {
    pub fleet: &'a Fleet,
    pub client: &'a Client,
    pub worker: &'a Arc<Upstream>,
    pub settings: &'a Settings,
}

impl Pages<'_> {
    pub async fn read(&self) {
        if !has_answered(&self.read_models().await) {
            self.worker.readings.lock().has_server_info = false;
            return;
        }
        let (before, metrics) = self.read_metrics().await;
        // The start time is worked out from the host's boot time, which can move by a second.
        let has_restarted = before
            .started_at
            .zip(metrics.started_at)
            .is_some_and(|(old, new)| (new - old).abs() > 1.5);
        self.worker.readings.lock().lacks_pause_route &= !has_restarted;
        self.worker.readings.lock().has_server_info &= !has_restarted;
        self.read_server_info().await;
        let is_probed = self.settings.dispatch.probes.interval.is_some();
        let pause = if is_probed { self.read_pause(&metrics).await } else { None };
        self.worker.readings.lock().is_paused = pause.is_some();
        let reading = EngineReading {
            has_restarted,
            pause,
            requests: metrics.requests().map(|requests| requests as u32),
            is_generating: before.output_tokens.is_some()
                && metrics.output_tokens > before.output_tokens,
        };
        let worker = self.worker;
        self.fleet.registry.tell(worker, |all, now| all.engine_read(now, worker.id, reading));
    }

    /// SGLang's settings last as long as its process, and the page is costly for it to make.
    async fn read_server_info(&self) {
        let readings = &self.worker.readings;
        if readings.lock().has_server_info || !readings.lock().is_sglang() {
            return;
        }
        let mut page = self.fetch("/server_info").await;
        if is_missing(&page) {
            page = self.fetch("/get_server_info").await;
        }
        if page.is_err() && !is_missing(&page) {
            return;
        }
        let scale = page.ok().and_then(|page| PriorityScale::of_server_info(&page));
        readings.lock().has_server_info = true;
        if std::mem::replace(&mut readings.lock().priority_scale, scale) != scale {
            self.fleet.registry.models_changed().await;
        }
    }

    async fn fetch(&self, path: &'static str) -> Result<Bytes, FetchError> {
        let path = PathAndQuery::from_static(path);
        let key = self.settings.keys.worker.as_ref();
        self.client
            .fetch(&self.worker.spec.address, &path, key, self.settings.health_check.timeout)
            .await
    }

    /// Says whether its list has changed.
    pub async fn read_models(&self) -> Result<bool, FetchError> {
        let worker = self.worker;
        let page = self.fetch("/v1/models").await;
        if let Err(FetchError::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) = page
            && !std::mem::replace(&mut worker.readings.lock().warned_of_models, true)
        {
            tracing::warn!(worker = %worker.spec, "it won't list its models without the right --api-key");
        }
        let is_new =
            |models: &Vec<Model>| !is_same_list(worker.readings.lock().models.as_deref(), models);
        let Some(models) = parse_models(&page?).filter(is_new) else { return Ok(false) };
        worker.readings.lock().models = Some(models.into());
        self.fleet.registry.describe(worker);
        self.fleet.registry.models_changed().await;
        Ok(true)
    }

    /// Returns the reading before, and this one.
    async fn read_metrics(&self) -> (EngineMetrics, EngineMetrics) {
        let worker = self.worker;
        let page = self.fetch("/metrics").await;
        let metrics = page.as_ref().map(|page| EngineMetrics::parse(page, worker.spec.rank));
        let metrics = metrics.unwrap_or_default();
        if has_answered(&page)
            && metrics.kv_usage.is_none()
            && !std::mem::replace(&mut worker.readings.lock().warned_of_metrics, true)
        {
            tracing::warn!(worker = %worker.spec, "its metrics give no KV usage, so that stays unknown; its pool size is --kv-tokens unless they give one");
        }
        let before = self.keep(metrics, page.is_ok());
        if page.is_ok() {
            let is_shared = self.has_other_clients();
            worker.readings.lock().event_size.note(metrics, worker.counts.relayed(), is_shared);
        }
        self.fleet.registry.describe(worker);
        if metrics.is_sglang && !before.is_sglang {
            self.fleet.registry.models_changed().await;
        }
        (before, metrics)
    }

    fn has_other_clients(&self) -> bool {
        self.fleet.dispatcher.with(|dispatcher, _| {
            dispatcher.router().live_peers() > 0
                || dispatcher.worker(self.worker.id).is_some_and(|load| load.unseen_requests() > 0)
        })
    }

    /// Returns the reading that it replaces.
    fn keep(&self, metrics: EngineMetrics, was_read: bool) -> EngineMetrics {
        let mut state = self.worker.readings.lock();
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
        state.kv_tokens = metrics.kv_tokens.unwrap_or(state.kv_tokens);
        if let Some((queried, cached)) = metrics.queried_tokens.zip(metrics.cached_tokens) {
            state.note_engine_hits(HitCounts { queried: queried as u64, cached: cached as u64 });
        }
        before
    }

    /// A vLLM can be paused only if it has a gauge for sleep, which doesn't show that.
    async fn read_pause(&self, metrics: &EngineMetrics) -> Option<Pause> {
        let is_paused = match metrics.sleep {
            None if self.worker.readings.lock().is_sglang() => {
                let page = self.fetch_pause_route("/ready").await?;
                // It is also not ready while it starts, and after it has failed a health check.
                matches!(page, Err(FetchError::Status(StatusCode::SERVICE_UNAVAILABLE)))
                    && self.worker.readings.lock().passed_health_check != Some(false)
            }
            None => false,
            Some(Sleep::Awake) => {
                let page = self.fetch_pause_route("/is_paused").await?.ok()?;
                serde_json::from_slice::<serde_json::Value>(&page).ok()?["is_paused"] == true
            }
            Some(sleep) => {
                return Some(Pause { is_sleep: true, lost_cache: sleep == Sleep::WithoutCache });
            }
        };
        // A pause, or the new weights that it is for, clears the cache unless requests keep running.
        let lost_cache = metrics.running.is_none_or(|running| running == 0.0);
        is_paused.then_some(Pause { is_sleep: false, lost_cache })
    }

    /// `None` if the worker is known to lack it.
    async fn fetch_pause_route(&self, path: &'static str) -> Option<Result<Bytes, FetchError>> {
        if self.worker.readings.lock().lacks_pause_route {
            return None;
        }
        let page = self.fetch(path).await;
        self.worker.readings.lock().lacks_pause_route = is_missing(&page);
        Some(page)
    }
}

fn is_missing<T>(page: &Result<T, FetchError>) -> bool {
    matches!(page, Err(FetchError::Status(StatusCode::NOT_FOUND)))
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
