//! The Prometheus port: `/metrics`, and the routes by which an operator looks and steers.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Path, Query, Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, ORIGIN};
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::refusal::{Refusal, error_response};
use super::registry::Worker;
use super::roster::RosterError;
use super::routes::INFERENCE_ROUTES;
use super::{Proxy, headers, probe};
use crate::gpu::Reading;
use crate::routing::{Choice, Standing};
use crate::transport::Address;
use crate::wire::{Api, ApiError, EngineMetrics};

type Shared = State<Arc<Proxy>>;
type Answer = Result<Json<Value>, Rejection>;

struct Rejection(StatusCode, String);

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        error_response(&ApiError::new(self.0, "invalid_request_error", self.1), Api::Other)
    }
}

impl From<RosterError> for Rejection {
    fn from(error: RosterError) -> Self {
        Self(StatusCode::CONFLICT, error.to_string())
    }
}

fn bad_request(cause: impl ToString) -> Rejection {
    Rejection(StatusCode::BAD_REQUEST, cause.to_string())
}

pub(super) fn app(proxy: Arc<Proxy>) -> Router {
    Router::new()
        .route("/workers", get(list).post(add))
        .route("/workers/{worker}", delete(remove))
        .route("/workers/{worker}/drain", post(|proxy, worker| set_draining(proxy, worker, true)))
        .route("/workers/{worker}/resume", post(|proxy, worker| set_draining(proxy, worker, false)))
        .route(
            "/explain",
            post(explain).layer(DefaultBodyLimit::max(proxy.settings.load().limits.body_bytes)),
        )
        .route("/reload", post(reload))
        .route_layer(middleware::from_fn_with_state(proxy.clone(), guard))
        .route(
            "/metrics",
            get(|State(proxy): Shared| async move {
                ([(CONTENT_TYPE, "text/plain; version=0.0.4")], proxy.render_metrics())
            }),
        )
        .fallback(async || Refusal::UnknownRoute.response(Api::Other))
        .method_not_allowed_fallback(async || Refusal::WrongMethod.response(Api::Other))
        .with_state(proxy)
}

async fn guard(State(proxy): Shared, request: Request, next: Next) -> Response {
    let token = proxy.settings.load().keys.admin.clone();
    if !headers::is_authorized(request.headers(), token.as_slice()) {
        return Rejection(
            StatusCode::UNAUTHORIZED,
            "this route needs the --admin-token as a bearer token".to_owned(),
        )
        .into_response();
    }
    // Loopback keeps out other hosts, but not a web page open in a browser on this one.
    if token.is_none() && request.headers().contains_key(ORIGIN) {
        return Rejection(
            StatusCode::FORBIDDEN,
            "calls from a browser need --admin-token".to_owned(),
        )
        .into_response();
    }
    next.run(request).await
}

#[derive(Serialize)]
pub(super) struct WorkerStatus {
    pub index: usize,
    pub url: String,
    pub state: &'static str,
    pub trouble: Option<String>,
    pub models: Option<Vec<String>>,
    pub in_flight: u32,
    pub unseen_requests: u32,
    pub pending_prefill: u64,
    pub decoding_tokens: u64,
    pub indexed_tokens: u64,
    pub kv_tokens: u32,
    pub engine: EngineMetrics,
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
                    in_flight: load.booked_requests(),
                    unseen_requests: load.unseen_requests(),
                    pending_prefill: load.pending_prefill(),
                    decoding_tokens: load.decoding_tokens(),
                    indexed_tokens: router.cached_tokens(load),
                    kv_tokens: load.kv_tokens(),
                    engine: state.engine,
                    standing,
                    gpu: if state.gpus.is_some() { state.gpu } else { Reading::default() },
                    worker: worker.clone(),
                })
            })
        };
        self.registry.all().into_iter().filter_map(status).collect()
    }

    /// The worker with this index, or those at this URL.
    fn workers_named(&self, name: &str) -> Result<Vec<Arc<Worker>>, Rejection> {
        let address = name.parse::<Address>().ok().map(|address| address.to_string());
        let mut workers = self.registry.all();
        workers.retain(|w| {
            name.parse() == Ok(w.index)
                || address == Some(w.spec.address.to_string())
                || name == w.spec.to_string()
        });
        if workers.is_empty() {
            return Err(Rejection(
                StatusCode::NOT_FOUND,
                "no worker has that index or URL: GET /workers lists them".to_owned(),
            ));
        }
        Ok(workers)
    }
}

