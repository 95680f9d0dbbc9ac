//! Joins what several runs of `serve --record` wrote: replicas, or one router across restarts.
//!
//! A run sees only some turns of a conversation, and has its own estimate of where each piece of a
//! text ends in tokens. So its links and its block ids hold only among its own rows. But a block's id
//! less its index names the piece in which it ends, and that is the same in all runs with one key.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::blocks::Ids;
use super::error::{Files, ReadError, Tally};
use super::row::{Parent, RawRow};
use crate::trace::ids::BlockIds;
use crate::trace::{Label, RECORDED};

/// A prompt that goes on from another may seem to leave out this many of its last blocks.
const UNSURE_BLOCKS: u32 = 2;
/// How far back in a session a row's parent is looked for.
const MOST_SIBLINGS: usize = 64;
/// Above the ids that any recorder writes.
const FIRST_NEW_ID: u64 = 1 << 50;

fn is_recorded(row: &RawRow) -> bool {
    row.kind.as_deref() == Some(RECORDED)
}

fn key_of(row: &RawRow) -> Option<&str> {
    Some(row.recorded_by.as_ref().filter(|_| is_recorded(row))?.split_once('/')?.0)
}

pub(super) fn join(
    rows: &mut [RawRow],
    (block_tokens, ids): (u32, Ids),
    files: &Files,
    notes: &mut Vec<String>,
) -> Result<(), ReadError> {
    let key = main_key(rows);
    notes.extend(check_keys(rows, key, files)?);
    let mut order = Vec::from_iter((0..rows.len()).filter(|&index| {
        key.is_some() && key_of(&rows[index]) == key && rows[index].session.is_some()
    }));
    let runs = HashSet::from_iter(order.iter().map(|&index| &rows[index].recorded_by)).len();
    if runs > 1 && ids == Ids::Even {
        order.sort_by(|&a, &b| start(&rows[a]).total_cmp(&start(&rows[b])));
        let continued = share_ids(rows, &order, block_tokens);
        link_turns(rows, &order, &continued);
        notes.push(format!("the recordings of {runs} runs of the router are joined"));
    }
    Ok(())
}

/// That of most rows.
fn main_key(rows: &[RawRow]) -> Option<&str> {
    let mut counts = BTreeMap::<_, usize>::new();
    rows.iter().filter_map(key_of).for_each(|key| *counts.entry(key).or_default() += 1);
    counts.into_iter().max_by_key(|&(_, count)| count).map(|(key, _)| key)
}

/// Refuses files that have only other keys. It warns of other keys within a file, which a run may add
/// to any recording, and of files too old to say what theirs is.
fn check_keys(
    rows: &[RawRow],
    key: Option<&str>,
    files: &Files,
) -> Result<Option<String>, ReadError> {
    let recorded = || rows.iter().filter(|row| is_recorded(row));
    let Some(first) = recorded().find(|row| key_of(row) == key) else { return Ok(None) };
    let mut has_the_key = BTreeMap::<u32, bool>::new();
    for row in recorded().filter(|row| key_of(row).is_some()) {
        *has_the_key.entry(row.location.file).or_default() |= key_of(row) == key;
    }
    let name = |file: u32| files.0[file as usize].as_str();
    let apart = has_the_key.iter().filter(|&(_, &has)| !has).map(|(&file, _)| name(file));
    let apart = Vec::from_iter(apart);
    if !apart.is_empty() {
        let cause = format!(
            "recorded under another key than {}, so their conversations and reuse can't be joined: \
             read them apart, and give routers one --redis-url or --record-key-file",
            name(first.location.file)
        );
        return Err(ReadError::new(apart.join(", "), cause));
    }
    let mut strangers = Tally::default();
    let is_in_another_file = |row: &RawRow| row.location.file != first.location.file;
    recorded()
        .filter(|row| key_of(row) != key || key.is_none() && is_in_another_file(row))
        .for_each(|row| strangers.add(row.location));
    let what = "the row isn't known to have the key of the others, so conversations and reuse may be cut between them";
    Ok(files.warning(&strangers, what))
}

