//! Where in the input a fault is, and how that is told.

use std::path::Path;

use crate::trace::WARNING;

/// Names the file, the line if there is one, and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{location}: {cause}")]
pub(crate) struct ReadError {
    location: String,
    cause: String,
}

impl ReadError {
    pub(super) fn new(location: impl ToString, cause: impl ToString) -> Self {
        Self { location: location.to_string(), cause: cause.to_string() }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Location {
    pub file: u32,
    pub line: u64,
}

/// Faults of one kind that the reader got past, which make one warning between them.
#[derive(Debug, Default)]
pub(super) struct Tally {
    pub first: Option<Location>,
    pub count: usize,
}

impl Tally {
    pub fn add(&mut self, location: Location) {
        self.first.get_or_insert(location);
        self.count += 1;
    }
}

/// The names of the files read so far, by which a [`Location`] becomes words.
#[derive(Debug, Default)]
pub(super) struct Files(pub Vec<String>);

impl Files {
    pub fn describe(&self, location: Location) -> String {
        format!("{}, line {}", self.0[location.file as usize], location.line)
    }

    pub fn error(&self, location: Location, cause: impl ToString) -> ReadError {
        ReadError::new(self.describe(location), cause)
    }

    /// Names the file without its folder, since it goes into reports that are passed on.
    pub fn warning(&self, tally: &Tally, what: impl std::fmt::Display) -> Option<String> {
        let Location { file, line } = tally.first?;
        let path = Path::new(&self.0[file as usize]);
        let name = path.file_name().unwrap_or(path.as_os_str()).display();
        let others =
            if tally.count > 1 { format!(" ({} such in all)", tally.count) } else { String::new() };
        Some(format!("{WARNING}{name}, line {line}: {what}{others}"))
    }

    pub fn general_error(&self, cause: impl ToString) -> ReadError {
        match &self.0[..] {
            [only] => ReadError::new(only, cause),
            all => ReadError::new(format!("{} and {} more files", all[0], all.len() - 1), cause),
        }
    }
}
