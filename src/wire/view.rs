//! What routing needs from a request's body: its model, its session and the prompt that the
//! engine would see, however the client happened to write the JSON.

use super::Api;
use super::scan::{Json, Kind, ScanError, Tape};
use crate::prefix::{Prefix, PrefixBuilder, hash_bytes, hash_pair};

/// What a chat template adds around a message, roughly.
const TOKENS_A_MESSAGE: u32 = 4;
/// What an image, a clip or a file becomes, roughly. Its encoded size says nothing of that.
const TOKENS_A_MEDIUM: u32 = 1000;
/// Claude Code's first system block changes with every request, and vLLM leaves it out.
const CLIENT_ATTRIBUTION: &[u8] = b"x-anthropic-billing-header";
/// A hint for Anthropic's own cache, which clients move from turn to turn.
const CACHE_HINT: &[u8] = b"cache_control";

/// Where a prompt's hashes start, so that requests and KV events agree. Each part is as JSON spells
/// it, without its quotes, and empty if absent.
pub(crate) fn opening_hash(model: &[u8], salt: &[u8], previous_response: &[u8]) -> u64 {
    [model, salt, previous_response].into_iter().fold(0, hash_bytes)
}

#[derive(Debug, Default)]
pub(crate) struct RequestView {
    pub model: Option<String>,
    pub stream: bool,
    pub session: Option<String>,
    pub previous_response: Option<String>,
    pub prefix: Prefix,
    /// The prompt's bytes, if it is all text, so that the engine's count can teach bytes a token.
    pub text_bytes: Option<usize>,
}

impl RequestView {
    /// `builder_for` is given the model that the request names.
    pub fn of(
        api: Api,
        body: &[u8],
        max_depth: usize,
        builder_for: impl FnOnce(Option<&str>) -> PrefixBuilder,
    ) -> Result<Self, ScanError> {
        let tape = Tape::scan(body, max_depth)?;
        let [
            model,
            stream,
            salt,
            session,
            cache_key,
            previous,
            tools,
            system,
            instructions,
            messages,
            input,
            prompt,
        ] = tape.root().fields([
            "model",
            "stream",
            "cache_salt",
            "session_id",
            "prompt_cache_key",
            "previous_response_id",
            "tools",
            "system",
            "instructions",
            "messages",
            "input",
            "prompt",
        ]);
        let previous = previous.filter(|_| api == Api::Responses);
        let [named, salted, continued] =
            [model, salt, previous].map(|scope| scope.map(Json::spelling).unwrap_or_default());
        let name = |value: Option<Json<'_>>| value?.text().filter(|text| !text.is_empty());
        let model = name(model);
        let builder =
            builder_for(model.as_deref()).opening_with(opening_hash(&named, &salted, &continued));
        let mut key = PromptKey { builder, only_text: true };
        match api {
            Api::Completions => key.content(prompt),
            Api::Chat => key.conversation(tools, None, messages),
            Api::Messages => key.conversation(tools, system, messages),
            Api::Responses => key.conversation(tools, instructions, input),
            Api::Pooling => {
                key.conversation(None, None, messages);
                key.content(input);
                let scored = tape.root().fields([
                    "query",
                    "queries",
                    "text_1",
                    "documents",
                    "items",
                    "text_2",
                    "texts",
                ]);
                scored.into_iter().for_each(|texts| key.content(texts));
            }
            Api::Other => {}
        }
        Ok(Self {
            model,
            stream: stream.is_some_and(|stream| stream.is(b"true")),
            session: name(session).or_else(|| name(cache_key)),
            previous_response: name(previous),
            text_bytes: (key.only_text && previous.is_none()).then(|| key.builder.text_bytes()),
            prefix: key.builder.finish(),
        })
    }
}

struct PromptKey {
    builder: PrefixBuilder,
    only_text: bool,
}

