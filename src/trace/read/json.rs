//! Traces in JSON. A record is a flat row (ours, Bailian's or Mooncake's), or goes to its format's reader.

use std::borrow::Cow;
use std::fmt;
use std::io::BufRead;

use serde::de::{self, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::error::ReadError;
use super::reading::Reading;
use super::records::{Record, Records};
use super::row::{Field, RowBuilder};
use super::value::Value;
use super::{claude, dynamo, tracelab};
use crate::formats::python_json;
use crate::trace::{Format, RECORDED};

const UNKNOWN_FORMAT: &str = "not a trace in a known format: expected objects with `input_length` \
    and `output_length`, one per line or in one array; Claude Code sessions; Dynamo's events; or TraceLab's rounds";

pub(super) fn read(text: impl BufRead, reading: &mut Reading) -> Result<(), ReadError> {
    let mut records = Records::new(text);
    let first_row = reading.rows.len();
    while let Some(record) = records.next().map_err(|(line, cause)| reading.error(line, cause))? {
        let is_whole = !record.cut_short && record.text.ends_with(b"}");
        let after_recorded = reading.rows[first_row..]
            .last()
            .is_some_and(|row| row.kind.as_deref() == Some(RECORDED));
        if is_whole || !(after_recorded || is_marked_recorded(record.text)) {
            add(&record, reading)?;
            continue;
        }
        // A recorder that was killed leaves half a row, which can seem to hold the next run's first.
        let lines = record.text.trim_ascii_end().split(|&byte| byte == b'\n');
        for (line, text) in (record.line..).zip(lines.map(<[u8]>::trim_ascii)) {
            if text.ends_with(b"}") {
                add(&Record { line, text, cut_short: false }, reading)?;
            } else if !text.is_empty() {
                reading.cut_rows.add(reading.at(line));
            }
        }
    }
    Ok(())
}

fn is_marked_recorded(text: &[u8]) -> bool {
    memchr::memmem::find(text, format!(r#""type":"{RECORDED}""#).as_bytes()).is_some()
}

fn add(record: &Record<'_>, reading: &mut Reading) -> Result<(), ReadError> {
    let text = python_json::with_nulls_for(&["NaN"], record.text);
    let mut row = RowBuilder::default();
    let mut nested_format = None;
    let visitor = RowVisitor { row: &mut row, nested_format: &mut nested_format };
    let parsed = serde_json::Deserializer::from_slice(&text).deserialize_map(visitor);
    if row.has(Field::Requests) {
        return claude::add(parse(&text, record, reading)?, record.line, reading);
    }
    parsed.map_err(|error| fault(record, &error, reading))?;
    if let Some(format) = nested_format
        && !row.has_a_length()
    {
        return add_nested(format, &text, record, reading);
    }
    if reading.rows.is_empty() && !row.has_a_length() {
        return Err(reading.error(record.line, UNKNOWN_FORMAT));
    }
    let (format, mut row) =
        row.finish(reading.at(record.line)).map_err(|cause| reading.error(record.line, cause))?;
    // Rows mostly have the same type, which then needs storing only once.
    if let Some(last) = reading.rows.last().filter(|last| last.kind == row.kind) {
        row.kind.clone_from(&last.kind);
    }
    reading.push(format, row)
}

fn add_nested(
    format: Format,
    text: &[u8],
    record: &Record<'_>,
    reading: &mut Reading,
) -> Result<(), ReadError> {
    let location = reading.at(record.line);
    let row = if format == Format::Dynamo {
        let event = parse::<dynamo::Event<'_>>(text, record, reading)?.unwrapped();
        if !event.is_request() {
            return Ok(());
        }
        event.into_row(location)
    } else {
        parse::<tracelab::Round<'_>>(text, record, reading)?.into_row(location)
    };
    match row.map_err(|cause| reading.error(record.line, cause))? {
        Some(row) => reading.push(format, row)?,
        None => reading.without_lengths.add(location),
    }
    Ok(())
}

fn parse<'a, T: serde::Deserialize<'a>>(
    text: &'a [u8],
    record: &Record<'_>,
    reading: &Reading,
) -> Result<T, ReadError> {
    serde_json::from_slice(text).map_err(|error| fault(record, &error, reading))
}

fn fault(record: &Record<'_>, error: &serde_json::Error, reading: &Reading) -> ReadError {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let spread_over_lines =
        record.text[1..].trim_ascii_start().len() + 1 < record.text.len() && record.text[1] != b' ';
    let line =
        record.line + if spread_over_lines { error.line().saturating_sub(1) as u64 } else { 0 };
    match error.classify() {
        serde_json::error::Category::Data => reading.error(line, cause),
        serde_json::error::Category::Eof => {
            reading.error(record.line, "not valid JSON: the record is cut short")
        }
        _ => reading.error(line, format!("not valid JSON: {cause}")),
    }
}

struct RowVisitor<'a> {
    row: &'a mut RowBuilder,
    /// Set by a key that only such a format has.
    nested_format: &'a mut Option<Format>,
}

#[derive(serde::Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Visitor<'de> for RowVisitor<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(Key(name)) = entries.next_key()? {
            match Field::named(&name) {
                // The session's own reader starts again, so there is no point in reading on.
                Some(Field::Requests) => {
                    return self
                        .row
                        .set(Field::Requests, &name, Default::default())
                        .map_err(de::Error::custom);
                }
                Some(field) if field.is_tag() => {
                    let value = Value::of_any(entries.next_value()?);
                    self.row.set(field, &name, value).map_err(de::Error::custom)?;
                }
                Some(field) => {
                    let value =
                        entries.next_value().map_err(|error: A::Error| named(&name, error))?;
                    self.row.set(field, &name, value).map_err(de::Error::custom)?;
                }
                None if name == "wait_for" && !self.row.has(Field::Parent) => {
                    let requests: Option<Vec<Value<'_>>> =
                        entries.next_value().map_err(|error: A::Error| named(&name, error))?;
                    self.row.wait_for(&requests.unwrap_or_default()).map_err(de::Error::custom)?;
                }
                None => {
                    match &*name {
                        "event" | "event_type" => *self.nested_format = Some(Format::Dynamo),
                        "input_tokens_total" => *self.nested_format = Some(Format::TraceLab),
                        _ => {}
                    }
                    entries.next_value::<IgnoredAny>()?;
                }
            }
        }
        Ok(())
    }
}

fn named<E: de::Error>(name: &str, error: E) -> E {
    let message = error.to_string();
    if message.starts_with("invalid type: map") {
        E::custom(format!(
            "`{name}` is an object: if this is a data frame, save it with orient=\"records\""
        ))
    } else if ["invalid type", "a block id", "a list"]
        .iter()
        .any(|start| message.starts_with(start))
    {
        E::custom(format!("`{name}`: {message}"))
    } else {
        error
    }
}
