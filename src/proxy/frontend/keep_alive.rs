//! Breaks a stream's silences, which a load balancer would take for a dead connection.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::USER_AGENT;
use tokio::time::Instant;

use crate::runtime::clock::SlidingTimer;
use crate::wire::{Api, KEEP_ALIVE, KEEP_ALIVE_EVENT};

/// What a client is sent in a silence.
///
/// Codex's idle timer counts only events, so a Responses stream gets those. But the stream helpers of
/// OpenAI's SDKs fail on any event before `response.created`, which only the worker can send, and
/// LiteLLM would pass one on to them. Both time each read, so a comment serves them as well.
pub(super) fn filler(api: Api, headers: &HeaderMap) -> &'static [u8] {
    let needs_a_comment = || {
        let agent = headers.get(USER_AGENT).and_then(|agent| agent.to_str().ok());
        headers.contains_key("x-stainless-lang")
            || agent.is_some_and(|agent| agent.contains("OpenAI/") || agent.starts_with("litellm/"))
    };
    if api != Api::Responses || needs_a_comment() { KEEP_ALIVE } else { KEEP_ALIVE_EVENT }
}

pub(super) struct KeepAlive {
    pub filler: &'static [u8],
    interval: Duration,
    silent_since: Option<Instant>,
    timer: SlidingTimer,
}

impl KeepAlive {
    pub fn new(filler: &'static [u8], interval: Duration) -> Self {
        Self { filler, interval, silent_since: None, timer: SlidingTimer::default() }
    }

    pub fn note_bytes_sent(&mut self) {
        self.silent_since = None;
    }

    /// Poll it while there is nothing else to send.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Bytes> {
        let due = *self.silent_since.get_or_insert_with(Instant::now) + self.interval;
        ready!(self.timer.poll_until(due, context));
        self.note_bytes_sent();
        Poll::Ready(Bytes::from_static(self.filler))
    }
}
