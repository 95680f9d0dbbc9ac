//! Reads a trace of any known format, from a file, a folder or standard input.
//!
//! Each format's reader only turns its records into [`RawRow`]s. Everything that needs the whole
//! trace, such as the block size, the clock and the sessions, is then worked out once for all.

mod blocks;
mod claude;
mod dates;
mod json;
mod link;
mod numbers;
mod records;
mod row;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod times;
mod value;

use std::io::{BufRead, Read};
use std::path::Path;
use std::sync::Arc;

use row::RawRow;
pub(crate) use source::decode;
pub(crate) use times::TimeUnit;

use super::ids::BlockIds;
use super::{Format, MAX_ID_RUNS, MAX_REQUESTS, Tags, Trace, WARNING};

pub(crate) const BUNDLED_NAME: &str = "traces/study-synthetic.jsonl";
const BUNDLED: &[u8] = include_bytes!("../../../traces/study-synthetic.jsonl");

/// Names the file, the line if there is one, and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {cause}")]
pub(crate) struct ReadError {
    place: String,
    cause: String,
}

/// What the user says of a trace, in place of what would be inferred.
#[derive(Debug, Clone, Default)]
pub(crate) struct ReadOptions {
    pub block_tokens: Option<u32>,
    pub time_unit: Option<TimeUnit>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Place {
    file: u32,
    line: u64,
}

/// Faults of one kind that the reader got past, which make one warning between them.
#[derive(Debug, Default)]
struct Tally {
    first: Option<Place>,
    count: usize,
}

impl Tally {
    fn add(&mut self, place: Place) {
        self.first.get_or_insert(place);
        self.count += 1;
    }
}

/// The files read so far, by which a [`Place`] becomes words.
#[derive(Debug, Default)]
struct Files(Vec<String>);

impl Files {
    fn describe(&self, place: Place) -> String {
        format!("{}, line {}", self.0[place.file as usize], place.line)
    }

    fn error(&self, place: Place, cause: impl ToString) -> ReadError {
        ReadError { place: self.describe(place), cause: cause.to_string() }
    }

    /// Names the file without its folder, since it goes into reports that are passed on.
    fn warning(&self, tally: &Tally, what: impl std::fmt::Display) -> Option<String> {
        let Place { file, line } = tally.first?;
        let path = Path::new(&self.0[file as usize]);
        let name = path.file_name().unwrap_or(path.as_os_str()).display();
        let others =
            if tally.count > 1 { format!(" ({} such in all)", tally.count) } else { String::new() };
        Some(format!("{WARNING}{name}, line {line}: {what}{others}"))
    }

    fn general_error(&self, cause: impl ToString) -> ReadError {
        let place = match &self.0[..] {
            [only] => only.clone(),
            all => format!("{} and {} more files", all[0], all.len() - 1),
        };
        ReadError { place, cause: cause.to_string() }
    }
}

#[derive(Debug, Default)]
struct Reading {
    files: Files,
    rows: Vec<RawRow>,
    id_runs: usize,
    format: Option<Format>,
    /// Above every block id so far, for formats whose ids restart in each session.
    next_block_id: u64,
    session_names: foldhash::HashSet<String>,
    tags: foldhash::HashSet<Arc<Tags>>,
    odd_priorities: Tally,
    cut_rows: Tally,
    empty: Tally,
    session_clocks: Tally,
    notes: Vec<String>,
}

impl Reading {
    /// A line of the file being read.
    fn at(&self, line: u64) -> Place {
        Place { file: self.files.0.len() as u32 - 1, line }
    }

    fn error(&self, line: u64, cause: impl ToString) -> ReadError {
        self.files.error(self.at(line), cause)
    }

