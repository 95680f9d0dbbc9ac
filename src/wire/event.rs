//! The parts of a stream's event, in any of the four APIs, that say how a reply is going.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::usage::Usage;

const MAX_MESSAGE_CHARS: usize = 2000;

/// An error that a server reported.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Fault {
    pub code: Option<u16>,
    pub message: String,
}

/// The error in the body of a refusal, whichever shape the server gives it.
pub(crate) fn fault_in(body: &[u8]) -> Fault {
    Fault::of(
        &serde_json::from_slice(body)
            .unwrap_or_else(|_| Value::from(String::from_utf8_lossy(body).trim())),
    )
}

impl Fault {
    fn of(value: &Value) -> Self {
        let nested = [&value["error"], &value["response"]["error"]]
            .into_iter()
            .find(|error| !error.is_null());
        let error = nested.unwrap_or(value);
        let message =
            [&error["message"], &error["detail"], error].into_iter().find_map(Value::as_str);
        Self {
            code: error["code"].as_u64().and_then(|code| code.try_into().ok()),
            message: message
                .map_or_else(|| error.to_string(), str::to_owned)
                .chars()
                .take(MAX_MESSAGE_CHARS)
                .collect(),
        }
    }
}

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

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Choice<'a> {
    text: Option<Text<'a>>,
    delta: Option<Delta<'a>>,
    finish_reason: Option<Text<'a>>,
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
}

fn is_filled(text: &Option<Text<'_>>) -> bool {
    text.as_ref().is_some_and(|text| !text.0.is_empty())
}

impl Event<'_> {
    fn kind(&self) -> &str {
        self.kind.as_ref().map_or("", |kind| &kind.0)
    }

    fn choices(&self) -> &[Choice<'_>] {
        self.choices.as_deref().unwrap_or_default()
    }

    /// Whether the engine generated something for this event. A role or a header is not that.
    pub fn has_token(&self) -> bool {
        let in_choice = |choice: &Choice<'_>| match &choice.delta {
            Some(delta) => {
                [&delta.content, &delta.reasoning, &delta.reasoning_content, &delta.refusal]
                    .into_iter()
                    .any(is_filled)
                    || delta.tool_calls.as_ref().is_some_and(|calls| !calls.is_empty())
            }
            // A special token has no text, but llama.cpp's usage chunk has an empty choice too.
            None => is_filled(&choice.text) || (choice.text.is_some() && self.usage.is_none()),
        };
        self.choices().iter().any(in_choice)
            || self.kind() == "content_block_delta"
            || self.kind().ends_with(".delta")
    }

    /// The answer's text, less any reasoning.
    pub fn text(&self) -> &str {
        let choice = self.choices().first();
        choice
            .and_then(|c| c.text.as_ref().or_else(|| c.delta.as_ref()?.content.as_ref()))
            .map_or("", |text| &text.0)
    }

    pub fn ends_generation(&self) -> bool {
        self.choices().iter().any(|choice| is_filled(&choice.finish_reason))
            || self.kind() == "message_delta"
            || self.ends_stream()
    }

    pub fn ends_stream(&self) -> bool {
        matches!(self.kind(), "message_stop" | "response.completed" | "response.incomplete")
    }

    pub fn fault(&self, data: &[u8]) -> Option<Fault> {
        let old_vllm_shape = self.object.as_ref().is_some_and(|object| object.0 == "error");
        (self.error.is_some()
            || old_vllm_shape
            || matches!(self.kind(), "error" | "response.failed"))
        .then(|| fault_in(data))
    }

    pub fn response_id(&self) -> Option<&str> {
        self.response.as_ref()?["id"].as_str()
    }

    pub fn update_usage(&self, usage: &mut Usage) {
        let nested = [&self.response, &self.message].into_iter().flatten();
        let given = nested.map(|whole| &whole["usage"]).chain(&self.usage);
        for counts in given.filter_map(|counts| WireUsage::deserialize(counts).ok()) {
            counts.update(usage);
        }
    }
}
