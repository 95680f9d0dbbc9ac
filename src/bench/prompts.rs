//! What each request of a load test says, and whether its reply is right.

use serde_json::{Map, Value, json};

use super::dataset::{Dataset, Item, Question};
use super::grade::final_number;
use super::schemas::{Schema, Schemas};
use crate::load::{Measurement, Probe};
use crate::prefix::hash_pair;
use crate::run::RequestError;
use crate::trace::{TokenRange, word_of};
use crate::wire::Api;

#[derive(Debug)]
pub(crate) enum Content {
    /// Exactly this long, with the output's length forced too.
    Shape {
        input_tokens: u32,
        tokens: TokenRange,
    },
    Dataset(Dataset),
    /// Each prompt only asks for its schema.
    SchemaRequests,
}

#[derive(Debug)]
pub(crate) struct Prompts {
    pub content: Content,
    pub schemas: Option<Schemas>,
    pub api: Api,
    pub output_tokens: u32,
    pub model: Option<String>,
    /// Tokens that the chat template adds, which a fixed shape leaves room for.
    pub template_tokens: u32,
    /// Whether the server can be expected to take vLLM's `cache_salt`.
    pub salts_cache: bool,
    /// Laid over each body. A null takes a field out.
    pub extra: Map<String, Value>,
}

/// Which request to make.
#[derive(Debug, Clone, Copy)]
pub(super) struct RequestSpec {
    /// Its place in its trial, which picks its row and its schema.
    pub index: usize,
    /// Its place among all requests made with this seed.
    pub serial: u64,
    pub seed: u64,
    pub cache_salt: u64,
    pub is_warm_up: bool,
}

impl Prompts {
    fn item(&self, index: usize) -> Option<&Item> {
        let Content::Dataset(dataset) = &self.content else { return None };
        dataset.items.get(index % dataset.items.len())
    }

    pub(super) fn carried_schema(&self, index: usize) -> Option<&Schema> {
        let (schema, carried) = self.schemas.as_ref()?.of_request(index);
        carried.then_some(schema)
    }

    /// The body's field for the prompt, and its value.
    fn prompt(&self, turn: RequestSpec) -> (&'static str, Value) {
        let mut question = match &self.content {
            Content::Shape { input_tokens, tokens } => {
                // Consecutive first tokens, so that no two prompts share even one.
                let first = tokens.nth((turn.seed >> 1) + turn.serial);
                let ids = [first].into_iter().chain(tokens.draw(hash_pair(turn.seed, turn.serial)));
                if self.api == Api::Completions {
                    return ("prompt", ids.take(*input_tokens as usize).collect());
                }
                let words =
                    ids.take(input_tokens.saturating_sub(self.template_tokens).max(1) as usize);
                Question::Text(words.flat_map(|id| [" ", word_of(id)]).collect())
            }
            Content::Dataset(dataset) => {
                dataset.items[turn.index % dataset.items.len()].question.clone()
            }
            Content::SchemaRequests => {
                let schema =
                    self.schemas.as_ref().map(|schemas| &schemas.of_request(turn.index).0.document);
                let number = turn.serial + 1;
                let schema = schema.unwrap_or(&Value::Null);
                Question::Text(format!(
                    "{number}. Write one short JSON value that is valid against this schema: {schema}"
                ))
            }
        };
        if turn.is_warm_up && !matches!(self.content, Content::Shape { .. }) {
            question =
                question.after(&format!("({:x})", hash_pair(turn.cache_salt, turn.serial) >> 40));
        }
        match (question, self.api) {
            (Question::Messages(messages), _) => ("messages", messages.into()),
            (Question::Text(text), Api::Chat) => {
                ("messages", json!([{"role": "user", "content": text}]))
            }
            (Question::Text(text), _) => ("prompt", text.into()),
        }
    }

    /// The request, and its prompt as JSON.
    pub(super) fn probe(&self, turn: RequestSpec) -> (Probe, String) {
        let (field, prompt) = self.prompt(turn);
        let prompt_text = prompt.to_string();
        let forced = matches!(self.content, Content::Shape { .. }).then_some(self.output_tokens);
        let format = self.carried_schema(turn.index).map(|schema| {
            json!({"type": "json_schema", "json_schema": {"name": "reply", "schema": schema.document}})
        });
        let fields = [
            ("model", json!(self.model)),
            ("max_tokens", json!(self.output_tokens)),
            ("min_tokens", json!(forced)),
            ("ignore_eos", json!(forced.map(|_| true))),
            ("temperature", json!(0)),
            ("stream", json!(true)),
            ("stream_options", json!({"include_usage": true})),
            ("cache_salt", json!(self.salts_cache.then(|| format!("{:016x}", turn.cache_salt)))),
            (field, prompt),
        ];
        let mut body: Map<_, _> =
            fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        if let Some(item) = self.item(turn.index) {
            body.extend(item.request_fields.clone());
        }
        body.extend(format.map(|format| ("response_format".to_owned(), format)));
        body.extend(self.extra.clone());
        body.retain(|_, value| !value.is_null());
        let body = Value::Object(body).to_string().into();
        (
            Probe {
                api: self.api,
                body,
                headers: Default::default(),
                forced_tokens: forced,
                detailed: true,
            },
            prompt_text,
        )
    }

    /// A fixed shape counts only if the server says that it computed that shape.
    pub(super) fn wrong_shape(&self, measured: &Measurement) -> Option<RequestError> {
        let Content::Shape { input_tokens, .. } = self.content else { return None };
        let error =
            |cause: &str, message: String| Some(RequestError { cause: cause.to_owned(), message });
        match (measured.usage.prompt_tokens, measured.usage.output_tokens) {
            (Some(counted), Some(_)) if counted == input_tokens || self.api == Api::Chat => None,
            (Some(counted), Some(_)) => error(
                "wrong_shape",
                format!("the server counted {counted} of {input_tokens} prompt tokens"),
            ),
            _ => error("no_usage", "the reply had no usage, so its shape is unknown".to_owned()),
        }
    }

    /// `None` if the request has no known answer. A failed request has no reply, and is wrong.
    pub(super) fn is_correct(&self, index: usize, reply: Option<&str>) -> Option<bool> {
        let answer = self.item(index)?.answer?;
        Some(reply.and_then(final_number) == Some(answer))
    }

    pub(super) fn describe(&self) -> String {
        let content = match &self.content {
            Content::Shape { input_tokens, .. } => {
                format!("{input_tokens} tokens in and {} out", self.output_tokens)
            }
            Content::Dataset(dataset) => dataset.name.clone(),
            Content::SchemaRequests => "structured output".to_owned(),
        };
        format!("{content}, by {}", self.api_name())
    }

    pub fn api_name(&self) -> &'static str {
        if self.api == Api::Chat { "chat" } else { "completions" }
    }
}
