//! Follows a reply as its bytes pass, in bounded memory and without changing them.

use std::sync::LazyLock;

use memchr::memmem::{self, Finder};
use serde::Deserialize;

use super::event::{Event, Fault, WireUsage};
use super::placement::Placement;
use super::sse::{EventSplitter, Item};
use crate::usage::Usage;

/// How much of a plain reply is kept after its `usage` key, and from its start for its id.
const KEPT_BYTES: usize = 2048;
const USAGE_KEY: &[u8] = b"\"usage\"";
const MAX_TEXT_BYTES: usize = 16 << 20;

/// What has been seen of a reply so far.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Progress {
    pub events: u32,
    /// Events with generated tokens. One event may hold several.
    pub token_events: u32,
    /// The engine gave a reason for stopping.
    pub generation_ended: bool,
    /// The stream's own last event came.
    pub stream_ended: bool,
    pub usage: Usage,
    pub fault: Option<Fault>,
    pub response_id: Option<String>,
    /// What a router's comments have said.
    pub placement: Placement,
    /// The answer, if it was asked for.
    pub text: Option<String>,
}

#[derive(Debug)]
enum Framing {
    /// With `skim`, events after the first token are parsed only if they look unusual.
    Events {
        splitter: EventSplitter,
        skim: bool,
    },
    Plain {
        start: Vec<u8>,
        last_bytes: Vec<u8>,
        after_usage: Option<Vec<u8>>,
    },
}

#[derive(Debug)]
pub(crate) struct ReplyWatcher {
    framing: Framing,
    progress: Progress,
}

impl ReplyWatcher {
    /// For a proxy, which needs only a stream's first token and its end.
    pub fn skimming() -> Self {
        Self {
            framing: Framing::Events { splitter: EventSplitter::default(), skim: true },
            progress: Progress::default(),
        }
    }

    /// For a measuring client, which needs every token of a stream.
    pub fn reading(keep_text: bool) -> Self {
        let progress = Progress { text: keep_text.then(String::new), ..Progress::default() };
        Self {
            framing: Framing::Events { splitter: EventSplitter::default(), skim: false },
            progress,
        }
    }

