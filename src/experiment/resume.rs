//! Going on with an experiment from the runs that its folder holds.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::stored::{points_in, runs_in};
use super::{Arm, Experiment, Job, RELEASE};
use crate::experiment::failure::Failure;
use crate::report::RunSummary;
use crate::run::{FileError, Run, RunInfo, Status};

impl Experiment {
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
        let infos = stored.iter().map(|run| RunInfo::load(run)).collect::<Result<Vec<_>, _>>()?;
        let is_finished = infos.len() == planned.len()
            && infos.iter().all(|info| info.status == Status::Complete);
        let other_release = infos.iter().map(|info| &info.warmlane).find(|&its| its != RELEASE);
        for (run, before) in stored.iter().zip(&infos) {
            let change = match planned.get(run) {
                Some((experiment, job)) => {
                    let mut now = experiment.info(job);
                    // Runs of 0.1.0 have no such setting.
                    if before.settings.token_timeout_secs.is_none() {
                        now.settings.token_timeout_secs = None;
                    }
                    // The same flags gave those another meaning, but with nothing to run they can't mix.
                    if is_finished && other_release.is_some() {
                        now.definition.clone_from(&before.definition);
                        now.trace.digest.clone_from(&before.trace.digest);
                    }
                    first_change("", &fixed_part(before), &fixed_part(&now))
                }
                None => Some("it is not one of the runs asked for now".to_owned()),
            };
            if let Some(change) = change {
                let cause = format!("cannot --resume, since the settings changed: {change}");
                return Err(FileError::new(run, cause).into());
            }
        }
        if let Some(release) = other_release.filter(|_| !is_finished) {
            tracing::warn!(
                "the runs so far were made by warmlane {release}, whose results may differ: see the changelog"
            );
        }
        Ok(())
    }

    /// The complete runs in the folder that still hold good, and the jobs that are left.
    pub(super) fn split_off_finished(&self) -> Result<(Vec<RunSummary>, Vec<Job<'_>>), FileError> {
        let mut finished = Vec::new();
        let mut left = Vec::new();
        for job in self.jobs() {
            let folder = self.folder_of(&job);
            let run = Run::is_in(&folder).then(|| Run::load(&folder)).transpose()?;
            // A program, or anything that it imports, may have been edited since.
            let is_same_policy = !matches!(job.arm, Arm::Program(_));
            match run.filter(|run| is_same_policy && run.info.status == Status::Complete) {
                Some(mut run) => {
                    self.bring_up_to_date(&mut run.info, &folder)?;
                    finished.push(RunSummary::of(&run));
                }
                None => left.push(job),
            }
        }
        Ok((finished, left))
    }

    /// Has a kept run judged as the new ones are, now and by `report`: the ranking, repeats or warm-up may
    /// have been changed, and runs of 0.1.0 don't say that they were closed loops.
    fn bring_up_to_date(&self, kept: &mut RunInfo, folder: &Path) -> Result<(), FileError> {
        let settings = &self.settings;
        let trace = &self.workload.info;
        if kept.settings.rank_by == settings.rank_by
            && kept.settings.repeats == settings.repeats
            && kept.settings.warmup_secs == settings.warmup_secs
            && kept.trace.concurrent_sessions == trace.concurrent_sessions
        {
            return Ok(());
        }
        kept.settings.rank_by.clone_from(&settings.rank_by);
        kept.settings.repeats = settings.repeats;
        kept.settings.warmup_secs = settings.warmup_secs;
        kept.settings.command.clone_from(&settings.command);
        kept.trace.concurrent_sessions = trace.concurrent_sessions;
        kept.save(folder)
    }
}

/// What must be the same for two runs to belong to one experiment.
fn fixed_part(info: &RunInfo) -> Value {
    let RunInfo { source, definition, seed, trace, settings, .. } = info;
    let mut fixed = json!(settings);
    fixed["command"].take();
    fixed["profile_names"].take();
    fixed["rank_by"].take();
    fixed["repeats"].take();
    fixed["warmup_secs"].take();
    // A sweep may go on with more points.
    fixed.pointer_mut("/sweep/points").map(Value::take);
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
