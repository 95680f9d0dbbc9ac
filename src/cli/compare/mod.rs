//! `warmlane compare`.

mod autoscale;
mod flags;
mod points;
mod settings;
mod sweep;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use tokio_util::sync::CancellationToken;

pub(super) use self::flags::Flags;
use self::points::Common;
use super::report::{conclude, point_to_records};
use super::trace_flags::print_note;
use super::{console, policies, signals};
use crate::experiment::failure::Failure;
use crate::experiment::{Arm, Experiment, Results, Testbed, Watch, claim_folder, search_capacity};
use crate::report::Figures;

impl Flags {
    /// `words` are the command line from `compare` on, and `command` is the same for reports.
    pub(super) async fn run(self, words: &[OsString], command: Vec<String>) -> Result<(), Failure> {
        self.arms()?;
        let (trace, name) = self.read.read_or_bundled(&self.trace)?;
        self.check_tenants(&trace)?;
        let common = Common { trace: &trace, trace_name: &name, words, command: &command };
        let mut experiments = self.experiments(&common).await?;
        if let Some((index, repeat)) = self.explain {
            return explain(&experiments, index, repeat);
        }
        let Experiment { fleet, settings, .. } = &experiments[0];
        // A scenario is written for one size of fleet, which the search would change.
        let searches = matches!(fleet, Testbed::Simulated)
            && self.sweep.is_none()
            && self.scenario.is_none()
            && settings.autoscale.is_none()
            && !self.skip_capacity;
        let spec = self.workload_spec(&common, fleet, settings);
        let capacity = if searches { settings.slo.zip(Some(trace)) } else { None };
        experiments.iter().try_for_each(Experiment::check_rank_by)?;
        let root = self.assign_folders(&mut experiments)?;
        let notes = experiments.iter().flat_map(|experiment| &experiment.workload.trace.notes);
        notes.collect::<IndexSet<_>>().into_iter().for_each(|note| print_note(note));

        let stop = signals::stop_token()?;
        let results = self.run_all(&experiments, &root, &stop).await?;
        if let Some((slo, trace)) = capacity
            && !stop.is_cancelled()
        {
            tracing::info!("searching for each policy's capacity (--skip-capacity)");
            let at_load = |load| spec.workload(trace.clone(), load).ok();
            let found = search_capacity(&experiments[0], slo, &at_load, &stop);
            let checked = experiments[0].arms.iter().try_for_each(Arm::check);
            checked.inspect_err(|_| point_to_records(&root))?;
            found.map(|found| found.save(&root)).transpose()?;
        }
        let winner = deployable_winner(&results, &experiments[0].arms);
        let figures = if self.skip_figures { Figures::Skip } else { Figures::Draw };
        conclude(results, &root, figures, &stop)?;
        if let Some(name) = winner {
            tracing::info!(
                "to deploy the winner: {} serve --policy {name} --worker-urls URL..",
                command[0]
            );
        }
        Ok(())
    }

    /// Gives each experiment its folder, and returns the one that holds them.
    fn assign_folders(&self, experiments: &mut [Experiment]) -> Result<PathBuf, Failure> {
        let root = match &self.out {
            Some(folder) if self.resume => folder.clone(),
            out => claim_folder(out.as_deref(), "compare")?,
        };
        for experiment in experiments.iter_mut() {
            let point = experiment.settings.sweep.as_ref();
            experiment.folder =
                point.map_or_else(|| root.clone(), |point| root.join(point.folder_name()));
        }
        if self.resume {
            Experiment::check_resumable(experiments, &root)?;
        }
        Ok(root)
    }

    async fn run_all(
        &self,
        experiments: &[Experiment],
        root: &Path,
        stop: &CancellationToken,
    ) -> Result<Results, Failure> {
        let bar = console::progress_bar(experiments.iter().map(Experiment::size).sum());
        let watch = Watch { stop, progress: &|requests| bar.inc(requests as u64) };
        let mut finished = Vec::new();
        for experiment in experiments {
            let comparison = experiment.run(watch).await.inspect_err(|_| {
                tracing::info!("what had finished is in {}: go on with --resume", root.display());
            });
            let Some(comparison) = comparison? else { break };
            let is_partial = comparison.is_partial();
            finished.push((experiment.folder.clone(), comparison));
            if is_partial {
                break;
            }
        }
        match self.sweep {
            Some(_) if !finished.is_empty() => Ok(Results::Sweep(finished)),
            _ => finished
                .pop()
                .map(|(_, comparison)| Results::Comparison(comparison))
                .ok_or(Failure::Interrupted),
        }
    }
}

fn explain(experiments: &[Experiment], index: usize, repeat: u32) -> Result<(), Failure> {
    let stop = signals::stop_token()?;
    for experiment in experiments {
        for explanation in experiment.explain(index, repeat, &stop)? {
            console::print(format_args!("{}\n", explanation.findings()))?;
        }
    }
    Ok(())
}

/// The winner's name, if `serve` knows it by that.
fn deployable_winner(results: &Results, arms: &[Arm]) -> Option<String> {
    let Results::Comparison(comparison) = results else { return None };
    let named = policies::named(comparison.winner()?).ok()?;
    let is_named =
        |arm: &Arm| matches!(arm, Arm::Policy(policy) if policy.definition() == named.definition());
    arms.iter().any(is_named).then(|| named.name().to_owned())
}
