//! Claude Code session files: a chain of requests, with sub-agents' chains branching off it.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::error::ReadError;
use super::overlap::InFlight;
use super::reading::Reading;
use super::row::{Parent, RawRow, duration, named};
use super::time::Time;
use super::value::Value;
use crate::trace::ids::make_room_for_new_ids;
use crate::trace::{Format, Label, MAX_TOKENS, Tags};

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

    fn is_subagent(&self) -> bool {
        self.kind.as_ref().is_some_and(|kind| kind.trim().eq_ignore_ascii_case("subagent"))
    }
}

/// Older files count a sub-agent's times from its marker, so they start near 0. Newer ones count
/// them from the session's start, so none is before its marker's.
fn is_on_session_clock(entries: &[Entry<'_>]) -> bool {
    let starts_after_marker = |marker: &Entry<'_>| {
        let first = marker.requests.iter().flatten().filter_map(Entry::seconds).reduce(f64::min)?;
        marker.seconds().filter(|&marked| marked > 0.0).map(|marked| first >= marked)
    };
    let markers = entries.iter().filter(|entry| entry.is_subagent());
    markers.filter_map(starts_after_marker).reduce(|all, one| all && one).unwrap_or(false)
}

/// Where a chain of requests has got to.
#[derive(Debug, Default)]
struct Chain {
    /// An index into the session's rows.
    last: Option<usize>,
    in_flight: InFlight,
    /// A sub-agent's request that follows none of its own follows this one.
    caller: Option<usize>,
    /// Seconds from the session's start: to the chain's own zero, and to its last request.
    origin: f64,
    now: f64,
}

struct Rows {
    first_id: usize,
    on_session_clock: bool,
    rows: Vec<RawRow>,
}

pub(super) fn add(session: Session<'_>, line: u64, reading: &mut Reading) -> Result<(), ReadError> {
    let block_size = session
        .block_size
        .count(MAX_TOKENS)
        .map_err(|cause| reading.error(line, format!("`block_size` {cause}")))?;
    let on_session_clock = is_on_session_clock(&session.requests);
    reading.has_session_clocks |= on_session_clock;
    let mut collected = Rows { first_id: reading.rows.len(), on_session_clock, rows: Vec::new() };
    collected
        .add_chain(session.requests, Chain::default())
        .map_err(|cause| reading.error(line, cause))?;
    let mut rows = collected.rows;
    let location = reading.at(line);
    if rows.is_empty() {
        reading.empty.add(location);
        return Ok(());
    }

    if session.hash_id_scope.as_deref() != Some("global") {
        let used = make_room_for_new_ids(rows.iter_mut().filter_map(|row| row.ids.as_mut()));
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
            RawRow { location, session: Some(name.clone()), block_size, ..row },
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
        if entry.is_subagent() {
            let now = at.unwrap_or(chain.now);
            let origin = if self.on_session_clock { 0.0 } else { now };
            let inner =
                Chain { last: chain.last, caller: chain.last, origin, now, ..Chain::default() };
            return self.add_chain(entry.requests.unwrap_or_default(), inner);
        }
        chain.now = at.ok_or("`t` is missing")?;
        let index = self.rows.len();
        let first_id = self.first_id;
        let chat_id = |index: usize| Label::Number((first_id + index) as u64);
        self.rows.push(RawRow {
            tags: entry.model.and_then(|model| Value::of_any(model).name()).map(Tags::of_model),
            chat_id: Some(chat_id(index)),
            time: Some(Time::Seconds(chain.now)),
            // The files' own `think_time` is too large after a request with no `api_time`.
            elapsed: Some(named("api_time", duration(&entry.api_time, 1.0))?.unwrap_or(0.0)),
            input_tokens: named("in", entry.input.count(MAX_TOKENS))?.ok_or("`in` is missing")?,
            output_tokens: named("out", entry.output.count(MAX_TOKENS))?
                .ok_or("`out` is missing")?,
            ids: named("hash_ids", entry.hash_ids.into_ids())?,
            ..RawRow::default()
        });
        chain.last = Some(index);
        let parent = chain.in_flight.send(&self.rows, index).or(chain.caller);
        self.rows[index].parent = parent.map(chat_id).map_or(Parent::None, Parent::Request);
        Ok(())
    }
}
