//! An error that a server reported, in any of the shapes that servers give them.

use serde_json::Value;

const MAX_MESSAGE_CHARS: usize = 2000;
const LONGEST_SUBJECT: usize = 24;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Fault {
    /// The HTTP status that it gives, or that its type stands for.
    pub code: Option<u16>,
    pub message: String,
}

/// The error in the body of a refusal, or in an event.
pub(crate) fn fault_in(body: &[u8]) -> Fault {
    let as_text = |_| Value::from(String::from_utf8_lossy(body).trim());
    Fault::of(&serde_json::from_slice(body).unwrap_or_else(as_text))
}

impl Fault {
    pub(super) fn of(value: &Value) -> Self {
        let nested = [&value["error"], &value["response"]["error"]];
        let error = nested.into_iter().find(|error| !error.is_null()).unwrap_or(value);
        let message =
            [&error["message"], &error["detail"], error].into_iter().find_map(Value::as_str);
        let message = message.map_or_else(|| error.to_string(), str::to_owned);
        let codes = [&error["code"], &error["status_code"], &error["type"]];
        Self {
            code: codes.into_iter().find_map(status_of),
            message: message.chars().take(MAX_MESSAGE_CHARS).collect(),
        }
    }

    /// Whether it is vLLM's answer between `/pause` and `/resume`, which has no code of its own.
    pub fn says_paused(&self) -> bool {
        self.opens_with("is paused")
    }

    /// Whether it is vLLM's or SGLang's answer at its limit on queued requests.
    pub fn says_full(&self) -> bool {
        self.opens_with("is currently busy") || self.opens_with("queue is full")
    }

    /// Whether it is what vLLM tells its requests when its engine's process has gone.
    pub fn says_engine_died(&self) -> bool {
        self.message.starts_with("EngineCore encountered an issue")
    }

    /// Whether it is a web framework's answer to an unknown path, or an engine's to an API that its
    /// model lacks.
    pub fn says_no_route(&self) -> bool {
        matches!(&*self.message, "Not Found" | "File Not Found" | "Method Not Allowed")
            || self.message.starts_with("This server does not support reranking")
            || self.message.starts_with("This server does not support embeddings")
            || self.message.starts_with("The model does not support")
                && self.message.ends_with("API")
    }

    /// Whether a phrase follows a short subject. Further on, a message may quote the client, who
    /// could then have a worker taken for paused or full.
    fn opens_with(&self, phrase: &str) -> bool {
        let subject = self.message.split_once(phrase).map(|(subject, _)| subject);
        let is_words = |text: &str| text.chars().all(|c| c.is_ascii_alphabetic() || c == ' ');
        subject.is_some_and(|subject| subject.len() <= LONGEST_SUBJECT && is_words(subject))
    }

    /// Whether it is about the model's context.
    pub fn says_too_long(&self) -> bool {
        is_about_context(&self.message)
    }
}

/// It knows the words of vLLM, SGLang and llama.cpp.
pub(super) fn is_about_context(message: &str) -> bool {
    let phrases =
        ["context length", "context size", "model length", "max_model_len", "allowed length"];
    phrases.iter().any(|phrase| message.contains(phrase))
}

/// Of a number, or of a name such as `invalid_request_error` or `BadRequestError`.
fn status_of(code: &Value) -> Option<u16> {
    const BY_START: [(&str, u16); 14] = [
        ("invalidapikey", 401),
        ("authentication", 401),
        ("unauthorized", 401),
        ("invalid", 400),
        ("badrequest", 400),
        ("contextlength", 400),
        ("validation", 400),
        ("unprocessable", 422),
        ("permission", 403),
        ("notfound", 404),
        ("requesttoolarge", 413),
        ("ratelimit", 429),
        ("overloaded", 503),
        ("serviceunavailable", 503),
    ];
    let number = code.as_u64().or_else(|| code.as_str()?.parse().ok());
    if let Some(status @ 400..600) = number {
        return Some(status as u16);
    }
    let name = code.as_str()?.to_ascii_lowercase().replace(['_', ' ', '-'], "");
    BY_START.iter().find(|(start, _)| name.starts_with(start)).map(|&(_, status)| status)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engines_own_words_are_known_and_a_clients_quoted_ones_are_not() {
        let said = |message: &str| {
            let fault = Fault { code: None, message: message.to_owned() };
            [fault.says_paused(), fault.says_full(), fault.says_no_route()]
        };
        assert_eq!(said("Generation is paused. Try again."), [true, false, false]);
        assert_eq!(said("The engine is currently busy and cannot accept"), [false, true, false]);
        assert_eq!(said("The request queue is full."), [false, true, false]);
        assert_eq!(said("The model does not support Rerank (Score) API"), [false, false, true]);
        assert_eq!(said("Unknown role: 'is paused, queue is full, Not Found'"), [false; 3]);
    }

    #[test]
    fn a_code_comes_first_and_a_type_stands_in_for_one() {
        for (body, code) in [
            (r#"{"error": {"type": "invalid_request_error", "code": 500}}"#, Some(500)),
            (r#"{"type": "error", "error": {"type": "invalid_request_error"}}"#, Some(400)),
            (r#"{"error": {"type": "BadRequestError", "code": null}}"#, Some(400)),
            (r#"{"error": {"type": "overloaded_error"}}"#, Some(503)),
            (r#"{"type": "error", "code": "rate_limit_exceeded"}"#, Some(429)),
            (r#"{"response": {"error": {"code": "invalid_prompt"}}}"#, Some(400)),
            (r#"{"error": {"code": "404"}}"#, Some(404)),
            (r#"{"error": {"type": "internal_error", "code": 200}}"#, None),
            ("not JSON", None),
        ] {
            assert_eq!(fault_in(body.as_bytes()).code, code, "{body}");
        }
    }
}
