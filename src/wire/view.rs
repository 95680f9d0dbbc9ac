//! What routing needs from a request's body: its model, its session and the prompt that the
//! engine would see, however the client happened to write the JSON.

use std::borrow::Cow;

use super::Api;
use super::prompt_key::{PromptKey, conversations_of_batch, each_of_batch};
use super::scan::{Json, Kind, ScanError, Tape};
use crate::prefix::{Prefix, PrefixBuilder, hash_bytes};

/// vLLM's own limit on `n`.
pub(super) const MAX_CHOICES: u32 = 16_384;

/// Where a prompt's hashes start, so that requests and KV events agree. Each part is as JSON spells
/// it, without its quotes, and empty if absent.
pub(crate) fn opening_hash(model: &[u8], salt: &[u8], previous_response: &[u8]) -> u64 {
    [model, salt, previous_response].into_iter().fold(0, hash_bytes)
}

/// As [`opening_hash`] takes it.
pub(crate) fn spelling_of(text: &str) -> Vec<u8> {
    let quoted = serde_json::Value::from(text).to_string();
    quoted.as_bytes()[1..quoted.len() - 1].to_vec()
}

/// How one model's prompts are keyed.
pub(crate) struct Keying {
    pub builder: PrefixBuilder,
    /// The name that stands for all of the model's, if the request used another.
    pub first_name: Option<String>,
}

impl From<PrefixBuilder> for Keying {
    fn from(builder: PrefixBuilder) -> Self {
        Self { builder, first_name: None }
    }
}

#[derive(Debug, Default)]
pub(crate) struct RequestView {
    pub model: Option<String>,
    pub stream: bool,
    pub session: Option<String>,
    pub previous_response: Option<String>,
    pub priority: Option<i32>,
    pub prefix: Prefix,
    /// The prompt's bytes, if it is all text, so that the engine's count can teach bytes per token.
    pub text_bytes: Option<usize>,
    /// The replies wanted for each prompt, and the most tokens in each.
    pub choices: Option<u32>,
    pub max_output_tokens: Option<u32>,
    /// It tells a worker's KV connector which host to dial, and what to read there.
    pub has_transfer_params: bool,
    /// Its reply depends on its prompt's being computed by the same worker, in the same request.
    pub is_indivisible: bool,
}

/// Finds the named members of an object in one pass.
macro_rules! members {
    ($($name:ident),* $(,)?) => {
        /// The members of a body that matter here, in any API.
        #[derive(Clone, Copy)]
        struct Members<'t> {
            $($name: Option<Json<'t>>),*
        }

        impl<'t> Members<'t> {
            fn of(object: Json<'t>) -> Self {
                let [$($name),*] = object.fields([$(stringify!($name)),*]);
                Self { $($name),* }
            }
        }
    };
}

members! {
    model, messages, stream, prompt, input, max_tokens, tools, system, instructions, n,
    max_completion_tokens, max_output_tokens, sampling_params, cache_salt, session_id,
    prompt_cache_key, previous_response_id, priority, kv_transfer_params, ec_transfer_params,
    vllm_xargs, best_of, use_beam_search, echo, prompt_logprobs, prompt_embeds,
    truncate_prompt_tokens, truncation, background,
}

impl Members<'_> {
    /// vLLM also finds them among the extra arguments for sampling.
    fn has_transfer_params(&self) -> bool {
        let extra_args = self.sampling_params.and_then(|all| all.fields(["extra_args"])[0]);
        let nested = [self.vllm_xargs, extra_args].into_iter().flatten();
        let mut nested =
            nested.flat_map(|it| it.fields(["kv_transfer_params", "ec_transfer_params"]));
        self.kv_transfer_params.or(self.ec_transfer_params).is_some()
            || nested.any(|it| it.is_some())
    }

    /// Several sequences would each pull the same blocks. A prompt that is cut to leave room for the
    /// output would differ between the legs, and a stored response is on one worker alone.
    fn is_indivisible(&self) -> bool {
        let sampling = self
            .sampling_params
            .map(|all| all.fields(["n", "prompt_logprobs", "truncate_prompt_tokens"]));
        let [n, logprobs, truncation] = sampling.unwrap_or_default();
        let is_not = |usual: &'static str| {
            move |value: &Option<Json<'_>>| {
                value.is_some_and(|it| *it.spelling() != *usual.as_bytes())
            }
        };
        let unusual = [
            logprobs,
            truncation,
            self.prompt_logprobs,
            self.prompt_embeds,
            self.truncate_prompt_tokens,
            self.previous_response_id,
        ];
        unusual.iter().any(Option::is_some)
            || [n, self.n, self.best_of].iter().any(is_not("1"))
            || [self.use_beam_search, self.echo, self.background].iter().any(is_not("false"))
            || is_not("disabled")(&self.truncation)
    }
}

fn name(value: Option<Json<'_>>) -> Option<String> {
    value?.text().filter(|text| !text.is_empty())
}

fn count(value: Option<Json<'_>>) -> Option<u32> {
    let number = value.filter(|value| value.kind() == Kind::Scalar)?.spelling();
    str::from_utf8(&number).ok()?.parse().ok()
}