impl PromptKey {
    fn conversation(
        &mut self,
        tools: Option<Json<'_>>,
        system: Option<Json<'_>>,
        messages: Option<Json<'_>>,
    ) {
        for tool in tools.into_iter().flat_map(Json::children) {
            self.structure(tool);
            self.builder.end_block();
        }
        if system.is_some() {
            self.message(b"system", [system]);
        }
        match messages {
            Some(list) if list.kind() == Kind::Array => {
                list.children().for_each(|item| self.item(item))
            }
            Some(_) => self.message(b"user", [messages]),
            None => {}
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
        self.message(&role.or(kind).map(Json::spelling).unwrap_or_default(), parts);
    }

    fn message<const N: usize>(&mut self, role: &[u8], parts: [Option<Json<'_>>; N]) {
        self.builder.mark(role, TOKENS_A_MESSAGE);
        parts.into_iter().for_each(|part| self.content(part));
        self.builder.end_block();
    }

    fn content(&mut self, content: Option<Json<'_>>) {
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
        } else {
            self.only_text = false;
            let tokens = if is_medium(part) { TOKENS_A_MEDIUM } else { TOKENS_A_MESSAGE };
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::wire::scan::tests::any_json;
    use crate::wire::written_otherwise;

    fn view(api: Api, body: impl ToString) -> RequestView {
        RequestView::of(api, body.to_string().as_bytes(), 64, |_| PrefixBuilder::new(4.0)).unwrap()
    }

    /// The share of the first prompt with which the second begins.
    fn shared(api: Api, a: &Value, b: &Value) -> f64 {
        let (a, b) = (view(api, a).prefix, view(api, b).prefix);
        let common = a.blocks().iter().zip(b.blocks()).take_while(|(a, b)| a.hash == b.hash).last();
        common.map_or(0.0, |(block, _)| f64::from(block.end) / f64::from(a.tokens()))
    }

    fn with(body: &Value, key: &str, value: Value) -> Value {
        let mut body = body.clone();
        body[key] = value;
        body
    }

    #[test]
    fn the_next_turn_of_each_conversation_api_contains_the_last() {
        let user = json!({"role": "user", "content": "Fix the bug"});
        let hinted = json!({"role": "user", "content": [{"type": "text", "text": "Fix the bug", "cache_control": {"type": "ephemeral"}}]});
        let call = json!({"role": "assistant", "content": null, "tool_calls": [{"id": "1", "function": {"name": "ls", "arguments": "{}"}}]});
        let attribution = |n: u32| json!([{"type": "text", "text": format!("x-anthropic-billing-header: {n}")}, {"type": "text", "text": "Be brief"}]);
        for (api, first, second) in [
            (
                Api::Chat,
                json!({"messages": [user], "temperature": 0}),
                json!({"max_tokens": 9, "messages": [user, call]}),
            ),
            (
                Api::Messages,
                json!({"system": attribution(1), "messages": [hinted]}),
                json!({"messages": [user, user], "system": attribution(2)}),
            ),
            (
                Api::Responses,
                json!({"instructions": "Be brief", "input": "Fix the bug"}),
                json!({"instructions": "Be brief", "input": [{"type": "message", "id": "m1", "role": "user", "content": [{"type": "input_text", "text": "Fix the bug"}]}, {"type": "function_call", "name": "ls", "arguments": "{}"}]}),
            ),
        ] {
            assert_eq!(shared(api, &first, &second), 1.0, "{api:?}");
            assert!(shared(api, &second, &first) < 1.0, "{api:?}");
        }
    }

    #[test]
    fn only_a_part_that_names_a_medium_counts_as_one() {
        let tokens = |part: Value| {
            view(Api::Chat, json!({"messages": [{"content": [part]}]})).prefix.tokens()
        };
        assert!(tokens(json!({"type": "image", "source": {}})) > TOKENS_A_MEDIUM);
        assert!(tokens(json!({"input_audio": {}})) > TOKENS_A_MEDIUM);
        assert!(tokens(json!({"type": "tool_reference", "tool_name": "ls"})) < 20);
    }

    #[test]
    fn another_model_salt_or_tool_list_shares_nothing() {
        let base = json!({"model": "m", "tools": [{"name": "ls"}], "messages": [{"role": "user", "content": "x".repeat(5000)}]});
        for (key, value) in [
            ("model", json!("lora")),
            ("cache_salt", json!("s")),
            ("tools", json!([{"name": "cat"}])),
        ] {
            assert_eq!(shared(Api::Chat, &base, &with(&base, key, value)), 0.0, "{key}");
        }
    }

    #[test]
    fn a_shared_tool_list_counts_as_prefix() {
        let base = json!({"messages": [{"role": "user", "content": "a"}], "tools": [{"description": "d".repeat(9000)}]});
        assert!(
            shared(
                Api::Chat,
                &base,
                &with(&base, "messages", json!([{"role": "user", "content": "b"}]))
            ) > 0.99
        );
    }

    #[test]
    fn an_image_sets_prompts_apart_but_is_not_counted_by_its_bytes() {
        let chat = |fill: &str| json!({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": fill.repeat(1 << 20)}}]}]});
        let seen = view(Api::Chat, chat("A"));
        assert_eq!(
            (seen.prefix.tokens(), seen.text_bytes),
            (TOKENS_A_MESSAGE + TOKENS_A_MEDIUM, None)
        );
        assert_eq!(shared(Api::Chat, &chat("A"), &chat("B")), 0.0);
    }

    #[test]
    fn token_ids_are_the_same_with_pythons_spaces() {
        let ids: Vec<u32> = (0..3000).collect();
        let spaced = view(Api::Completions, format!("{{\"prompt\": {ids:?}}}")).prefix;
        assert_eq!(spaced, view(Api::Completions, json!({"prompt": [ids]})).prefix);
        assert_eq!(spaced.tokens(), 3000);
    }

    #[test]
    fn fields_are_read_from_the_top_level_only() {
        let seen = view(
            Api::Chat,
            json!({"metadata": {"stream": true, "model": "x"}, "model": "a/b", "prompt_cache_key": "k"}),
        );
        assert_eq!(
            (seen.model.as_deref(), seen.stream, seen.session.as_deref()),
            (Some("a/b"), false, Some("k"))
        );
    }

    #[test]
    fn of_two_fields_with_one_name_the_last_counts_even_if_it_is_null() {
        let seen = view(Api::Chat, r#"{"model":"a","stream":true,"model":"b","stream":null}"#);
        assert_eq!((seen.model.as_deref(), seen.stream), (Some("b"), false));
    }

    fn reversed(value: &Value) -> Value {
        match value {
            Value::Object(members) => {
                members.iter().rev().map(|(key, member)| (key.clone(), reversed(member))).collect()
            }
            Value::Array(items) => items.iter().map(reversed).collect(),
            other => other.clone(),
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(500))]

        #[test]
        fn the_key_does_not_depend_on_how_the_json_is_written(tool in any_json(), content in any_json(), model in any_json()) {
            let body = json!({"model": model, "tools": [tool], "messages": [{"role": "user", "content": content}]});
            prop_assert_eq!(view(Api::Chat, &body).prefix, view(Api::Chat, written_otherwise(&reversed(&body))).prefix);
        }
    }
}
