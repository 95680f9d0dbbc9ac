//! A stand-in tokenizer, four bytes to a token, and a stand-in chat template.

use serde_json::Value;

use crate::prefix::{Block, Prefix, hash_bytes, hash_pair};

pub(super) const VOCABULARY: u32 = 262_144;
/// The text of every generated token.
pub(super) const GENERATED: &str = " tok";
pub(super) const GENERATED_ID: u32 = 1000;
/// The same in a reply that rests on the wrong KV.
pub(super) const SPOILED: &str = " ???";
pub(super) const SPOILED_ID: u32 = 1001;

pub(super) fn push_text(tokens: &mut Vec<u32>, text: &str) {
    tokens.extend(
        text.as_bytes()
            .chunks(4)
            .map(|bytes| (hash_bytes(0, bytes) % u64::from(VOCABULARY)) as u32),
    );
}

fn push_content(tokens: &mut Vec<u32>, content: &Value) {
    match content {
        Value::Null => {}
        Value::String(text) => push_text(tokens, text),
        Value::Array(parts) => parts.iter().for_each(|part| push_content(tokens, part)),
        part if part["text"].is_string() => push_content(tokens, &part["text"]),
        part => push_text(tokens, &part.to_string()),
    }
}

fn push_message(tokens: &mut Vec<u32>, role: &str, parts: &[&Value]) {
    push_text(tokens, &format!("<|{role:10}"));
    parts.iter().for_each(|part| push_content(tokens, part));
}

/// A conversation's prompt, which ends by opening the assistant's turn.
pub(super) fn render(tools: &Value, system: &Value, messages: &Value) -> Vec<u32> {
    let mut tokens = Vec::new();
    if !(tools.is_null() && system.is_null()) {
        push_message(&mut tokens, "system", &[tools, system]);
    }
    match messages.as_array() {
        Some(messages) => {
            for message in messages {
                let parts =
                    ["content", "tool_calls", "arguments", "output"].map(|key| &message[key]);
                push_message(&mut tokens, message["role"].as_str().unwrap_or("tool"), &parts);
            }
        }
        None => push_message(&mut tokens, "user", &[messages]),
    }
    push_message(&mut tokens, "assistant", &[]);
    tokens
}

/// A block for each page, as vLLM hashes a prompt.
pub(super) fn paged(tokens: &[u32], salt: &str, page_tokens: u32) -> Prefix {
    let mut last = Block::exact(hash_bytes(0, salt.as_bytes()), 0);
    let pages = tokens.chunks(page_tokens as usize).map(|page| {
        let hash = page.iter().fold(last.hash, |hash, &token| hash_pair(hash, token.into()));
        last = Block::exact(hash, last.end + page.len() as u32);
        last
    });
    Prefix::from_blocks(pages.collect())
}
