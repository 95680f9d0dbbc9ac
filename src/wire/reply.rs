//! Follows a reply as its bytes pass, in bounded memory and without changing them.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::de::IgnoredAny;

use super::Api;
use super::event::Event;
use super::plain::PlainReply;
use super::progress::{Phase, Progress};
use super::sse::{EventSplitter, Item};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Reading {
    /// Events after the first token are parsed only if they look unusual.
    Skimming,
    /// All are parsed, to tell the choices apart.
    ByChoice,
    /// All are parsed, and one that can't be is no token.
    Measuring,
}

#[derive(Debug)]
enum ReplyFormat {
    Events(EventSplitter, Reading),
    Plain(PlainReply),
}

#[derive(Debug)]
pub(crate) struct ReplyWatcher {
    format: ReplyFormat,
    progress: Progress,
}

impl ReplyWatcher {
    /// For a proxy, which needs only a stream's first token and its end.
    pub fn skimming() -> Self {
        Self::of_events(Reading::Skimming, None)
    }

    /// For a proxy, where a stream has several choices.
    pub fn by_choice() -> Self {
        Self::of_events(Reading::ByChoice, None)
    }

    /// For a measuring client, which needs every token of a stream.
    pub fn reading(keep_text: bool) -> Self {
        Self::of_events(Reading::Measuring, keep_text.then(String::new))
    }

    fn of_events(reading: Reading, text: Option<String>) -> Self {
        let progress = Progress { text, ..Progress::default() };
        Self { format: ReplyFormat::Events(EventSplitter::default(), reading), progress }
    }

    /// For a reply that isn't streamed.
    pub fn plain(api: Api) -> Self {
        Self { format: ReplyFormat::Plain(PlainReply::of(api)), progress: Progress::default() }
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn is_stream(&self) -> bool {
        matches!(self.format, ReplyFormat::Events(..))
    }

    /// How many of the last bytes belong to an event that hasn't ended.
    pub fn unfinished_bytes(&self) -> usize {
        match &self.format {
            ReplyFormat::Events(splitter, _) => splitter.unfinished_bytes(),
            ReplyFormat::Plain(_) => 0,
        }
    }

    /// Whether the open event, if the stream ended here, would be a broken one.
    pub fn is_cut_in_data(&self) -> bool {
        let ReplyFormat::Events(splitter, _) = &self.format else { return false };
        let data = splitter.open_data();
        let is_whole = || serde_json::from_slice::<IgnoredAny>(&data).is_ok();
        splitter.unfinished_bytes() > 0 && data.trim_ascii() != b"[DONE]" && !is_whole()
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        match &mut self.format {
            ReplyFormat::Events(splitter, reading) => splitter.feed(bytes, |item| match item {
                Item::Event(data) => take_event(&mut self.progress, data, *reading),
                Item::Comment(comment) => self.progress.placement.read_comment(comment),
            }),
            ReplyFormat::Plain(reply) => reply.feed(bytes),
        }
    }

    /// Notes that the body has ended.
    pub fn finish(&mut self) {
        match &self.format {
            ReplyFormat::Events(..) => self.feed(b"\n\n"),
            ReplyFormat::Plain(reply) => reply.finish(&mut self.progress),
        }
    }
}

/// Whether an event may hold usage, an error or an ending, and not just another token.
fn looks_unusual(data: &[u8]) -> bool {
    static MARKS: LazyLock<[Finder<'static>; 4]> =
        LazyLock::new(|| ["_tokens\"", "\"error\"", "\"message_", "\"response\""].map(Finder::new));
    static FINISH: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("\"finish_reason\":"));
    let finishes =
        |at: usize| !data[at + FINISH.needle().len()..].trim_ascii_start().starts_with(b"null");
    MARKS.iter().any(|mark| mark.find(data).is_some()) || FINISH.find_iter(data).any(finishes)
}

fn take_event(progress: &mut Progress, data: &[u8], reading: Reading) {
    // Another router's keep-alive is no more a part of the reply than a comment is.
    if data.starts_with(br#"{"type":"keepalive""#) {
        return;
    }
    progress.events = progress.events.saturating_add(1);
    if data.trim_ascii() == b"[DONE]" {
        progress.stream_ended = true;
    } else if reading == Reading::Skimming && progress.token_events > 0 && !looks_unusual(data) {
        progress.token_events = progress.token_events.saturating_add(1);
    } else if let Ok(event) = serde_json::from_slice::<Event<'_>>(data) {
        event.note_in(progress, data);
    } else if reading != Reading::Measuring {
        // A proxy that took it for nothing would cut a steady stream off as one that never began.
        progress.token_events = progress.token_events.saturating_add(1);
        progress.phase = Phase::Begun;
        progress.has_unread_event = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::prefix::Usage;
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
    fn an_abort_shows_in_every_api_but_responses() {
        let aborted = ["chat", "messages", "responses"].map(|api| {
            watch(ReplyWatcher::skimming(), &format!("{api}-stream-aborted.sse"), 50).aborted
        });
        assert_eq!(aborted, [true, true, false]);
        let dropped = watch(ReplyWatcher::skimming(), "responses-stream-bad-schema.sse", 50);
        assert_eq!((dropped.events, dropped.phase), (2, Phase::Announced));
    }

    #[test]
    fn four_real_choices_are_told_apart() {
        let seen = watch(ReplyWatcher::by_choice(), "chat-stream-four-choices.sse", 50);
        assert_eq!((seen.choices(), seen.usage.output_tokens), (4, Some(24)));
        assert!((0.25..0.3).contains(&seen.longest_share().unwrap()));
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
    fn a_keep_alive_event_neither_begins_a_reply_nor_counts_as_a_token() {
        let mut watcher = ReplyWatcher::skimming();
        watcher.feed(crate::wire::KEEP_ALIVE_EVENT);
        assert_eq!(watcher.progress, Progress::default());
        watcher.feed(b"data: {\"type\":\"response.output_text.delta\"}\n\n");
        watcher.feed(crate::wire::KEEP_ALIVE_EVENT);
        assert_eq!(watcher.progress.token_events, 1);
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
            let seen = |name: &str| {
                let api = if name.starts_with("responses") { Api::Responses } else { Api::Chat };
                watch(ReplyWatcher::plain(api), name, read_size)
            };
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
