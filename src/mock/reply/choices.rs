//! Completions, chat and vLLM's route for token ids, which all have a list of `choices`.

use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::shape::{Heading, Sequence, Shape};
use crate::wire::Api;

pub(super) struct Choices<'a>(pub &'a Heading);

impl Choices<'_> {
    fn envelope(&self, chat_object: &str, choices: Vec<Value>) -> Value {
        let Heading { api, id, created, model, .. } = self.0;
        let (prefix, object) = match api {
            Api::Generate => {
                return json!({"request_id": format!("generate-tokens-{id}"), "choices": choices});
            }
            Api::Chat => ("chatcmpl", chat_object),
            _ => ("cmpl", "text_completion"),
        };
        json!({"id": format!("{prefix}-{id}"), "object": object, "created": created, "model": model, "choices": choices})
    }

    /// `in_chat` is the key and the value by which a chat holds these tokens.
    fn choice(
        &self,
        sequence: &Sequence,
        tokens: usize,
        in_chat: (&str, Value),
        finish_reason: Option<&str>,
    ) -> Value {
        let (key, value) = match self.0.api {
            Api::Chat => in_chat,
            Api::Generate => ("token_ids", json!(sequence.ids_of(tokens))),
            _ => ("text", sequence.text_of(tokens).into()),
        };
        json!({"index": sequence.index, key: value, "logprobs": null, "finish_reason": finish_reason})
    }

    fn chunk(
        &self,
        sequence: &Sequence,
        tokens: usize,
        delta: Value,
        finish_reason: Option<&str>,
    ) -> Value {
        self.envelope(
            "chat.completion.chunk",
            vec![self.choice(sequence, tokens, ("delta", delta), finish_reason)],
        )
    }

    /// A prompt counts once, however many choices it has.
    fn usage(&self, all: &[Sequence]) -> Value {
        let prompts = || all.iter().step_by(self.0.choices);
        let prompt: u64 = prompts().map(|one| u64::from(one.prompt_tokens)).sum();
        let cached: u64 = prompts().map(|one| u64::from(one.generated.cached_tokens)).sum();
        let output: u64 = all.iter().map(|one| u64::from(one.generated.tokens)).sum();
        json!({"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output, "prompt_tokens_details": {"cached_tokens": cached}})
    }
}

impl Shape for Choices<'_> {
    fn whole(&self, all: &[Sequence]) -> Value {
        let choice = |one: &Sequence| {
            let message = ("message", json!({"role": "assistant", "content": one.text()}));
            self.choice(one, one.generated.tokens as usize, message, Some(one.finish_reason()))
        };
        let mut reply = self.envelope("chat.completion", all.iter().map(choice).collect());
        reply["usage"] = self.usage(all);
        reply
    }

    fn opening(&self, all: &[Sequence]) -> Vec<Value> {
        let role = |one| self.chunk(one, 0, json!({"role": "assistant", "content": ""}), None);
        if self.0.api == Api::Chat { all.iter().map(role).collect() } else { Vec::new() }
    }

    fn tokens(&self, sequence: &Sequence, numbers: RangeInclusive<u32>) -> Value {
        let finish_reason =
            numbers.contains(&sequence.output.tokens).then(|| sequence.finish_reason());
        let count = numbers.count();
        self.chunk(sequence, count, json!({"content": sequence.text_of(count)}), finish_reason)
    }

    fn abort(&self, sequence: &Sequence) -> Option<Value> {
        Some(self.chunk(sequence, 0, json!({"content": ""}), Some("abort")))
    }

    fn closing(&self, all: &[Sequence]) -> Vec<Value> {
        let mut chunk = self.envelope("chat.completion.chunk", Vec::new());
        chunk["usage"] = self.usage(all);
        self.0.wants_usage.then_some(chunk).into_iter().collect()
    }
}
