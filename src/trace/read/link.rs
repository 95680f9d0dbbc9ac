//! Joins rows into sessions by their parents and session ids, and puts them in order.

use foldhash::HashMap;

use super::error::{Files, ReadError, Tally};
use super::overlap::InFlight;
use super::row::{Parent, RawRow};
use crate::trace::{Clock, Format, Label, Request, Trace};

pub(super) fn into_trace(
    rows: Vec<RawRow>,
    format: Format,
    block_tokens: u32,
    files: &Files,
    mut notes: Vec<String>,
) -> Result<Trace, ReadError> {
    let parents = find_parents(&rows, format, files, &mut notes)?;
    let order = parents_first(&parents).map_err(|index| {
        let is_listed = matches!(rows[index].parent, Parent::AllOf(_));
        let key = if is_listed { "wait_for" } else { "parent_chat_id" };
        files.error(
            rows[index].location,
            format!("`{key}` leads back to this row, which makes a cycle"),
        )
    })?;
    let clock = clock_of(&rows, format);
    let timestamps = settle_times(&rows, &parents, &order, clock, files, &mut notes)?;
    let concurrent_sessions = rows.iter().find_map(|row| row.concurrent_sessions);
    notes.extend(concurrent_sessions.map(|count| {
        format!("{count} sessions run at once, as the trace's `concurrent_sessions` says")
    }));
    let (session_of, sessions) = name_sessions(&rows, &parents, &order);
    let mut depths = vec![1; rows.len()];
    for &index in &order {
        depths[index] = parents[index].map_or(1, |parent| depths[parent] + 1);
    }
    let think = |index: usize| {
        let parent = parents[index]?;
        let derived =
            || Some((timestamps[index] - timestamps[parent] - rows[parent].elapsed?).max(0.0));
        rows[index].think.or_else(derived)
    };
    let thinks: Vec<Option<f64>> = (0..rows.len()).map(think).collect();

    let mut trace = Trace {
        has_sessions: rows.iter().any(|row| {
            row.session.is_some() || (row.parent != Parent::Unstated && !row.sessions_unknown)
        }),
        clock,
        concurrent_sessions: concurrent_sessions.map(|count| count as usize),
        assumed_prefix_blocks: 0,
        cut: None,
        requests: (rows.into_iter().enumerate())
            .map(|(index, row)| Request {
                chat_id: row.chat_id.unwrap_or(Label::Number(index as u64)),
                parent: parents[index],
                session: session_of[index],
                turn: row.turn.unwrap_or(depths[index]),
                timestamp: timestamps[index],
                think: thinks[index],
                input_tokens: row.input_tokens,
                output_tokens: row.output_tokens,
                cached_tokens: row.cached_tokens,
                kind: row.kind,
                tags: row.tags,
                ids: row.ids.unwrap_or_default(),
            })
            .collect(),
        sessions,
        format,
        block_tokens,
        notes,
    };
    trace.reorder(&order);
    trace.put_in_order();
    // Its dates span months, and the sessions of many users.
    if format == Format::TraceLab {
        trace.move_sessions(|_| 0.0);
        trace.clock = clock;
    }
    if trace.concurrent_sessions.is_some() {
        trace.cut_links_between_sessions();
    }
    Ok(trace)
}

fn clock_of(rows: &[RawRow], format: Format) -> Clock {
    // Mooncake's sessions may be paced by their delays alone.
    let has_delays = || {
        rows.iter().all(|row| row.session.is_some()) && rows.iter().any(|row| row.think.is_some())
    };
    match format {
        Format::ClaudeCode | Format::TraceLab => Clock::PerSession,
        _ if rows.iter().any(|row| row.time.is_some()) => Clock::Common,
        Format::Mooncake if has_delays() => Clock::PerSession,
        _ => Clock::Absent,
    }
}

