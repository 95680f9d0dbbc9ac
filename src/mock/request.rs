//! A request to generate, checked as vLLM checks it.

use http::StatusCode;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::tokens::{self, VOCABULARY};
use crate::wire::{Api, ApiError};

const DEFAULT_OUTPUT_TOKENS: i64 = 16;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Body<'a> {
    pub model: Option<String>,
    #[serde(borrow)]
    prompt: Option<&'a RawValue>,
    #[serde(alias = "input")]
    messages: Value,
    #[serde(alias = "instructions")]
    system: Value,
    tools: Value,
    #[serde(alias = "max_output_tokens")]
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    min_tokens: Option<i64>,
    pub stream: Option<bool>,
    stream_options: Value,
    pub cache_salt: Option<String>,
}

pub(super) fn bad_request(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "BadRequestError", message)
}

fn bad_value(param: &'static str, value: impl std::fmt::Display, message: &str) -> ApiError {
    bad_request(format!("{message} (parameter={param}, value={value})")).about(param)
}

impl<'a> Body<'a> {
    pub fn parse(bytes: &'a [u8], model: &str) -> Result<Self, ApiError> {
        let body: Self = serde_json::from_slice(bytes)
            .map_err(|error| bad_request(format!("1 validation error: {error}")))?;
        match &body.model {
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

    pub fn wants_usage(&self) -> bool {
        self.stream_options["include_usage"] == true
    }

    pub fn prompt_tokens(&self, api: Api) -> Result<Vec<u32>, ApiError> {
        let mut tokens = Vec::new();
        match self.prompt.map(RawValue::get) {
            Some(prompt) if matches!(api, Api::Completions | Api::Other) => {
                match serde_json::from_str(prompt) {
                    Ok(ids) => tokens = ids,
                    Err(_) => match serde_json::from_str::<String>(prompt) {
                        Ok(text) => tokens::push_text(&mut tokens, &text),
                        Err(_) => {
                            return Err(bad_request(
                                "The prompt must be one text, or one list of token ids from 0 up",
                            ));
                        }
                    },
                }
            }
            _ if api != Api::Completions && !self.messages.is_null() => {
                tokens = tokens::render(&self.tools, &self.system, &self.messages)
            }
            _ => {}
        }
        if tokens.is_empty() {
            Err(bad_request("You must pass at least one prompt"))
        } else {
            Ok(tokens)
        }
    }

    /// The tokens to generate, which are cut to fit unless `min_tokens` forbids that.
    pub fn output_tokens(&self, prompt_tokens: usize, limit: u32) -> Result<u32, ApiError> {
        let wanted =
            self.max_completion_tokens.or(self.max_tokens).unwrap_or(DEFAULT_OUTPUT_TOKENS);
        if wanted < 1 {
            return Err(bad_value(
                "max_tokens",
                wanted,
                &format!("max_tokens must be at least 1, got {wanted}."),
            ));
        }
        if prompt_tokens >= limit as usize {
            let message = format!(
                "This model's maximum context length is {limit} tokens. However, your prompt contains {prompt_tokens} input tokens, which leaves no room for output."
            );
            return Err(bad_value("input_tokens", prompt_tokens, &message));
        }
        let tokens = wanted.min(i64::from(limit) - prompt_tokens as i64);
        match self.min_tokens {
            Some(least) if least > tokens => Err(bad_request(format!(
                "min_tokens must be less than or equal to max_tokens={tokens}, got {least}."
            ))),
            _ => Ok(tokens as u32),
        }
    }
}

/// vLLM finds this only after a stream's 200 has gone out.
pub(super) fn check_vocabulary(tokens: &[u32]) -> Result<(), ApiError> {
    match tokens.iter().find(|&&token| token >= VOCABULARY) {
        Some(token) => Err(bad_request(format!("Token id {token} is out of vocabulary"))),
        None => Ok(()),
    }
}
