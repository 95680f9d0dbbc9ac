//! The fewest GPUs that meet an SLO: the capacity search, over ways to build a worker and to route.

mod answer;
mod candidates;
mod commands;
mod findings;
mod floor;
mod tables;

use std::io::Write;

use rayon::prelude::*;
use tokio_util::sync::CancellationToken;

use self::answer::{Plan, Range, SizedFleet, counted};
use self::candidates::{Candidate, Rejected};
pub(crate) use self::candidates::{Choices, Space};
use self::floor::Floor;
use crate::calibrate::usual_error;
use crate::engine::Profile;
use crate::experiment::failure::Failure;
use crate::experiment::{Arm, Experiment, MOST_WORKERS, Watch, fewest_workers};
use crate::report::{Figures, Findings, Standing, write_comparison, write_page};
use crate::run::{Objective, RunSettings, Slo, write_file, write_json};

const FIRST_GUESS_GPUS: usize = 16;
/// The error that is allowed for in a measured profile, in percent.
const MEASURED_ERROR: f64 = 10.0;
const FLEET_FOLDER: &str = "fleet";
/// Within that folder.
const ONE_LOST_FOLDER: &str = "one-lost";

/// `base` has the trace, the policies and the folder. Its first policy is tried with every
/// candidate, and the others with the best of those.
pub(crate) struct Planner<'a> {
    pub base: &'a Experiment,
    /// What `--policy` takes for each of its arms.
    pub policies: &'a [String],
    pub slo: Slo,
    pub stop: &'a CancellationToken,
}

fn keep<T, E>(outcomes: Vec<Result<T, E>>, found: &mut Vec<T>, missed: &mut Vec<E>) {
    for outcome in outcomes {
        match outcome {
            Ok(one) => found.push(one),
            Err(one) => missed.push(one),
        }
    }
}

/// The numbers of prefill workers to try in place of a fleet of this size.
fn splits_of(workers: usize) -> Vec<usize> {
    let mut splits = Vec::from([8, 4, 2].map(|part| workers.div_ceil(part)));
    splits.dedup();
    // A split that is no smaller is not worth its trouble.
    splits.retain(|prefill_workers| prefill_workers + 1 < workers);
    splits
}

impl<'a> Planner<'a> {
    pub async fn run(&self, choices: &'a Choices) -> Result<Findings, Failure> {
        let mut fleets = Vec::new();
        let mut rejected = choices.rejected.clone();
        let groups = choices.search_groups().into_par_iter().with_max_len(1);
        let outcomes = groups.flat_map_iter(|group| self.size_each(&group));
        keep(outcomes.collect(), &mut fleets, &mut rejected);
        let order =
            |fleet: &SizedFleet<'_>| (fleet.gpus, fleet.prefill_workers, fleet.candidate.changes());
        fleets.sort_by_key(order);
        if let Some(best) = fleets.first().cloned() {
            let chunked = choices.with_chunk_limits(best.candidate).par_iter();
            let chunked = chunked.map(|one| self.size(one, 0, best.workers, MOST_WORKERS));
            keep(chunked.collect(), &mut fleets, &mut rejected);
            fleets.sort_by_key(order);
        }
        if let Some(best) = fleets.first().cloned() {
            let with_policy = |policy: usize| {
                let found = self.size(best.candidate, policy, best.workers, MOST_WORKERS);
                found.map_err(|missed| Rejected {
                    worker: format!("the policy {}", self.policies[policy]),
                    ..missed
                })
            };
            let others = (1..self.policies.len()).into_par_iter().map(with_policy);
            keep(others.collect(), &mut fleets, &mut rejected);
            fleets.sort_by_key(order);
        }
        let mut splits_tried = Vec::new();
        if let Some(best) = fleets.first().cloned() {
            splits_tried = splits_of(best.workers);
            let splits = splits_tried.par_iter().filter_map(|&prefill| self.split(&best, prefill));
            fleets.par_extend(splits);
            fleets.sort_by_key(order);
        }
        let range = fleets.first().map(|best| self.range_of(best));
        if self.stop.is_cancelled() {
            return Err(Failure::Interrupted);
        }
        self.base.arms.iter().try_for_each(Arm::check)?;
        let Self { base, policies, .. } = *self;
        let objective = self.objective();
        let plan = Plan {
            objective,
            base,
            policies,
            choices,
            fleets,
            rejected,
            splits_tried,
            range,
            standing: None,
            with_one_lost: None,
        };
        self.publish(plan).await
    }

