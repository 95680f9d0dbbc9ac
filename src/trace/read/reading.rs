//! The rows read so far, held to the limits as they come.

use std::sync::Arc;

use super::error::{Files, Location, ReadError, Tally};
use super::row::RawRow;
use crate::trace::ids::BlockIds;
use crate::trace::{Format, MAX_ID_RUNS, MAX_REQUESTS, Tags};

const READ_A_PART: &str = "read a part, as `head` cuts one";

#[derive(Debug, Default)]
pub(super) struct Reading {
    pub files: Files,
    pub rows: Vec<RawRow>,
    pub format: Option<Format>,
    /// Above every block id so far, for formats whose ids restart in each session.
    pub next_block_id: u64,
    pub session_names: foldhash::HashSet<String>,
    pub cut_rows: Tally,
    pub empty: Tally,
    pub without_lengths: Tally,
    pub has_session_clocks: bool,
    odd_priorities: Tally,
    tags: foldhash::HashSet<Arc<Tags>>,
    id_runs: usize,
}

impl Reading {
    /// A line of the file being read.
    pub fn at(&self, line: u64) -> Location {
        Location { file: self.files.0.len() as u32 - 1, line }
    }

    pub fn error(&self, line: u64, cause: impl ToString) -> ReadError {
        self.files.error(self.at(line), cause)
    }

    pub fn push(&mut self, format: Format, mut row: RawRow) -> Result<(), ReadError> {
        self.id_runs += row.ids.as_ref().map_or(0, BlockIds::runs);
        let checked = self.check_format(format).and_then(|()| self.check_size());
        checked.map_err(|cause| self.files.error(row.location, cause))?;
        if row.has_odd_priority {
            self.odd_priorities.add(row.location);
        }
        if let Some(tags) = &mut row.tags {
            match self.tags.get(tags) {
                Some(known) => *tags = known.clone(),
                None => drop(self.tags.insert(tags.clone())),
            }
        }
        self.rows.push(row);
        Ok(())
    }

    fn check_format(&mut self, format: Format) -> Result<(), String> {
        let first = *self.format.get_or_insert(format);
        if first == format {
            return Ok(());
        }
        let hint = if first == Format::Warmlane { " (is `chat_id` missing?)" } else { "" };
        Err(format!(
            "this row has the fields of a {format} trace, but earlier rows those of a {first} trace{hint}"
        ))
    }

    fn check_size(&self) -> Result<(), String> {
        if self.rows.len() == MAX_REQUESTS {
            return Err(format!("more than the limit of {MAX_REQUESTS} requests: {READ_A_PART}"));
        }
        if self.id_runs > MAX_ID_RUNS {
            return Err(format!(
                "more than the limit of {MAX_ID_RUNS} block ids, those in sequence counting as one: {READ_A_PART}"
            ));
        }
        Ok(())
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let warnings = [
            (&self.cut_rows, "the recording was cut off in this row, which is left out"),
            (&self.odd_priorities, "`priority` is not a whole number, and is taken as 0"),
            (&self.empty, "the file or session has no requests"),
            (&self.without_lengths, "the request has no prompt length, and is left out"),
        ];
        let clocks = "sub-agents' times are never before their markers', so they are taken to count from the session's start";
        (warnings.into_iter().filter_map(|(tally, what)| self.files.warning(tally, what)))
            .chain(self.has_session_clocks.then(|| clocks.to_owned()))
    }
}