/// vLLM takes any integer, and one beyond our range keeps its sense.
pub(crate) fn parse_priority(text: &[u8]) -> Option<i32> {
    let number: f64 = str::from_utf8(text).ok()?.trim().parse().ok()?;
    (number.fract() == 0.0).then_some(number as i32)
}

impl Api {
    /// For a route that may take any kind of body.
    pub fn of_body(body: &[u8], max_depth: usize) -> Self {
        let Ok(tape) = Tape::scan(body, max_depth) else { return Self::Other };
        let root = tape.root();
        let members = Members::of(tape.root());
        let has_prompts = |api: &Self| bare_prompts(*api, root, &members).is_some();
        match members {
            Members { messages: Some(_), system: Some(_), .. } => Self::Messages,
            Members { messages: Some(_), .. } => Self::Chat,
            Members { input: Some(_), .. } => Self::Pooling,
            _ => [Self::Completions, Self::Generate]
                .into_iter()
                .find(has_prompts)
                .unwrap_or(Self::Other),
        }
    }
}

/// The prompt, or the batch of them, on the routes that take one as it is.
fn bare_prompts<'t>(api: Api, root: Json<'t>, members: &Members<'t>) -> Option<Json<'t>> {
    match api {
        Api::Completions => members.prompt,
        Api::Generate => root
            .fields(["token_ids", "input_ids", "prompt_token_ids", "text"])
            .into_iter()
            .flatten()
            .next(),
        _ => None,
    }
}

/// A key that holds only what sets caches apart.
fn opened_key(api: Api, root: Json<'_>, members: &Members<'_>, keying: Keying) -> PromptKey {
    let adapter = if api == Api::Generate { root.fields(["lora_path"])[0] } else { None };
    let [named, salt, continued] =
        [adapter.or(members.model), members.cache_salt, members.previous_response_id]
            .map(|scope| scope.map(Json::spelling).unwrap_or_default());
    let model = keying.first_name.map_or(named, |name| Cow::Owned(spelling_of(&name)));
    let builder = keying.builder.opening_with(opening_hash(&model, &salt, &continued));
    PromptKey { builder, only_text: true }
}

impl RequestView {
    /// `keying_for` is given the model that the request names.
    pub fn of<K: Into<Keying>>(
        api: Api,
        body: &[u8],
        max_depth: usize,
        keying_for: impl FnOnce(Option<&str>) -> K,
    ) -> Result<Self, ScanError> {
        let tape = Tape::scan(body, max_depth)?;
        let root = tape.root();
        let mut members = Members::of(tape.root());
        members.previous_response_id.take_if(|_| api != Api::Responses);
        let model = name(members.model);
        let mut key = opened_key(api, root, &members, keying_for(model.as_deref()).into());
        let Members { tools, messages, input, .. } = members;
        match api {
            Api::Completions | Api::Generate => key.batch(bare_prompts(api, root, &members)),
            Api::Chat if let Some(conversations) = conversations_of_batch(messages) => {
                for conversation in conversations {
                    key.conversation(tools, None, Some(conversation));
                    key.builder.end_prompt();
                }
            }
            Api::Chat => key.conversation(tools, None, messages),
            Api::Messages => key.conversation(tools, members.system, messages),
            Api::Responses => key.conversation(tools, members.instructions, input),
            Api::Pooling => {
                key.conversation(None, None, messages);
                key.batch(input);
                let scored =
                    ["query", "queries", "text_1", "documents", "items", "text_2", "texts"];
                root.fields(scored).into_iter().for_each(|texts| key.batch(texts));
            }
            Api::Other => {}
        }
        let sampling =
            members.sampling_params.map(|all| all.fields(["n", "max_tokens", "max_new_tokens"]));
        let [n, max_tokens, max_new_tokens] =
            sampling.unwrap_or([members.n, members.max_tokens, None]);
        let limits =
            [members.max_completion_tokens, members.max_output_tokens, max_tokens, max_new_tokens];
        let is_whole_text = key.only_text && members.previous_response_id.is_none();
        Ok(Self {
            model,
            stream: members.stream.is_some_and(|stream| stream.is(b"true")),
            session: name(members.session_id).or_else(|| name(members.prompt_cache_key)),
            previous_response: name(members.previous_response_id),
            priority: members.priority.and_then(|priority| parse_priority(&priority.spelling())),
            text_bytes: is_whole_text.then(|| key.builder.text_bytes()),
            prefix: key.builder.finish(),
            choices: count(n).filter(|n| (1..=MAX_CHOICES).contains(n)),
            max_output_tokens: limits.into_iter().find_map(count),
            has_transfer_params: members.has_transfer_params(),
            is_indivisible: members.is_indivisible(),
        })
    }

    /// The sequences that the engine will decode side by side.
    pub fn sequences(&self) -> u32 {
        self.prefix.prompts().saturating_mul(self.choices.unwrap_or(1))
    }
}

