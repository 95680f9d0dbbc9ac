//! What every API's reply is made from.

use std::ops::RangeInclusive;

use serde_json::Value;

use crate::mock::request::Output;
use crate::mock::tokens::{GENERATED, GENERATED_ID, SPOILED, SPOILED_ID};
use crate::mock::worker::Generated;
use crate::wire::Api;

pub(in crate::mock) struct Heading {
    pub api: Api,
    pub is_sglang: bool,
    pub id: String,
    pub model: String,
    pub created: u64,
    /// For each prompt.
    pub choices: usize,
    pub wants_usage: bool,
    /// Under speculative decoding, a step's tokens share an event.
    pub most_tokens_per_event: u32,
}

/// One choice for one prompt.
pub(in crate::mock) struct Sequence {
    pub index: usize,
    pub prompt_tokens: u32,
    pub output: Output,
    pub generated: Generated,
    /// The events with tokens that it has sent.
    pub token_events: u32,
}

impl Sequence {
    pub(super) fn text(&self) -> String {
        self.text_of(self.generated.tokens as usize)
    }

    pub(super) fn text_of(&self, tokens: usize) -> String {
        if self.generated.is_spoiled { SPOILED } else { GENERATED }.repeat(tokens)
    }

    pub(super) fn ids_of(&self, tokens: usize) -> Vec<u32> {
        vec![if self.generated.is_spoiled { SPOILED_ID } else { GENERATED_ID }; tokens]
    }

    pub(super) fn finish_reason(&self) -> &'static str {
        match self.output.stops {
            _ if self.generated.is_aborted => "abort",
            true => "stop",
            false => "length",
        }
    }
}

/// How one API shows a reply.
pub(super) trait Shape {
    /// The reply when it isn't streamed.
    fn whole(&self, all: &[Sequence]) -> Value;

    /// The events that go out before the engine has seen the request.
    fn announcement(&self) -> Vec<Value> {
        Vec::new()
    }

    /// Those that go out with the engine's first answer.
    fn opening(&self, _all: &[Sequence]) -> Vec<Value> {
        Vec::new()
    }

    /// For some of a sequence's tokens, counted from 1.
    fn tokens(&self, sequence: &Sequence, numbers: RangeInclusive<u32>) -> Value;

    /// For a sequence that is aborted, if that has an event of its own.
    fn abort(&self, _sequence: &Sequence) -> Option<Value> {
        None
    }

    fn closing(&self, all: &[Sequence]) -> Vec<Value>;
}
