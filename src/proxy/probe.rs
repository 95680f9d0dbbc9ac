//! Asks workers whether they are up, what they serve, how large their KV pool is and how busy.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use http::uri::PathAndQuery;

use super::Proxy;
use super::catalog::pool_serving;
use super::registry::Worker;
use crate::routing::Fact;
use crate::transport::{FetchError, SendError};
use crate::wire::{EngineMetrics, Model, parse_models};

/// How often standings that run out, such as an ejection, are noticed.
const TICK: Duration = Duration::from_millis(200);
/// A worker that is down is asked this often, so that it is used soon after it returns.
const INTERVAL_WHILE_DOWN: Duration = Duration::from_secs(1);

/// Probes each worker when it is due, for as long as this is polled.
pub(super) async fn keep_probing(proxy: Arc<Proxy>) {
    loop {
        tokio::time::sleep(TICK).await;
        let now = proxy.clock.now();
        for worker in proxy.registry.all() {
            proxy.registry.update_health(&worker, |_, _| ());
            if worker.state.lock().next_probe.take_if(|due| *due <= now).is_some() {
                let proxy = proxy.clone();
                tokio::spawn(async move { one(&proxy, &worker).await });
            }
        }
    }
}

/// Gives new workers their first probe. It goes on even if the caller stops waiting.
pub(super) async fn all(proxy: &Arc<Proxy>, workers: &[Arc<Worker>]) {
    let probes = workers.iter().cloned().map(|worker| {
        let proxy = proxy.clone();
        tokio::spawn(async move { one(&proxy, &worker).await })
    });
    futures_util::future::join_all(probes.collect::<Vec<_>>()).await;
    proxy.registry.rebuild_catalog();
}

async fn one(proxy: &Proxy, worker: &Arc<Worker>) {
    let settings = proxy.settings.load_full();
    let probes = &settings.probes;
    let fetch = async |path: PathAndQuery| {
        proxy
            .control_client
            .fetch(&worker.spec.address, &path, settings.keys.worker.as_ref(), probes.timeout)
            .await
    };
    let health = fetch(probes.path.clone()).await;
    let mut restarted = matches!(health, Err(FetchError::Send(SendError::Refused)));
    let trouble = health.as_ref().err().map(|error| format!("{}: {error}", probes.path));
    if let Some(trouble) = &trouble {
        tracing::debug!(worker = %worker.spec, "probe failed: {trouble}");
    }
    worker.state.lock().trouble = trouble;
    if matches!(health, Ok(_) | Err(FetchError::Status(_))) {
        let (models, metrics) = tokio::join!(
            fetch(PathAndQuery::from_static("/v1/models")),
            fetch(PathAndQuery::from_static("/metrics"))
        );
        match models.map(|page| parse_models(&page)) {
            Ok(Some(models)) => note_models(proxy, worker, models),
            Err(FetchError::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN))
                if !std::mem::replace(&mut worker.state.lock().warned_of_models, true) =>
            {
                tracing::warn!(worker = %worker.spec, "it won't list its models without the right --api-key");
            }
            _ => {}
        }
        let has_answered = matches!(metrics, Ok(_) | Err(FetchError::Status(_)));
        let metrics = metrics.map(|page| EngineMetrics::parse(&page, worker.spec.rank));
        let metrics = metrics.unwrap_or_default();
        if has_answered
            && metrics.kv_usage.is_none()
            && !std::mem::replace(&mut worker.state.lock().warned_of_metrics, true)
        {
            tracing::warn!(worker = %worker.spec, "its metrics give no KV usage, so that stays unknown; its pool size is --kv-tokens unless they give one");
        }
        restarted |= note_metrics(proxy, worker, metrics);
        // An experiment's policies must see only what they would in the simulator.
        if let Some(requests) = metrics.requests().filter(|_| probes.interval.is_some()) {
            let fact = Fact::LoadReported { worker: worker.id, requests: requests as u32 };
            proxy.registry.tell_router(worker, fact);
        }
    }
    let passed = health.is_ok() || probes.interval.is_none();
    if !matches!(health, Err(FetchError::Send(SendError::OutOfFiles))) {
        restarted |=
            proxy.registry.update_health(worker, |health, now| health.probed(now, passed, probes));
    }
    if restarted {
        proxy.registry.suspect_restart(worker);
    }
    let mut state = worker.state.lock();
    let wait = probes
        .interval
        .map(|wait| if state.health().is_up() { wait } else { wait.min(INTERVAL_WHILE_DOWN) });
    state.next_probe = wait.map(|wait| proxy.clock.now() + wait);
}

fn note_models(proxy: &Proxy, worker: &Arc<Worker>, models: Vec<Model>) {
    // An entry's `created` is the time of asking, so entries themselves always differ.
    let outline = |models: &[Model]| {
        models.iter().map(|m| (m.id.clone(), m.aliases.clone(), m.max_tokens)).collect::<Vec<_>>()
    };
    let mut state = worker.state.lock();
    if state.models.as_deref().map(outline) != Some(outline(&models)) {
        let pool = pool_serving(&models);
        state.models = Some(models);
        drop(state);
        proxy.registry.tell_router(worker, Fact::WorkerPool { worker: worker.id, pool });
        proxy.registry.rebuild_catalog();
    }
}

/// Returns true if the page shows that the engine has restarted.
fn note_metrics(proxy: &Proxy, worker: &Arc<Worker>, metrics: EngineMetrics) -> bool {
    let mut state = worker.state.lock();
    let before = state.engine;
    state.engine =
        EngineMetrics { started_at: metrics.started_at.or(before.started_at), ..metrics };
    drop(state);
    if let Some(kv_tokens) = metrics.kv_tokens.filter(|_| metrics.kv_tokens != before.kv_tokens) {
        proxy.registry.tell_router(worker, Fact::WorkerAdded { worker: worker.id, kv_tokens });
    }
    // The start time is worked out from the host's boot time, which can move by a second.
    matches!((before.started_at, metrics.started_at), (Some(before), Some(now)) if (now - before).abs() > 1.5)
}
