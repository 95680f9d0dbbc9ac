//! Reading and writing files, with errors that name them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::FORMAT_VERSION;
use crate::formats::version;

const MAX_TEXT_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{path}: {cause}")]
pub(crate) struct FileError {
    path: String,
    cause: String,
}

impl FileError {
    pub fn new(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.display().to_string(), cause: cause.to_string() }
    }

    fn writing<E: std::fmt::Display>(path: &Path) -> impl Fn(E) -> Self {
        move |cause| Self::new(path, format!("cannot write: {cause}"))
    }
}

/// Writes a file whole or not at all, and makes its folder if need be.
pub(crate) fn write_file(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> std::io::Result<()>,
) -> Result<(), FileError> {
    let replaced = file_to_replace(path);
    let suffix = format!("{}.partial", std::process::id());
    let draft = replaced.as_ref().map(|file| file.with_added_extension(suffix));
    let attempt = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut out = BufWriter::new(File::create(draft.as_deref().unwrap_or(path))?);
        if let Some(Ok(old)) = replaced.as_ref().map(fs::metadata) {
            out.get_ref().set_permissions(old.permissions())?;
        }
        write(&mut out)?;
        out.flush()?;
        draft.iter().zip(&replaced).try_for_each(|(draft, file)| fs::rename(draft, file))
    };
    attempt()
        .inspect_err(|_| drop(draft.as_ref().map(fs::remove_file)))
        .map_err(FileError::writing(path))
}

/// The file that a path stands for, through any links. `None` for a pipe, a device or a name such
/// as `/dev/stdout`, which are written through.
fn file_to_replace(path: &Path) -> Option<PathBuf> {
    match fs::symlink_metadata(path) {
        Ok(entry)
            if entry.is_symlink() && !path.starts_with("/dev") && !path.starts_with("/proc") =>
        {
            path.canonicalize().ok().filter(|target| target.is_file())
        }
        Ok(entry) if !entry.is_file() => None,
        _ => Some(path.to_owned()),
    }
}

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<(), FileError> {
    write_file(path, |out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        out.write_all(b"\n")
    })
}

/// A small text file, in any encoding that a byte-order mark names.
pub(crate) fn read_text(path: &Path) -> Result<String, FileError> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| FileError::new(path, error))? as u64 > MAX_TEXT_BYTES {
        return Err(FileError::new(path, "it is over the limit of 1 MiB"));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (_, _, true) => Err(FileError::new(path, "it is not UTF-8 text")),
        (text, ..) => Ok(text.into_owned()),
    }
}

/// Reads a file of ours that has a `version`.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, FileError> {
    let bytes = fs::read(path).map_err(|error| FileError::new(path, error))?;
    let value: serde_json::Value =
        serde_json::from_slice(&bytes).map_err(|error| FileError::new(path, error))?;
    version::check(&value["version"], FORMAT_VERSION)
        .map_err(|cause| FileError::new(path, cause))?;
    serde_json::from_value(value).map_err(|error| FileError::new(path, error))
}

/// A file of JSON lines that grows as a run goes on.
#[derive(Debug)]
pub(crate) struct LineWriter {
    path: PathBuf,
    out: BufWriter<File>,
}

impl LineWriter {
    pub fn create(path: PathBuf) -> Result<Self, FileError> {
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(FileError::writing(&path))?;
        let out = BufWriter::with_capacity(
            1 << 16,
            File::create(&path).map_err(FileError::writing(&path))?,
        );
        Ok(Self { path, out })
    }

    /// The lines are in the file when this returns.
    pub fn append<T: Serialize>(&mut self, items: &[T]) -> Result<(), FileError> {
        let mut write = || {
            for item in items {
                serde_json::to_writer(&mut self.out, item)?;
                self.out.write_all(b"\n")?;
            }
            self.out.flush()
        };
        write().map_err(FileError::writing(&self.path))
    }
}

/// A run that was killed may have no such file yet, or half a last line.
pub(super) fn read_lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>, FileError> {
    let mut file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        opened => BufReader::new(opened.map_err(|error| FileError::new(path, error))?),
    };
    let mut items = Vec::new();
    let mut line = Vec::new();
    let mut number = 0;
    while file.read_until(b'\n', &mut line).map_err(|error| FileError::new(path, error))? > 0 {
        number += 1;
        match serde_json::from_slice(&line) {
            Ok(item) => items.push(item),
            Err(_) if line.trim_ascii().is_empty() => {}
            Err(_) if !line.ends_with(b"\n") => tracing::warn!(
                "{}, line {number}: the line was cut off, and is left out",
                path.display()
            ),
            Err(error) => return Err(FileError::new(path, format!("line {number}: {error}"))),
        }
        line.clear();
    }
    Ok(items)
}
