//! Errors in the shape that each API's clients expect.

use http::StatusCode;
use serde_json::{Value, json};

use super::fault::is_about_context;
use super::{Api, Fault, Progress, fault_in};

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
        Self::in_words(status, fault_in(body).message)
    }

    /// The error that a worker's event gave.
    pub fn of_fault(fault: &Fault) -> Self {
        let status = fault.code.and_then(|code| StatusCode::from_u16(code).ok());
        Self::in_words(status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), fault.message.clone())
    }

    fn in_words(status: StatusCode, message: String) -> Self {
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

    /// The last events of a stream that this error ends, after those that the client has had.
    pub fn events(&self, api: Api, sent: &Progress) -> String {
        let mut body = self.body(api);
        match api {
            Api::Messages => format!("event: error\ndata: {body}\n\n"),
            // The API defines the flat fields. OpenAI's own clients raise only on the nested ones.
            Api::Responses => {
                body["type"] = "error".into();
                body["code"] = self.response_code().into();
                body["message"] = self.message.clone().into();
                body["param"] = self.param.into();
                body["sequence_number"] = sent.events.into();
                let failed =
                    self.failed_event(sent.response_id.as_deref(), sent.events.saturating_add(1));
                format!("event: error\ndata: {body}\n\n{failed}")
            }
            _ => format!("data: {body}\n\ndata: [DONE]\n\n"),
        }
    }

    /// Codex passes over an `error` event, and takes a failure's reason only from this one.
    pub fn failed_event(&self, response_id: Option<&str>, sequence_number: u32) -> String {
        let event = json!({
            "type": "response.failed",
            "sequence_number": sequence_number,
            "response": {
                "id": response_id.unwrap_or("resp_failed"),
                "object": "response",
                "status": "failed",
                "output": [],
                "error": {"code": self.response_code(), "message": self.message},
            },
        });
        format!("event: response.failed\ndata: {event}\n\n")
    }

    /// The Responses API's word for it. Codex sends the request again after all but the last two.
    fn response_code(&self) -> &'static str {
        match self.status.as_u16() {
            429 => "rate_limit_exceeded",
            // On `server_is_overloaded`, Codex would drop the message and not try again.
            408 | 500.. => "server_error",
            _ if is_about_context(&self.message) => "context_length_exceeded",
            _ => "invalid_prompt",
        }
    }
}