    fn push(&mut self, format: Format, mut row: RawRow) -> Result<(), ReadError> {
        let first = *self.format.get_or_insert(format);
        if first != format {
            let cause = format!(
                "this row has the fields of a {format} trace, but earlier rows those of a {first} trace"
            );
            let hint = if first == Format::Warmlane { " (is `chat_id` missing?)" } else { "" };
            return Err(self.files.error(row.place, cause + hint));
        }
        if self.rows.len() == MAX_REQUESTS {
            return Err(self
                .files
                .error(row.place, format!("more than the limit of {MAX_REQUESTS} requests: read a part, as `head` cuts one")));
        }
        self.id_runs += row.ids.as_ref().map_or(0, BlockIds::runs);
        if self.id_runs > MAX_ID_RUNS {
            let cause = format!(
                "more than the limit of {MAX_ID_RUNS} block ids, those in sequence counting as one: read a part, as `head` cuts one"
            );
            return Err(self.files.error(row.place, cause));
        }
        if row.has_odd_priority {
            self.odd_priorities.add(row.place);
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

    fn add(&mut self, name: String, bytes: impl Read) -> Result<(), ReadError> {
        self.files.0.push(name.clone());
        let unreadable =
            |error: std::io::Error| ReadError { place: name.clone(), cause: error.to_string() };
        let mut text = source::decode(bytes).map_err(unreadable)?;
        let start = text.fill_buf().map_err(unreadable)?;
        let before = (self.rows.len(), self.empty.count);
        match records::looks_like_json(start) {
            true => json::read(text, self)?,
            false => table::read(text, self)?,
        }
        if before == (self.rows.len(), self.empty.count) {
            self.empty.add(self.at(1));
        }
        Ok(())
    }

    fn finish(self, options: &ReadOptions) -> Result<Trace, ReadError> {
        let Self {
            files,
            mut rows,
            format,
            mut notes,
            cut_rows,
            empty,
            session_clocks,
            odd_priorities,
            ..
        } = self;
        let format = format.ok_or_else(|| match cut_rows.first {
            Some(place) => files.error(place, "the recording was cut off in its first row"),
            None => files.general_error("it holds no requests"),
        })?;
        let warnings = [
            files.warning(&cut_rows, "the recording was cut off in this row, which is left out"),
            files.warning(&odd_priorities, "`priority` is not a whole number, and is taken as 0"),
            files.warning(&empty, "the file or session has no requests"),
            files.warning(
                &session_clocks,
                "a sub-agent's first `t` is its marker's, so its times are taken to count from the session's start",
            ),
        ];
        notes.extend(warnings.into_iter().flatten());
        let block_tokens =
            blocks::settle(&mut rows, options.block_tokens, format, &files, &mut notes)?;
        times::to_seconds(&mut rows, options.time_unit, format, &files, &mut notes)?;
        link::into_trace(rows, format, block_tokens, &files, notes)
    }
}

/// Reads a file or a folder of files. The path `-` means standard input.
pub(crate) fn read(path: &Path, options: &ReadOptions) -> Result<Trace, ReadError> {
    let mut reading = Reading::default();
    if path == Path::new("-") {
        reading.add("standard input".to_owned(), std::io::stdin().lock())?;
    } else {
        for file in source::trace_files(path, &mut reading.notes)? {
            let bytes =
                std::fs::File::open(&file).map_err(|error| source::unreadable(&file, error))?;
            reading.add(file.display().to_string(), bytes)?;
        }
    }
    reading.finish(options)
}

pub(crate) fn read_bundled() -> Result<Trace, ReadError> {
    read_bytes(BUNDLED_NAME, BUNDLED, &ReadOptions::default())
}

pub(super) fn read_bytes(
    name: &str,
    bytes: &[u8],
    options: &ReadOptions,
) -> Result<Trace, ReadError> {
    let mut reading = Reading::default();
    reading.add(name.to_owned(), bytes)?;
    reading.finish(options)
}

#[cfg(fuzzing)]
impl Trace {
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, ReadError> {
        read_bytes("input", bytes, &ReadOptions::default())
    }
}
