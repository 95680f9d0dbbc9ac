//! Only the routes listed here exist, so a worker's control routes can't be reached.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::{Method, StatusCode};
use serde_json::json;

use super::errors::{self, refusal_response};
use super::headers::wants_a_websocket;
use super::inference::inference;
use super::models::{self, MODEL, MODELS};
use super::route::Route;
use super::sessions::{self, FINISH_SESSION};
use super::state::Frontend;
use super::upload;
use crate::dispatch::Denial;
use crate::proxy::request::{Refusal, shortened};
use crate::wire::Api;
use crate::wire::header::REQUEST_ID;

const VERSION: &str = "/version";
const STORED_RESPONSE: &str = "/v1/responses/{id}";
const CANCEL_RESPONSE: &str = "/v1/responses/{id}/cancel";

type Shared = State<Arc<Frontend>>;

pub(crate) fn app(frontend: Frontend) -> Router {
    let mut app = Router::new();
    let forwarding = |route: Route| move |State(front), request| inference(front, route, request);
    for route in Route::built_in() {
        app = app.route(&route.path.clone(), post(forwarding(route)));
    }
    let stored = |path| move |front, id, request| stored_response(front, path, id, request);
    app.route(STORED_RESPONSE, get(stored(STORED_RESPONSE)))
        .route(CANCEL_RESPONSE, post(stored(CANCEL_RESPONSE)))
        .route(MODELS, get(models::list))
        .route(MODEL, get(models::one))
        .route(VERSION, get(forwarding(Route::new(VERSION, Api::Other))))
        .route(FINISH_SESSION, post(sessions::finish))
        .route("/health", get(StatusCode::OK))
        .route("/ping", get(StatusCode::OK).post(StatusCode::OK))
        .route("/liveness", get(StatusCode::OK))
        .route("/readiness", get(readiness))
        .fallback(extra_route)
        .method_not_allowed_fallback(async |State(front): Shared, request| {
            refuse(&front, Refusal::WrongMethod, request)
        })
        .with_state(Arc::new(frontend))
}

/// These are looked up for each request, so that a reload can change them.
async fn extra_route(State(frontend): Shared, request: Request) -> Response {
    let route = Route::extra(request.uri().path(), &frontend.fleet.settings.load());
    match route {
        Some(route) if request.method() == Method::POST => {
            inference(frontend, route, request).await
        }
        Some(_) => refuse(&frontend, Refusal::WrongMethod, request),
        None => refuse(&frontend, Refusal::UnknownRoute, request),
    }
}

fn refuse(frontend: &Frontend, refusal: Refusal, request: Request) -> Response {
    // Codex falls back to HTTP at once only on this answer.
    let refusal = if wants_a_websocket(request.headers()) { Refusal::WebSocket } else { refusal };
    let path = shortened(request.uri().path()).to_owned();
    let (record, id) = frontend.open_record(path.into(), Api::Other, request.headers());
    upload::discard(request.into_body());
    ([(REQUEST_ID, id)], errors::refuse(record, refusal)).into_response()
}

async fn readiness(State(frontend): Shared) -> Response {
    if frontend.limiter.accepted.is_closed() {
        return refusal_response(&Denial::ShuttingDown.into(), Api::Other);
    }
    match frontend.fleet.dispatcher.with(|dispatcher, now| dispatcher.ready_workers(now)) {
        0 => refusal_response(&Denial::NoWorker.into(), Api::Other),
        ready => Json(json!({"status": "ready", "ready_workers": ready})).into_response(),
    }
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
            let route = Route { stored_response: Some(id), ..Route::new(path, Api::Other) };
            inference(frontend, route, request).await
        }
        _ => refuse(&frontend, Refusal::UnknownRoute, request),
    }
}
