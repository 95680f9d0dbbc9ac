//! Arms, modes and repeats: which runs a comparison is made of, each from a fresh state.

mod arm;
mod capacity;
mod explain;
pub(crate) mod failure;
mod fleet;
mod folder;
mod live;
mod meter;
mod mocks;
mod restart;
mod resume;
mod simulated;
mod stored;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use arm::Arm;
pub(crate) use capacity::{MOST_WORKERS, SEARCH_REPEATS, fewest_workers, search_capacity};
pub(crate) use fleet::Servers;
pub(crate) use folder::{claim_folder, refuse_to_replace};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64Mcg;
pub(crate) use restart::Restart;
pub(crate) use stored::Results;
use tokio_util::sync::CancellationToken;

use crate::dispatch::DispatchSettings;
use crate::experiment::failure::Failure;
use crate::prefix::hash_pair;
use crate::report::{Comparison, RunSummary, check_measurable};
use crate::run::{FORMAT_VERSION, RunInfo, RunSettings, Source, Status, Workload};
use crate::trace::{DispatchMode, Schedule};

/// The one that each run says it was made by.
const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// What an experiment runs on.
#[derive(Debug, Clone)]
pub(crate) enum Testbed {
    Simulated,
    /// Started afresh for each run, inside this process.
    Mock(Servers),
    Running(Servers),
}

/// How a caller follows an experiment and ends it early.
#[derive(Clone, Copy)]
pub(crate) struct Watch<'a> {
    pub stop: &'a CancellationToken,
    /// Told how many more requests have ended.
    pub progress: &'a (dyn Fn(usize) + Sync),
}

/// One run. Everything arbitrary in it follows from the seed and the repeat, and not from the arm.
#[derive(Debug, Clone, Copy)]
struct Job<'a> {
    mode: DispatchMode,
    arm: &'a Arm,
    repeat: u32,
    seed: u64,
}

impl Job<'_> {
    /// `None` for repeat 0, which is the trace as written.
    fn perturbation(&self) -> Option<u64> {
        (self.repeat > 0).then(|| hash_pair(self.seed, self.repeat.into()))
    }

    fn schedule<'a>(&self, workload: &'a Workload, speed: f64) -> Schedule<'a> {
        Schedule::new(&workload.trace, self.mode, speed, self.perturbation())
    }

    fn dispatch_settings(&self, settings: &RunSettings) -> DispatchSettings {
        let mut dispatch = DispatchSettings::for_experiment(settings.scenario.is_some());
        if let Some(secs) = settings.max_hold_secs {
            dispatch.queue.max_hold = Duration::from_secs_f64(secs);
        }
        let seed = self.perturbation().unwrap_or(self.seed);
        DispatchSettings { seed, draw_ties: self.repeat > 0, ..dispatch }
    }

    /// The order in which the router is told of the workers.
    fn worker_order(&self, workers: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..workers).collect();
        if let Some(seed) = self.perturbation() {
            order.shuffle(&mut Pcg64Mcg::seed_from_u64(!seed));
        }
        order
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Experiment {
    pub workload: Arc<Workload>,
    pub arms: Vec<Arm>,
    pub fleet: Testbed,
    pub settings: RunSettings,
    pub seed: u64,
    pub folder: PathBuf,
}

impl Experiment {
    /// In the order that they run. Arms take turns at going first, so that drift favours none.
    fn jobs(&self) -> Vec<Job<'_>> {
        let mut jobs = Vec::new();
        for repeat in 0..self.settings.repeats {
            for (place, &mode) in self.settings.modes.iter().enumerate() {
                let rotated = self.arms.iter().cycle().skip(repeat as usize + place);
                jobs.extend(rotated.take(self.arms.len()).map(|arm| Job {
                    mode,
                    arm,
                    repeat,
                    seed: self.seed,
                }));
            }
        }
        jobs
    }

    /// The number of requests in all runs.
    pub fn size(&self) -> usize {
        self.jobs().len() * self.workload.info.requests
    }

    /// That of its first run.
    pub fn description(&self) -> RunInfo {
        self.info(&self.jobs()[0])
    }

    fn info(&self, job: &Job<'_>) -> RunInfo {
        RunInfo {
            version: FORMAT_VERSION,
            warmlane: RELEASE.to_owned(),
            status: Status::Partial,
            source: match &self.fleet {
                Testbed::Simulated => Source::Simulated,
                Testbed::Running(servers) if !servers.served.is_mock => Source::Live,
                Testbed::Mock(_) | Testbed::Running(_) => Source::Mock,
            },
            mode: job.mode,
            policy: job.arm.name().to_owned(),
            definition: job.arm.definition(),
            repeat: job.repeat,
            seed: self.seed,
            trace: self.workload.info.clone(),
            settings: self.settings.clone(),
            started_idle: None,
            worker_totals: None,
            pool_tokens: self.modelled_pool_tokens(),
            working_set: None,
            fleet_sizes: Vec::new(),
        }
    }

    fn modelled_pool_tokens(&self) -> Option<u64> {
        if matches!(self.fleet, Testbed::Running(_)) || self.settings.autoscale.is_some() {
            return None;
        }
        let RunSettings { prefill_workers, workers, .. } = self.settings;
        let profiles = (prefill_workers..workers).map(|one| self.settings.lineup().profile_of(one));
        Some(profiles.map(|profile| u64::from(profile.kv_tokens)).sum())
    }

    /// Refuses to rank by a metric that these runs would not have.
    pub fn check_rank_by(&self) -> Result<(), Failure> {
        check_measurable(&self.settings, &self.workload).map_err(Failure::Input)
    }

    /// Makes every run that the folder doesn't hold complete, for as long as the servers last.
    /// `None` if stopped before the first.
    pub async fn run(&self, watch: Watch<'_>) -> Result<Option<Comparison>, Failure> {
        let (mut summaries, jobs) = self.split_off_finished()?;
        (watch.progress)(summaries.len() * self.workload.info.requests);
        match &self.fleet {
            Testbed::Simulated => summaries.extend(self.simulate_all(&jobs, watch)?),
            Testbed::Mock(servers) | Testbed::Running(servers) => {
                summaries.extend(self.replay_all(&jobs, servers, watch).await?);
            }
        }
        Ok(Comparison::new(summaries))
    }

    /// Makes only the first run, in the folder itself.
    pub async fn run_single(
        &self,
        servers: &Servers,
        watch: Watch<'_>,
    ) -> Result<Option<Comparison>, Failure> {
        let Some(job) = self.jobs().first().copied() else { return Ok(None) };
        let replayed = self.replay(&job, servers, &self.folder, watch).await?;
        Ok(Comparison::new(replayed.iter().map(|replayed| RunSummary::of(&replayed.run)).collect()))
    }
}