fn find_parents(
    rows: &[RawRow],
    format: Format,
    files: &Files,
    notes: &mut Vec<String>,
) -> Result<Vec<Option<usize>>, ReadError> {
    let mut by_id = HashMap::default();
    for (index, row) in rows.iter().enumerate() {
        if let Some(id) = &row.chat_id
            && let Some(first) = by_id.insert(id, index)
        {
            let first = rows[first].location;
            let hint = if first.file == row.location.file {
                ""
            } else {
                " (a folder is read as one trace, as are several files)"
            };
            let cause =
                format!("duplicate `chat_id` {id}, first seen at {}{hint}", files.describe(first));
            return Err(files.error(row.location, cause));
        }
    }
    let has_dependencies = rows.iter().any(|row| matches!(row.parent, Parent::AllOf(_)));
    if has_dependencies {
        let named = rows.iter().enumerate();
        by_id.extend(named.filter_map(|(index, row)| Some((row.request_id.as_ref()?, index))));
    }
    let time = |index: usize| rows[index].seconds().unwrap_or_default();
    let mut parents = vec![None; rows.len()];
    let mut orphans = Tally::default();
    let mut first_missing = None;
    let mut unlinked: HashMap<&Label, Vec<usize>> = HashMap::default();
    for (index, row) in rows.iter().enumerate() {
        let ids: &[Label] = match (&row.parent, &row.session) {
            (Parent::Request(id), _) => std::slice::from_ref(id),
            (Parent::AllOf(ids), _) => ids,
            (Parent::Unstated, Some(session)) if !has_dependencies => {
                unlinked.entry(session).or_default().push(index);
                continue;
            }
            _ => continue,
        };
        // A request has one parent, and the last to be sent is the likeliest to end last.
        let known = ids.iter().filter_map(|id| by_id.get(id).copied());
        parents[index] = known.max_by(|&a, &b| time(a).total_cmp(&time(b)).then(a.cmp(&b)));
        if let (None, Some(id)) = (parents[index], ids.first()) {
            orphans.add(row.location);
            first_missing.get_or_insert(id);
        }
    }
    let is_join = |row: &&RawRow| matches!(&row.parent, Parent::AllOf(ids) if ids.len() > 1);
    let joins = rows.iter().filter(is_join).count();
    notes.extend((joins > 0).then(|| {
        format!("{joins} requests have several in `wait_for`, and wait only for the one sent last")
    }));
    if let Some(id) = first_missing {
        let key = if has_dependencies { "request_id" } else { "chat_id" };
        let what = format!("its parent, `{key}` {id}, is missing, so it is taken as a first turn");
        notes.extend(files.warning(&orphans, what));
    }
    for mut turns in unlinked.into_values() {
        let is_timed = turns.iter().all(|&index| rows[index].time.is_some());
        if format == Format::TraceLab && turns.iter().all(|&index| rows[index].turn.is_some()) {
            turns.sort_by_key(|&index| rows[index].turn);
        } else if is_timed {
            turns.sort_by(|&a, &b| time(a).total_cmp(&time(b)));
        }
        // Each of TraceLab's rounds is built on the one before, so they can't overlap.
        if is_timed && format != Format::TraceLab {
            let mut in_flight = InFlight::default();
            turns.into_iter().for_each(|index| parents[index] = in_flight.send(rows, index));
        } else {
            turns.windows(2).for_each(|pair| parents[pair[1]] = Some(pair[0]));
        }
    }
    Ok(parents)
}

/// File order, but with each parent before its children. The error is a row that is its own ancestor.
fn parents_first(parents: &[Option<usize>]) -> Result<Vec<usize>, usize> {
    let mut reached_from = vec![None; parents.len()];
    let mut order = Vec::with_capacity(parents.len());
    for start in 0..parents.len() {
        let placed = order.len();
        for index in std::iter::successors(Some(start), |&index| parents[index]) {
            match reached_from[index] {
                Some(walk) if walk == start => return Err(index),
                Some(_) => break,
                None => reached_from[index] = Some(start),
            }
            order.push(index);
        }
        order[placed..].reverse();
    }
    Ok(order)
}

fn settle_times(
    rows: &[RawRow],
    parents: &[Option<usize>],
    order: &[usize],
    clock: Clock,
    files: &Files,
    notes: &mut Vec<String>,
) -> Result<Vec<f64>, ReadError> {
    let mut timestamps = vec![0.0; rows.len()];
    let mut early = Tally::default();
    for &index in order {
        let row = &rows[index];
        let parent_time = parents[index].map(|parent| timestamps[parent]);
        // Mooncake's sessions give a later turn only its delay.
        let after_delay =
            || if row.chat_id.is_none() { Some(parent_time? + row.think?) } else { None };
        let time = row
            .seconds()
            .or_else(after_delay)
            .or((clock != Clock::Common).then(|| parent_time.unwrap_or(0.0)))
            .ok_or_else(|| files.error(row.location, "`timestamp` is missing"))?;
        timestamps[index] = time.max(parent_time.unwrap_or(time));
        if time < timestamps[index] {
            early.add(row.location);
        }
    }
    notes.extend(
        files
            .warning(&early, "a turn is earlier than its parent, and takes its parent's timestamp"),
    );
    Ok(timestamps)
}

/// Each row's session, and the sessions' names. A session with no id is named after its first row.
fn name_sessions(
    rows: &[RawRow],
    parents: &[Option<usize>],
    order: &[usize],
) -> (Vec<usize>, Vec<Label>) {
    let mut session_of = vec![0; rows.len()];
    let mut names = Vec::new();
    let mut by_name = HashMap::default();
    let some_are_named = rows.iter().any(|row| row.session.is_some());
    for &index in order {
        let row = &rows[index];
        let mut add = |name| {
            names.push(name);
            names.len() - 1
        };
        session_of[index] = match (&row.session, parents[index]) {
            (Some(name), _) => *by_name.entry(name).or_insert_with(|| add(name.clone())),
            (None, Some(parent)) => session_of[parent],
            (None, None) => {
                let name = row.chat_id.clone().unwrap_or(Label::Number(index as u64));
                add(if some_are_named {
                    Label::Text(format!("unnamed-{name}").into())
                } else {
                    name
                })
            }
        };
    }
    (session_of, names)
}
