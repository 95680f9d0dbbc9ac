//! Claude Code session files: a chain of requests, with sub-agents' chains branching off it.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::row::{Parent, RawRow, duration};
use super::times::Time;
use super::value::Value;
use super::{ReadError, Reading};
use crate::trace::ids::first_unused;
use crate::trace::{Format, Label, MAX_TOKENS, Tags};

/// Seconds that a sub-agent might take to send its first request.
const LONGEST_START: f64 = 10.0;

#[derive(Debug, Deserialize)]
pub(super) struct Session<'a> {
    #[serde(default, borrow)]
    id: Value<'a>,
    #[serde(default, borrow)]
    block_size: Value<'a>,
    hash_id_scope: Option<String>,
    #[serde(borrow)]
    requests: Vec<Entry<'a>>,
}

/// A request, or a marker that holds a sub-agent's requests.
#[derive(Debug, Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Entry<'a> {
    t: Value<'a>,
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(rename = "in")]
    input: Value<'a>,
    #[serde(rename = "out")]
    output: Value<'a>,
    hash_ids: Value<'a>,
    api_time: Value<'a>,
    model: Option<&'a RawValue>,
    requests: Option<Vec<Entry<'a>>>,
}

impl Entry<'_> {
    fn seconds(&self) -> Option<f64> {
        self.t.number().ok().flatten()
    }
}

/// Where a chain of requests has got to.
#[derive(Debug, Clone, Default)]
struct Chain {
    last: Option<Label>,
    /// Seconds from the session's start: to the chain's own zero, and to its last request.
    origin: f64,
    now: f64,
}

struct Rows {
    first_id: usize,
    /// Some sub-agent counted its times from the session's start.
    on_session_clock: bool,
    rows: Vec<RawRow>,
}

pub(super) fn add(session: Session<'_>, line: u64, reading: &mut Reading) -> Result<(), ReadError> {
    let block_size = session
        .block_size
        .count(MAX_TOKENS)
        .map_err(|cause| reading.error(line, format!("`block_size` {cause}")))?;
    let mut collected =
        Rows { first_id: reading.rows.len(), on_session_clock: false, rows: Vec::new() };
    collected
        .add_chain(session.requests, Chain::default())
        .map_err(|cause| reading.error(line, cause))?;
    let mut rows = collected.rows;
    let place = reading.at(line);
    if rows.is_empty() {
        reading.empty.add(place);
        return Ok(());
    }
    if collected.on_session_clock {
        reading.session_clocks.add(place);
    }

    if session.hash_id_scope.as_deref() != Some("global") {
        let used = first_unused(rows.iter_mut().filter_map(|row| row.ids.as_mut()));
        rows.iter_mut()
            .filter_map(|row| row.ids.as_mut())
            .for_each(|ids| ids.shift(reading.next_block_id));
        reading.next_block_id += used;
    }
    // Two copies of one file are still two sessions.
    let mut name =
        session.id.label().ok().flatten().map_or("session".to_owned(), |id| id.to_string());
    while !reading.session_names.insert(name.clone()) {
        name = format!("{name}-{}", reading.session_names.len());
    }
    let name = Label::Text(name.into());
    for row in rows {
        let block_size = block_size.filter(|&size| size > 0);
        reading.push(
            Format::ClaudeCode,
            RawRow { place, session: Some(name.clone()), block_size, ..row },
        )?;
    }
    Ok(())
}

impl Rows {
    fn add_chain(&mut self, entries: Vec<Entry<'_>>, mut chain: Chain) -> Result<(), String> {
        // A marker with no time stays behind the entry before it.
        let mut time = 0.0;
        let mut timed = Vec::with_capacity(entries.len());
        for (index, entry) in entries.into_iter().enumerate() {
            time = entry.seconds().unwrap_or(time);
            timed.push((time, index, entry));
        }
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (_, index, entry) in timed {
            self.add_entry(entry, &mut chain)
                .map_err(|cause| format!("entry {} of `requests`: {cause}", index + 1))?;
        }
        Ok(())
    }

    fn add_entry(&mut self, entry: Entry<'_>, chain: &mut Chain) -> Result<(), String> {
        let at = named("t", duration(&entry.t, 1.0))?.map(|seconds| chain.origin + seconds);
        if entry.kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case("subagent")) {
            let (start, entries) = (at.unwrap_or(chain.now), entry.requests.unwrap_or_default());
            // Counted from its marker, a sub-agent would hardly wait exactly as long as the session had run.
            let first = entries.iter().filter_map(Entry::seconds).reduce(f64::min);
            let on_session_clock = start > LONGEST_START && first == Some(start);
            self.on_session_clock |= on_session_clock;
            let origin = if on_session_clock { 0.0 } else { start };
            return self.add_chain(entries, Chain { origin, now: start, ..chain.clone() });
        }
        chain.now = at.ok_or("`t` is missing")?;
        let chat_id = Label::Number((self.first_id + self.rows.len()) as u64);
        let model = entry.model.and_then(|model| Value::of_any(model).name());
        self.rows.push(RawRow {
            tags: model.map(|model| Tags { model: Some(model), ..Tags::default() }.into()),
            chat_id: Some(chat_id.clone()),
            parent: chain.last.replace(chat_id).map_or(Parent::None, Parent::Request),
            time: Some(Time::Seconds(chain.now)),
            // The files' own `think_time` is too large after a request with no `api_time`.
            elapsed: Some(named("api_time", duration(&entry.api_time, 1.0))?.unwrap_or(0.0)),
            input_tokens: named("in", entry.input.count(MAX_TOKENS))?.ok_or("`in` is missing")?,
            output_tokens: named("out", entry.output.count(MAX_TOKENS))?
                .ok_or("`out` is missing")?,
            ids: named("hash_ids", entry.hash_ids.into_ids())?,
            ..RawRow::default()
        });
        Ok(())
    }
}

fn named<T>(name: &str, result: Result<T, String>) -> Result<T, String> {
    result.map_err(|cause| format!("`{name}` {cause}"))
}
