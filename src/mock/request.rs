//! A request to generate, checked as the engine checks it.

use std::collections::BTreeMap;

use http::{HeaderMap, StatusCode};
use serde::de::value::MapDeserializer;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::settings::MockSettings;
use super::tokens::{self, VOCABULARY};
use crate::wire::{Api, ApiError};

const DEFAULT_OUTPUT_TOKENS: i64 = 16;
/// Of prompts times choices, each of which is a request to the engine.
const MAX_SEQUENCES: usize = 16_384;
const JSON_TYPES: [&str; 7] = ["object", "array", "string", "number", "integer", "boolean", "null"];

/// At the top of a body or, on an engine's own route, under `sampling_params`.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Sampling {
    #[serde(alias = "max_new_tokens")]
    max_tokens: Option<i64>,
    #[serde(alias = "min_new_tokens")]
    min_tokens: Option<i64>,
    ignore_eos: Option<bool>,
    n: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Body<'a> {
    pub model: Option<String>,
    #[serde(borrow, alias = "input_ids", alias = "token_ids")]
    prompt: Option<&'a RawValue>,
    /// SGLang's prompt, or the Responses API's format.
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    #[serde(alias = "input")]
    messages: Value,
    #[serde(alias = "instructions")]
    system: Value,
    tools: Value,
    response_format: Value,
    #[serde(alias = "max_output_tokens")]
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    min_tokens: Option<i64>,
    ignore_eos: Option<bool>,
    n: Option<i64>,
    #[serde(deserialize_with = "of_last_members")]
    sampling_params: Option<Sampling>,
    pub stream: Option<bool>,
    stream_options: Value,
    pub cache_salt: Option<String>,
    pub session_id: Option<String>,
    pub priority: Option<f64>,
    routed_dp_rank: Option<i64>,
}

/// How one prompt's replies will end.
#[derive(Debug, Clone, Copy)]
pub(super) struct Output {
    pub tokens: u32,
    /// By itself, and not at a limit.
    pub stops: bool,
}

pub(super) fn bad_request(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "BadRequestError", message)
}

fn bad_value(param: &'static str, value: impl std::fmt::Display, message: &str) -> ApiError {
    bad_request(format!("{message} (parameter={param}, value={value})")).about(param)
}

/// One text or list of token ids, or a list of either.
fn bare_prompts(json: &str) -> Result<Vec<Vec<u32>>, ApiError> {
    let tokenized = |text: String| {
        let mut ids = Vec::new();
        tokens::push_text(&mut ids, &text);
        ids
    };
    let texts = |texts: Vec<String>| texts.into_iter().map(tokenized).collect();
    (serde_json::from_str(json).map(|ids| vec![ids]))
        .or_else(|_| serde_json::from_str(json).map(|text| vec![tokenized(text)]))
        .or_else(|_| serde_json::from_str(json))
        .or_else(|_| serde_json::from_str(json).map(texts))
        .map_err(|_| bad_request("A prompt must be text, or a list of token ids from 0 up"))
}

/// An object's. As in Python, the last of a duplicate key wins.
type Members<'a> = BTreeMap<String, &'a RawValue>;

fn of_last_members<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Sampling>, D::Error> {
    let read =
        |members: Members<'_>| Sampling::deserialize(MapDeserializer::new(members.into_iter()));
    Option::deserialize(from)?.map(read).transpose().map_err(serde::de::Error::custom)
}

