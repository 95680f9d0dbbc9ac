//! The parts of a stream's event, in any of the APIs, that say how a reply is going.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::fault::{Fault, fault_in};
use super::progress::{Phase, Progress};
use super::view::MAX_CHOICES;
use crate::prefix::Usage;

const MAX_TEXT_BYTES: usize = 16 << 20;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct WireUsage {
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<Details>,
    input_tokens: Option<u32>,
    output_tokens: Option<u32>,
    input_tokens_details: Option<Details>,
    cache_read_input_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
}

#[derive(Debug, Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
}

impl WireUsage {
    /// Takes the counts that this gives, and keeps the others.
    pub fn update(&self, usage: &mut Usage) {
        // Anthropic's `input_tokens` leaves out what was read from the cache or written to it.
        let beside_input = [self.cache_read_input_tokens, self.cache_creation_input_tokens];
        let input = self
            .input_tokens
            .map(|input| beside_input.into_iter().flatten().fold(input, u32::saturating_add));
        let details = self.prompt_tokens_details.as_ref().or(self.input_tokens_details.as_ref());
        let cached =
            details.and_then(|details| details.cached_tokens).or(self.cache_read_input_tokens);
        usage.prompt_tokens = self.prompt_tokens.or(input).or(usage.prompt_tokens);
        usage.cached_tokens = cached.or(usage.cached_tokens);
        usage.output_tokens = self.completion_tokens.or(self.output_tokens).or(usage.output_tokens);
    }
}

#[derive(Debug, Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Delta<'a> {
    content: Option<Text<'a>>,
    reasoning: Option<Text<'a>>,
    reasoning_content: Option<Text<'a>>,
    refusal: Option<Text<'a>>,
    tool_calls: Option<Vec<IgnoredAny>>,
}

/// Why a generation ended: a word or, from SGLang's own route, an object with a `type`.
#[derive(Debug, Deserialize)]
#[serde(transparent)]
pub(super) struct FinishReason(Value);

impl FinishReason {
    fn word(&self) -> &str {
        self.0.as_str().or(self.0["type"].as_str()).unwrap_or_default()
    }

    /// SGLang also refuses a bad request with an abort, and one that it has no room for.
    fn is_a_refusal(&self) -> bool {
        let code = self.0["status_code"].as_u64();
        code.is_some_and(|code| code < 500 || Fault::of(&self.0).says_full())
    }

    pub fn note_in(&self, progress: &mut Progress) {
        progress.generation_ended |= !self.word().is_empty();
        match self.word() {
            "abort" if self.is_a_refusal() => {
                progress.fault.get_or_insert_with(|| Fault::of(&self.0));
            }
            "abort" | "cancelled" | "error" => progress.aborted = true,
            _ => {}
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Choice<'a> {
    index: Option<usize>,
    text: Option<Text<'a>>,
    delta: Option<Delta<'a>>,
    token_ids: Option<Vec<IgnoredAny>>,
    finish_reason: Option<FinishReason>,
}

/// What SGLang's `/generate` says beside its text.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct MetaInfo {
    finish_reason: Option<FinishReason>,
    prompt_tokens: Option<u32>,
    cached_tokens: Option<u32>,
    completion_tokens: Option<u32>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
pub(super) struct Event<'a> {
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
    object: Option<Text<'a>>,
    choices: Option<Vec<Choice<'a>>>,
    /// Read apart, so that one odd count doesn't hide the rest of the event.
    usage: Option<Value>,
    error: Option<IgnoredAny>,
    /// The Responses API's and Anthropic's descriptions of the whole reply.
    response: Option<Value>,
    message: Option<Value>,
    delta: Option<Value>,
    meta_info: Option<MetaInfo>,
}

fn is_filled(text: &Option<Text<'_>>) -> bool {
    text.as_ref().is_some_and(|text| !text.0.is_empty())
}

fn has_items(list: &Option<Vec<IgnoredAny>>) -> bool {
    list.as_ref().is_some_and(|list| !list.is_empty())
}

impl Choice<'_> {
    fn has_token(&self, beside_usage: bool) -> bool {
        let is_abort = self.finish_reason.as_ref().is_some_and(|why| why.word() == "abort");
        match &self.delta {
            _ if has_items(&self.token_ids) => true,
            Some(Delta { content, reasoning, reasoning_content, refusal, tool_calls }) => {
                [content, reasoning, reasoning_content, refusal].into_iter().any(is_filled)
                    || has_items(tool_calls)
            }
            // A special token has no text, but neither has an abort or llama.cpp's usage chunk.
            None => is_filled(&self.text) || self.text.is_some() && !beside_usage && !is_abort,
        }
    }
}

