//! Reads the parts of a body that reach the prompt, in the order that the engine puts them there.

use super::scan::{Json, Kind};
use crate::prefix::{MessageKind, PrefixBuilder, hash_bytes, hash_pair};

/// What a chat template adds around a message, roughly.
pub(super) const TOKENS_PER_MESSAGE: u32 = 4;
/// What an image, a clip or a file becomes, roughly. Its encoded size says nothing of that.
pub(super) const TOKENS_PER_MEDIUM: u32 = 1000;
/// Claude Code's first system block changes with every request, and vLLM leaves it out.
const CLIENT_ATTRIBUTION: &[u8] = b"x-anthropic-billing-header";
/// A hint for Anthropic's own cache, which clients move from turn to turn.
const CACHE_HINT: &[u8] = b"cache_control";

#[derive(Clone)]
pub(super) struct PromptKey {
    pub builder: PrefixBuilder,
    pub only_text: bool,
}

impl PromptKey {
    pub fn conversation(
        &mut self,
        tools: Option<Json<'_>>,
        system: Option<Json<'_>>,
        messages: Option<Json<'_>>,
    ) {
        for tool in tools.into_iter().flat_map(Json::children) {
            self.structure(tool);
            self.builder.end_block();
        }
        self.builder.begin_messages();
        if system.is_some() {
            self.message(b"system", system, MessageKind::Instructions);
        }
        match messages {
            Some(list) if list.kind() == Kind::Array => {
                list.children().for_each(|item| self.item(item))
            }
            Some(_) => self.message(b"user", messages, MessageKind::Other),
            None => {}
        }
    }

    /// One prompt, or a list of them.
    pub fn batch(&mut self, prompts: Option<Json<'_>>) {
        for prompt in prompts.into_iter().flat_map(each_of_batch) {
            self.content(Some(prompt));
            self.builder.end_prompt();
        }
    }

    /// A message of any of the three conversation APIs, or a call or result of the Responses API.
    fn item(&mut self, item: Json<'_>) {
        let [role, kind, parts @ ..] = item.fields([
            "role",
            "type",
            "name",
            "reasoning",
            "reasoning_content",
            "content",
            "tool_calls",
            "arguments",
            "output",
        ]);
        let name = role.or(kind).map(Json::spelling).unwrap_or_default();
        self.builder.mark(&name, TOKENS_PER_MESSAGE);
        parts.into_iter().for_each(|part| self.content(part));
        if role.is_none() {
            self.rest_of_responses_item(item);
        }
        self.builder.end_message(match &*name {
            b"system" | b"developer" => MessageKind::System,
            _ => MessageKind::Other,
        });
    }

    /// The texts that only the Responses API's calls, results and reasoning have.
    fn rest_of_responses_item(&mut self, item: Json<'_>) {
        let [content, summary, input, code, printed @ ..] = item.fields([
            "content",
            "summary",
            "input",
            "code",
            "action",
            "operation",
            "results",
            "outputs",
            "tools",
            "queries",
        ]);
        // A summary stands in for reasoning that was left out.
        let has_content = content.is_some_and(|content| {
            content.kind() == Kind::String || content.children().next().is_some()
        });
        [if has_content { None } else { summary }, input, code]
            .into_iter()
            .for_each(|text| self.content(text));
        printed.into_iter().flatten().for_each(|json| self.structure(json));
    }

    fn message(&mut self, role: &[u8], content: Option<Json<'_>>, kind: MessageKind) {
        self.builder.mark(role, TOKENS_PER_MESSAGE);
        self.content(content);
        self.builder.end_message(kind);
    }

    pub fn content(&mut self, content: Option<Json<'_>>) {
        let Some(content) = content else { return };
        match content.kind() {
            Kind::String => self.builder.text(&content.spelling()),
            Kind::Numbers => {
                self.only_text = false;
                self.builder.token_ids(&content.spelling());
            }
            Kind::Array => content.children().for_each(|part| self.content(Some(part))),
            Kind::Object => self.part(content),
            Kind::Scalar => {}
        }
    }

