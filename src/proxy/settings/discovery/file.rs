//! Workers listed in a file.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tower::BoxError;

use super::source::{Found, Source};
use crate::formats::version;
use crate::proxy::settings::worker_spec::{ListError, WorkerSpec};

const FORMAT_VERSION: i64 = 1;
const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Debug)]
pub(crate) struct WorkerFile(pub PathBuf);

impl fmt::Display for WorkerFile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(formatter)
    }
}

impl Source for WorkerFile {
    fn look_up(&self, ranks: u32) -> Result<Found, BoxError> {
        Ok(workers_in(&read(&self.0)?, ranks)?.into())
    }
}

/// None quotes the file, since a wrong URL may hold a password.
#[derive(Debug, thiserror::Error)]
enum ListingError {
    #[error("line {line}: {cause}")]
    Syntax { line: usize, cause: String },
    #[error("entry {place} of `{key}`: {cause}")]
    Entry { key: &'static str, place: usize, cause: String },
    #[error("{0}")]
    Version(String),
    #[error(transparent)]
    List(#[from] ListError),
}

/// The path is opened afresh each time, so a swapped link or a renamed file is followed.
pub(super) fn read(path: &Path) -> io::Result<String> {
    let text = io::read_to_string(File::open(path)?.take(MAX_FILE_BYTES + 1))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        let limit = format!("it is over the limit of {} MiB", MAX_FILE_BYTES >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, limit));
    }
    Ok(text)
}

/// TOML and not a URL to a line, since half of such a list would pass for a whole one.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Listing {
    version: Option<i64>,
    worker_urls: Vec<String>,
    #[serde(default)]
    gpus: Vec<String>,
}

fn workers_in(text: &str, ranks: u32) -> Result<Vec<WorkerSpec>, ListingError> {
    let listing: Listing = toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        // A value of the wrong type is quoted, and may be a URL with a password.
        let cause = Some(error.message()).filter(|cause| !cause.contains('@'));
        let cause = cause.unwrap_or("expected a list").to_owned();
        ListingError::Syntax { line: before.matches('\n').count() + 1, cause }
    })?;
    if let Some(found) = listing.version {
        version::check(&found, FORMAT_VERSION).map_err(ListingError::Version)?;
    }
    let urls = parse_each("worker_urls", &listing.worker_urls)?;
    let gpus = parse_each("gpus", &listing.gpus)?;
    Ok(WorkerSpec::list(&urls, ranks, &gpus)?)
}

fn parse_each<T>(key: &'static str, entries: &[String]) -> Result<Vec<T>, ListingError>
where
    T: std::str::FromStr<Err: fmt::Display>,
{
    let parse = |(place, entry): (usize, &String)| {
        T::from_str(entry).map_err(|cause| ListingError::Entry {
            key,
            place,
            cause: cause.to_string(),
        })
    };
    (1..).zip(entries).map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_list_passes_for_the_whole() {
        let text = "version = 1\nworker_urls = [\n  \"http://a:8000\",\n  \"http://b:8000\",\n]";
        assert_eq!(workers_in(text, 1).unwrap().len(), 2);
        for end in 0..text.len() {
            assert!(workers_in(&text[..end], 1).is_err(), "{end}");
        }
    }

    #[test]
    fn a_wrong_list_is_told_what_is_wrong() {
        let many = format!("worker_urls = {:?}", ["a", "b"].map(|host| format!("http://{host}")));
        for (text, ranks, cause) in [
            ("", 1, "`worker_urls`"),
            ("worker_urls = []\nurls = []", 1, "line 2: unknown field `urls`"),
            ("worker_urls = 'http://me:key@a'", 1, "line 1: expected a list"),
            ("worker_urls = []\nversion = 2", 1, "reads version 1"),
            ("worker_urls = ['http://a', 'b:1']", 1, "entry 2 of `worker_urls`: expected a URL"),
            ("worker_urls = ['http://a', 'http://A/']", 1, "http://a is listed twice"),
            ("worker_urls = ['http://a']\ngpus = ['0']", 2, "1 GPU entries for 2 workers"),
            (&many, 5001, "the limit is 10000"),
        ] {
            let error = workers_in(text, ranks).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        assert_eq!(workers_in("worker_urls = []", 1).unwrap(), []);
    }
}