fn start(row: &RawRow) -> f64 {
    row.seconds().unwrap_or(0.0)
}

fn end(row: &RawRow) -> f64 {
    start(row) + row.elapsed.unwrap_or(0.0)
}

/// Gives each row the ids of the earlier row that it has most in common with, as far as that goes, and
/// new ones after. Returns the row that each goes on from, if there is one.
fn share_ids(rows: &mut [RawRow], order: &[usize], block_tokens: u32) -> HashMap<usize, usize> {
    // For each piece, the row that brought it and how many of that row's blocks it ends after.
    let mut first_seen = HashMap::<u64, (usize, u32)>::default();
    let mut continued = HashMap::default();
    let mut unused = FIRST_NEW_ID;
    for &index in order {
        let written = rows[index].ids.take().unwrap_or_default();
        let pieces = Vec::from_iter(written.iter().zip(0..).map(|(id, at)| id.wrapping_sub(at)));
        let last_known = pieces.iter().rposition(|piece| first_seen.contains_key(piece));
        let mut ids = BlockIds::default();
        if let Some((source, blocks)) = last_known.map(|at| first_seen[&pieces[at]]) {
            let earlier = &rows[source];
            let tokens = rows[index].input_tokens;
            let shareable = if tokens == earlier.input_tokens {
                written.len()
            } else {
                tokens.min(earlier.input_tokens) / block_tokens
            };
            ids = earlier.ids.as_ref().map_or(ids, |ids| ids.start(blocks.min(shareable)));
            let has_all = blocks + UNSURE_BLOCKS >= earlier.input_tokens.div_ceil(block_tokens);
            if has_all
                && tokens >= earlier.input_tokens + earlier.output_tokens.clamp(1, block_tokens)
            {
                continued.insert(index, source);
            }
        }
        for (at, &piece) in pieces.iter().enumerate().skip(last_known.map_or(0, |at| at + 1)) {
            first_seen.insert(piece, (index, at as u32 + 1));
        }
        let new = written.len() - ids.len();
        ids.push_run(unused, new);
        unused += u64::from(new);
        rows[index].ids = Some(ids);
    }
    continued
}

/// Makes one session of those that two runs have named differently, and has each row follow the last
/// in its session that had ended.
fn link_turns(rows: &mut [RawRow], order: &[usize], continued: &HashMap<usize, usize>) {
    let mut session_named = HashMap::<Option<Label>, usize>::default();
    let mut session_of = HashMap::<usize, usize>::default();
    let mut sessions = Vec::<Vec<usize>>::new();
    for &index in order {
        let row = &rows[index];
        // Two hosts' clocks differ, so a prompt that goes on from another's is better evidence.
        let handed_over = continued.get(&index).copied().filter(|&earlier| {
            rows[earlier].recorded_by != row.recorded_by
                && sessions[session_of[&earlier]].last() == Some(&earlier)
        });
        let session = *session_named.entry(row.session.clone()).or_insert_with(|| {
            handed_over.map(|earlier| session_of[&earlier]).unwrap_or_else(|| {
                sessions.push(Vec::new());
                sessions.len() - 1
            })
        });
        let turns = &mut sessions[session];
        let precedes =
            |&earlier: &usize| end(&rows[earlier]) <= start(row) || handed_over == Some(earlier);
        let parent = turns.iter().rev().take(MOST_SIBLINGS).copied().find(precedes);
        let parent = parent.and_then(|parent| rows[parent].chat_id.clone());
        turns.push(index);
        session_of.insert(index, session);
        let name = rows[turns[0]].session.clone();
        let row = &mut rows[index];
        row.parent = parent.map_or(Parent::None, Parent::Request);
        row.session = name;
        // Both follow from the new parent.
        row.think = None;
        row.turn = None;
    }
}
