//! Workers listed in a file.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::source::{Found, Source};
use crate::formats::version;
use crate::proxy::settings::worker_spec::WorkerSpec;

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
    fn look_up(&self, ranks: u32) -> Result<Found, String> {
        workers_in(&read(&self.0)?, ranks).map(Found::from)
    }
}

/// The path is opened afresh each time, so a swapped link or a renamed file is followed.
pub(super) fn read(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    let file = File::open(path);
    match file.and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)) {
        Ok(bytes) if bytes as u64 > MAX_FILE_BYTES => {
            Err(format!("it is over the limit of {} MiB", MAX_FILE_BYTES >> 20))
        }
        Ok(_) => Ok(text),
        Err(error) => Err(error.to_string()),
    }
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

fn workers_in(text: &str, ranks: u32) -> Result<Vec<WorkerSpec>, String> {
    let listing: Listing = toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        // A value of the wrong type is quoted, and may be a URL with a password.
        let cause = Some(error.message()).filter(|cause| !cause.contains('@'));
        format!("line {}: {}", before.matches('\n').count() + 1, cause.unwrap_or("expected a list"))
    })?;
    if let Some(found) = listing.version {
        version::check(&found, FORMAT_VERSION)?;
    }
    let urls = parse_each("worker_urls", &listing.worker_urls)?;
    let gpus = parse_each("gpus", &listing.gpus)?;
    WorkerSpec::list(&urls, ranks, &gpus)
}

/// An entry is named by its place, since a wrong URL may hold a password.
fn parse_each<T>(key: &str, entries: &[String]) -> Result<Vec<T>, String>
where
    T: std::str::FromStr<Err: fmt::Display>,
{
    let parse = |(place, entry): (usize, &String)| {
        entry.parse().map_err(|cause| format!("entry {place} of `{key}`: {cause}"))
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
            let error = workers_in(text, ranks).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert_eq!(workers_in("worker_urls = []", 1), Ok(Vec::new()));
    }
}
