//! Counts the requests before any is kept, so that too many are refused quickly and in little memory.

use std::fs::File;
use std::io::{self, BufRead, Cursor, Read, Write};
use std::path::Path;

use super::error::ReadError;
use super::reading::{READ_A_PART, too_many_requests};
use super::{json, records, source, table};
use crate::trace::{MAX_REQUESTS, memory};

/// A pipe is counted only as far as this much of it, compressed, can be kept for reading.
const MAX_SPOOL_BYTES: usize = 512 << 20;

/// Something to read, from its start.
pub(super) struct Input<'a> {
    pub name: String,
    origin: Origin<'a>,
}

enum Origin<'a> {
    /// Opened only while it is read, since a folder may have thousands.
    File(&'a Path),
    Pipe(Box<dyn Read + 'a>),
}

/// Keeps what is read through it.
struct Spool<R> {
    pipe: R,
    kept: zstd::Encoder<'static, Vec<u8>>,
}

impl<R: Read> Read for Spool<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.kept.get_ref().len() > MAX_SPOOL_BYTES {
            return Ok(0);
        }
        let length = self.pipe.read(out)?;
        self.kept.write_all(&out[..length])?;
        Ok(length)
    }
}

/// The requests counted so far. It errs on the low side, and reading has the last word.
#[derive(Debug)]
pub(super) struct Count {
    requests: usize,
    limit: usize,
}

impl Count {
    pub fn up_to(limit: usize) -> Self {
        Self { requests: 0, limit }
    }

    /// The line of the first request past the limit. A fault ends the count, and is left for the
    /// reader to describe.
    fn add(&mut self, bytes: impl Read) -> Option<u64> {
        let mut text = source::decode(bytes).ok()?;
        let is_past_limit = || {
            self.requests += 1;
            self.requests > self.limit
        };
        match records::looks_like_json(text.fill_buf().ok()?) {
            true => json::find_request(text, is_past_limit),
            false => table::find_row(text, is_past_limit),
        }
    }
}

impl<'a> Input<'a> {
    pub fn of_path(path: &'a Path) -> Result<Self, ReadError> {
        let name = path.display().to_string();
        if path.is_file() {
            return Ok(Self { name, origin: Origin::File(path) });
        }
        let pipe = File::open(path).map_err(|error| ReadError::new(&name, error))?;
        Ok(Self::of_pipe(name, pipe))
    }

    pub fn of_pipe(name: String, pipe: impl Read + 'a) -> Self {
        Self { name, origin: Origin::Pipe(Box::new(pipe)) }
    }

    pub fn open(self) -> io::Result<Box<dyn Read + 'a>> {
        match self.origin {
            Origin::File(path) => Ok(Box::new(File::open(path)?)),
            Origin::Pipe(pipe) => Ok(pipe),
        }
    }

    /// Adds its requests to the count, and gives itself back unread.
    pub fn counted(self, count: &mut Count) -> Result<Self, ReadError> {
        let name = self.name;
        let unreadable = |error: io::Error| ReadError::new(&name, error);
        let (line_past_limit, origin) = match self.origin {
            Origin::File(path) => {
                (count.add(File::open(path).map_err(unreadable)?), Origin::File(path))
            }
            Origin::Pipe(pipe) => {
                let kept = zstd::Encoder::new(Vec::new(), 1).map_err(unreadable)?;
                let mut spool = Spool { pipe, kept };
                let line = count.add(&mut spool);
                let kept =
                    spool.kept.finish().map(Cursor::new).and_then(zstd::Decoder::with_buffer);
                (line, Origin::Pipe(Box::new(kept.map_err(unreadable)?.chain(spool.pipe))))
            }
        };
        if let Some(line) = line_past_limit {
            return Err(ReadError::new(format!("{name}, line {line}"), too_many_requests()));
        }
        Ok(Self { name, origin })
    }
}

/// The same inputs, unless they hold more requests than the limit or the memory allows.
pub(super) fn within_limits(inputs: Vec<Input<'_>>) -> Result<Vec<Input<'_>>, ReadError> {
    let mut count = Count::up_to(MAX_REQUESTS);
    let inputs = inputs.into_iter().map(|input| input.counted(&mut count));
    let inputs: Vec<_> = inputs.collect::<Result<_, _>>()?;
    memory::check_room(memory::needed_for(count.requests, 0)).map_err(|cause| {
        let name = inputs.first().map_or("", |input| &input.name);
        ReadError::new(name, format!("{} requests {cause}: {READ_A_PART}", count.requests))
    })?;
    Ok(inputs)
}
