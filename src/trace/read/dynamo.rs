//! Dynamo's request traces: events, of which each `request_end` is a request.

use serde::Deserialize;

use super::error::Location;
use super::row::{RawRow, duration, named};
use super::time::Time;
use super::value::Value;
use crate::trace::{MAX_TOKENS, Tags};

const REQUEST_END: &str = "request_end";

/// An event, or the envelope that a log puts around one.
#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
pub(super) struct Event<'a> {
    event: Option<Box<Event<'a>>>,
    event_type: Option<String>,
    agent_context: Option<Agent<'a>>,
    request: Option<Request<'a>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Agent<'a> {
    session_id: Value<'a>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Request<'a> {
    model: Value<'a>,
    request_received_ms: Value<'a>,
    total_time_ms: Value<'a>,
    input_tokens: Value<'a>,
    output_tokens: Value<'a>,
    replay: Option<Replay<'a>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Replay<'a> {
    trace_block_size: Value<'a>,
    input_length: Value<'a>,
    input_sequence_hashes: Value<'a>,
}

impl Event<'_> {
    pub fn unwrapped(self) -> Self {
        match self.event {
            Some(inner) => *inner,
            None => self,
        }
    }

    pub fn is_request(&self) -> bool {
        self.event_type.as_deref() == Some(REQUEST_END)
    }

    /// `None` for a request that was refused before its prompt was counted.
    pub fn into_row(self, location: Location) -> Result<Option<RawRow>, String> {
        let request = self.request.ok_or("`request` is missing")?;
        let replay = request.replay.unwrap_or_default();
        // The hashes are of the prompt as the router saw it, so its length goes before the engine's.
        let hashed = named("input_length", replay.input_length.count(MAX_TOKENS))?;
        let counted = named("input_tokens", request.input_tokens.count(MAX_TOKENS))?;
        let Some(input_tokens) = hashed.or(counted) else { return Ok(None) };
        let received = named("request_received_ms", request.request_received_ms.number())?;
        let block_size = named("trace_block_size", replay.trace_block_size.count(MAX_TOKENS))?;
        let output_tokens = named("output_tokens", request.output_tokens.count(MAX_TOKENS))?;
        Ok(Some(RawRow {
            location,
            session: named(
                "session_id",
                self.agent_context.unwrap_or_default().session_id.label(),
            )?,
            tags: request.model.name().map(Tags::of_model),
            time: Some(Time::Number(received.ok_or("`request_received_ms` is missing")?)),
            elapsed: named("total_time_ms", duration(&request.total_time_ms, 1000.0))?,
            input_tokens,
            output_tokens: output_tokens.unwrap_or(0),
            ids: named("input_sequence_hashes", replay.input_sequence_hashes.into_ids())?,
            block_size: block_size.filter(|&size| size > 0),
            ..RawRow::default()
        }))
    }
}