/// The first `most` prompts of a batch, each as if it had come alone.
pub(crate) fn prompts_of_batch(
    api: Api,
    body: &[u8],
    max_depth: usize,
    builder: PrefixBuilder,
    most: usize,
) -> Result<Vec<Prefix>, ScanError> {
    let tape = Tape::scan(body, max_depth)?;
    let root = tape.root();
    let members = Members::of(tape.root());
    let opened = opened_key(api, root, &members, builder.into());
    let prompts = bare_prompts(api, root, &members).into_iter().flat_map(each_of_batch);
    let prompts = prompts.chain(conversations_of_batch(members.messages).into_iter().flatten());
    let prefix = |prompt| {
        let mut key = opened.clone();
        match api {
            Api::Chat => key.conversation(members.tools, None, Some(prompt)),
            _ => key.content(Some(prompt)),
        }
        key.builder.finish()
    };
    Ok(prompts.take(most).map(prefix).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::wire::prompt_key::{TOKENS_PER_MEDIUM, TOKENS_PER_MESSAGE};
    use crate::wire::scan::tests::any_json;
    use crate::wire::written_otherwise;

    fn view(api: Api, body: impl ToString) -> RequestView {
        RequestView::of(api, body.to_string().as_bytes(), 64, |_| PrefixBuilder::new(4.0)).unwrap()
    }

    /// The share of the first prompt with which the second begins.
    fn shared(api: Api, a: &Value, b: &Value) -> f64 {
        let a = view(api, a).prefix;
        let b = view(api, b).prefix;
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
        assert!(tokens(json!({"type": "image", "source": {}})) > TOKENS_PER_MEDIUM);
        assert!(tokens(json!({"input_audio": {}})) > TOKENS_PER_MEDIUM);
        assert!(tokens(json!({"type": "tool_reference", "tool_name": "ls"})) < 20);
    }

    #[test]
    fn every_responses_item_whose_text_reaches_the_prompt_is_counted_and_keyed() {
        let items = |text: &str| {
            let parts = |kind: &str, key: &str| json!([{"type": kind, key: text}]);
            [
                json!({"type": "function_call", "name": "f", "arguments": text}),
                json!({"type": "custom_tool_call", "name": "apply_patch", "input": text}),
                json!({"type": "custom_tool_call_output", "output": parts("input_text", "text")}),
                json!({"type": "reasoning", "summary": parts("summary_text", "text"), "content": []}),
                json!({"type": "reasoning", "summary": parts("summary_text", "text"), "content": parts("reasoning_text", "text")}),
                json!({"type": "local_shell_call", "action": {"command": [text]}}),
                json!({"type": "shell_call_output", "output": [{"stdout": text, "stderr": ""}]}),
                json!({"type": "apply_patch_call", "operation": {"diff": text}}),
                json!({"type": "code_interpreter_call", "code": text}),
                json!({"role": "assistant", "content": parts("refusal", "refusal")}),
            ]
            .map(|item| json!({"input": [item]}))
        };
        for (one, other) in items(&"a".repeat(8000)).iter().zip(&items(&"b".repeat(8000))) {
            let tokens = view(Api::Responses, one).prefix.tokens();
            assert!((2000..2030).contains(&tokens), "{tokens} for {}", one["input"][0]["type"]);
            assert!(shared(Api::Responses, one, other) < 0.01);
        }
    }

    #[test]
    fn a_priority_is_any_whole_number() {
        let read = |priority: Value| view(Api::Chat, json!({"priority": priority})).priority;
        assert_eq!(
            [json!(-3), json!(2.0), json!("7"), json!(i64::MIN), json!(0.5), json!("high")]
                .map(read),
            [Some(-3), Some(2), Some(7), Some(i32::MIN), None, None]
        );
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
            (TOKENS_PER_MESSAGE + TOKENS_PER_MEDIUM, None)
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
    fn a_batch_is_many_short_prompts_each_with_its_choices() {
        let prompts = [vec![1; 300], vec![2; 100]];
        for (api, body) in [
            (Api::Completions, json!({"prompt": prompts, "n": 3})),
            (Api::Generate, json!({"input_ids": prompts, "sampling_params": {"n": 3}})),
        ] {
            let RequestView { prefix, choices, .. } = view(api, body);
            assert_eq!((prefix.tokens(), prefix.longest_prompt()), (400, 300));
            assert_eq!((prefix.prompts(), choices, prefix.attention_share()), (2, Some(3), 0.625));
        }
        assert_eq!(view(Api::Pooling, json!({"input": ["a", "b", "c"]})).prefix.prompts(), 3);
        let chats = json!({"messages": [[{"content": "a"}, {"content": "b"}], [{"content": "c"}]]});
        assert_eq!(view(Api::Chat, chats).prefix.prompts(), 2);
    }

    #[test]
    fn an_engines_own_route_has_the_key_of_a_completion() {
        let ids = Vec::from_iter(0..500);
        let completion = view(Api::Completions, json!({"prompt": ids})).prefix;
        for field in ["input_ids", "token_ids"] {
            assert_eq!(view(Api::Generate, json!({field: ids})).prefix, completion);
        }
        let adapted = view(Api::Generate, json!({"input_ids": ids, "lora_path": "a"})).prefix;
        assert_ne!(adapted, completion);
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
