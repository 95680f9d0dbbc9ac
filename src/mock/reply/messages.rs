//! Anthropic's Messages API, which has one sequence.

use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::shape::{Heading, Sequence, Shape};

pub(super) struct Messages<'a>(pub &'a Heading);

/// vLLM has none for an abort.
fn stop_reason(sequence: &Sequence) -> Option<&'static str> {
    match sequence.finish_reason() {
        "stop" => Some("end_turn"),
        "length" => Some("max_tokens"),
        _ => None,
    }
}

fn usage(Sequence { prompt_tokens, generated, .. }: &Sequence) -> Value {
    json!({
        "input_tokens": prompt_tokens - generated.cached_tokens, "output_tokens": generated.tokens,
        "cache_creation_input_tokens": 0, "cache_read_input_tokens": generated.cached_tokens,
    })
}

impl Messages<'_> {
    fn message(&self, content: Value, usage: Value) -> Value {
        let Heading { id, model, .. } = self.0;
        json!({"id": format!("chatcmpl-{id}"), "type": "message", "role": "assistant", "content": content, "model": model, "usage": usage})
    }
}

impl Shape for Messages<'_> {
    fn whole(&self, all: &[Sequence]) -> Value {
        let mut message =
            self.message(json!([{"type": "text", "text": all[0].text()}]), usage(&all[0]));
        if let Some(reason) = stop_reason(&all[0]) {
            message["stop_reason"] = reason.into();
        }
        message
    }

    fn opening(&self, all: &[Sequence]) -> Vec<Value> {
        let mut message = self
            .message(json!([]), json!({"input_tokens": all[0].prompt_tokens, "output_tokens": 0}));
        message["stop_reason"] = Value::Null;
        vec![
            json!({"type": "message_start", "message": message}),
            json!({"type": "content_block_start", "content_block": {"type": "text", "text": ""}, "index": 0}),
        ]
    }

    fn tokens(&self, sequence: &Sequence, numbers: RangeInclusive<u32>) -> Value {
        let text = sequence.text_of(numbers.count());
        json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}, "index": 0})
    }

    fn closing(&self, all: &[Sequence]) -> Vec<Value> {
        let delta = json!({"stop_reason": stop_reason(&all[0]), "stop_sequence": null});
        vec![
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "message_delta", "delta": delta, "usage": usage(&all[0])}),
            json!({"type": "message_stop"}),
        ]
    }
}
