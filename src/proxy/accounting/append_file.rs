//! A file that grows by whole lines, and that a log rotator may take away.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Refuses a file that our lines don't belong in.
pub(super) type Check = Box<dyn Fn(&File) -> io::Result<()> + Send>;

pub(super) struct AppendFile {
    path: PathBuf,
    /// What is done with it, as in "record to".
    purpose: &'static str,
    check: Check,
    file: File,
    /// The file ends in part of a line, which the next must not run on from.
    is_ragged: bool,
    is_failing: bool,
}

/// The file, and whether it ends in part of a line.
fn open(path: &Path, check: &Check) -> io::Result<(File, bool)> {
    let mut file = OpenOptions::new().read(true).append(true).create(true).open(path)?;
    let mut last = [b'\n'];
    if file.metadata()?.len() > 0 {
        check(&file)?;
        file.seek(SeekFrom::End(-1))?;
        file.read_exact(&mut last)?;
    }
    Ok((file, last != [b'\n']))
}

impl AppendFile {
    pub fn open(path: &Path, purpose: &'static str, check: Check) -> io::Result<Self> {
        let (file, is_ragged) = open(path, &check)?;
        Ok(Self { path: path.to_owned(), purpose, check, file, is_ragged, is_failing: false })
    }

    /// Logs when it begins to fail, and when that passes.
    pub fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        let outcome = self.write(lines);
        let purpose = self.purpose;
        let path = self.path.display();
        match (&outcome, std::mem::replace(&mut self.is_failing, outcome.is_err())) {
            (Err(error), false) => {
                tracing::error!(
                    "cannot {purpose} {path}, so lines are lost until that passes: {error}"
                )
            }
            (Ok(()), true) => tracing::info!("able to {purpose} {path} again"),
            _ => {}
        }
        outcome
    }

    /// Writes the lines at once, so that a crash loses at most part of one.
    fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        let length_before = self.follow_path()?;
        let line_end = if self.is_ragged { &b"\n"[..] } else { &[] };
        let outcome = self.file.write_all(line_end).and_then(|()| self.file.write_all(lines));
        self.is_ragged =
            outcome.is_err() && (self.file.set_len(length_before).is_err() || self.is_ragged);
        outcome
    }

    /// Starts a new file if this one has been renamed or deleted. Returns the file's length.
    fn follow_path(&mut self) -> io::Result<u64> {
        let identity = |file: Metadata| (file.dev(), file.ino());
        if self.path.metadata().map(identity).ok() != Some(identity(self.file.metadata()?)) {
            (self.file, self.is_ragged) = open(&self.path, &self.check)?;
        }
        Ok(self.file.metadata()?.len())
    }
}
