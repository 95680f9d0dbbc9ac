//! A trace file that grows by whole rows.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::trace::{RECORDED, Row};

/// How far into an existing file a whole row is looked for.
const SEARCH_BYTES: u64 = 64 << 20;
/// A recording's timestamps count from 1970, and a converted one's from 0.
const EARLIEST_TIMESTAMP: f64 = 1e9;

/// Refuses a file that could no longer be read once our rows were in it.
fn check_continuable(file: &File, block_tokens: u32) -> io::Result<()> {
    #[derive(serde::Deserialize)]
    struct Recorded {
        r#type: Option<String>,
        timestamp: f64,
        block_size: u32,
    }
    let foreign =
        || io::Error::other("the file exists and is not a recording: choose another name");
    let start = br#"{"version":"#;
    for line in BufReader::new(file.take(SEARCH_BYTES)).split(b'\n') {
        let line = line?;
        // A crash can leave zeros, or any part of a row.
        let line = line.split(|&byte| byte == 0).next().unwrap_or_default().trim_ascii();
        if !line.starts_with(start) && !start.starts_with(line) {
            return Err(foreign());
        }
        return match serde_json::from_slice(line) {
            Err(error) if error.is_data() => Err(foreign()),
            Err(_) => continue,
            Ok(Recorded { r#type, timestamp, .. })
                if r#type.as_deref() != Some(RECORDED) || timestamp < EARLIEST_TIMESTAMP =>
            {
                Err(foreign())
            }
            Ok(Recorded { block_size, .. }) if block_size != block_tokens => {
                Err(io::Error::other(format!(
                    "the file was recorded with --record-block-size {block_size}: give that, or choose another name"
                )))
            }
            Ok(_) => Ok(()),
        };
    }
    Ok(())
}

pub(super) struct TraceFile {
    path: PathBuf,
    block_tokens: u32,
    file: File,
    /// The file ends in part of a row, which the next must not run on from.
    ragged: bool,
    failing: bool,
}

impl TraceFile {
    pub fn open(path: &Path, block_tokens: u32) -> io::Result<Self> {
        let mut file = OpenOptions::new().read(true).append(true).create(true).open(path)?;
        let mut last = [b'\n'];
        if file.metadata()?.len() > 0 {
            check_continuable(&file, block_tokens)?;
            file.seek(SeekFrom::End(-1))?;
            file.read_exact(&mut last)?;
        }
        Ok(Self {
            path: path.to_owned(),
            block_tokens,
            file,
            ragged: last != [b'\n'],
            failing: false,
        })
    }

    /// Starts a new file if this one has been renamed or deleted, as by a log rotator.
    fn follow_path(&mut self) -> io::Result<()> {
        let identity = |file: Metadata| (file.dev(), file.ino());
        if self.path.metadata().map(identity).ok() != Some(identity(self.file.metadata()?)) {
            *self = Self { failing: self.failing, ..Self::open(&self.path, self.block_tokens)? };
        }
        Ok(())
    }

    /// Writes a row at once, so that a crash loses at most part of one.
    fn write(&mut self, row: &Row) -> io::Result<()> {
        self.follow_path()?;
        let mut line = if self.ragged { vec![b'\n'] } else { Vec::new() };
        let length_before = self.file.metadata()?.len();
        let outcome = row.write_line(&mut line).and_then(|()| self.file.write_all(&line));
        self.ragged =
            outcome.is_err() && (self.file.set_len(length_before).is_err() || self.ragged);
        outcome
    }

    /// Says whether the row was written.
    pub fn append(&mut self, row: &Row) -> bool {
        let outcome = self.write(row);
        match (&outcome, std::mem::replace(&mut self.failing, outcome.is_err())) {
            (Err(error), false) => tracing::error!(
                "cannot record to {}, so rows are lost until that passes: {error}",
                self.path.display()
            ),
            (Ok(()), true) => tracing::info!("recording to {} again", self.path.display()),
            _ => {}
        }
        outcome.is_ok()
    }
}
