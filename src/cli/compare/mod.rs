//! `warmlane compare`.

mod flags;
mod sweep;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexSet;
use tokio_util::sync::CancellationToken;

pub(super) use self::flags::Flags;
use self::flags::FleetKind;
use super::report::conclude;
use super::trace_flags::{Recipe, print_note};
use super::{console, signals, values};
use crate::engine::Profile;
use crate::experiment::{
    Arm, Experiment, Fleet, Results, Servers, Watch, claim_folder, search_capacity,
};
use crate::failure::Failure;
use crate::load::Served;
use crate::routing::PolicySpec;
use crate::run::{Axis, Replication, RunSettings, Withheld};
use crate::trace::{Shaping, Trace};

const DEFAULT_POLICIES: [&str; 6] =
    ["leastdelay", "leastwork", "unified_ab", "unified_def", "sticky", "lmetric"];
const DEFAULT_WORKERS: usize = 8;
const SIMULATED_REPEATS: u32 = 10;
const MAX_NAME_BYTES: usize = 200;

impl Flags {
    pub(super) async fn run(self, command: Vec<String>) -> Result<(), Failure> {
        let arms = self.arms()?;
        let (trace, name) = self.read.read_or_bundled(self.trace.as_deref())?;
        self.refuse_what_is_only_simulated()?;
        self.check_tenants(&trace)?;
        let fleet = self.fleet().await?;
        let settings = self.settings(&arms, &fleet, command)?;
        let model_limit = match &fleet {
            Fleet::Running(servers) => servers.served.max_tokens,
            _ => settings.profiles.iter().map(Profile::longest_request).min(),
        };
        let recipe = Recipe {
            name,
            shaping: Shaping { model_limit, ..self.shape.shaping() },
            seed: self.seed,
            modes: settings.modes.clone(),
        };
        let searches =
            matches!(fleet, Fleet::Simulated) && self.sweep.is_none() && !self.skip_capacity;
        let capacity = settings.slo.filter(|_| searches).map(|slo| (slo, trace.clone()));
        let mut experiments = self.experiments(trace, &recipe, arms, fleet, settings)?;
        experiments.iter().try_for_each(Experiment::check_rank_by)?;
        let root = self.place(&mut experiments)?;
        let notes = experiments.iter().flat_map(|experiment| &experiment.workload.trace.notes);
        notes.collect::<IndexSet<_>>().into_iter().for_each(|note| print_note(note));

        let stop = signals::stop_token()?;
        let results = self.run_all(&experiments, &root, &stop).await?;
        if let Some((slo, trace)) = capacity.filter(|_| !stop.is_cancelled()) {
            tracing::info!("searching for each policy's capacity (--skip-capacity)");
            let at_load = |load| recipe.workload(trace.clone(), load).ok();
            search_capacity(&experiments[0], slo, &at_load, &stop)
                .map(|found| found.save(&root))
                .transpose()?;
        }
        let winner = deployable_winner(&results, &experiments[0].arms);
        conclude(results, &root, &stop)?;
        if let Some(name) = winner {
            tracing::info!(
                "to deploy the winner: warmlane serve --policy {name} --worker-urls URL.."
            );
        }
        Ok(())
    }

    fn is_on_running_servers(&self) -> bool {
        !(self.worker_urls.is_empty() && self.router.is_empty())
    }

    fn is_simulated(&self) -> bool {
        !self.is_on_running_servers() && self.fleet != Some(FleetKind::Mock)
    }

    fn check_tenants(&self, trace: &Trace) -> Result<(), Failure> {
        let tenants = trace.requests.iter().filter_map(|request| request.tags().tenant.as_deref());
        let tenants: IndexSet<&str> = tenants.collect();
        if let Some((name, _)) =
            self.tenant_weights.iter().find(|(name, _)| !tenants.contains(&**name))
        {
            return Err(Failure::Input(format!(
                "--tenant-weights: the trace has no tenant `{name}`"
            )));
        }
        if !self.is_simulated() && (tenants.len() > 1 || !self.tenant_weights.is_empty()) {
            tracing::warn!("a real replay has one key, so the router takes all tenants for one");
        }
        Ok(())
    }

