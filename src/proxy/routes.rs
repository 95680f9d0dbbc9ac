//! The public port. Only the routes listed here exist, so a worker's control routes can't be reached.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use http_body::Body as _;
use serde_json::json;

use super::forward::{Inbound, forward};
use super::refusal::Refusal;
use super::{Proxy, headers, upload};
use crate::transport::Client;
use crate::wire::Api;
use crate::wire::header::REQUEST_ID;

pub(super) const INFERENCE_ROUTES: [(&str, Api); 19] = [
    ("/v1/completions", Api::Completions),
    ("/v1/chat/completions", Api::Chat),
    ("/v1/responses", Api::Responses),
    ("/v1/messages", Api::Messages),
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
/// A body up to this size usually comes in the same read as its head.
const SHARES_ITS_HEADS_BUFFER: u64 = 4 << 10;

/// One serving thread's handle on the proxy, with its own connections to workers.
pub(super) struct Lane {
    pub proxy: Arc<Proxy>,
    pub client: Client,
}

pub(super) fn app(proxy: Arc<Proxy>) -> Router {
    let mut app = Router::new();
    for (path, api) in INFERENCE_ROUTES {
        app =
            app.route(path, post(move |State(lane), request| inference(lane, api, None, request)));
    }
    let client = Client::new(&proxy.settings.load().client);
    app.route("/v1/responses/{id}", get(stored_response))
        .route("/v1/responses/{id}/cancel", post(stored_response))
        .route("/v1/models", get(models))
        .route("/health", get(StatusCode::OK))
        .route("/liveness", get(StatusCode::OK))
        .route("/readiness", get(readiness))
        .fallback(|State(lane), request| refuse(lane, Refusal::UnknownRoute, request))
        .method_not_allowed_fallback(|State(lane), request| {
            refuse(lane, Refusal::WrongMethod, request)
        })
        .with_state(Arc::new(Lane { proxy, client }))
}

async fn refuse(lane: Arc<Lane>, refusal: Refusal, request: Request) -> Response {
    let settings = lane.proxy.settings.load();
    let request_id = headers::request_id(request.headers(), &settings.request_id_headers);
    upload::discard(request.into_body());
    ([(REQUEST_ID, request_id)], lane.proxy.refuse(&refusal, Api::Other)).into_response()
}

async fn readiness(State(lane): State<Arc<Lane>>) -> Response {
    let proxy = &lane.proxy;
    let now = proxy.clock.now();
    let ready = proxy
        .registry
        .all()
        .iter()
        .filter(|worker| worker.state.lock().health().is_ready(now))
        .count();
    match ready {
        _ if proxy.admission.accepted.is_closed() => Refusal::ShuttingDown.response(Api::Other),
        0 => Refusal::NoWorker.response(Api::Other),
        _ => Json(json!({"status": "ready", "ready_workers": ready})).into_response(),
    }
}

async fn models(State(lane): State<Arc<Lane>>, request: Request) -> Response {
    let settings = lane.proxy.settings.load_full();
    if !headers::is_authorized(request.headers(), &settings.keys.clients) {
        return refuse(lane, Refusal::Unauthorized, request).await;
    }
    let page = lane.proxy.registry.catalog.load().page();
    let Some(page) = page else {
        // Workers that keep their lists from us may give them to the client's own key.
        return inference(lane, Api::Other, None, request).await;
    };
    let request_id = headers::request_id(request.headers(), &settings.request_id_headers);
    ([(REQUEST_ID, request_id)], Json(page)).into_response()
}

async fn stored_response(
    State(lane): State<Arc<Lane>>,
    id: Result<Path<String>, PathRejection>,
    request: Request,
) -> Response {
    // An id such as `../x` would name another route on the worker.
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    match id {
        Ok(Path(id)) if id.bytes().all(is_plain) => {
            inference(lane, Api::Other, Some(id), request).await
        }
        _ => refuse(lane, Refusal::UnknownRoute, request).await,
    }
}

async fn inference(
    lane: Arc<Lane>,
    api: Api,
    response_id: Option<String>,
    request: Request,
) -> Response {
    let proxy = &lane.proxy;
    let settings = proxy.settings.load_full();
    let arrived = proxy.clock.now();
    let (mut head, mut body) = request.into_parts();
    let request_id = headers::request_id(&head.headers, &settings.request_id_headers);
    let handling = async {
        if !headers::is_authorized(&head.headers, &settings.keys.clients) {
            return Err(Refusal::Unauthorized);
        }
        let accepted = proxy.admission.accept()?;
        if body.size_hint().upper().is_none_or(|bytes| bytes > SHARES_ITS_HEADS_BUFFER) {
            headers::detach_head(&mut head);
        }
        let mut buffered = proxy.admission.buffer();
        let bytes = upload::read(&mut body, &settings.limits, &mut buffered).await?;
        let mut view = proxy.view(api, &head.headers, &bytes, &settings)?;
        view.previous_response = view.previous_response.or(response_id);
        let text_bytes = view.text_bytes;
        let arrival = proxy.arrival(api, &mut view, &head.headers)?;
        let place = proxy.admission.enter(accepted).await?;
        headers::prepare_for_workers(&mut head.headers, &settings.keys, request_id.clone());
        forward(
            &lane,
            &settings,
            Inbound {
                api,
                head: &head,
                body: bytes,
                arrival,
                model: view.model,
                text_bytes,
                arrived,
            },
            place,
        )
        .await
    };
    let mut response = match handling.await {
        Ok(response) => response,
        Err(refusal) => {
            tracing::debug!(
                request_id = headers::shown(&request_id),
                "refused: {}",
                <&str>::from(&refusal)
            );
            if !matches!(refusal, Refusal::SlowUpload(_)) {
                upload::discard(body);
            }
            proxy.refuse(&refusal, api)
        }
    };
    response.headers_mut().insert(REQUEST_ID, request_id);
    response
}

impl Proxy {
    pub(super) fn refuse(&self, refusal: &Refusal, api: Api) -> Response {
        self.metrics.refused(refusal.into());
        refusal.response(api)
    }
}
