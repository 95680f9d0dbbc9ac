//! A generation's progress, in the shapes that vLLM gives it for each API.

use std::fmt::Write;

use serde_json::{Value, json};

use super::tokens::GENERATED;
use super::worker::Generated;
use crate::wire::Api;

pub(super) struct Reply {
    pub api: Api,
    pub id: String,
    pub model: String,
    pub created: u64,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    pub wants_usage: bool,
}

fn push_event(out: &mut String, event: &Value) {
    // Writing to a string can't fail.
    if let Some(name) = event["type"].as_str() {
        let _ = writeln!(out, "event: {name}");
    }
    let _ = write!(out, "data: {event}\n\n");
}

fn output_text(text: &str) -> Value {
    json!({"annotations": [], "text": text, "type": "output_text"})
}

impl Reply {
    fn text(&self) -> String {
        GENERATED.repeat(self.output_tokens as usize)
    }

    fn usage(&self, cached: u32) -> Value {
        let (prompt, output) = (self.prompt_tokens, self.output_tokens);
        match self.api {
            Api::Messages => {
                json!({"input_tokens": prompt - cached, "output_tokens": output, "cache_creation_input_tokens": 0, "cache_read_input_tokens": cached})
            }
            Api::Responses => json!({
                "input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached},
                "output_tokens": output, "output_tokens_details": {"reasoning_tokens": 0}, "total_tokens": prompt + output,
            }),
            _ => {
                json!({"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output, "prompt_tokens_details": {"cached_tokens": cached}})
            }
        }
    }

    fn completion(&self, object: &str, choices: Value) -> Value {
        let (prefix, object) =
            if self.api == Api::Chat { ("chatcmpl", object) } else { ("cmpl", "text_completion") };
        json!({"id": format!("{prefix}-{}", self.id), "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    fn chunk(&self, delta: Value, finish_reason: Option<&str>) -> Value {
        let (key, value) = if self.api == Api::Chat {
            ("delta", delta)
        } else {
            ("text", delta["content"].clone())
        };
        self.completion(
            "chat.completion.chunk",
            json!([{"index": 0, key: value, "logprobs": null, "finish_reason": finish_reason}]),
        )
    }

    fn message(&self, content: Value, stop_reason: Option<&str>, usage: Value) -> Value {
        json!({"id": format!("chatcmpl-{}", self.id), "type": "message", "role": "assistant", "content": content, "model": self.model, "stop_reason": stop_reason, "usage": usage})
    }

    fn output_item(&self, content: Value, status: &str) -> Value {
        json!({"id": format!("msg_{}", self.id), "content": content, "role": "assistant", "status": status, "type": "message"})
    }

    fn response(&self, output: Value, status: &str, usage: Value) -> Value {
        json!({
            "id": format!("resp_{}", self.id), "created_at": self.created, "model": self.model, "object": "response", "output": output,
            "parallel_tool_calls": true, "tool_choice": "none", "tools": [], "status": status, "usage": usage,
        })
    }

    /// An event of the Responses API about the reply's one piece of text.
    fn part_event(&self, kind: &str, sequence_number: u32, mut event: Value) -> Value {
        event["type"] = kind.into();
        event["sequence_number"] = sequence_number.into();
        event["output_index"] = 0.into();
        event["content_index"] = 0.into();
        event["item_id"] = format!("msg_{}", self.id).into();
        event
    }

    /// The reply when it isn't streamed.
    pub fn whole(&self, cached: u32) -> Value {
        let (text, usage) = (self.text(), self.usage(cached));
        let (key, answer) = match self.api {
            Api::Messages => {
                return self.message(
                    json!([{"type": "text", "text": text}]),
                    Some("max_tokens"),
                    usage,
                );
            }
            Api::Responses => {
                let item = self.output_item(json!([output_text(&text)]), "completed");
                return self.response(json!([item]), "incomplete", usage);
            }
            Api::Chat => ("message", json!({"role": "assistant", "content": text})),
            _ => ("text", text.into()),
        };
        let mut reply = self.completion(
            "chat.completion",
            json!([{"index": 0, key: answer, "logprobs": null, "finish_reason": "length"}]),
        );
        reply["usage"] = usage;
        reply
    }

    /// The events for the tokens after the first `sent`, and for the end if it has come.
    pub fn events(&self, sent: u32, generated: Generated) -> String {
        let mut out = String::new();
        if sent == 0 {
            self.opening().iter().for_each(|event| push_event(&mut out, event));
        }
        for token in sent + 1..=generated.tokens {
            push_event(&mut out, &self.token(token));
        }
        if generated.tokens == self.output_tokens {
            self.closing(generated.cached_tokens)
                .iter()
                .for_each(|event| push_event(&mut out, event));
            if matches!(self.api, Api::Completions | Api::Chat) {
                out.push_str("data: [DONE]\n\n");
            }
        }
        out
    }

    fn opening(&self) -> Vec<Value> {
        match self.api {
            Api::Chat => vec![self.chunk(json!({"role": "assistant", "content": ""}), None)],
            Api::Messages => vec![
                json!({"type": "message_start", "message": self.message(json!([]), None, json!({"input_tokens": self.prompt_tokens, "output_tokens": 0}))}),
                json!({"type": "content_block_start", "content_block": {"type": "text", "text": ""}, "index": 0}),
            ],
            Api::Responses => vec![
                json!({"type": "response.created", "sequence_number": 0, "response": self.response(json!([]), "in_progress", Value::Null)}),
                json!({"type": "response.in_progress", "sequence_number": 1, "response": self.response(json!([]), "in_progress", Value::Null)}),
                json!({"type": "response.output_item.added", "sequence_number": 2, "output_index": 0, "item": self.output_item(json!([]), "in_progress")}),
                self.part_event("response.content_part.added", 3, json!({"part": output_text("")})),
            ],
            _ => Vec::new(),
        }
    }

    fn token(&self, number: u32) -> Value {
        match self.api {
            Api::Messages => {
                json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": GENERATED}, "index": 0})
            }
            Api::Responses => self.part_event(
                "response.output_text.delta",
                number + 3,
                json!({"delta": GENERATED, "logprobs": []}),
            ),
            _ => self.chunk(
                json!({"content": GENERATED}),
                (number == self.output_tokens).then_some("length"),
            ),
        }
    }

    fn closing(&self, cached: u32) -> Vec<Value> {
        match self.api {
            Api::Messages => vec![
                json!({"type": "content_block_stop", "index": 0}),
                json!({"type": "message_delta", "delta": {"stop_reason": "max_tokens", "stop_sequence": null}, "usage": self.usage(cached)}),
                json!({"type": "message_stop"}),
            ],
            Api::Responses => {
                let (text, next) = (self.text(), self.output_tokens + 4);
                let item = self.output_item(json!([output_text(&text)]), "completed");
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
                    json!({"type": "response.completed", "sequence_number": next + 3, "response": self.whole(cached)}),
                ]
            }
            _ if self.wants_usage => {
                let mut chunk = self.completion("chat.completion.chunk", json!([]));
                chunk["usage"] = self.usage(cached);
                vec![chunk]
            }
            _ => Vec::new(),
        }
    }
}