    fn objective(&self) -> Objective<'a> {
        Objective { slo: self.slo, tenants: &self.base.settings.tenant_slos }
    }

    /// Only a group's cheapest fleet matters, so each search after the first tries only fewer GPUs.
    /// That mostly takes one run, which ends as soon as it has missed the SLO.
    fn size_each(&self, group: &[&'a Candidate]) -> Vec<Result<SizedFleet<'a>, Rejected>> {
        let mut outcomes = Vec::new();
        let mut fewest_gpus = None::<usize>;
        for &candidate in group {
            let each = candidate.gpus_per_worker as usize;
            let cheaper = fewest_gpus.map(|gpus| (gpus - 1) / each);
            let (guess, most) = match cheaper {
                Some(0) => continue,
                Some(workers) => (workers, workers),
                None => (FIRST_GUESS_GPUS.div_ceil(each), MOST_WORKERS),
            };
            let outcome = self.size(candidate, 0, guess, most);
            if let Ok(fleet) = &outcome {
                fewest_gpus = Some(fleet.gpus);
            }
            if outcome.is_ok() || cheaper.is_none() {
                outcomes.push(outcome);
            }
        }
        outcomes
    }

    fn size(
        &self,
        candidate: &'a Candidate,
        policy: usize,
        guess: usize,
        most: usize,
    ) -> Result<SizedFleet<'a>, Rejected> {
        let arm = &self.base.arms[policy];
        let policy = &self.policies[policy];
        let worker = candidate.to_string();
        let found = self.search(&self.with(&candidate.timing, guess, 0), arm, most);
        match &found {
            _ if self.stop.is_cancelled() || arm.check().is_err() => {}
            Ok(workers) => tracing::info!("{worker}, {policy}: {}", counted(*workers, "worker")),
            Err(reason) => tracing::info!("{worker}, {policy}: {reason}"),
        }
        let fleet = |workers| SizedFleet {
            gpus: workers * candidate.gpus_per_worker as usize,
            workers,
            prefill_workers: 0,
            policy,
            arm,
            candidate,
        };
        found.map(fleet).map_err(|reason| Rejected { worker, reason })
    }

    /// A fleet with this many prefill workers, if one is smaller than `whole`.
    fn split(&self, whole: &SizedFleet<'a>, prefill_workers: usize) -> Option<SizedFleet<'a>> {
        let most = whole.workers - 1;
        let start = self.with(&whole.candidate.timing, most, prefill_workers);
        let workers = self.search(&start, whole.arm, most).ok()?;
        tracing::info!("with {}: {workers} in all", counted(prefill_workers, "prefill worker"));
        let gpus = workers * whole.candidate.gpus_per_worker as usize;
        Some(SizedFleet { gpus, workers, prefill_workers, ..*whole })
    }

    /// The fewest workers of the kind that `start` has.
    fn search(&self, start: &Experiment, arm: &Arm, most: usize) -> Result<usize, String> {
        self.check_floor(&start.settings.profiles[0])?;
        // With more workers than sessions, every request could run alone.
        let trace = &self.base.workload.info;
        let most = (2 * trace.concurrent_sessions.unwrap_or(trace.sessions)).min(most);
        fewest_workers(start, arm, self.slo, most, self.stop)
            .ok_or_else(|| format!("the SLO was missed with up to {}", counted(most, "worker")))
    }

    /// Rules a profile out without a simulation, if its requests are too slow even alone.
    fn check_floor(&self, profile: &Profile) -> Result<(), String> {
        let longest = self.base.workload.trace.longest_request();
        let limit = profile.longest_request();
        if longest > limit {
            let bound = if profile.is_limited_by_its_pool() { "KV pool" } else { "context length" };
            return Err(format!(
                "the {bound} is too small for the longest request, of {longest} tokens"
            ));
        }
        let floor = Floor::of(self.base, profile, self.objective());
        if floor.ok_or("--warmup-secs leaves no request to judge")?.pass_rate < self.slo.target {
            return Err("too many requests miss the SLO even alone on an idle worker".to_owned());
        }
        Ok(())
    }

    fn range_of(&self, best: &SizedFleet<'_>) -> Range {
        let Candidate { timing, gpus_per_worker, .. } = best.candidate;
        let extrapolated = timing.extrapolation_caveat(self.base.workload.info.longest_prompt);
        let error = timing.estimate_error.or(extrapolated.map(|_| usual_error()));
        let error = error.unwrap_or(MEASURED_ERROR);
        // With other timings, another split or none may be the best.
        let splits = match best.prefill_workers {
            0 => vec![0],
            workers => vec![0, workers, workers + 1],
        };
        let gpus = |factor: f64| {
            let workers = splits.iter().filter_map(|&prefill| {
                let start =
                    self.with(&timing.slowed(factor), best.workers.max(prefill + 1), prefill);
                self.search(&start, best.arm, MOST_WORKERS).ok()
            });
            Some(workers.min()? * *gpus_per_worker as usize)
        };
        tracing::info!("trying workers that are {error:.0}% faster and slower");
        let factor = 1.0 + error / 100.0;
        let (gpus_if_faster, gpus_if_slower) =
            rayon::join(|| gpus(factor.recip()), || gpus(factor));
        // Near the limit, a slower worker can happen to pass where a faster one fails.
        Range {
            error_percent: error,
            gpus_if_faster: gpus_if_faster.map_or(best.gpus, |gpus| gpus.min(best.gpus)),
            gpus_if_slower: gpus_if_slower.map(|gpus| gpus.max(best.gpus)),
        }
    }

    fn with(&self, profile: &Profile, workers: usize, prefill_workers: usize) -> Experiment {
        let settings = RunSettings {
            profiles: vec![profile.clone()],
            workers,
            prefill_workers,
            ..self.base.settings.clone()
        };
        Experiment { settings, folder: self.base.folder.join(FLEET_FOLDER), ..self.base.clone() }
    }

    /// One run of the whole trace with a worker less, as while a lost one is being replaced.
    async fn lose_a_worker(
        &self,
        mut fleet: Experiment,
        arm: &Arm,
    ) -> Result<Option<Standing>, Failure> {
        if fleet.settings.workers == fleet.settings.prefill_workers + 1 {
            return Ok(None);
        }
        fleet.settings.workers -= 1;
        fleet.settings.repeats = 1;
        fleet.settings.policies = vec![arm.name().to_owned()];
        fleet.arms = vec![arm.clone()];
        fleet.folder.push(ONE_LOST_FOLDER);
        let compared = fleet.run(Watch { stop: self.stop, progress: &|_| () }).await?;
        Ok(compared.and_then(|compared| compared.standing(arm.name())))
    }

    /// Writes the profiles and `plan.json`, and a page with a comparison on the fleet that it recommends.
    async fn publish(&self, mut plan: Plan<'_>) -> Result<Findings, Failure> {
        let folder = &self.base.folder;
        for SizedFleet { candidate, .. } in &plan.fleets {
            write_file(&folder.join(&candidate.profile), |out| {
                out.write_all(candidate.timing.to_toml().as_bytes())
            })?;
        }
        let mut comparison = None;
        if let Some(best) = plan.fleets.first() {
            let mut fleet = self.with(&best.candidate.timing, best.workers, best.prefill_workers);
            fleet.settings.profile_names = vec![best.candidate.to_string()];
            comparison = fleet.run(Watch { stop: self.stop, progress: &|_| () }).await?;
            if let Some(compared) = &comparison {
                write_comparison(&fleet.folder, compared, Figures::Skip)?;
                plan.standing = compared.standing(best.arm.name());
            }
            plan.with_one_lost = self.lose_a_worker(fleet, best.arm).await?;
        }
        let findings = plan.findings();
        write_json(&folder.join("plan.json"), &plan.json(&findings))?;
        findings.save_markdown(&folder.join("summary.md"))?;
        write_page(
            folder,
            "How many GPUs?",
            &findings,
            &self.base.description(),
            comparison.as_ref(),
        )?;
        if self.stop.is_cancelled() { Err(Failure::Interrupted) } else { Ok(findings) }
    }
}