async fn list(State(proxy): Shared) -> Json<Value> {
    Json(json!({"policy": proxy.settings.load().policy.name(), "workers": proxy.worker_statuses()}))
}

async fn add(State(proxy): Shared, body: Bytes) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct NewWorker {
        url: String,
    }
    let NewWorker { url } = serde_json::from_slice(&body)
        .map_err(|error| bad_request(format!("expected {{\"url\": \"http://...\"}}: {error}")))?;
    let address: Address = url.parse().map_err(bad_request)?;
    let added = proxy.roster.give(&proxy.registry, &proxy.settings.load(), &address)?;
    probe::all(&proxy, &added).await;
    Ok(list(State(proxy)).await)
}

async fn remove(State(proxy): Shared, Path(name): Path<String>) -> Answer {
    proxy.roster.take_away(&proxy.registry, &proxy.workers_named(&name)?)?;
    Ok(list(State(proxy)).await)
}

async fn set_draining(State(proxy): Shared, Path(name): Path<String>, draining: bool) -> Answer {
    for worker in proxy.workers_named(&name)? {
        proxy.registry.update_health(&worker, |health, _| health.draining = draining);
    }
    Ok(list(State(proxy)).await)
}

async fn reload(State(proxy): Shared) -> Answer {
    proxy
        .reload()
        .await
        .map_err(|cause| bad_request(format!("the old settings stay in force: {cause}")))?;
    Ok(list(State(proxy)).await)
}

#[derive(Deserialize)]
struct ExplainQuery {
    route: Option<String>,
}

/// The API of the route named or, given none, the one whose field the body has.
fn api_of(route: Option<&str>, body: &[u8]) -> Result<Api, Rejection> {
    let fields: foldhash::HashMap<String, serde::de::IgnoredAny> = serde_json::from_slice(body)
        .map_err(|error| bad_request(format!("the body is not a JSON object: {error}")))?;
    let by_field =
        [("prompt", Api::Completions), ("system", Api::Messages), ("input", Api::Responses)];
    match route {
        Some(route) => INFERENCE_ROUTES
            .iter()
            .find(|(path, _)| *path == route)
            .map(|&(_, api)| api)
            .ok_or_else(|| bad_request("`route` is not an inference route")),
        None => Ok(by_field
            .iter()
            .find(|(field, _)| fields.contains_key(*field))
            .map_or(Api::Chat, |&(_, api)| api)),
    }
}

async fn explain(
    State(proxy): Shared,
    Query(query): Query<ExplainQuery>,
    headers: HeaderMap,
    body: Bytes,
) -> Answer {
    let settings = proxy.settings.load();
    let view = proxy
        .view(api_of(query.route.as_deref(), &body)?, &headers, &body, &settings)
        .map_err(bad_request)?;
    let arrival = proxy.arrival(view, &headers).map_err(bad_request)?;
    let explained = proxy.dispatcher.with_router(|router, now| {
        router.catch_up(now);
        let explanation = router.explain(now, &arrival)?;
        let (worker, decision) = match explanation.choice {
            Choice::Send { worker, decision } => {
                (router.worker(worker).map(|worker| worker.index()), decision)
            }
            Choice::Hold { .. } => (None, "hold"),
        };
        let scores = explanation.scores.iter().map(|(candidate, score)| json!({
            "index": candidate.worker.index(),
            "url": proxy.registry.get(candidate.worker.id()).map(|worker| worker.spec.to_string()),
            "score": score.keys()[0],
            "tie_breaks": score.keys()[1..],
            "hit": candidate.hit,
            "uncached": candidate.uncached,
            "is_home": candidate.is_home,
            "in_flight": candidate.worker.booked_requests(),
            "unseen_requests": candidate.worker.unseen_requests(),
            "pending_prefill": candidate.worker.pending_prefill(),
        }));
        Some(json!({
            "policy": settings.policy.name(),
            "prompt_tokens": arrival.prefix.tokens(),
            "worker": worker,
            "decision": decision,
            "workers": scores.collect::<Vec<_>>(),
        }))
    });
    explained
        .map(Json)
        .ok_or_else(|| Rejection(StatusCode::SERVICE_UNAVAILABLE, Refusal::NoWorker.to_string()))
}
