//! Asks workers whether they are up, what they serve, how large their KV pool is and how busy.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use http::StatusCode;
use http::uri::PathAndQuery;

use crate::proxy::fleet::{Fleet, HitCounts, Worker, pool_serving};
use crate::proxy::settings::Settings;
use crate::proxy::supervisor::Supervisor;
use crate::routing::Fact;
use crate::transport::{Client, FetchError, SendError};
use crate::wire::{EngineMetrics, Model, parse_models};

/// How often standings that run out, such as an ejection, are noticed.
const TICK: Duration = Duration::from_millis(200);
/// A worker that is down is asked this often, so that it is used soon after it returns.
const INTERVAL_WHILE_DOWN: Duration = Duration::from_secs(1);

/// Ends when some new workers' first probes have. They go on if it is dropped.
pub(super) type FirstProbes = BoxFuture<'static, ()>;

#[derive(Clone)]
pub(crate) struct Prober {
    fleet: Arc<Fleet>,
    client: Client,
    supervisor: Supervisor,
}

impl Prober {
    pub(super) fn new(fleet: Arc<Fleet>, client: Client, supervisor: Supervisor) -> Self {
        Self { fleet, client, supervisor }
    }

    /// Probes each worker when it is due.
    pub(super) async fn keep_probing(self) -> Infallible {
        let registry = &self.fleet.registry;
        loop {
            tokio::time::sleep(TICK).await;
            registry.refresh_catalog();
            let now = self.fleet.clock.now();
            for worker in registry.all() {
                registry.update_health(&worker, |_, _| ());
                if worker.state.lock().next_probe.take_if(|due| *due <= now).is_some() {
                    self.supervisor.spawn("a probe", self.clone().probe(worker));
                }
            }
        }
    }

    pub fn probe_new(&self, workers: Vec<Arc<Worker>>) -> FirstProbes {
        let start = |worker| self.supervisor.spawn("a probe", self.clone().probe(worker));
        let (probes, fleet) = (join_all(workers.into_iter().map(start)), self.fleet.clone());
        Box::pin(async move {
            probes.await;
            fleet.registry.refresh_catalog();
        })
    }

    async fn fetch(
        &self,
        worker: &Worker,
        path: PathAndQuery,
        settings: &Settings,
    ) -> Result<Bytes, FetchError> {
        let key = settings.keys.worker.as_ref();
        self.client.fetch(&worker.spec.address, &path, key, settings.probes.timeout).await
    }

    async fn probe(self, worker: Arc<Worker>) {
        let (settings, registry) = (self.fleet.settings.load_full(), &self.fleet.registry);
        let probes = &settings.probes;
        let health = self.fetch(&worker, probes.path.clone(), &settings).await;
        let mut restarted = matches!(health, Err(FetchError::Send(SendError::Refused)));
        let trouble = health.as_ref().err().map(|error| format!("{}: {error}", probes.path));
        if let Some(trouble) = &trouble {
            tracing::debug!(worker = %worker.spec, "probe failed: {trouble}");
        }
        worker.state.lock().trouble = trouble;
        if has_answered(&health) {
            let reading =
                (self.read_models(&worker, &settings), self.read_metrics(&worker, &settings));
            restarted |= tokio::join!(reading.0, reading.1).1;
        }
        let passed = health.is_ok() || probes.interval.is_none();
        if !matches!(health, Err(FetchError::Send(SendError::OutOfFiles))) {
            restarted |=
                registry.update_health(&worker, |health, now| health.probed(now, passed, probes));
        }
        if restarted {
            registry.suspect_restart(&worker);
        }
        let mut state = worker.state.lock();
        let longest = if state.health().is_up() { Duration::MAX } else { INTERVAL_WHILE_DOWN };
        state.next_probe = probes.interval.map(|wait| self.fleet.clock.now() + wait.min(longest));
    }

    async fn read_models(&self, worker: &Arc<Worker>, settings: &Settings) {
        let page = self.fetch(worker, PathAndQuery::from_static("/v1/models"), settings).await;
        match page.map(|page| parse_models(&page)) {
            Ok(Some(models)) if !is_same_list(worker.state.lock().models.as_deref(), &models) => {
                let fact = Fact::WorkerPool { worker: worker.id, pool: pool_serving(&models) };
                worker.state.lock().models = Some(models.into());
                self.fleet.registry.tell_router(worker, fact);
                self.fleet.registry.models_changed().await;
            }
            Err(FetchError::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN))
                if !std::mem::replace(&mut worker.state.lock().warned_of_models, true) =>
            {
                tracing::warn!(worker = %worker.spec, "it won't list its models without the right --api-key");
            }
            _ => {}
        }
    }

    /// Returns true if the page shows that the engine has restarted.
    async fn read_metrics(&self, worker: &Arc<Worker>, settings: &Settings) -> bool {
        let page = self.fetch(worker, PathAndQuery::from_static("/metrics"), settings).await;
        let metrics = page.as_ref().map(|page| EngineMetrics::parse(page, worker.spec.rank));
        let metrics = metrics.unwrap_or_default();
        let mut state = worker.state.lock();
        if has_answered(&page)
            && metrics.kv_usage.is_none()
            && !std::mem::replace(&mut state.warned_of_metrics, true)
        {
            tracing::warn!(worker = %worker.spec, "its metrics give no KV usage, so that stays unknown; its pool size is --kv-tokens unless they give one");
        }
        let before = state.engine;
        state.engine =
            EngineMetrics { started_at: metrics.started_at.or(before.started_at), ..metrics };
        if let Some((queried, cached)) = metrics.queried_tokens.zip(metrics.cached_tokens) {
            state.note_engine_hits(HitCounts { queried: queried as u64, cached: cached as u64 });
        }
        drop(state);
        let tell_router = |fact| self.fleet.registry.tell_router(worker, fact);
        if let Some(kv_tokens) = metrics.kv_tokens.filter(|_| metrics.kv_tokens != before.kv_tokens)
        {
            tell_router(Fact::WorkerAdded { worker: worker.id, kv_tokens });
        }
        // An experiment's policies must see only what they would in the simulator.
        if let Some(requests) = metrics.requests().filter(|_| settings.probes.interval.is_some()) {
            tell_router(Fact::LoadReported { worker: worker.id, requests: requests as u32 });
        }
        // The start time is worked out from the host's boot time, which can move by a second.
        before.started_at.zip(metrics.started_at).is_some_and(|(old, new)| (new - old).abs() > 1.5)
    }
}

fn has_answered(page: &Result<Bytes, FetchError>) -> bool {
    matches!(page, Ok(_) | Err(FetchError::Status(_)))
}

/// An entry's `created` is the time of asking, so entries themselves always differ.
fn is_same_list(known: Option<&[Model]>, listed: &[Model]) -> bool {
    fn outline(model: &Model) -> impl PartialEq {
        (&model.id, &model.aliases, model.max_tokens)
    }
    known.is_some_and(|known| known.iter().map(outline).eq(listed.iter().map(outline)))
}
