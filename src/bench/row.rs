//! One request of a load test.

use std::time::Duration;

use serde::Serialize;

use super::settings::Bench;
use crate::load::Measurement;
use crate::run::{self, RequestError, seconds};

/// Latencies count from when it was due.
#[derive(Debug, Clone, Serialize)]
pub(super) struct Row {
    pub index: usize,
    pub due_s: f64,
    pub sent_s: f64,
    pub end_s: f64,
    pub lag_ms: f64,
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
    pub ttft_ms: Option<f64>,
    pub tpot_ms: Option<f64>,
    pub e2e_ms: f64,
    /// The gaps between its events with tokens, for one choice after another.
    pub itl_ms: Vec<f64>,
    #[serde(skip)]
    pub token_times_s: Vec<f64>,
    pub text: String,
    /// Whether it met the SLO, gave the known answer and kept to its schema, where each applies.
    pub pass: Option<bool>,
    pub correct: Option<bool>,
    pub schema: Option<String>,
    pub valid: Option<bool>,
    pub error: Option<RequestError>,
}

fn millis(from: Duration, to: Duration) -> f64 {
    run::millis(to.saturating_sub(from))
}

impl Row {
    pub fn new(bench: &Bench, index: usize, due: Duration, measured: Measurement) -> Self {
        let error = measured.error.clone().or_else(|| bench.prompts.wrong_shape(&measured));
        let Measurement { sent, first_token, end, usage, text, decoding, .. } = measured;
        let choices = std::iter::once(&measured.token_times).chain(&measured.other_choices_times);
        let gaps =
            choices.clone().flat_map(|times| times.windows(2)).map(|pair| millis(pair[0], pair[1]));
        let text = text.unwrap_or_default();
        let reply = error.is_none().then_some(text.as_str());
        let ttft_ms = first_token.map(|first| millis(due, first));
        let schema = bench.prompts.carried_schema(index);
        Self {
            index,
            due_s: seconds(due),
            sent_s: seconds(sent),
            end_s: seconds(end),
            lag_ms: millis(due, sent),
            prompt_tokens: usage.prompt_tokens,
            cached_tokens: usage.cached_tokens,
            output_tokens: usage.output_tokens,
            ttft_ms,
            tpot_ms: decoding.tpot_ms(),
            e2e_ms: millis(due, end),
            itl_ms: gaps.collect(),
            token_times_s: choices.flatten().copied().map(seconds).collect(),
            pass: bench.slo.map(|slo| error.is_none() && slo.is_met(ttft_ms, decoding)),
            correct: bench.prompts.is_correct(index, reply),
            schema: schema.map(|schema| schema.name.clone()),
            valid: schema.map(|schema| reply.is_some_and(|reply| schema.accepts(reply))),
            error,
            text,
        }
    }

    pub fn sent_to_end_ms(&self) -> f64 {
        self.e2e_ms - self.lag_ms
    }
}