    fn part(&mut self, part: Json<'_>) {
        let [text, thinking, function, name, arguments, input, content, tool_use] = part.fields([
            "text",
            "thinking",
            "function",
            "name",
            "arguments",
            "input",
            "content",
            "tool_use_id",
        ]);
        if text.is_some_and(|text| text.spelling().starts_with(CLIENT_ATTRIBUTION)) {
            return;
        }
        let readable = [text, thinking, function, name, arguments, content];
        if readable.iter().any(Option::is_some) || tool_use.is_some() {
            readable.into_iter().for_each(|piece| self.content(piece));
            input.into_iter().for_each(|input| self.structure(input));
        } else if let texts = part.fields(["refusal", "stdout", "stderr"])
            && texts.iter().any(Option::is_some)
        {
            texts.into_iter().for_each(|text| self.content(text));
        } else {
            self.only_text = false;
            let tokens = if is_medium(part) { TOKENS_PER_MEDIUM } else { TOKENS_PER_MESSAGE };
            self.builder.mark(&digest(part).to_le_bytes(), tokens);
        }
    }

    /// JSON that the template prints into the prompt, such as a tool's schema.
    fn structure(&mut self, value: Json<'_>) {
        let mut text = Vec::new();
        write_sorted(value, &mut text);
        self.builder.text(&text);
    }
}

/// The conversations of `/v1/chat/completions/batch`, whose messages are a list of lists.
pub(super) fn conversations_of_batch(
    messages: Option<Json<'_>>,
) -> Option<impl Iterator<Item = Json<'_>>> {
    let list = messages.filter(|list| list.kind() == Kind::Array)?;
    (list.children().next()?.kind() == Kind::Array).then(|| list.children())
}

/// A list of token ids is one prompt.
pub(super) fn each_of_batch(prompts: Json<'_>) -> impl Iterator<Item = Json<'_>> {
    let is_batch = prompts.kind() == Kind::Array;
    let several = is_batch.then(|| prompts.children()).into_iter().flatten();
    several.chain((!is_batch).then_some(prompts))
}

/// Each API has names of its own, such as `image_url` and `input_audio`, for the type or the key.
fn is_medium(part: Json<'_>) -> bool {
    let names_one = |name: &[u8]| {
        let mut words = name.split(|&byte| byte == b'_');
        words.any(|word| matches!(word, b"image" | b"audio" | b"video" | b"file" | b"document"))
    };
    part.members().any(|(key, value)| match &*key {
        b"type" => value.kind() == Kind::String && names_one(&value.spelling()),
        key => names_one(key),
    })
}

fn write_sorted(value: Json<'_>, out: &mut Vec<u8>) {
    match value.kind() {
        Kind::Object => {
            let mut members: Vec<_> =
                value.members().filter(|(key, _)| **key != *CACHE_HINT).collect();
            members.sort_by(|(a, _), (b, _)| a.cmp(b));
            out.push(b'{');
            for (key, member) in members {
                out.extend_from_slice(&key);
                out.extend_from_slice(b"\": ");
                write_sorted(member, out);
            }
        }
        Kind::Array => {
            out.push(b'[');
            value.children().for_each(|item| write_sorted(item, out));
        }
        Kind::String | Kind::Numbers | Kind::Scalar => out.extend_from_slice(&value.spelling()),
    }
    out.extend_from_slice(b"\", ");
}

/// A hash that ignores the order of keys, made without copying what may be megabytes.
fn digest(value: Json<'_>) -> u64 {
    match value.kind() {
        Kind::Object => {
            let members = value.members().filter(|(key, _)| **key != *CACHE_HINT);
            members.map(|(key, member)| hash_bytes(digest(member), &key)).fold(0, u64::wrapping_add)
        }
        Kind::Array => value.children().map(digest).fold(1, hash_pair),
        Kind::String | Kind::Numbers | Kind::Scalar => hash_bytes(0, &value.spelling()),
    }
}
