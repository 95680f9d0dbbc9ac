//! TraceLab's rounds of Claude Code and Codex: lengths and event times, with no block ids.

use jiff::Timestamp;
use serde::Deserialize;

use super::dates::{Date, Order};
use super::error::Location;
use super::row::{RawRow, named};
use super::time::Time;
use super::value::Value;
use crate::trace::{MAX_TOKENS, Tags};

/// The events that the client sends. The others come from the model.
const INPUT_EVENTS: [&str; 2] = ["user_message", "tool_result"];
/// Codex may log this only after the round's tools have run.
const USAGE_EVENT: &str = "usage_report";

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
pub(super) struct Round<'a> {
    session_id: Value<'a>,
    round_index: Value<'a>,
    model: Value<'a>,
    input_tokens_total: Value<'a>,
    prefix_tokens: Value<'a>,
    output_tokens: Value<'a>,
    timing_events: Option<Vec<Event<'a>>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Event<'a> {
    event_type: Option<String>,
    timestamp: Value<'a>,
}

impl Round<'_> {
    /// `None` for a round whose usage wasn't logged.
    pub fn into_row(self, location: Location) -> Result<Option<RawRow>, String> {
        let input_tokens = named("input_tokens_total", self.input_tokens_total.count(MAX_TOKENS))?;
        let Some(input_tokens) = input_tokens else { return Ok(None) };
        let session = named("session_id", self.session_id.label())?;
        let span = self.span()?;
        Ok(Some(RawRow {
            location,
            session: Some(session.ok_or("`session_id` is missing")?),
            turn: named("round_index", self.round_index.count(u32::MAX - 1))?
                .map(|index| index + 1),
            tags: self.model.name().map(Tags::of_model),
            time: span.map(|(sent, _)| Time::Date(Date::Plain(sent))),
            elapsed: span.map(|(sent, ended)| ended.duration_since(sent).as_secs_f64()),
            think: span.is_none().then_some(0.0),
            input_tokens,
            output_tokens: named("output_tokens", self.output_tokens.count(MAX_TOKENS))?
                .unwrap_or(0),
            cached_tokens: named("prefix_tokens", self.prefix_tokens.count(MAX_TOKENS))?
                .unwrap_or(0),
            ..RawRow::default()
        }))
    }

    /// A round is sent at the last input before its first output, and ends at its last output.
    fn span(&self) -> Result<Option<(Timestamp, Timestamp)>, String> {
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        for event in self.timing_events.iter().flatten() {
            let time = match named("timestamp", Time::of(&event.timestamp))? {
                Some(Time::Date(date)) => date.timestamp(Order::DayFirst),
                Some(_) => return Err("an event's `timestamp` must be a date".to_owned()),
                None => None,
            };
            match event.event_type.as_deref().unwrap_or_default() {
                USAGE_EVENT => {}
                kind if INPUT_EVENTS.contains(&kind) => inputs.extend(time),
                _ => outputs.extend(time),
            }
        }
        let first_output = outputs.iter().copied().min();
        inputs.retain(|&input| first_output.is_none_or(|output| input <= output));
        let sent = inputs.into_iter().max().or(first_output);
        Ok(sent.map(|sent| (sent, outputs.into_iter().max().unwrap_or(sent))))
    }
}
