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

/// What a request asks of its reply.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Forced<'a> {
    pub model: Option<&'a str>,
    pub output_tokens: u32,
    pub asks_for_usage: bool,
}

impl<'a> Forced<'a> {
    pub fn with_usage(model: Option<&'a str>, output_tokens: u32) -> Self {
        Self { model, output_tokens, asks_for_usage: true }
    }

    /// Without `min_tokens`, vLLM silently shortens an output that doesn't fit.
    fn opening(self, prompt_bytes: usize) -> Vec<u8> {
        let Self { model, output_tokens, asks_for_usage } = self;
        let model =
            model.map_or_else(String::new, |model| format!("\"model\":{},", Value::from(model)));
        let usage = if asks_for_usage { r#""stream_options":{"include_usage":true},"# } else { "" };
        let opening = format!(
            "{{{model}\"max_tokens\":{output_tokens},\"min_tokens\":{output_tokens},\"ignore_eos\":true,\"temperature\":0,\
             \"stream\":true,{usage}"
        );
        let mut body = Vec::with_capacity(opening.len() + prompt_bytes + 64);
        body.extend_from_slice(opening.as_bytes());
        body
    }
}

/// Written by hand because a prompt can have a million ids, which no tree should be built for.
pub(crate) fn forced_completion(
    reply: Forced<'_>,
    ids: impl Iterator<Item = u32>,
    prompt_tokens: u32,
) -> Bytes {
    let mut body = reply.opening(prompt_tokens as usize * 6);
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
    reply: Forced<'_>,
    words: impl Iterator<Item = &'a str>,
    word_count: u32,
) -> Bytes {
    let mut body = reply.opening(word_count as usize * 4);
    body.extend_from_slice(br#""messages":[{"role":"user","content":""#);
    words.take(word_count as usize).for_each(|word| {
        body.push(b' ');
        body.extend_from_slice(word.as_bytes());
    });
    body.extend_from_slice(b"\"}]}");
    body.into()
}
