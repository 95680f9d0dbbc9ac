//! An experiment's folder: claiming one, finding what it holds, and going on from there.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde_json::{Value, json};

use super::{Experiment, Job};
use crate::failure::Failure;
use crate::report::{Comparison, Digest, Sweep};
use crate::run::{FORMAT_VERSION, FileError, Run, RunInfo, Status, write_json};

const RUNS: &str = "runs";
const DEFAULT_PARENT: &str = "results";
/// Marks a folder as a run's. It is written first, and so also shows that the folder can be written.
const MARKER: &str = "warmlane.json";

/// Makes the folder for a new run: the one given, unless it holds a run, or else a dated one.
pub(crate) fn claim_folder(given: Option<&Path>, kind: &str) -> Result<PathBuf, FileError> {
    let folder = match given {
        Some(folder) if holds_a_run(folder) => {
            let resume = if kind == "compare" { ", or go on with it by --resume" } else { "" };
            let cause = format!("it holds a run already: choose another --out{resume}");
            return Err(FileError::new(folder, cause));
        }
        Some(folder) => {
            fs::create_dir_all(folder).map_err(|error| cannot_make(folder, &error))?;
            folder.to_owned()
        }
        None => make_dated_folder(kind)?,
    };
    write_json(&folder.join(MARKER), &json!({"version": FORMAT_VERSION, "command": kind}))?;
    Ok(folder)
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
    let (mut folder, mut number) = (parent.join(&name), 1);
    loop {
        match fs::create_dir(&folder) {
            Ok(()) => return Ok(folder),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            Err(error) => return Err(cannot_make(&folder, &error)),
        }
        folder = parent.join(format!("{name}-{number}"));
    }
}

fn below(folder: &Path, depth: usize) -> impl Iterator<Item = PathBuf> + use<> {
    let walk = walkdir::WalkDir::new(folder).follow_links(true).min_depth(depth).max_depth(depth);
    walk.sort_by_file_name().into_iter().flatten().map(walkdir::DirEntry::into_path)
}

fn runs_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    below(&folder.join(RUNS), 3).filter(|run| Run::is_in(run))
}

/// The subfolders that hold points of a sweep.
fn points_in(folder: &Path) -> Vec<PathBuf> {
    let is_point = |point: &PathBuf| {
        let info = runs_in(point).next().and_then(|run| RunInfo::load(&run).ok());
        info.is_some_and(|info| {
            info.settings.sweep.is_some_and(|at| point.ends_with(at.folder_name()))
        })
    };
    below(folder, 1).filter(is_point).collect()
}

/// What a folder holds.
pub(crate) enum Stored {
    Single(Comparison),
    Comparison(Comparison),
    Sweep(Vec<(PathBuf, Comparison)>),
}

impl Stored {
    pub fn load(folder: &Path) -> Result<Self, FileError> {
        fs::read_dir(folder).map_err(|error| FileError::new(folder, error))?;
        let load = |runs: Vec<PathBuf>| {
            let digests = runs.par_iter().map(|run| Ok(Digest::of(&Run::load(run)?)));
            let comparison = Comparison::new(digests.collect::<Result<_, FileError>>()?);
            comparison.ok_or_else(|| {
                FileError::new(
                    folder,
                    "it holds no run: give a folder that compare or replay wrote",
                )
            })
        };
        if Run::is_in(folder) {
            return load(vec![folder.to_owned()]).map(Self::Single);
        }
        let points = points_in(folder);
        if points.is_empty() || runs_in(folder).next().is_some() {
            return load(runs_in(folder).collect()).map(Self::Comparison);
        }
        let point = |point: PathBuf| load(runs_in(&point).collect()).map(|loaded| (point, loaded));
        points.into_iter().map(point).collect::<Result<_, _>>().map(Self::Sweep)
    }