    /// For a reply that isn't streamed.
    pub fn plain() -> Self {
        let framing =
            Framing::Plain { start: Vec::new(), last_bytes: Vec::new(), after_usage: None };
        Self { framing, progress: Progress::default() }
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn is_stream(&self) -> bool {
        matches!(self.framing, Framing::Events { .. })
    }

    pub fn is_between_events(&self) -> bool {
        matches!(&self.framing, Framing::Events { splitter, .. } if splitter.is_between_events())
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        match &mut self.framing {
            Framing::Events { splitter, skim } => splitter.feed(bytes, |item| match item {
                Item::Event(data) => self.progress.take_event(data, *skim),
                Item::Comment(comment) => self.progress.placement.read_comment(comment),
            }),
            Framing::Plain { start, last_bytes, after_usage } => {
                keep_some(start, bytes);
                after_usage.iter_mut().for_each(|kept| keep_some(kept, bytes));
                // Inside a reply's text the key's quotes would be escaped, and usage comes last.
                let carried = last_bytes.len();
                last_bytes.extend(bytes.iter().take(USAGE_KEY.len() - 1));
                let across_reads =
                    || memmem::find(last_bytes, USAGE_KEY).map(|at| at + USAGE_KEY.len() - carried);
                if let Some(end) = memmem::rfind(bytes, USAGE_KEY)
                    .map(|at| at + USAGE_KEY.len())
                    .or_else(across_reads)
                {
                    keep_some(after_usage.insert(Vec::new()), &bytes[end..]);
                }
                last_bytes.truncate(carried);
                last_bytes.extend(&bytes[bytes.len().saturating_sub(USAGE_KEY.len())..]);
                last_bytes.drain(..last_bytes.len().saturating_sub(USAGE_KEY.len() - 1));
            }
        }
    }

    /// Notes that the body has ended.
    pub fn finish(&mut self) {
        match &self.framing {
            Framing::Events { .. } => self.feed(b"\n\n"),
            Framing::Plain { start, after_usage, .. } => {
                let usage = after_usage.as_deref().and_then(value_after_key::<WireUsage>);
                usage.iter().for_each(|usage| usage.update(&mut self.progress.usage));
                self.progress.response_id =
                    memmem::find(start, b"\"id\"").and_then(|at| value_after_key(&start[at + 4..]));
            }
        }
    }
}

fn keep_some(kept: &mut Vec<u8>, bytes: &[u8]) {
    kept.extend_from_slice(&bytes[..bytes.len().min(KEPT_BYTES - kept.len())]);
}

fn value_after_key<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Option<T> {
    let value = text.trim_ascii_start().strip_prefix(b":")?;
    T::deserialize(&mut serde_json::Deserializer::from_slice(value)).ok()
}

/// Whether an event may hold usage, an error or an ending, and not just another token.
fn looks_unusual(data: &[u8]) -> bool {
    static MARKS: LazyLock<[Finder<'static>; 4]> =
        LazyLock::new(|| ["_tokens\"", "\"error\"", "\"message_", "\"response\""].map(Finder::new));
    static FINISH: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("\"finish_reason\":"));
    let finishes =
        |at: usize| !data[at + FINISH.needle().len()..].trim_ascii_start().starts_with(b"null");
    MARKS.iter().any(|mark| mark.find(data).is_some()) || FINISH.find(data).is_some_and(finishes)
}

impl Progress {
    fn take_event(&mut self, data: &[u8], skim: bool) {
        self.events = self.events.saturating_add(1);
        if data.trim_ascii() == b"[DONE]" {
            self.stream_ended = true;
            return;
        }
        if skim && self.token_events > 0 && !looks_unusual(data) {
            self.token_events = self.token_events.saturating_add(1);
            return;
        }
        let Ok(event) = serde_json::from_slice::<Event<'_>>(data) else {
            // A proxy that took it for nothing would cut a steady stream off as one that never began.
            self.token_events = self.token_events.saturating_add(skim.into());
            return;
        };
        // A reply of nothing but special tokens shows its first only by ending.
        let ended_unseen = event.ends_generation() && self.token_events == 0;
        self.token_events =
            self.token_events.saturating_add((event.has_token() || ended_unseen).into());
        self.generation_ended |= event.ends_generation();
        self.stream_ended |= event.ends_stream();
        self.fault = self.fault.take().or_else(|| event.fault(data));
        self.response_id =
            self.response_id.take().or_else(|| event.response_id().map(str::to_owned));
        event.update_usage(&mut self.usage);
        if let Some(text) = self.text.as_mut().filter(|text| text.len() < MAX_TEXT_BYTES) {
            text.push_str(event.text());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::captured;

    fn watch(mut watcher: ReplyWatcher, name: &str, read_size: usize) -> Progress {
        captured(name).chunks(read_size).for_each(|read| watcher.feed(read));
        watcher.finish();
        watcher.progress
    }

    fn usage(prompt: u32, cached: Option<u32>, output: u32) -> Usage {
        Usage { prompt_tokens: Some(prompt), cached_tokens: cached, output_tokens: Some(output) }
    }

    #[test]
    fn real_streams_give_their_tokens_usage_and_end() {
        for (name, token_events, expected) in [
            ("completion-ids-stream-warm.sse", 3, usage(70, Some(64), 3)),
            ("completion-stream-no-usage.sse", 2, Usage::default()),
            ("chat-stream.sse", 3, usage(31, Some(0), 3)),
            ("chat-stream-empty-tokens.sse", 1, usage(31, Some(0), 3)),
            ("responses-stream.sse", 3, usage(31, Some(0), 3)),
            ("messages-stream.sse", 3, usage(31, Some(0), 3)),
            ("llama-cpp-completion-ids-stream-warm.sse", 3, usage(70, Some(69), 3)),
        ] {
            let read = watch(ReplyWatcher::reading(false), name, 1);
            assert_eq!(
                (read.token_events, read.usage, &read.fault),
                (token_events, expected, &None),
                "{name}"
            );
            let skimmed = watch(ReplyWatcher::skimming(), name, 1000);
            assert_eq!(skimmed.usage, expected, "{name}");
            assert!(
                [read, skimmed].iter().all(|seen| seen.generation_ended && seen.stream_ended),
                "{name}"
            );
        }
    }

    #[test]
    fn odd_usage_does_not_hide_the_rest_of_its_event() {
        let mut watcher = ReplyWatcher::reading(false);
        let event = r#"{"choices":[{"finish_reason":"stop"}],"usage":{"prompt_tokens":-1}}"#;
        watcher.feed(format!("data: {event}\n\n").as_bytes());
        assert!(watcher.progress.generation_ended);
    }

    #[test]
    fn a_role_or_an_announcement_is_not_a_token_but_reasoning_and_tool_calls_are() {
        for (event, is_token) in [
            (r#"{"choices":[{"delta":{"role":"assistant","content":""}}]}"#, false),
            (
                r#"{"choices":[{"delta":{"role":"assistant","content":null,"tool_calls":[]}}]}"#,
                false,
            ),
            (
                r#"{"type":"response.created","response":{"id":"r","error":null,"usage":null}}"#,
                false,
            ),
            (r#"{"type":"message_start","message":{"usage":{"input_tokens":3}}}"#, false),
            (r#"{"choices":[{"delta":{"reasoning":"Hm"}}]}"#, true),
            (r#"{"choices":[{"delta":{"content":null,"tool_calls":[{"index":0}]}}]}"#, true),
            (r#"{"choices":[{"text":""}]}"#, true),
        ] {
            let mut watcher = ReplyWatcher::skimming();
            watcher.feed(format!("data: {event}\n\n").as_bytes());
            assert_eq!(
                (watcher.progress.token_events, watcher.progress.fault),
                (is_token.into(), None),
                "{event}"
            );
        }
    }

    #[test]
    fn an_error_event_is_a_fault_despite_the_200_and_the_done() {
        let fault = watch(ReplyWatcher::skimming(), "err-bad-token-stream.sse", 9).fault.unwrap();
        assert_eq!(
            (fault.code, &*fault.message),
            (Some(400), "Token id 999999 is out of vocabulary")
        );
    }

    #[test]
    fn plain_replies_give_their_usage_however_they_are_split() {
        for read_size in [1, 2, 5, 7, 100, 10_000] {
            let seen = |name| watch(ReplyWatcher::plain(), name, read_size);
            assert_eq!(seen("chat.json").usage, usage(31, Some(0), 4));
            assert_eq!(
                (
                    seen("messages-warm.json").usage.prompt_tokens,
                    seen("messages-warm.json").usage.cached_tokens
                ),
                (Some(281), Some(256))
            );
            assert_eq!(
                seen("responses.json").response_id.as_deref(),
                Some("resp_bda09cc63ace1e51")
            );
        }
    }
}
