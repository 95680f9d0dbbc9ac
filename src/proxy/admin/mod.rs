//! The Prometheus port: `/metrics`, and the routes by which an operator looks and steers.

mod explain;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use bytes::Bytes;
use http::StatusCode;
use http::header::{CONTENT_TYPE, ORIGIN};
use serde::Deserialize;
use serde_json::{Value, json};

use self::explain::explain;
use super::refusal::{Refusal, error_response};
use super::registry::Worker;
use super::roster::RosterError;
use super::{Proxy, headers, probe};
use crate::transport::Address;
use crate::wire::{Api, ApiError};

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

impl Proxy {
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
