//! Errors in the shape that each API's clients expect.

use http::StatusCode;
use serde_json::{Value, json};

use super::{Api, fault_in};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub kind: &'static str,
    pub param: Option<&'static str>,
    pub message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, kind: &'static str, message: impl Into<String>) -> Self {
        Self { status, kind, param: None, message: message.into() }
    }

    /// A worker's error reply, for a client that has had a stream's headers already.
    pub fn reported(status: StatusCode, body: &[u8]) -> Self {
        let kind = match status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            400..500 => "invalid_request_error",
            503 | 529 => "overloaded_error",
            _ => "api_error",
        };
        let message = fault_in(body).message;
        Self::new(status, kind, if message.is_empty() { status.to_string() } else { message })
    }

    pub fn about(self, param: &'static str) -> Self {
        Self { param: Some(param), ..self }
    }

    pub fn body(&self, api: Api) -> Value {
        let Self { status, kind, param, message } = self;
        match api {
            Api::Messages => json!({"type": "error", "error": {"type": kind, "message": message}}),
            _ => {
                json!({"error": {"message": message, "type": kind, "param": param, "code": status.as_u16()}})
            }
        }
    }

    /// The last events of a stream that this error ends.
    pub fn events(&self, api: Api, sequence_number: u32) -> String {
        let mut body = self.body(api);
        match api {
            Api::Messages => format!("event: error\ndata: {body}\n\n"),
            // The API defines the flat fields. OpenAI's own clients raise only on the nested ones.
            Api::Responses => {
                body["type"] = "error".into();
                body["code"] = self.kind.into();
                body["message"] = self.message.clone().into();
                body["param"] = self.param.into();
                body["sequence_number"] = sequence_number.into();
                format!("event: error\ndata: {body}\n\n")
            }
            _ => format!("data: {body}\n\ndata: [DONE]\n\n"),
        }
    }
}
