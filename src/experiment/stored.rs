//! Finds and loads the runs that a folder holds, and writes their reports again.

use std::fs;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::report::{
    Comparison, Figures, Findings, RunSummary, Sweep, write_comparison, write_single, write_sweep,
};
use crate::run::{FileError, Run, RunInfo};

pub(super) const RUNS: &str = "runs";

pub(super) fn below(folder: &Path, depth: usize) -> impl Iterator<Item = PathBuf> + use<> {
    let walk = walkdir::WalkDir::new(folder).follow_links(true).min_depth(depth).max_depth(depth);
    walk.sort_by_file_name().into_iter().flatten().map(walkdir::DirEntry::into_path)
}

pub(super) fn runs_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    below(&folder.join(RUNS), 3).filter(|run| Run::is_in(run))
}

/// The subfolders that hold points of a sweep.
pub(super) fn points_in(folder: &Path) -> Vec<PathBuf> {
    let is_point = |point: &PathBuf| {
        let info = runs_in(point).next().and_then(|run| RunInfo::load(&run).ok());
        info.is_some_and(|info| {
            info.settings.sweep.is_some_and(|at| point.ends_with(at.folder_name()))
        })
    };
    below(folder, 1).filter(is_point).collect()
}

/// What a folder holds.
pub(crate) enum Results {
    Single(Comparison),
    Comparison(Comparison),
    Sweep(Vec<(PathBuf, Comparison)>),
}

impl Results {
    pub fn load(folder: &Path) -> Result<Self, FileError> {
        fs::read_dir(folder).map_err(|error| FileError::new(folder, error))?;
        let load = |runs: Vec<PathBuf>| {
            let summaries = runs.par_iter().map(|run| Ok(RunSummary::of(&Run::load(run)?)));
            let comparison = Comparison::new(summaries.collect::<Result<_, FileError>>()?);
            comparison.ok_or_else(|| {
                FileError::new(
                    folder,
                    "it holds no run: give a folder that compare or replay wrote",
                )
            })
        };
        if Run::is_in(folder) {
            let whole = std::path::absolute(folder).unwrap_or_default();
            if let Some(runs) = whole.ancestors().nth(3).filter(|runs| runs.ends_with(RUNS))
                && RunInfo::load(folder)?.settings.planned_runs() > 1
            {
                let comparison = runs.parent().unwrap_or(runs).display();
                let cause = format!("it is one run of a comparison: give {comparison}");
                return Err(FileError::new(folder, cause));
            }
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
        figures: Figures,
    ) -> Result<(Findings, Option<Comparison>), FileError> {
        match self {
            Self::Single(run) => Ok((write_single(folder, &run, figures)?, Some(run))),
            Self::Comparison(runs) => Ok((write_comparison(folder, &runs, figures)?, Some(runs))),
            Self::Sweep(points) => {
                points.iter().try_for_each(|(point, runs)| {
                    write_comparison(point, runs, figures).map(drop)
                })?;
                let sweep = Sweep::new(points.into_iter().map(|(_, runs)| runs).collect());
                Ok((
                    write_sweep(
                        folder,
                        &sweep.ok_or_else(|| FileError::new(folder, "it holds no run"))?,
                        figures,
                    )?,
                    None,
                ))
            }
        }
    }

    /// The failed requests that no scenario accounts for.
    pub fn unplanned_failures(&self) -> usize {
        match self {
            Self::Single(runs) | Self::Comparison(runs) => runs.unplanned_failures(),
            Self::Sweep(points) => points.iter().map(|(_, runs)| runs.unplanned_failures()).sum(),
        }
    }
}
