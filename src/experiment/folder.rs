//! Claims an experiment's folder, and gives each run its place there.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde_json::json;

use super::stored::{RUNS, below, runs_in};
use super::{Experiment, Job};
use crate::run::{FORMAT_VERSION, FileError, Run, write_json};

const DEFAULT_PARENT: &str = "results";
/// Marks a folder as a run's. It is written first, and so also shows that the folder can be written.
const MARKER: &str = "warmlane.json";

/// What any command may write at the top of its folder.
const OUTPUTS: &str = "agreement.md bench.json capacity.json figs fleet gpu.jsonl index.html plan.json report.json \
    requests.jsonl runs summary.csv summary.md sweep.json thinktime.json tracets.json verdict.json \
    vllm-bench.json workload.toml";

/// Makes the folder for a new run: the one given, unless something there would be lost, or else a
/// dated one.
pub(crate) fn claim_folder(given: Option<&Path>, kind: &str) -> Result<PathBuf, FileError> {
    let folder = match given {
        Some(folder) if holds_a_run(folder) => {
            let resume = if kind == "compare" { ", or add --resume to continue it" } else { "" };
            let cause = format!("it holds a run already: choose another --out{resume}");
            return Err(FileError::new(folder, cause));
        }
        Some(folder) => {
            refuse_to_replace(folder, OUTPUTS.split(' '))?;
            fs::create_dir_all(folder).map_err(|error| cannot_make(folder, &error))?;
            folder.to_owned()
        }
        None => make_dated_folder(kind)?,
    };
    write_json(&folder.join(MARKER), &json!({"version": FORMAT_VERSION, "command": kind}))?;
    Ok(folder)
}

/// Fails if the folder has anything by one of these names.
pub(crate) fn refuse_to_replace<'a>(
    folder: &Path,
    names: impl IntoIterator<Item = &'a str>,
) -> Result<(), FileError> {
    let Some(name) = names.into_iter().find(|name| folder.join(name).exists()) else {
        return Ok(());
    };
    let cause = format!("it holds `{name}`, which a run may replace: choose another --out");
    Err(FileError::new(folder, cause))
}

/// A marker alone is left by a command that failed before its first request. The points of a sweep
/// and the runs of a comparison have none of their own.
fn holds_a_run(folder: &Path) -> bool {
    let is_marked = folder.join(MARKER).exists() && below(folder, 1).nth(1).is_some();
    is_marked || Run::is_in(folder) || runs_in(folder).next().is_some()
}

fn cannot_make(folder: &Path, error: &io::Error) -> FileError {
    FileError::new(folder, format!("cannot make the folder: {error}"))
}

fn make_dated_folder(kind: &str) -> Result<PathBuf, FileError> {
    let parent = Path::new(DEFAULT_PARENT);
    fs::create_dir_all(parent).map_err(|error| cannot_make(parent, &error))?;
    let name = format!("{}-{kind}", jiff::Timestamp::now().strftime("%Y-%m-%dT%H%M%SZ"));
    let mut folder = parent.join(&name);
    let mut number = 1;
    loop {
        match fs::create_dir(&folder) {
            Ok(()) => return Ok(folder),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            Err(error) => return Err(cannot_make(&folder, &error)),
        }
        folder = parent.join(format!("{name}-{number}"));
    }
}

impl Experiment {
    pub(super) fn folder_of(&self, job: &Job<'_>) -> PathBuf {
        self.folder
            .join(RUNS)
            .join(job.mode.to_string())
            .join(job.arm.name())
            .join(job.repeat.to_string())
    }
}
