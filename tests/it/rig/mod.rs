//! The router, workers that a test scripts, and a client that shows every byte.

mod client;
mod fake;
mod http;
mod router;
pub mod scripted;

use std::time::{Duration, Instant};

pub use client::{Connection, Reply, Request, get, post};
pub use fake::{Call, DONE, Fake, Fleet, TOKEN};
pub use router::{Metrics, Router};
use serde_json::{Value, json};

/// Far longer than anything takes, so that only a fault runs into it.
pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
/// Makes probes come as often as they can.
pub const QUICK_PROBES: &str = "--health-check-interval-secs 0.05";
/// Leaves only the probe at the start, for as long as it passes.
pub const NO_PROBES: &str = "--health-check-interval-secs 1000";

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    let mut pause = Duration::from_millis(1);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < TIMEOUT, "waited in vain for {what}");
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(40));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// About `tokens` of text that shares no start with that of another seed.
pub fn text(seed: usize, tokens: usize) -> String {
    format!("{seed:07} ").repeat(tokens / 2)
}

pub fn chat_body(content: &str) -> Value {
    json!({"model": "m", "messages": [{"role": "user", "content": content}]})
}

pub fn chat(content: &str) -> Request {
    post(CHAT, chat_body(content))
}

pub fn stream(content: &str) -> Request {
    post(CHAT, with(chat_body(content), "stream", true))
}

pub fn with(mut body: Value, key: &str, value: impl Into<Value>) -> Value {
    body[key] = value.into();
    body
}
