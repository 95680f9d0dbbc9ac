//! Request bodies that make a server compute a prompt of known length and generate an exact number of tokens.

use bytes::Bytes;
use serde_json::Value;

use crate::wire::Api;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum PromptFormat {
    /// Token ids to /v1/completions, which gives exact lengths
    #[default]
    Ids,
    /// Words in a chat message, for servers and routers that refuse ids
    Text,
}

impl PromptFormat {
    pub fn api(self) -> Api {
        match self {
            Self::Ids => Api::Completions,
            Self::Text => Api::Chat,
        }
    }
}

/// Without `min_tokens`, vLLM silently shortens an output that doesn't fit.
fn opening(model: Option<&str>, output_tokens: u32, prompt_bytes: usize) -> Vec<u8> {
    let model =
        model.map_or_else(String::new, |model| format!("\"model\":{},", Value::from(model)));
    let opening = format!(
        "{{{model}\"max_tokens\":{output_tokens},\"min_tokens\":{output_tokens},\"ignore_eos\":true,\"temperature\":0,\
         \"stream\":true,\"stream_options\":{{\"include_usage\":true}},"
    );
    let mut body = Vec::with_capacity(opening.len() + prompt_bytes + 64);
    body.extend_from_slice(opening.as_bytes());
    body
}

/// Written by hand because a prompt can have a million ids, which no tree should be built for.
pub(crate) fn forced_completion(
    model: Option<&str>,
    ids: impl Iterator<Item = u32>,
    prompt_tokens: u32,
    output_tokens: u32,
) -> Bytes {
    let mut body = opening(model, output_tokens, prompt_tokens as usize * 6);
    body.extend_from_slice(b"\"prompt\":[");
    let mut digits = itoa::Buffer::new();
    ids.take(prompt_tokens as usize).for_each(|id| {
        body.extend_from_slice(digits.format(id).as_bytes());
        body.push(b',');
    });
    body.pop_if(|last| *last == b',');
    body.extend_from_slice(b"]}");
    body.into()
}

/// A made-up prompt can draw bytes that aren't UTF-8 from a model, on which llama.cpp fails the
/// request. A bias that it alone understands makes every token a plain word.
pub(super) fn with_plain_output(body: &[u8]) -> Bytes {
    [br#"{"logit_bias":{" the":100},"#, body.strip_prefix(b"{").unwrap_or(body)].concat().into()
}

/// The words must need no escaping.
pub(super) fn forced_chat<'a>(
    model: Option<&str>,
    words: impl Iterator<Item = &'a str>,
    word_count: u32,
    output_tokens: u32,
) -> Bytes {
    let mut body = opening(model, output_tokens, word_count as usize * 4);
    body.extend_from_slice(br#""messages":[{"role":"user","content":""#);
    words.take(word_count as usize).for_each(|word| {
        body.push(b' ');
        body.extend_from_slice(word.as_bytes());
    });
    body.extend_from_slice(b"\"}]}");
    body.into()
}