    fn refuse_what_is_only_simulated(&self) -> Result<(), Failure> {
        let is_swept =
            self.sweep.iter().flat_map(|sweep| &sweep.0).any(|p| p.axis == Axis::Replicas);
        let is_real = !self.is_simulated();
        if is_real && (is_swept || self.replicas.replication().replicas > 1) {
            return Err(Failure::input(
                "replicas are only simulated: to measure real ones, give their load balancer as --router",
            ));
        }
        if is_real
            && self
                .withhold
                .iter()
                .any(|what| matches!(what, Withheld::Streaming | Withheld::Tokens))
        {
            return Err(Failure::input(
                "--withhold streaming and tokens work only in simulation: a real replay always streams, and sends text with --prompt-format text",
            ));
        }
        Ok(())
    }

    fn arms(&self) -> Result<Vec<Arm>, Failure> {
        let only_routers = self.worker_urls.is_empty() && !self.router.is_empty();
        let policies = match (self.policy.is_empty(), only_routers) {
            (true, false) => DEFAULT_POLICIES
                .map(values::policy)
                .into_iter()
                .collect::<Result<_, _>>()
                .map_err(Failure::Input)?,
            (false, true) => {
                return Err(Failure::input(
                    "--policy beside --router needs the workers too: give --worker-urls",
                ));
            }
            _ => self.policy.clone(),
        };
        let arms: Vec<Arm> =
            policies.into_iter().map(Arm::Policy).chain(self.router.clone()).collect();
        let mut seen = IndexSet::new();
        for name in arms.iter().map(Arm::name) {
            let is_a_path = matches!(name, "" | "." | "..")
                || name.contains(|c: char| c == '/' || c.is_control());
            if is_a_path || name.len() > MAX_NAME_BYTES {
                return Err(Failure::Input(format!(
                    "`{name}` can't name an arm, since it can't name a folder"
                )));
            }
            // Some file systems ignore case.
            if !seen.insert(name.to_lowercase()) {
                return Err(Failure::Input(format!(
                    "two arms are named `{name}`: rename a file or a --router, or list it once"
                )));
            }
        }
        Ok(arms)
    }

    async fn fleet(&self) -> Result<Fleet, Failure> {
        self.gpus.groups(self.worker_urls.len())?;
        if !self.is_on_running_servers() {
            if self.restart.restart().is_some() {
                return Err(Failure::input(
                    "--restart-command needs --worker-urls or --router: modelled workers always start afresh",
                ));
            }
            return Ok(match self.fleet {
                Some(FleetKind::Mock) => Fleet::Mock(self.access.servers(
                    self.access.access()?,
                    Served::default(),
                    self.prompt_format,
                )?),
                _ => Fleet::Simulated,
            });
        }
        values::refuse_repeated_workers(&self.worker_urls)?;
        let routers = Vec::from_iter(self.router.iter().filter_map(Arm::address).cloned());
        let mut access = self.access.access()?;
        let mut served = access.settle_model(&self.worker_urls).await?;
        let behind_routers = access.settle_model(&routers).await?;
        if self.worker_urls.is_empty() {
            served = behind_routers;
        }
        let servers =
            self.gpus.attach(self.access.servers(access, served, self.prompt_format)?)?;
        Ok(Fleet::Running(Servers {
            workers: self.worker_urls.clone(),
            restart: self.restart.restart(),
            kv_tokens: self
                .kv_tokens
                .or(self.profile.first().map(|p| p.kv_tokens))
                .unwrap_or(servers.kv_tokens),
            ..servers
        }))
    }

    fn profiles(&self) -> Result<Vec<Profile>, Failure> {
        let mut profiles = self.profile.clone();
        if self.is_on_running_servers() {
            return Ok(profiles);
        }
        if profiles.is_empty() {
            profiles.push(values::profile(Profile::DEFAULT_NAME).map_err(Failure::Input)?);
        }
        if let Some(policy) = self.scheduling_policy {
            profiles.iter_mut().for_each(|profile| profile.scheduling_policy = policy);
        }
        let Some(kv_tokens) = self.kv_tokens else { return Ok(profiles) };
        let resized = profiles.into_iter().map(|profile| profile.with_kv_tokens(kv_tokens));
        resized
            .collect::<Result<_, _>>()
            .map_err(|error| Failure::Input(format!("--kv-tokens: {error}")))
    }

