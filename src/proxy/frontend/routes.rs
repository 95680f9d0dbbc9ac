//! Only the routes listed here exist, so a worker's control routes can't be reached.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use serde_json::json;

use super::errors::{self, refusal_response};
use super::facts::SGLANG_GENERATE;
use super::headers::is_authorized;
use super::inference::{Route, inference};
use super::state::Frontend;
use super::upload;
use crate::proxy::fleet::Health;
use crate::proxy::request::{Refusal, RequestOutcome, shortened};
use crate::wire::Api;
use crate::wire::header::REQUEST_ID;

pub(crate) const INFERENCE_ROUTES: [(&str, Api); 20] = [
    ("/v1/completions", Api::Completions),
    ("/v1/chat/completions", Api::Chat),
    ("/v1/responses", Api::Responses),
    ("/v1/messages", Api::Messages),
    (SGLANG_GENERATE, Api::Generate),
    ("/v1/messages/count_tokens", Api::Other),
    ("/v1/embeddings", Api::Pooling),
    ("/v2/embed", Api::Pooling),
    ("/score", Api::Pooling),
    ("/v1/score", Api::Pooling),
    ("/rerank", Api::Pooling),
    ("/v1/rerank", Api::Pooling),
    ("/v2/rerank", Api::Pooling),
    ("/pooling", Api::Pooling),
    ("/classify", Api::Pooling),
    ("/v1/classify", Api::Pooling),
    ("/v1/audio/transcriptions", Api::Other),
    ("/v1/audio/translations", Api::Other),
    ("/tokenize", Api::Other),
    ("/detokenize", Api::Other),
];
const MODELS: &str = "/v1/models";
const STORED_RESPONSE: &str = "/v1/responses/{id}";
const CANCEL_RESPONSE: &str = "/v1/responses/{id}/cancel";

type Shared = State<Arc<Frontend>>;

pub(crate) fn app(frontend: Frontend) -> Router {
    let mut app = Router::new();
    for (path, api) in INFERENCE_ROUTES {
        let route = move || Route { path, api, stored_response: None };
        app =
            app.route(path, post(move |State(front), request| inference(front, route(), request)));
    }
    let stored = |path| move |front, id, request| stored_response(front, path, id, request);
    app.route(STORED_RESPONSE, get(stored(STORED_RESPONSE)))
        .route(CANCEL_RESPONSE, post(stored(CANCEL_RESPONSE)))
        .route(MODELS, get(models))
        .route("/health", get(StatusCode::OK))
        .route("/liveness", get(StatusCode::OK))
        .route("/readiness", get(readiness))
        .fallback(async |State(front): Shared, request| {
            refuse(&front, Refusal::UnknownRoute, request)
        })
        .method_not_allowed_fallback(async |State(front): Shared, request| {
            refuse(&front, Refusal::WrongMethod, request)
        })
        .with_state(Arc::new(frontend))
}

fn refuse(frontend: &Frontend, refusal: Refusal, request: Request) -> Response {
    let path = shortened(request.uri().path()).to_owned();
    let (record, id) = frontend.open_record(path.into(), Api::Other, request.headers());
    upload::discard(request.into_body());
    ([(REQUEST_ID, id)], errors::refuse(record, refusal)).into_response()
}

async fn readiness(State(frontend): Shared) -> Response {
    if frontend.limiter.accepted.is_closed() {
        return refusal_response(&Refusal::ShuttingDown, Api::Other);
    }
    match frontend.fleet.registry.whose_health(Health::is_ready).len() {
        0 => refusal_response(&Refusal::NoWorker, Api::Other),
        ready => Json(json!({"status": "ready", "ready_workers": ready})).into_response(),
    }
}

async fn models(State(frontend): Shared, request: Request) -> Response {
    if !is_authorized(request.headers(), &frontend.fleet.settings.load().keys.clients) {
        return refuse(&frontend, Refusal::Unauthorized, request);
    }
    let page = frontend.fleet.registry.catalog.load().page();
    let Some(page) = page else {
        // Workers that keep their lists from us may give them to the client's own key.
        let route = Route { path: MODELS, api: Api::Other, stored_response: None };
        return inference(frontend, route, request).await;
    };
    let (mut record, id) = frontend.open_record(MODELS.into(), Api::Other, request.headers());
    record.status = Some(StatusCode::OK.as_u16());
    record.close_as(RequestOutcome::Ok);
    ([(REQUEST_ID, id)], Json(page)).into_response()
}

async fn stored_response(
    State(frontend): Shared,
    path: &'static str,
    id: Result<Path<String>, PathRejection>,
    request: Request,
) -> Response {
    // An id such as `../x` would name another route on the worker.
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    match id {
        Ok(Path(id)) if id.bytes().all(is_plain) => {
            let route = Route { path, api: Api::Other, stored_response: Some(id) };
            inference(frontend, route, request).await
        }
        _ => refuse(&frontend, Refusal::UnknownRoute, request),
    }
}
