//! `GET /metrics`: the series that are kept, and those that are read afresh at each scrape.

use axum::extract::State;
use axum::response::IntoResponse;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use metrics::Label;

use super::state::{Admin, Shared};
use super::worker_status::WorkerStatus;
use crate::dispatch::WorkerState;
use crate::proxy::series::{Family, Series, label};
use crate::routing::{Role, WaitReason};

const INFO: Family = ("warmlane_info", "The version and the policy in force.");
const ADMITTED: Family = (
    "warmlane_admitted_requests",
    "Requests on workers, which count towards --max-concurrent-requests.",
);
const QUEUED: Family =
    ("warmlane_queued_requests", "Requests waiting for a place under --max-concurrent-requests.");
const HELD: Family = ("warmlane_held_requests", "Requests that wait for anything but a slot.");
const WAITING: Family = ("warmlane_waiting_requests", "Held requests, by what they wait for.");
const WANTED: Family =
    ("warmlane_workers_wanted", "The workers that the pool should have, for an autoscaler.");
const BUFFERED: Family = ("warmlane_buffered_bytes", "Request bodies in memory.");
const SESSIONS: Family = ("warmlane_sessions", "Sessions remembered.");
const EJECTIONS: Family =
    ("warmlane_ejections_total", "Times that the worker was taken out for failing.");
const ENGINE_QUERIED: Family = (
    "warmlane_engine_queried_tokens_total",
    "Prompt tokens looked up in the prefix cache, by the engine's own count.",
);
const ENGINE_CACHED: Family = (
    "warmlane_engine_cached_tokens_total",
    "Prompt tokens found in the prefix cache, by the engine's own count.",
);

pub(super) async fn scrape(State(admin): Shared) -> Result<impl IntoResponse, StatusCode> {
    // A large fleet's page takes long enough to delay probes and replicas.
    let page = tokio::task::spawn_blocking(move || render(&admin)).await;
    let page = page.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4")], page))
}

fn render(admin: &Admin) -> String {
    let (page, Admin { fleet, limiter, .. }) = (Series::new(), admin);
    WorkerStatus::of_all(fleet).iter().for_each(|status| render_worker(&page, status));
    let (totals, waiting) = fleet.dispatcher.with(|dispatcher, _| {
        let totals = [
            (ADMITTED, dispatcher.in_flight()),
            (QUEUED, dispatcher.waiting_for(WaitReason::Slot)),
            (BUFFERED, limiter.buffered_bytes()),
            (HELD, dispatcher.held()),
            (SESSIONS, dispatcher.router().conversations()),
        ];
        (totals, WaitReason::OF_HOLDS.map(|reason| (reason, dispatcher.waiting_for(reason))))
    });
    for (family, value) in totals {
        page.gauge(family, &[], value as f64);
    }
    for (reason, requests) in waiting {
        page.gauge(WAITING, &label("reason", reason), requests as f64);
    }
    for ((pool, role), &workers) in admin.control.scaling.workers_wanted().iter() {
        let mut labels = vec![Label::new("pool", pool.clone())];
        labels.extend(role.iter().flat_map(|&role| label("role", role)));
        page.gauge(WANTED, &labels, f64::from(workers));
    }
    let policy = Label::new("policy", fleet.settings.load().policy.name().to_owned());
    page.gauge(INFO, &[Label::new("version", env!("CARGO_PKG_VERSION")), policy], 1.0);
    admin.control.sharing.iter().for_each(|sharing| sharing.render(&page));
    admin.accounting.render(&page);
    admin.series.render() + &page.render()
}

fn render_worker(page: &Series, status: &WorkerStatus) {
    let labels = &[
        Label::new("worker", status.index.to_string()),
        Label::new("url", status.worker.url.clone()),
    ];
    status.worker.counts.render(page, labels);
    status.worker.kv_counts.render(page, labels);
    page.counter(EJECTIONS, labels).absolute(status.ejections);
    if let Some(hits) = status.engine_hits {
        page.counter(ENGINE_QUERIED, labels).absolute(hits.queried);
        page.counter(ENGINE_CACHED, labels).absolute(hits.cached);
    }
    for (family, value) in [
        (
            ("warmlane_worker_serving", "1 if the worker is given requests, 0 in any other state."),
            Some(f64::from(status.state == WorkerState::Serving)),
        ),
        (
            ("warmlane_worker_prefill_only", "1 if the worker only prefills, 0 if it decodes."),
            Some(f64::from(status.role == Role::Prefill)),
        ),
        (
            ("warmlane_in_flight_requests", "Requests booked on the worker."),
            Some(status.in_flight_requests.into()),
        ),
        (
            (
                "warmlane_unseen_requests",
                "Requests that the worker reports beyond those booked on it.",
            ),
            Some(status.unseen_requests.into()),
        ),
        (
            (
                "warmlane_pending_prefill_tokens",
                "Uncached prompt tokens that await their first token.",
            ),
            Some(status.pending_prefill_tokens as f64),
        ),
        (
            ("warmlane_decoding_tokens", "Prompt tokens of the requests that are decoding."),
            Some(status.decoding_tokens as f64),
        ),
        (
            ("warmlane_indexed_tokens", "Tokens that the worker is thought to have cached."),
            Some(status.indexed_tokens as f64),
        ),
        (
            (
                "warmlane_working_set_tokens",
                "Prompt tokens in flight, and of the sessions that fell idle in the last minute.",
            ),
            Some(status.working_set_tokens as f64),
        ),
        (
            ("warmlane_kv_tokens", "The size of the worker's KV pool."),
            Some(status.kv_tokens.into()),
        ),
        (
            (
                "warmlane_engine_kv_usage_ratio",
                "The share of the KV pool held by live requests, as the engine reports it.",
            ),
            status.engine_kv_usage_ratio,
        ),
        (
            ("warmlane_gpu_utilization_ratio", "The mean utilisation of the worker's GPUs."),
            status.gpu_utilization_ratio(),
        ),
        (
            ("warmlane_gpu_memory_used_bytes", "Memory in use on the worker's GPUs."),
            status.gpu.memory_bytes.map(|bytes| bytes as f64),
        ),
    ] {
        page.gauge(family, labels, value);
    }
}
