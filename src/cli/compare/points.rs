//! The experiments that a command line asks for: one, or one for each point of its sweep.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, Command, FromArgMatches};

use super::flags::Flags;
use super::sweep::{SweepFlag, set_in_profiles, set_parameter, set_workers};
use crate::cli::config::in_a_line;
use crate::cli::trace_flags::WorkloadSpec;
use crate::engine::Profile;
use crate::experiment::failure::Failure;
use crate::experiment::{Experiment, Testbed};
use crate::run::{Axis, RunSettings, SweepPoint, Workload};
use crate::trace::{Shaping, Trace};

/// What `--help` calls the value of a flag that takes a number.
const NUMBERS: [&str; 6] = ["N", "X", "SECS", "MS", "TOKENS", "SHARE"];

/// What the experiments of one command have in common.
pub(super) struct Common<'a> {
    pub trace: &'a Trace,
    pub trace_name: &'a str,
    /// From `compare` on, with any config file's settings written out.
    pub words: &'a [OsString],
    /// The same as reports show it.
    pub command: &'a [String],
}

/// The flags with one number changed. `None` if no flag of that name takes a number.
fn with_flag(words: &[OsString], name: &str, value: f64) -> Option<Result<Flags, String>> {
    let command = Flags::augment_args(Command::new("compare"));
    let long = name.replace('_', "-");
    let flag = command.get_arguments().find(|flag| flag.get_long() == Some(&long))?;
    flag.get_value_names()?.first().filter(|name| NUMBERS.contains(&name.as_str()))?;
    let words = words.iter().cloned().chain([format!("--{long}={value}").into()]);
    let matches = command.args_override_self(true).try_get_matches_from(words);
    Some(
        matches
            .and_then(|matches| Flags::from_arg_matches(&matches))
            .map_err(|error| in_a_line(&error)),
    )
}

fn check_split(settings: &RunSettings) -> Result<(), Failure> {
    let RunSettings { prefill_workers, workers, .. } = *settings;
    if prefill_workers > 0 && settings.autoscale.is_some() {
        return Err(Failure::input("--autoscale can't be combined with --prefill-workers"));
    }
    if prefill_workers > 0 && prefill_workers >= workers {
        return Err(Failure::Input(format!(
            "--prefill-workers {prefill_workers} leaves none of the {workers} workers to decode"
        )));
    }
    Ok(())
}

impl Flags {
    /// All are checked before any is run.
    pub(super) async fn experiments(
        &self,
        common: &Common<'_>,
    ) -> Result<Vec<Experiment>, Failure> {
        let mut experiments = self.points(common).await?;
        experiments.iter().try_for_each(|one| check_split(&one.settings))?;
        if self.prefill_profile.is_some()
            && experiments.iter().all(|one| one.settings.prefill_workers == 0)
        {
            return Err(Failure::input("--prefill-profile needs --prefill-workers"));
        }
        if let Some(file) = &self.scenario {
            // A sweep may have given each a fleet of another size.
            for Experiment { settings, .. } in &mut experiments {
                settings.scenario = Some(file.for_workers(settings.workers)?);
            }
        }
        Ok(experiments)
    }

    async fn points(&self, common: &Common<'_>) -> Result<Vec<Experiment>, Failure> {
        let Some(sweep) = &self.sweep else {
            let (fleet, settings) = self.fleet_and_settings(common.command).await?;
            let workload = self
                .workload_spec(common, &fleet, &settings)
                .workload(common.trace.clone(), 1.0)?;
            return Ok(vec![self.experiment(Arc::new(workload), fleet, settings)?]);
        };
        let mut experiments: Vec<Experiment> = Vec::new();
        for point in &sweep.points {
            let earlier = experiments.first().map(|first| first.workload.clone());
            experiments.push(self.at_point(common, sweep, point, earlier).await?);
        }
        Ok(experiments)
    }