impl Event<'_> {
    fn kind(&self) -> &str {
        self.kind.as_ref().map_or("", |kind| &kind.0)
    }

    fn choices(&self) -> &[Choice<'_>] {
        self.choices.as_deref().unwrap_or_default()
    }

    pub fn is_error(&self) -> bool {
        let old_vllm_shape = self.object.as_ref().is_some_and(|object| object.0 == "error");
        self.error.is_some() || old_vllm_shape || matches!(self.kind(), "error" | "response.failed")
    }

    /// `data` is what it was read from.
    pub fn note_in(&self, progress: &mut Progress, data: &[u8]) {
        self.note_usage(&mut progress.usage);
        if self.is_error() {
            progress.fault.get_or_insert_with(|| fault_in(data));
            progress.response_failed |= self.kind() == "response.failed";
            return;
        }
        self.note_ending(progress);
        // A reply of nothing but special tokens shows its first only by ending.
        let ended_unseen = progress.generation_ended
            && progress.token_events == 0
            && progress.usage.output_tokens != Some(0)
            && !progress.aborted
            && progress.fault.is_none();
        let has_token = self.note_tokens(progress) || ended_unseen;
        progress.token_events = progress.token_events.saturating_add(has_token.into());
        progress.phase = progress.phase.max(if has_token { Phase::Begun } else { self.phase() });
        if progress.response_id.is_none() {
            let id = self.response.as_ref().and_then(|response| response["id"].as_str());
            progress.response_id = id.map(str::to_owned);
        }
    }

    /// Of an event with no token.
    fn phase(&self) -> Phase {
        match self.kind() {
            "response.created" | "response.queued" | "response.in_progress" | "ping" => {
                Phase::Announced
            }
            kind if ["message_", "content_block_", "response."]
                .iter()
                .any(|api| kind.starts_with(api)) =>
            {
                Phase::Prefilled
            }
            _ if !self.choices().is_empty() || self.meta_info.is_some() => Phase::Prefilled,
            _ if self.choices.is_some() => Phase::Announced,
            // It belongs to an API that we don't know, and must not be kept back.
            _ => Phase::Begun,
        }
    }

    /// Says whether the engine generated something for this event. A role or a header is not that.
    fn note_tokens(&self, progress: &mut Progress) -> bool {
        let mut has_token = self.kind() == "content_block_delta"
            || self.kind().ends_with(".delta")
            || self.meta_info.as_ref().is_some_and(|info| info.completion_tokens > Some(0));
        for choice in self.choices().iter().filter(|choice| choice.has_token(self.usage.is_some()))
        {
            has_token = true;
            let index = choice.index.filter(|&index| index < MAX_CHOICES as usize).unwrap_or(0);
            let counts = &mut progress.token_events_by_choice;
            counts.resize(counts.len().max(index + 1), 0);
            counts[index] = counts[index].saturating_add(1);
            let piece = choice.text.as_ref().or_else(|| choice.delta.as_ref()?.content.as_ref());
            if let Some((text, piece)) = progress.text.as_mut().zip(piece)
                && index == 0
                && text.len() < MAX_TEXT_BYTES
            {
                text.push_str(&piece.0);
            }
        }
        has_token
    }

    fn note_ending(&self, progress: &mut Progress) {
        let reasons = self.choices().iter().map(|choice| &choice.finish_reason);
        let reasons = reasons.chain(self.meta_info.iter().map(|info| &info.finish_reason));
        reasons.flatten().for_each(|reason| reason.note_in(progress));
        match self.kind() {
            "message_delta" => {
                // vLLM has a stop reason for every ending but an abort.
                let reason = self.delta.as_ref().and_then(|delta| delta.get("stop_reason"));
                progress.aborted |= reason.is_some_and(Value::is_null);
                progress.generation_ended = true;
            }
            "message_stop" | "response.completed" | "response.incomplete" => {
                progress.aborted |= self.response.iter().any(|all| all["status"] == "cancelled");
                (progress.generation_ended, progress.stream_ended) = (true, true);
            }
            _ => {}
        }
    }

    fn note_usage(&self, usage: &mut Usage) {
        let nested = [&self.response, &self.message].into_iter().flatten();
        let given = nested.map(|whole| &whole["usage"]).chain(&self.usage);
        for counts in given.filter_map(|counts| WireUsage::deserialize(counts).ok()) {
            counts.update(usage);
        }
        // Its count of output tokens is 0, and says nothing of the reply.
        usage.output_tokens.take_if(|_| self.kind() == "message_start");
        if let Some(MetaInfo { prompt_tokens, cached_tokens, completion_tokens, .. }) =
            self.meta_info
        {
            *usage = Usage { prompt_tokens, cached_tokens, output_tokens: completion_tokens };
        }
    }
}
