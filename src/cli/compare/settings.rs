//! The flags of `compare`, checked against one another and turned into arms, a fleet and settings.

use indexmap::IndexSet;

use super::flags::{Flags, FleetKind};
use crate::cli::{policies, values};
use crate::engine::Profile;
use crate::experiment::failure::Failure;
use crate::experiment::{Arm, Servers, Testbed};
use crate::load::Served;
use crate::run::{Axis, Replication, RunSettings, Withheld};
use crate::trace::Trace;

const DEFAULT_POLICIES: [&str; 6] =
    ["leastdelay", "leastwork", "unified_ab", "unified_def", "sticky", "lmetric"];
const DEFAULT_WORKERS: usize = 8;
const SIMULATED_REPEATS: u32 = 10;

impl Flags {
    fn is_on_running_servers(&self) -> bool {
        !(self.worker_urls.is_empty() && self.router.is_empty())
    }

    fn is_simulated(&self) -> bool {
        !self.is_on_running_servers() && self.fleet != Some(FleetKind::Mock)
    }

    pub(super) fn check_tenants(&self, trace: &Trace) -> Result<(), Failure> {
        self.slo.check_tenants(trace)?;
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
            self.sweep.iter().flat_map(|sweep| &sweep.points).any(|p| p.axis == Axis::Replicas);
        let is_real = !self.is_simulated();
        if is_real && self.scaling.settings().is_some() {
            return Err(Failure::input("--autoscale works only in simulation"));
        }
        if is_real && self.explain.is_some() {
            return Err(Failure::input(
                "--explain works only in simulation: a running router has POST /explain",
            ));
        }
        for arm in &self.policy {
            if let (Arm::Program(program), true) = (arm, is_real) {
                return Err(Failure::Input(program.refusal()));
            }
        }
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

    pub(super) fn arms(&self) -> Result<Vec<Arm>, Failure> {
        let only_routers = self.worker_urls.is_empty() && !self.router.is_empty();
        let policies = match (self.policy.is_empty(), only_routers) {
            (true, false) => DEFAULT_POLICIES
                .map(policies::arm)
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
        let arms: Vec<Arm> = policies.into_iter().chain(self.router.clone()).collect();
        Arm::check_names(&arms).map_err(Failure::Input)?;
        Ok(arms)
    }

    pub(super) async fn fleet_and_settings(
        &self,
        command: &[String],
    ) -> Result<(Testbed, RunSettings), Failure> {
        self.refuse_what_is_only_simulated()?;
        if self.scenario.is_some() && self.is_on_running_servers() {
            return Err(Failure::input(
                "--scenario can't act on the servers of --worker-urls or --router: it needs simulated workers, or --fleet mock",
            ));
        }
        let fleet = self.fleet().await?;
        let settings = self.settings(&self.arms()?, &fleet, command.to_vec())?;
        Ok((fleet, settings))
    }

    async fn fleet(&self) -> Result<Testbed, Failure> {
        self.gpus.groups(self.worker_urls.len())?;
        if !self.is_on_running_servers() {
            if self.restart.restart().is_some() {
                return Err(Failure::input(
                    "--restart-command needs --worker-urls or --router: modelled workers always start afresh",
                ));
            }
            return Ok(match self.fleet {
                Some(FleetKind::Mock) => Testbed::Mock(self.access.servers(
                    self.access.access()?,
                    Served::default(),
                    self.prompt_format,
                )?),
                _ => Testbed::Simulated,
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
        Ok(Testbed::Running(Servers {
            workers: self.worker_urls.clone(),
            restart: self.restart.restart(),
            kv_tokens: self
                .kv_tokens
                .or(self.profile.first().map(|(_, profile)| profile.published_kv_tokens()))
                .unwrap_or(servers.kv_tokens),
            ..servers
        }))
    }

    /// With their names.
    fn profiles(&self) -> Result<(Vec<String>, Vec<Profile>), Failure> {
        let mut named = self.profile.clone();
        if named.is_empty() && !self.is_on_running_servers() {
            named.push(values::named_profile(Profile::DEFAULT_NAME).map_err(Failure::Input)?);
        }
        let (names, given): (_, Vec<_>) = values::with_short_names(named).into_iter().unzip();
        Ok((names, if self.is_on_running_servers() { given } else { self.adjusted(&given)? }))
    }

    /// The profiles with what flags say of modelled workers.
    pub(super) fn adjusted(&self, profiles: &[Profile]) -> Result<Vec<Profile>, Failure> {
        let adjust = |profile: &Profile| {
            let changed = Profile {
                kv_tokens: self.kv_tokens.unwrap_or(profile.kv_tokens),
                offload_tokens: self.offload_tokens.unwrap_or(profile.offload_tokens),
                scheduling_policy: self.scheduling_policy.unwrap_or(profile.scheduling_policy),
                ..profile.clone()
            };
            changed.checked().map_err(|error| Failure::Input(format!("--kv-tokens: {error}")))
        };
        profiles.iter().map(adjust).collect()
    }

    fn settings(
        &self,
        arms: &[Arm],
        fleet: &Testbed,
        command: Vec<String>,
    ) -> Result<RunSettings, Failure> {
        let (workers, repeats, prompts) = match fleet {
            Testbed::Simulated => (DEFAULT_WORKERS, SIMULATED_REPEATS, None),
            Testbed::Mock(servers) => (DEFAULT_WORKERS, 1, Some(servers.prompt_settings())),
            Testbed::Running(servers) => {
                (servers.workers.len(), 1, Some(servers.prompt_settings()))
            }
        };
        let (profile_names, profiles) = self.profiles()?;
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
            workers: self.workers.or(self.scaling.max_workers()).unwrap_or(workers),
            prefill_workers: self.prefill_workers,
            prefill_profile: self.adjusted(self.prefill_profile.as_slice())?.pop(),
            worker_urls: self.worker_urls.iter().map(ToString::to_string).collect(),
            profiles,
            profile_names,
            kv_tokens: if let Testbed::Running(servers) = fleet {
                Some(servers.kv_tokens)
            } else {
                None
            },
            max_hold_secs: self.max_hold_secs,
            replication: match fleet {
                Testbed::Simulated => self.replicas.replication(),
                _ => Replication::default(),
            },
            withheld: self.withhold.iter().copied().collect(),
            tenant_weights: self.tenant_weights.iter().cloned().collect(),
            token_timeout_secs: matches!(fleet, Testbed::Simulated)
                .then(|| self.access.token_timeout_secs.as_secs_f64()),
            speed: self.speed,
            scaled_clock: matches!(fleet, Testbed::Mock(_)),
            prompts,
            slo: self.slo.slo(),
            tenant_slos: self.slo.tenant_slos(),
            rank_by: self.rank_by.clone(),
            warmup_secs: self.warmup.warmup_secs,
            sweep: None,
            scenario: None,
            autoscale: self.scaling.settings(),
            timeline: self.timeline,
            command,
        })
    }
}