    fn settings(
        &self,
        arms: &[Arm],
        fleet: &Fleet,
        command: Vec<String>,
    ) -> Result<RunSettings, Failure> {
        let (workers, repeats, prompts) = match fleet {
            Fleet::Simulated => (DEFAULT_WORKERS, SIMULATED_REPEATS, None),
            Fleet::Mock(servers) => (DEFAULT_WORKERS, 1, Some(servers.prompt_settings())),
            Fleet::Running(servers) => (servers.workers.len(), 1, Some(servers.prompt_settings())),
        };
        Ok(RunSettings {
            policies: arms.iter().map(|arm| arm.name().to_owned()).collect(),
            modes: self
                .dispatch_mode
                .iter()
                .copied()
                .collect::<IndexSet<_>>()
                .into_iter()
                .collect(),
            repeats: self.repeats.unwrap_or(repeats),
            workers: self.workers.unwrap_or(workers),
            worker_urls: self.worker_urls.iter().map(ToString::to_string).collect(),
            profiles: self.profiles()?,
            kv_tokens: if let Fleet::Running(servers) = fleet {
                Some(servers.kv_tokens)
            } else {
                None
            },
            max_hold_secs: self.max_hold_secs,
            replication: match fleet {
                Fleet::Simulated => self.replicas.replication(),
                _ => Replication::default(),
            },
            withheld: self.withhold.iter().copied().collect(),
            tenant_weights: self.tenant_weights.iter().cloned().collect(),
            token_timeout_secs: matches!(fleet, Fleet::Simulated)
                .then(|| self.access.token_timeout_secs.as_secs_f64()),
            speed: self.speed,
            scaled_clock: matches!(fleet, Fleet::Mock(_)),
            prompts,
            slo: self.slo.slo(),
            rank_by: self.rank_by.clone(),
            sweep: None,
            command,
        })
    }

    /// One for each point of the sweep, or just one. All are checked before any is run.
    fn experiments(
        &self,
        trace: Trace,
        recipe: &Recipe,
        arms: Vec<Arm>,
        fleet: Fleet,
        settings: RunSettings,
    ) -> Result<Vec<Experiment>, Failure> {
        let on = |workload| Experiment {
            workload,
            arms: arms.clone(),
            fleet: fleet.clone(),
            settings: settings.clone(),
            seed: self.seed,
            folder: PathBuf::new(),
        };
        let Some(points) = &self.sweep else {
            return Ok(vec![on(Arc::new(recipe.workload(trace, 1.0)?))]);
        };
        let mut experiments: Vec<Experiment> = Vec::new();
        for point in &points.0 {
            let mut experiment = on(match (&point.axis, experiments.first()) {
                (Axis::Load, _) => Arc::new(recipe.workload(trace.clone(), point.value)?),
                (Axis::ConcurrentSessions, _) => {
                    let recipe = recipe.with_concurrency(point.value as usize);
                    Arc::new(recipe.workload(trace.clone(), 1.0)?)
                }
                (_, None) => Arc::new(recipe.workload(trace.clone(), 1.0)?),
                (_, Some(first)) => first.workload.clone(),
            });
            sweep::move_to(&mut experiment, point)?;
            experiments.push(experiment);
        }
        Ok(experiments)
    }

    /// Gives each experiment its folder, and returns the one that holds them.
    fn place(&self, experiments: &mut [Experiment]) -> Result<PathBuf, Failure> {
        let resumed = self.out.clone().filter(|_| self.resume);
        let root = resumed.map_or_else(|| claim_folder(self.out.as_deref(), "compare"), Ok)?;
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

/// The winner's name, if `serve` knows it by that.
fn deployable_winner(results: &Results, arms: &[Arm]) -> Option<String> {
    let Results::Comparison(comparison) = results else { return None };
    let preset = PolicySpec::preset(comparison.winner()?).ok()?;
    let is_preset = |arm: &Arm| matches!(arm, Arm::Policy(policy) if policy.definition() == preset.definition());
    arms.iter().any(is_preset).then(|| preset.name().to_owned())
}
