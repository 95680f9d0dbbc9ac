//! OpenAI's Responses API, which has one sequence.

use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::shape::{Heading, Sequence, Shape};

/// The events before the first token's.
const OPENING_EVENTS: u32 = 4;

pub(super) struct Responses<'a>(pub &'a Heading);

fn output_text(text: &str) -> Value {
    json!({"annotations": [], "text": text, "type": "output_text"})
}

impl Responses<'_> {
    fn item(&self, content: Value, status: &str) -> Value {
        json!({"id": format!("msg_{}", self.0.id), "content": content, "role": "assistant", "status": status, "type": "message"})
    }

    fn response(&self, output: Value, status: &str, usage: Value) -> Value {
        let Heading { id, created, model, .. } = self.0;
        json!({
            "id": format!("resp_{id}"), "created_at": created, "model": model, "object": "response", "output": output,
            "parallel_tool_calls": true, "tool_choice": "none", "tools": [], "status": status, "usage": usage,
        })
    }

    /// An event about the reply's one piece of text.
    fn part_event(&self, kind: &str, sequence_number: u32, mut event: Value) -> Value {
        event["type"] = kind.into();
        event["sequence_number"] = sequence_number.into();
        event["output_index"] = 0.into();
        event["content_index"] = 0.into();
        event["item_id"] = format!("msg_{}", self.0.id).into();
        event
    }
}

impl Shape for Responses<'_> {
    fn whole(&self, all: &[Sequence]) -> Value {
        let Sequence { prompt_tokens, generated, .. } = all[0];
        let usage = json!({
            "input_tokens": prompt_tokens, "input_tokens_details": {"cached_tokens": generated.cached_tokens},
            "output_tokens": generated.tokens, "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt_tokens + generated.tokens,
        });
        // vLLM calls an aborted response completed too.
        let status = if all[0].finish_reason() == "length" { "incomplete" } else { "completed" };
        self.response(
            json!([self.item(json!([output_text(&all[0].text())]), "completed")]),
            status,
            usage,
        )
    }

    fn announcement(&self) -> Vec<Value> {
        let response = self.response(json!([]), "in_progress", Value::Null);
        let event =
            |(number, kind)| json!({"type": kind, "sequence_number": number, "response": response});
        ["response.created", "response.in_progress"].into_iter().enumerate().map(event).collect()
    }

    fn opening(&self, _: &[Sequence]) -> Vec<Value> {
        let item = self.item(json!([]), "in_progress");
        vec![
            json!({"type": "response.output_item.added", "sequence_number": 2, "output_index": 0, "item": item}),
            self.part_event("response.content_part.added", 3, json!({"part": output_text("")})),
        ]
    }

    fn tokens(&self, sequence: &Sequence, numbers: RangeInclusive<u32>) -> Value {
        let delta = json!({"delta": sequence.text_of(numbers.count()), "logprobs": []});
        self.part_event("response.output_text.delta", OPENING_EVENTS + sequence.token_events, delta)
    }

    fn closing(&self, all: &[Sequence]) -> Vec<Value> {
        let text = all[0].text();
        let next = OPENING_EVENTS + all[0].token_events;
        let item = self.item(json!([output_text(&text)]), "completed");
        vec![
            self.part_event(
                "response.output_text.done",
                next,
                json!({"text": text, "logprobs": []}),
            ),
            self.part_event(
                "response.content_part.done",
                next + 1,
                json!({"part": output_text(&text)}),
            ),
            json!({"type": "response.output_item.done", "sequence_number": next + 2, "output_index": 0, "item": item}),
            json!({"type": "response.completed", "sequence_number": next + 3, "response": self.whole(all)}),
        ]
    }
}
