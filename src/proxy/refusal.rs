//! The requests that the proxy answers itself, each with a message that names the setting.

use std::time::Duration;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::{CONNECTION, RETRY_AFTER, WWW_AUTHENTICATE};

use crate::wire::{Api, ApiError, MAX_VALUES};

#[derive(Debug, Clone, PartialEq, thiserror::Error, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Refusal {
    #[error("a valid API key is needed, as a bearer token or in x-api-key")]
    Unauthorized,
    #[error(
        "there is no such route here: --port has those for clients, and --prometheus-port the rest"
    )]
    UnknownRoute,
    #[error("this route doesn't take that method")]
    WrongMethod,
    #[error("The model `{0}` does not exist: no worker serves it. /v1/models lists those that do.")]
    UnknownModel(String),
    #[error("the body is larger than the limit of {0} bytes (--max-payload-size)")]
    BodyTooLarge(usize),
    #[error("the body's JSON is nested deeper than the limit of {0} (--max-json-depth)")]
    TooDeep(usize),
    #[error(
        "the body's JSON has more than the limit of {MAX_VALUES} values, a list of numbers counting as one"
    )]
    TooManyValues,
    #[error("the body did not arrive within {0:?} (--upload-timeout-secs)")]
    SlowUpload(Duration),
    #[error("the body could not be read")]
    BrokenUpload,
    #[error("request bodies in memory are at the limit of {0} bytes (--max-buffered-bytes)")]
    BufferFull(usize),
    #[error(
        "{0} requests are in flight (--max-concurrent-requests) and {1} are queued (--queue-size), which are the limits"
    )]
    QueueFull(usize, usize),
    #[error("no place came free within {0:?} (--queue-timeout-secs, --max-concurrent-requests)")]
    QueueTimeout(Duration),
    #[error("no worker that could serve this request is available")]
    NoWorker,
    #[error("the router is shutting down")]
    ShuttingDown,
}

impl Refusal {
    pub fn response(&self, api: Api) -> Response {
        let (status, kind) = match self {
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "authentication_error"),
            Self::UnknownRoute | Self::UnknownModel(_) => {
                (StatusCode::NOT_FOUND, "not_found_error")
            }
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "invalid_request_error"),
            Self::BodyTooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Self::TooDeep(_) | Self::TooManyValues | Self::BrokenUpload => {
                (StatusCode::BAD_REQUEST, "invalid_request_error")
            }
            Self::SlowUpload(_) => (StatusCode::REQUEST_TIMEOUT, "timeout_error"),
            Self::QueueFull(..) | Self::QueueTimeout(_) => {
                (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error")
            }
            Self::BufferFull(_) | Self::NoWorker | Self::ShuttingDown => {
                (StatusCode::SERVICE_UNAVAILABLE, "overloaded_error")
            }
        };
        let mut response = error_response(&ApiError::new(status, kind, self.to_string()), api);
        // On the same connection, a client's retry would only come back to this router.
        if *self == Self::ShuttingDown {
            response.headers_mut().insert(CONNECTION, http::HeaderValue::from_static("close"));
        }
        response
    }
}

pub(super) fn error_response(error: &ApiError, api: Api) -> Response {
    let mut response = (error.status, Json(error.body(api))).into_response();
    let advice = match error.status {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            Some((RETRY_AFTER, 1.into()))
        }
        StatusCode::UNAUTHORIZED => {
            Some((WWW_AUTHENTICATE, http::HeaderValue::from_static("Bearer")))
        }
        _ => None,
    };
    response.headers_mut().extend(advice);
    response
}
