//! The engine's routes that the mock serves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::generate::{generate, refusal};
use super::request::Body;
use super::worker::{EngineDriver, Intake};
use super::{control, pages, transfer};
use crate::wire::Api;

const MAX_BODY_BYTES: usize = 256 << 20;
/// SGLang's health check waits for a step, looking this often and this many times.
const HEALTH_LOOK: Duration = Duration::from_secs(1);
const HEALTH_LOOKS: u32 = 20;

type Shared = State<Arc<EngineDriver>>;
/// SGLang is not ready from a failed health check until one passes.
type Unhealthy = Extension<Arc<AtomicBool>>;

pub(super) fn app(worker: Arc<EngineDriver>) -> Router {
    let generating = |api| {
        post(move |State(worker): Shared, headers: HeaderMap, body: Bytes| async move {
            generate(&worker, api, &headers, &body)
                .await
                .unwrap_or_else(|error| refusal(error, api))
        })
    };
    let own = if worker.settings.is_sglang() {
        let is_unhealthy = Arc::<AtomicBool>::default();
        control::sglang_routes()
            .route("/generate", generating(Api::Generate))
            .route("/health", get(slow_health))
            .route("/ready", get(ready))
            .layer(Extension(is_unhealthy))
            .route(
                "/server_info",
                get(async |State(worker): Shared| Json(pages::server_info(&worker))),
            )
    } else {
        control::vllm_routes()
            .route("/inference/v1/generate", generating(Api::Generate))
            .route("/health", get(StatusCode::OK))
            .route("/version", get(Json(json!({"version": "0.32.0"}))))
            .route(transfer::ROUTE, get(transfer::lend))
            .route("/kv_event_sources", get(kv_event_sources))
    };
    own.route("/v1/completions", generating(Api::Completions))
        .route("/v1/chat/completions", generating(Api::Chat))
        .route("/v1/responses", generating(Api::Responses))
        .route("/v1/messages", generating(Api::Messages))
        .route("/tokenize", post(tokenize))
        .route("/v1/models", get(async |State(worker): Shared| Json(pages::models(&worker))))
        .route("/metrics", get(async |State(worker): Shared| pages::metrics(&worker)))
        .route("/ping", get(StatusCode::OK))
        .fallback((StatusCode::NOT_FOUND, Json(json!({"detail": "Not Found"}))))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(from_fn_with_state(worker.clone(), check_key))
        .with_state(worker)
}

/// As in vLLM, the key guards inference and the list of models, but not probes.
async fn check_key(State(worker): Shared, request: Request, next: Next) -> Response {
    let is_guarded = ["/v1/", "/inference/", "/generate", "/server_info"]
        .iter()
        .any(|start| request.uri().path().starts_with(start));
    let given = request
        .headers()
        .get(AUTHORIZATION)
        .and_then(|key| key.to_str().ok()?.strip_prefix("Bearer "));
    if is_guarded && worker.settings.api_key.as_deref().is_some_and(|key| given != Some(key)) {
        return (StatusCode::UNAUTHORIZED, Json(json!({"error": "Unauthorized"}))).into_response();
    }
    next.run(request).await
}

async fn ready(State(worker): Shared, is_unhealthy: Unhealthy) -> StatusCode {
    if worker.intake() == Intake::Running && !is_unhealthy.load(Ordering::Relaxed) {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}

async fn slow_health(State(worker): Shared, is_unhealthy: Unhealthy) -> StatusCode {
    let before = worker.readings().1.output_tokens;
    for _ in 0..HEALTH_LOOKS {
        worker.clock.sleep_until(worker.clock.now() + HEALTH_LOOK).await;
        let (gauges, totals) = worker.readings();
        let is_idle = gauges.running == 0 && worker.intake() == Intake::Running;
        if is_idle || totals.output_tokens > before {
            is_unhealthy.store(false, Ordering::Relaxed);
            return StatusCode::OK;
        }
    }
    is_unhealthy.store(true, Ordering::Relaxed);
    StatusCode::SERVICE_UNAVAILABLE
}

async fn tokenize(State(worker): Shared, bytes: Bytes) -> Response {
    let limit = worker.settings.profile.longest_request();
    match Body::parse(&bytes, &worker.settings).and_then(|body| body.prompts(Api::Other)) {
        Ok(prompts) => {
            Json(json!({"count": prompts[0].len(), "max_model_len": limit, "tokens": prompts[0]}))
                .into_response()
        }
        Err(error) => refusal(error, Api::Other),
    }
}

async fn kv_event_sources(State(worker): Shared) -> Json<Value> {
    Json(worker.log.as_ref().map_or_else(|| json!({}), |log| log.sources.clone()))
}
