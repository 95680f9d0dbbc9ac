//! The protocols that inference servers speak, as far as a router or a client must read them.

mod error;
mod event;
mod fault;
pub(crate) mod kv;
mod models;
mod multipart;
mod placement;
mod plain;
mod priority;
mod progress;
mod prometheus;
mod prompt_key;
mod reply;
mod scan;
mod splice;
mod sse;
mod transfer;
mod view;

pub(crate) use error::ApiError;
pub(crate) use fault::{Fault, fault_in};
pub(crate) use models::{MOCK_ROOT, Model, parse_models};
pub(crate) use multipart::multipart_model;
pub(crate) use placement::Placement;
pub(crate) use priority::PriorityScale;
pub(crate) use progress::{Phase, Progress};
pub(crate) use prometheus::{EngineMetrics, Sleep};
pub(crate) use reply::ReplyWatcher;
pub(crate) use scan::{MAX_VALUES, ScanError};
pub(crate) use splice::with_members;
pub(crate) use sse::{KEEP_ALIVE, KEEP_ALIVE_EVENT, MAX_EVENT_BYTES};
pub(crate) use transfer::{TransferParameters, prefill_body};
pub(crate) use view::{
    Keying, RequestView, opening_hash, parse_priority, prompts_of_batch, spelling_of,
};

/// The families of routes whose bodies differ in ways that matter here.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Api {
    Completions,
    Chat,
    Responses,
    Messages,
    /// An engine's own route for token ids in and out: SGLang's `/generate`, and vLLM's like it.
    Generate,
    /// Embeddings, scores and the like: a prefill with no generation.
    Pooling,
    /// Routes whose work says nothing about prompts, such as tokenizing and audio.
    Other,
}

impl Api {
    pub fn generates(self) -> bool {
        !matches!(self, Self::Pooling | Self::Other)
    }
}

/// The headers that warmlane gives a meaning.
pub(crate) mod header {
    use http::HeaderName;

    pub const WORKER: HeaderName = HeaderName::from_static("x-warmlane-worker");
    /// Sent only if the request was split.
    pub const PREFILL_WORKER: HeaderName = HeaderName::from_static("x-warmlane-prefill-worker");
    pub const DECISION: HeaderName = HeaderName::from_static("x-warmlane-decision");
    pub const HELD_MS: HeaderName = HeaderName::from_static("x-warmlane-held-ms");
    /// Sent only if there was more than one.
    pub const ATTEMPTS: HeaderName = HeaderName::from_static("x-warmlane-attempts");
    /// On a request that is no part of the traffic, and that `--record` leaves out.
    pub const UNRECORDED: HeaderName = HeaderName::from_static("x-warmlane-unrecorded");
    pub const PRIORITY: HeaderName = HeaderName::from_static("x-vllm-priority");
    pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
    pub const SESSION_ID: HeaderName = HeaderName::from_static("x-session-id");
}

/// Replies captured from real servers, for tests.
#[cfg(test)]
pub(crate) fn captured(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/captures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// As Python and PHP write it: indented, with slashes and everything beyond ASCII escaped.
#[cfg(any(test, fuzzing))]
pub(crate) fn written_otherwise(value: &serde_json::Value) -> String {
    let escape = |unit: u16| match unit {
        0x2f => "\\/".to_owned(),
        0..0x80 => char::from(unit as u8).to_string(),
        _ => format!("\\u{unit:04X}"),
    };
    format!("{value:#}").encode_utf16().map(escape).collect()
}