impl<'a> Body<'a> {
    pub fn parse(bytes: &'a [u8], settings: &MockSettings) -> Result<Self, ApiError> {
        let body = serde_json::from_slice(bytes)
            .and_then(|members: Members<'_>| {
                Self::deserialize(MapDeserializer::new(members.into_iter()))
            })
            .map_err(|error| bad_request(format!("1 validation error: {error}")))?;
        let model = &settings.model;
        match &body.model {
            _ if settings.is_sglang() => Ok(body),
            Some(asked) if asked != model => {
                let message =
                    format!("The model `{asked}` does not exist. Valid aliases: {model}.");
                Err(ApiError::new(StatusCode::NOT_FOUND, "NotFoundError", message).about("model"))
            }
            _ if !body.stream_options.is_null() && body.stream != Some(true) => Err(bad_request(
                "Stream options can only be defined when `stream=True`. (parameter=stream_options)",
            )
            .about("stream_options")),
            _ => Ok(body),
        }
    }

    /// SGLang refuses a rank that it lacks, and the mock has one. Only some routes read the header.
    pub fn check_rank(&self, api: Api, headers: &HeaderMap) -> Result<(), ApiError> {
        let in_header = headers
            .get("x-data-parallel-rank")
            .filter(|_| matches!(api, Api::Chat | Api::Completions))
            .and_then(|rank| rank.to_str().ok()?.parse().ok());
        match in_header.or(self.routed_dp_rank) {
            None | Some(0) => Ok(()),
            Some(rank) => Err(bad_request(format!("routed_dp_rank={rank} out of range [0, 1)"))),
        }
    }

    pub fn wants_usage(&self) -> bool {
        self.stream_options["include_usage"] == true
    }

    fn sampling(&self) -> Sampling {
        let Self { max_completion_tokens, max_tokens, min_tokens, ignore_eos, n, .. } = *self;
        let max_tokens = max_completion_tokens.or(max_tokens);
        self.sampling_params.unwrap_or(Sampling { max_tokens, min_tokens, ignore_eos, n })
    }

    /// There is at least one, and none is empty.
    pub fn prompts(&self, api: Api) -> Result<Vec<Vec<u32>>, ApiError> {
        let bare = if api == Api::Generate { self.prompt.or(self.text) } else { self.prompt };
        let prompts = match (api, bare) {
            (Api::Completions | Api::Generate | Api::Other, Some(json)) => {
                bare_prompts(json.get())?
            }
            (Api::Completions | Api::Generate, None) => Vec::new(),
            _ if self.messages.is_null() => Vec::new(),
            _ => vec![tokens::render(&self.tools, &self.system, &self.messages)],
        };
        if prompts.is_empty() || prompts.iter().any(Vec::is_empty) {
            Err(bad_request("You must pass at least one prompt"))
        } else {
            Ok(prompts)
        }
    }

    /// For each prompt.
    pub fn choices(&self, api: Api, prompts: usize) -> Result<usize, ApiError> {
        let n = match api {
            Api::Responses | Api::Messages => 1,
            _ => self.sampling().n.unwrap_or(1),
        };
        let is_allowed = |n: &usize| (1..=MAX_SEQUENCES).contains(&n.saturating_mul(prompts));
        usize::try_from(n).ok().filter(is_allowed).ok_or_else(|| {
            bad_value("n", n, &format!("n times the prompts must be from 1 to {MAX_SEQUENCES}."))
        })
    }

    /// vLLM cuts the output to fit, unless `min_tokens` forbids that. SGLang refuses.
    pub fn output(
        &self,
        api: Api,
        prompt_tokens: usize,
        settings: &MockSettings,
    ) -> Result<Output, ApiError> {
        let sampling = self.sampling();
        let limit = settings.profile.longest_request();
        let room = i64::from(limit) - prompt_tokens as i64;
        let own_length =
            if sampling.ignore_eos == Some(true) { None } else { settings.output_tokens };
        let is_unlimited = own_length.is_some() && api != Api::Completions;
        let wanted = sampling.max_tokens.unwrap_or(if is_unlimited {
            room.max(1)
        } else {
            DEFAULT_OUTPUT_TOKENS
        });
        if wanted < 1 {
            let message = format!("max_tokens must be at least 1, got {wanted}.");
            return Err(bad_value("max_tokens", wanted, &message));
        }
        if room < 1 {
            let message = format!(
                "This model's maximum context length is {limit} tokens. However, your prompt contains {prompt_tokens} input tokens, which leaves no room for output."
            );
            return Err(bad_value("input_tokens", prompt_tokens, &message));
        }
        if wanted > room && settings.is_sglang() {
            return Err(bad_request(format!(
                "Requested token count exceeds the model's maximum context length of {limit} tokens."
            )));
        }
        let most = wanted.min(room);
        let least = sampling.min_tokens.unwrap_or(0);
        if least > most {
            return Err(bad_request(format!(
                "min_tokens must be less than or equal to max_tokens={most}, got {least}."
            )));
        }
        let tokens = own_length.map_or(most, |own| i64::from(own).clamp(least, most));
        Ok(Output { tokens: tokens as u32, stops: tokens < most })
    }

    /// What vLLM finds only after a stream's 200 has gone out.
    pub fn check_in_engine(&self, api: Api, prompts: &[Vec<u32>]) -> Result<(), ApiError> {
        if let Some(token) = prompts.iter().flatten().find(|&&token| token >= VOCABULARY) {
            return Err(bad_request(format!("Token id {token} is out of vocabulary")));
        }
        let text = if api == Api::Responses { self.text } else { None };
        let text: Value = text.and_then(|text| text.get().parse().ok()).unwrap_or_default();
        let schemas = [&self.response_format["json_schema"]["schema"], &text["format"]["schema"]];
        match schemas
            .iter()
            .filter_map(|schema| schema["type"].as_str())
            .find(|kind| !JSON_TYPES.contains(kind))
        {
            Some(kind) => Err(bad_request(format!("Grammar error: Invalid type: {kind}"))),
            None => Ok(()),
        }
    }
}