    /// Writes every output again. Returns the comparison, unless it is a sweep.
    pub fn write(
        self,
        folder: &Path,
    ) -> Result<(crate::report::Findings, Option<Comparison>), FileError> {
        use crate::report::{write_comparison, write_single, write_sweep};
        match self {
            Self::Single(run) => Ok((write_single(folder, &run)?, Some(run))),
            Self::Comparison(runs) => Ok((write_comparison(folder, &runs)?, Some(runs))),
            Self::Sweep(points) => {
                points
                    .iter()
                    .try_for_each(|(point, runs)| write_comparison(point, runs).map(drop))?;
                let sweep = Sweep::new(points.into_iter().map(|(_, runs)| runs).collect());
                Ok((
                    write_sweep(
                        folder,
                        &sweep.ok_or_else(|| FileError::new(folder, "it holds no run"))?,
                    )?,
                    None,
                ))
            }
        }
    }

    pub fn failed_requests(&self) -> usize {
        match self {
            Self::Single(runs) | Self::Comparison(runs) => runs.failed_requests(),
            Self::Sweep(points) => points.iter().map(|(_, runs)| runs.failed_requests()).sum(),
        }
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

    /// Refuses unless `root` holds runs, and each is one that these experiments would make.
    pub fn check_resumable(experiments: &[Self], root: &Path) -> Result<(), Failure> {
        let folders = points_in(root).into_iter().chain([root.to_owned()]);
        let stored: Vec<PathBuf> = folders.flat_map(|folder| runs_in(&folder)).collect();
        if stored.is_empty() {
            return Err(FileError::new(root, "it holds no run to --resume").into());
        }
        let jobs = experiments
            .iter()
            .flat_map(|e| e.jobs().into_iter().map(move |job| (e.folder_of(&job), (e, job))));
        let planned: foldhash::HashMap<_, _> = jobs.collect();
        for run in stored {
            let before = RunInfo::load(&run)?;
            let change = match planned.get(&run) {
                Some((experiment, job)) => {
                    first_change("", &fixed_part(&before), &fixed_part(&experiment.info(job)))
                }
                None => Some("it is not one of the runs asked for now".to_owned()),
            };
            if let Some(change) = change {
                let cause = format!("cannot --resume, since the settings changed: {change}");
                return Err(FileError::new(&run, cause).into());
            }
        }
        Ok(())
    }

    /// The runs that the folder holds complete, and the jobs that are left.
    pub(super) fn split_off_finished(&self) -> Result<(Vec<Digest>, Vec<Job<'_>>), FileError> {
        let (mut finished, mut left) = (Vec::new(), Vec::new());
        for job in self.jobs() {
            let folder = self.folder_of(&job);
            let run = Run::is_in(&folder).then(|| Run::load(&folder)).transpose()?;
            match run.filter(|run| run.info.status == Status::Complete) {
                Some(run) => finished.push(Digest::of(&run)),
                None => left.push(job),
            }
        }
        Ok((finished, left))
    }
}

/// What must be the same for two runs to belong to one experiment.
fn fixed_part(info: &RunInfo) -> Value {
    let RunInfo { source, definition, seed, trace, settings, .. } = info;
    let mut fixed = json!(settings);
    fixed["command"].take();
    fixed["source"] = json!(source);
    fixed["seed"] = Value::from(*seed);
    fixed["trace"] = Value::from(trace.digest.as_str());
    fixed["policy"] = definition.clone();
    fixed
}

fn first_change(name: &str, before: &Value, now: &Value) -> Option<String> {
    match (before, now) {
        _ if before == now => None,
        (Value::Object(old), Value::Object(new)) => {
            let mut keys = old.keys().chain(new.keys());
            keys.find_map(|key| {
                first_change(
                    format!("{name}.{key}").trim_start_matches('.'),
                    &before[key],
                    &now[key],
                )
            })
        }
        _ => Some(format!("`{name}` was {before} and is now {now}")),
    }
}
