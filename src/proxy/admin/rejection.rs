//! An admin call that is refused.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::Value;

use crate::proxy::fleet::RosterError;
use crate::proxy::frontend::error_response;
use crate::wire::{Api, ApiError};

pub(super) type JsonResult = Result<Json<Value>, Rejection>;

pub(super) struct Rejection(pub StatusCode, pub String);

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

pub(super) fn bad_request(cause: impl ToString) -> Rejection {
    Rejection(StatusCode::BAD_REQUEST, cause.to_string())
}
