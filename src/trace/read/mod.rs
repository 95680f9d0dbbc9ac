//! Reads a trace of any known format, from a file, a folder or standard input.
//!
//! Each format's reader only turns its records into rows. Everything that needs the whole trace,
//! such as the block size, the clock and the sessions, is then worked out once for all.

mod blocks;
mod claude;
mod clock;
mod dates;
mod dynamo;
mod error;
mod history;
mod json;
mod link;
mod numbers;
mod overlap;
mod reading;
mod recordings;
mod records;
mod row;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod time;
mod tracelab;
mod value;

use std::fs::File;
use std::io::{BufRead, Read};
use std::path::PathBuf;

pub(crate) use self::blocks::BlockSize;
pub(crate) use self::clock::TimeUnit;
pub(crate) use self::error::ReadError;
pub(crate) use self::history::TurnRows;
use self::reading::Reading;
pub(crate) use self::records::is_comment;
pub(crate) use self::source::decode;
use super::Trace;

pub(crate) const BUNDLED_NAME: &str = "traces/study-synthetic.jsonl";
const BUNDLED: &[u8] = include_bytes!("../../../traces/study-synthetic.jsonl");

/// What the user says of a trace, in place of what would be inferred.
#[derive(Debug, Clone, Default)]
pub(crate) struct ReadOptions {
    pub block_size: Option<BlockSize>,
    pub time_unit: Option<TimeUnit>,
    pub turn_rows: Option<TurnRows>,
}

/// Reads files and folders of files as one trace. The path `-` means standard input.
pub(crate) fn read(paths: &[PathBuf], options: &ReadOptions) -> Result<Trace, ReadError> {
    let mut reading = Reading::default();
    let mut notes = Vec::new();
    for path in paths {
        if path == "-" {
            add_file(&mut reading, "standard input", std::io::stdin().lock())?;
            continue;
        }
        for path in source::trace_files(path, &mut notes)? {
            let name = path.display().to_string();
            let file = File::open(path).map_err(|error| ReadError::new(&name, error))?;
            add_file(&mut reading, &name, file)?;
        }
    }
    finish(reading, options, notes)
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
    add_file(&mut reading, name, bytes)?;
    finish(reading, options, Vec::new())
}

fn add_file(reading: &mut Reading, name: &str, bytes: impl Read) -> Result<(), ReadError> {
    reading.files.0.push(name.to_owned());
    let unreadable = |error: std::io::Error| ReadError::new(name, error);
    let mut text = decode(bytes).map_err(unreadable)?;
    let start = text.fill_buf().map_err(unreadable)?;
    let before = (reading.rows.len(), reading.empty.count);
    if records::looks_like_json(start) {
        json::read(text, reading)?
    } else {
        table::read(text, reading)?
    }
    if before == (reading.rows.len(), reading.empty.count) {
        reading.empty.add(reading.at(1));
    }
    Ok(())
}

fn finish(
    reading: Reading,
    options: &ReadOptions,
    mut notes: Vec<String>,
) -> Result<Trace, ReadError> {
    notes.extend(reading.notes());
    let Reading { files, mut rows, format, cut_rows, .. } = reading;
    let format = format.ok_or_else(|| match cut_rows.first {
        Some(location) => files.error(location, "the recording was cut off in its first row"),
        None => files.general_error("it holds no requests"),
    })?;
    let (block_tokens, ids) =
        blocks::infer_size(&mut rows, options.block_size, format, &files, &mut notes)?;
    clock::to_seconds(&mut rows, options.time_unit, format, &files, &mut notes)?;
    recordings::join(&mut rows, (block_tokens, ids), &files, &mut notes)?;
    let mut trace = link::into_trace(rows, format, block_tokens, &files, notes)?;
    history::rebuild_prompts(&mut trace, ids, options.turn_rows)
        .map_err(|cause| files.general_error(cause))?;
    Ok(trace)
}

#[cfg(fuzzing)]
impl Trace {
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, ReadError> {
        read_bytes("input", bytes, &ReadOptions::default())
    }
}
