//! The errors that the router answers with itself.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::header::{CONNECTION, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};

use crate::dispatch::{AttemptError, Denial};
use crate::proxy::request::{OpenRecord, Refusal};
use crate::wire::{Api, ApiError};

pub(super) fn of_refusal(refusal: &Refusal) -> ApiError {
    use Refusal::*;
    let (status, kind) = match refusal {
        Unauthorized => (StatusCode::UNAUTHORIZED, "authentication_error"),
        WebPage => (StatusCode::FORBIDDEN, "permission_error"),
        UnknownRoute | UnknownModel(_) => (StatusCode::NOT_FOUND, "not_found_error"),
        WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "invalid_request_error"),
        WebSocket => (StatusCode::UPGRADE_REQUIRED, "invalid_request_error"),
        BodyTooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
        TooDeep(_) | TooManyValues | NotUtf8 | TransferParams | BrokenUpload | NoSessionId => {
            (StatusCode::BAD_REQUEST, "invalid_request_error")
        }
        SlowUpload(_) => (StatusCode::REQUEST_TIMEOUT, "timeout_error"),
        BufferFull(_) => (StatusCode::SERVICE_UNAVAILABLE, "overloaded_error"),
        Denied(denial) => return with_status(denial.status(), denial.to_string()),
    };
    ApiError::new(status, kind, refusal.to_string())
}

/// `what_happened` begins the message.
pub(super) fn of_attempt(error: &AttemptError, what_happened: &str) -> ApiError {
    match error {
        AttemptError::OutOfFiles(_) => with_status(error.status(), error.to_string()),
        _ => with_status(error.status(), format!("{what_happened}: {error}")),
    }
}

fn with_status((status, kind): (u16, &'static str), message: String) -> ApiError {
    ApiError::new(StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY), kind, message)
}

/// Ends a request's record, and answers it.
pub(super) fn refuse(mut record: OpenRecord, refusal: Refusal) -> Response {
    let response = refusal_response(&refusal, record.api);
    record.refuse(refusal, response.status().as_u16());
    response
}

pub(crate) fn refusal_response(refusal: &Refusal, api: Api) -> Response {
    let mut response = error_response(&of_refusal(refusal), api);
    // On the same connection, a client's retry would only come back to this router.
    if *refusal == Refusal::Denied(Denial::ShuttingDown) {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

pub(crate) fn error_response(error: &ApiError, api: Api) -> Response {
    let mut response = (error.status, Json(error.body(api))).into_response();
    let advice = match error.status {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            Some((RETRY_AFTER, 1.into()))
        }
        StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
        _ => None,
    };
    response.headers_mut().extend(advice);
    response
}
