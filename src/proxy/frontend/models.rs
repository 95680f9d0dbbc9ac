//! `GET /v1/models` and `GET /v1/models/ID`, which are answered from the workers' lists.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::Value;

use super::inference::inference;
use super::route::Route;
use super::state::Frontend;
use super::{errors, headers, upload};
use crate::proxy::request::{Refusal, RequestOutcome, shortened};
use crate::wire::Api;
use crate::wire::header::REQUEST_ID;

pub(super) const MODELS: &str = "/v1/models";
/// An id may have slashes.
pub(super) const MODEL: &str = "/v1/models/{*id}";

pub(super) async fn list(State(frontend): State<Arc<Frontend>>, request: Request) -> Response {
    let page = frontend.fleet.registry.catalog.load().page();
    // Workers that keep their lists from us may give them to the client's own key.
    let Some(page) = page else {
        return inference(frontend, Route::new(MODELS, Api::Other), request).await;
    };
    let page = check_client(&frontend, &request).map(|()| page);
    answer(&frontend, MODELS, page, request)
}

pub(super) async fn one(
    State(frontend): State<Arc<Frontend>>,
    id: Result<Path<String>, PathRejection>,
    request: Request,
) -> Response {
    if let Err(refusal) = check_client(&frontend, &request) {
        return answer(&frontend, MODEL, Err(refusal), request);
    }
    let id = id.map(|Path(id)| id).unwrap_or_default();
    let catalog = &frontend.fleet.registry.catalog;
    if catalog.load().entry(&id).is_none() {
        frontend.fleet.relisting.ask().await;
    }
    // An id such as `../x` would name another route on the worker.
    let is_plain = !id.is_empty() && !id.contains("..") && !id.contains('%');
    if is_plain && !catalog.load().has_lists() {
        return inference(frontend, Route::new(MODEL, Api::Other), request).await;
    }
    let entry = catalog.load().entry(&id).cloned();
    let entry = entry.ok_or_else(|| Refusal::UnknownModel(shortened(&id).to_owned()));
    answer(&frontend, MODEL, entry, request)
}

fn check_client(frontend: &Frontend, request: &Request) -> Result<(), Refusal> {
    let keys = &frontend.fleet.settings.load().keys;
    headers::tenant(request.method(), request.headers(), keys).map(drop)
}

fn answer(
    frontend: &Frontend,
    route: &'static str,
    page: Result<Value, Refusal>,
    request: Request,
) -> Response {
    let (mut record, id) = frontend.open_record(route.into(), Api::Other, request.headers());
    upload::discard(request.into_body());
    let response = match page {
        Ok(page) => {
            record.status = Some(StatusCode::OK.as_u16());
            record.close_as(RequestOutcome::Ok);
            Json(page).into_response()
        }
        Err(refusal) => errors::refuse(record, refusal),
    };
    ([(REQUEST_ID, id)], response).into_response()
}
