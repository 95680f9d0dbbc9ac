//! Timed replies from a [`Fake`], for the measuring client to be held against.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Call, Fake};

/// What every scripted reply claims of its prompt.
pub const PROMPT_TOKENS: u64 = 8;

#[derive(Debug, Clone)]
pub struct Reply {
    status: u16,
    /// Each piece is written after its pause, in milliseconds.
    pieces: Vec<(u64, Vec<u8>)>,
}

impl Reply {
    pub fn status(status: u16) -> Self {
        Self { status, pieces: Vec::new() }
    }

    pub fn event(mut self, pause_ms: u64, data: impl std::fmt::Display) -> Self {
        self.pieces.push((pause_ms, format!("data: {data}\r\n\r\n").into_bytes()));
        self
    }

    pub fn delta(self, pause_ms: u64, delta: Value) -> Self {
        self.event(pause_ms, json!({"choices": [{"delta": delta}]}))
    }

    pub fn finished(self, pause_ms: u64, tokens: u64) -> Self {
        let usage = json!({"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens});
        self.event(pause_ms, json!({"choices": [], "usage": usage})).event(0, "[DONE]")
    }

    pub fn saying(text: &str) -> Self {
        Self::status(200).delta(0, json!({"content": text})).finished(0, 1)
    }

    /// One event, which the usage says was this many tokens.
    pub fn tokens(tokens: u64) -> Self {
        Self::status(200).delta(0, json!({"content": "a"})).finished(0, tokens)
    }

    pub fn byte_by_byte(self) -> Self {
        let bytes = self.pieces.iter().flat_map(|(_, bytes)| bytes);
        Self { pieces: bytes.map(|&byte| (1, vec![byte])).collect(), ..self }
    }

    /// Its end is the connection's.
    fn play(&self, call: &Call) {
        let headers = "content-type: text/event-stream\r\nconnection: close\r\n";
        let _ = call.write(format!("HTTP/1.1 {} \r\n{headers}\r\n", self.status));
        let _ = self.pieces.iter().try_for_each(|(pause_ms, bytes)| {
            std::thread::sleep(Duration::from_millis(*pause_ms));
            call.write(bytes)
        });
        call.cut();
    }
}

impl Fake {
    /// Serves the model `scripted`, has no metrics, and answers each body as the script says.
    pub fn replying(script: impl Fn(&Value) -> Reply + Send + Sync + 'static) -> Self {
        let fake = Self::new();
        fake.serve_models(&["scripted"]);
        fake.page("/metrics", 404, "");
        fake.script(move |call| {
            json_of(call).map_or(Reply::status(404), |body| script(&body)).play(call);
        });
        fake
    }

    /// It answers, but says that it isn't ready.
    pub fn loading() -> Self {
        let fake = Self::replying(|_| Reply::tokens(1));
        fake.page("/health", 503, "");
        fake
    }

    /// Of the requests so far, in order of arrival.
    pub fn bodies(&self) -> Vec<Value> {
        self.calls().iter().filter_map(json_of).collect()
    }
}

fn json_of(call: &Call) -> Option<Value> {
    serde_json::from_slice(&call.body).ok()
}
