//! `POST /finish_session`, by which an RL framework says that a rollout is over.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, Request, State};
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::state::Frontend;
use super::{errors, headers, upload};
use crate::proxy::picker::finish_session;
use crate::proxy::request::{Refusal, RequestOutcome};
use crate::routing::SessionId;
use crate::wire::Api;
use crate::wire::header::REQUEST_ID;

pub(super) const FINISH_SESSION: &str = "/finish_session";

#[derive(Deserialize)]
struct Named {
    session_id: String,
}

/// A session that isn't known has no room to free, so that is no error.
pub(super) async fn finish(State(frontend): State<Arc<Frontend>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    upload::discard(body);
    let (mut record, id) = frontend.open_record(FINISH_SESSION.into(), Api::Other, &head.headers);
    let tenant = headers::tenant(&head.method, &head.headers, &frontend.fleet.settings.load().keys);
    let named = tenant.and_then(|tenant| {
        let query = Query::<Named>::try_from_uri(&head.uri).ok();
        let name = query.map(|Query(named)| named.session_id).filter(|name| !name.is_empty());
        Ok((tenant, name.ok_or(Refusal::NoSessionId)?))
    });
    let (tenant, name) = match named {
        Ok(named) => named,
        Err(refusal) => {
            return ([(REQUEST_ID, id)], errors::refuse(record, refusal)).into_response();
        }
    };
    finish_session(SessionId::named(name.as_bytes()), tenant.as_deref(), &frontend.fleet);
    record.tenant = tenant.map(|tenant| tenant.name.clone());
    record.status = Some(StatusCode::OK.as_u16());
    record.close_as(RequestOutcome::Ok);
    ([(REQUEST_ID, id)], Json(json!({"status": "ok", "session_id": name}))).into_response()
}
