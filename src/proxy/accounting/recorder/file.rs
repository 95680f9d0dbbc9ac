//! A trace file that grows by whole rows.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use crate::proxy::accounting::append_file::AppendFile;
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

pub(crate) struct TraceFile {
    file: AppendFile,
    pub(super) block_tokens: u32,
}

impl TraceFile {
    /// Opens the file, to add to it if it exists.
    pub fn open(path: &Path, block_tokens: u32) -> io::Result<Self> {
        let check = Box::new(move |file: &File| check_continuable(file, block_tokens));
        Ok(Self { file: AppendFile::open(path, "record to", check)?, block_tokens })
    }

    pub(super) fn append(&mut self, row: &Row) -> io::Result<()> {
        let mut line = Vec::new();
        row.write_line(&mut line)?;
        self.file.append(&line)
    }
}