    async fn at_point(
        &self,
        common: &Common<'_>,
        sweep: &SweepFlag,
        point: &SweepPoint,
        earlier: Option<Arc<Workload>>,
    ) -> Result<Experiment, Failure> {
        let refusal =
            |cause: String| Failure::Input(format!("cannot --sweep `{}`: {cause}", point.axis));
        let (SweepPoint { axis, value, .. }, mut arms) = (point, self.arms()?);
        let setting = match axis {
            Axis::Parameter(name)
                if !set_parameter(&mut arms, name, *value).map_err(refusal)? =>
            {
                Some(name)
            }
            _ => None,
        };
        let changed = setting
            .and_then(|name| with_flag(common.words, name, *value))
            .transpose()
            .map_err(refusal)?;
        let flags = changed.as_ref().unwrap_or(self);
        let (fleet, mut settings) = flags.fleet_and_settings(common.command).await?;
        settings.sweep = Some(SweepPoint { points: Some(sweep.points.len()), ..point.clone() });
        let is_modelled = !matches!(fleet, Testbed::Running(_));
        match (axis, setting) {
            (Axis::Replicas, _) => settings.replication.replicas = *value as u32,
            (Axis::Profile, _) if is_modelled => {
                settings.profiles = self.adjusted(&sweep.profiles[*value as usize - 1..][..1])?;
                settings.profile_names = vec![point.name()];
            }
            (Axis::Profile, _) => {
                return Err(refusal("real workers have no profile to change".to_owned()));
            }
            (_, Some(name))
                if changed.is_none()
                    && !(is_modelled
                        && set_in_profiles(&mut settings.profiles, name, *value)
                            .map_err(refusal)?) =>
            {
                return Err(refusal("it is not `profile`, a flag that takes a number, a size or a time in a modelled worker's profile, or a parameter of a policy compared".to_owned()));
            }
            _ => {}
        }
        let spec = flags.workload_spec(common, &fleet, &settings);
        let trace = || common.trace.clone();
        let workload = match (axis, setting, earlier) {
            (Axis::Load, ..) => spec.workload(trace(), *value)?.into(),
            (Axis::ConcurrentSessions, ..) => {
                spec.with_concurrency(*value as usize).workload(trace(), 1.0)?.into()
            }
            (Axis::Workers | Axis::Replicas | Axis::Parameter(_), None, Some(workload)) => workload,
            _ if flags.read != self.read => {
                if flags.trace.iter().any(|path| !path.is_file() && !path.is_dir()) {
                    return Err(refusal("a pipe can't be read again: give a file".to_owned()));
                }
                spec.workload(flags.read.read_or_bundled(&flags.trace)?.0, 1.0)?.into()
            }
            _ => spec.workload(trace(), 1.0)?.into(),
        };
        let mut experiment = Experiment { arms, ..flags.experiment(workload, fleet, settings)? };
        if *axis == Axis::Workers {
            set_workers(&mut experiment, *value as usize)?;
        }
        Ok(experiment)
    }

    fn experiment(
        &self,
        workload: Arc<Workload>,
        fleet: Testbed,
        settings: RunSettings,
    ) -> Result<Experiment, Failure> {
        Ok(Experiment {
            workload,
            arms: self.arms()?,
            fleet,
            settings,
            seed: self.seed,
            folder: PathBuf::new(),
        })
    }

    pub(super) fn workload_spec(
        &self,
        common: &Common<'_>,
        fleet: &Testbed,
        settings: &RunSettings,
    ) -> WorkloadSpec {
        let model_limit = match fleet {
            Testbed::Running(servers) => servers.served.max_tokens,
            _ => settings
                .profiles
                .iter()
                .chain(&settings.prefill_profile)
                .map(Profile::longest_request)
                .min(),
        };
        let mut shaping = Shaping { model_limit, ..self.shape.shaping() };
        shaping.assume_appends |= settings.profiles.iter().any(Profile::is_hybrid);
        WorkloadSpec {
            name: common.trace_name.to_owned(),
            shaping,
            seed: self.seed,
            modes: settings.modes.clone(),
        }
    }
}
