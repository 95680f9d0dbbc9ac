//! A trace file that grows by whole rows.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use crate::trace::Row;

pub(super) struct TraceFile {
    path: PathBuf,
    file: File,
    /// The file ends in part of a row, which the next must not run on from.
    ragged: bool,
    failing: bool,
}

impl TraceFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut file = OpenOptions::new().read(true).append(true).create(true).open(path)?;
        let (mut first, mut last) = ([b'{'], [b'\n']);
        if file.metadata()?.len() > 0 {
            file.read_exact(&mut first)?;
            file.seek(SeekFrom::End(-1))?;
            file.read_exact(&mut last)?;
        }
        if first != [b'{'] {
            return Err(io::Error::other(
                "the file exists and is not a trace that rows could be added to",
            ));
        }
        Ok(Self { path: path.to_owned(), file, ragged: last != [b'\n'], failing: false })
    }

    /// Writes a row at once, so that a crash loses at most part of one. Says whether it did.
    pub fn append(&mut self, row: &Row) -> bool {
        let mut line = if self.ragged { vec![b'\n'] } else { Vec::new() };
        let length_before = self.file.metadata().map(|metadata| metadata.len());
        let outcome = row.write_line(&mut line).and_then(|()| self.file.write_all(&line));
        match (&outcome, std::mem::replace(&mut self.failing, outcome.is_err())) {
            (Err(error), false) => tracing::error!(
                "cannot record to {}, so rows are lost until that passes: {error}",
                self.path.display()
            ),
            (Ok(()), true) => tracing::info!("recording to {} again", self.path.display()),
            _ => {}
        }
        self.ragged = outcome.is_err()
            && (length_before.and_then(|length| self.file.set_len(length)).is_err() || self.ragged);
        outcome.is_ok()
    }
}
