//! The Prometheus port: `/metrics`, and the routes by which an operator looks and steers.

mod explain;
mod metrics;
mod rejection;
mod state;
mod status;
mod worker_status;
mod workers;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{delete, get, post};
use http::StatusCode;
use http::header::ORIGIN;
use tokio::runtime::Handle;
use tower::limit::GlobalConcurrencyLimitLayer;

use self::rejection::Rejection;
pub(crate) use self::state::Admin;
use self::status::LatestStatus;
use self::workers::set_draining;
use crate::dispatch::Denial;
use crate::proxy::frontend::{browser, is_authorized, refusal_response};
use crate::proxy::request::Refusal;
use crate::proxy::supervisor::Supervisor;
use crate::wire::Api;

/// A scrape or an explanation visits every worker under the dispatcher's lock, and an explanation
/// holds a whole body. Further calls wait their turn.
const MOST_COSTLY_CALLS: usize = 4;

/// Where the guarded routes are served.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Port {
    LoopbackAdmin,
    OpenAdmin,
    Clients,
}

/// Also starts sampling for `/status`, on the current runtime.
pub(crate) fn app(admin: Arc<Admin>, is_local: bool, supervisor: &Supervisor) -> Router {
    let status = LatestStatus::start(admin.clone(), supervisor);
    let body_limit = DefaultBodyLimit::max(admin.fleet.settings.load().limits.body_bytes);
    let port = if is_local { Port::LoopbackAdmin } else { Port::OpenAdmin };
    let in_turn = || GlobalConcurrencyLimitLayer::new(MOST_COSTLY_CALLS);
    Router::new()
        .route("/workers", get(workers::list).post(workers::add))
        .route("/workers/{worker}", delete(workers::remove))
        .route("/workers/{worker}/drain", post(|admin, worker| set_draining(admin, worker, true)))
        .route("/workers/{worker}/resume", post(|admin, worker| set_draining(admin, worker, false)))
        .route("/explain", post(explain::explain).layer((body_limit, in_turn())))
        .route("/reload", post(workers::reload))
        .route("/status", get(async move || status.response()))
        .route_layer(middleware::from_fn_with_state((admin.clone(), port), guard))
        .route("/", get(status::page))
        .route("/metrics", get(metrics::scrape).layer(in_turn()))
        .fallback(async || refusal_response(&Refusal::UnknownRoute, Api::Other))
        .method_not_allowed_fallback(async || refusal_response(&Refusal::WrongMethod, Api::Other))
        .with_state(admin)
}

/// The routes by which slime adds and removes workers, for the clients' port. They run on the current
/// runtime, whichever thread has the connection.
pub(crate) fn public_worker_routes(admin: Arc<Admin>) -> Router {
    let control = Handle::current();
    let on_control_thread = move |request: Request, next: Next| {
        let answering = control.spawn(next.run(request));
        async {
            answering
                .await
                .unwrap_or_else(|_| refusal_response(&Denial::ShuttingDown.into(), Api::Other))
        }
    };
    Router::new()
        .route("/workers", get(workers::list).post(workers::add_leniently))
        .route("/workers/{worker}", delete(workers::remove_server))
        .route_layer(middleware::from_fn(on_control_thread))
        .route_layer(middleware::from_fn_with_state((admin.clone(), Port::Clients), guard))
        .with_state(admin)
}

async fn guard(
    State((admin, port)): State<(Arc<Admin>, Port)>,
    request: Request,
    next: Next,
) -> Result<Response, Rejection> {
    let token = admin.fleet.settings.load().keys.admin.clone();
    if token.is_none() && port == Port::OpenAdmin {
        let cause = "this port isn't on loopback, so only /metrics is open: set --admin-token";
        return Err(Rejection(StatusCode::FORBIDDEN, cause.to_owned()));
    }
    if !is_authorized(request.headers(), token.as_slice()) {
        let cause = "this route needs the --admin-token as a bearer token";
        return Err(Rejection(StatusCode::UNAUTHORIZED, cause.to_owned()));
    }
    let headers = request.headers();
    let may_be_a_page = match port {
        Port::Clients => browser::is_web_page(request.method(), headers),
        _ => browser::may_be_rebound(headers),
    };
    if token.is_none() && (headers.contains_key(ORIGIN) || may_be_a_page) {
        let cause = "calls from a web page, or by a domain's name, need --admin-token";
        return Err(Rejection(StatusCode::FORBIDDEN, cause.to_owned()));
    }
    Ok(next.run(request).await)
}
