//! The fewest GPUs that meet an SLO: the capacity search, over ways to build a worker and to route.

mod answer;
mod candidates;
mod findings;

use std::io::Write;

use rayon::prelude::*;
use tokio_util::sync::CancellationToken;

use self::answer::{Fleet, Range};
use self::candidates::{Candidate, Rejected};
pub(crate) use self::candidates::{Choices, Space};
use self::findings::{Plan, counted};
use crate::engine::Profile;
use crate::experiment::{Arm, Experiment, MOST_WORKERS, Watch, fewest_workers};
use crate::failure::Failure;
use crate::report::{Figures, Findings, write_comparison, write_page};
use crate::run::{RunSettings, Slo, write_file, write_json};
use crate::summary::Samples;

const FIRST_GUESS_GPUS: usize = 16;
/// The error that is allowed for in a measured profile, in percent.
const MEASURED_ERROR: f64 = 10.0;
const FLEET_FOLDER: &str = "fleet";

/// `base` has the trace, the policies and the folder. Its first policy is tried with every
/// candidate, and the others with the best of those.
pub(crate) struct Planner<'a> {
    pub base: &'a Experiment,
    pub slo: Slo,
    pub stop: &'a CancellationToken,
}

impl<'a> Planner<'a> {
    pub async fn run(&self, choices: &'a Choices) -> Result<Findings, Failure> {
        let (mut fleets, mut rejected) = (Vec::new(), choices.rejected.clone());
        let groups = choices.search_groups().into_par_iter().with_max_len(1);
        for outcome in groups.flat_map_iter(|group| self.size_each(&group)).collect::<Vec<_>>() {
            match outcome {
                Ok(fleet) => fleets.push(fleet),
                Err(reason) => rejected.push(reason),
            }
        }
        let order = |fleet: &Fleet<'_>| (fleet.gpus, fleet.candidate.levers.count());
        fleets.sort_by_key(order);
        if let Some(best) = fleets.first().cloned() {
            let with_policy = |arm| self.size(best.candidate, arm, best.workers, MOST_WORKERS).ok();
            fleets
                .extend(self.base.arms[1..].par_iter().filter_map(with_policy).collect::<Vec<_>>());
            fleets.sort_by_key(order);
        }
        let range = fleets.first().map(|best| self.range_of(best));
        if self.stop.is_cancelled() {
            return Err(Failure::Interrupted);
        }
        self.publish(Plan { slo: self.slo, base: self.base, choices, fleets, rejected, range })
            .await
    }

    /// Only a group's cheapest fleet matters, so each search after the first tries only fewer GPUs.
    /// That mostly takes one run, which ends as soon as it has missed the SLO.
    fn size_each(&self, group: &[&'a Candidate]) -> Vec<Result<Fleet<'a>, Rejected>> {
        let (mut outcomes, mut fewest_gpus) = (Vec::new(), None::<usize>);
        for &candidate in group {
            let each = candidate.gpus_per_worker as usize;
            let cheaper = fewest_gpus.map(|gpus| (gpus - 1) / each);
            let (guess, most) = match cheaper {
                Some(0) => continue,
                Some(workers) => (workers, workers),
                None => (FIRST_GUESS_GPUS.div_ceil(each), MOST_WORKERS),
            };
            let outcome = self.size(candidate, &self.base.arms[0], guess, most);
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
        arm: &'a Arm,
        guess: usize,
        most: usize,
    ) -> Result<Fleet<'a>, Rejected> {
        let (worker, policy) = (candidate.to_string(), arm.name());
        let found = self.search(&candidate.timing, arm, guess, most);
        match &found {
            _ if self.stop.is_cancelled() => {}
            Ok(workers) => tracing::info!("{worker}, {policy}: {}", counted(*workers, "worker")),
            Err(reason) => tracing::info!("{worker}, {policy}: {reason}"),
        }
        let fleet = |workers| Fleet {
            gpus: workers * candidate.gpus_per_worker as usize,
            workers,
            policy,
            candidate,
        };
        found.map(fleet).map_err(|reason| Rejected { worker, reason })
    }

    fn search(
        &self,
        profile: &Profile,
        arm: &Arm,
        guess: usize,
        most: usize,
    ) -> Result<usize, String> {
        self.check_floor(profile)?;
        // With more workers than sessions, every request already runs alone.
        let trace = &self.base.workload.info;
        let most = (2 * trace.concurrent_sessions.unwrap_or(trace.sessions)).min(most);
        fewest_workers(&self.with(profile, guess), arm, self.slo, most, self.stop)
            .ok_or_else(|| format!("the SLO was missed with up to {most} workers"))
    }

    /// Rules a profile out without a simulation, if its requests are too slow even alone.
    fn check_floor(&self, profile: &Profile) -> Result<(), String> {
        let (workload, profiles) = (&self.base.workload, std::slice::from_ref(profile));
        let longest = workload.trace.longest_request();
        if longest > profile.longest_request() {
            return Err(format!(
                "its longest possible request is {} tokens, and the trace has one of {longest}",
                profile.longest_request()
            ));
        }
        let alone = Vec::from_iter(
            (0..workload.info.requests).map(|index| workload.record_alone(index, profiles)),
        );
        let share = alone.iter().filter(|record| record.meets(self.slo)).count() as f64
            / alone.len() as f64;
        if share >= self.slo.target {
            return Ok(());
        }
        let needed =
            |latency: Samples| latency.interpolated(self.slo.target).unwrap_or_default().ceil();
        Err(format!(
            "only {:.1}% of requests would meet the SLO even alone on an idle worker with every possible hit, where the \
             same share needs a TTFT of {} ms and a TPOT of {} ms",
            (1000.0 * share).floor() / 10.0,
            needed(alone.iter().filter_map(|record| record.ttft_ms()).collect()),
            needed(alone.iter().filter_map(|record| record.tpot_ms()).collect()),
        ))
    }

    fn range_of(&self, best: &Fleet<'_>) -> Range {
        let Candidate { timing, gpus_per_worker, .. } = best.candidate;
        let error = timing.estimate_error.unwrap_or(MEASURED_ERROR);
        let arm = self
            .base
            .arms
            .iter()
            .find(|arm| arm.name() == best.policy)
            .unwrap_or(&self.base.arms[0]);
        let gpus = |factor: f64| {
            Some(
                self.search(&timing.slowed(factor), arm, best.workers, MOST_WORKERS).ok()?
                    * *gpus_per_worker as usize,
            )
        };
        tracing::info!("trying workers that are {error:.0}% faster and slower");
        let factor = 1.0 + error / 100.0;
        let (gpus_if_faster, gpus_if_slower) =
            rayon::join(|| gpus(factor.recip()), || gpus(factor));
        Range { error_percent: error, gpus_if_faster, gpus_if_slower }
    }

    fn with(&self, profile: &Profile, workers: usize) -> Experiment {
        let settings =
            RunSettings { profiles: vec![profile.clone()], workers, ..self.base.settings.clone() };
        Experiment { settings, folder: self.base.folder.join(FLEET_FOLDER), ..self.base.clone() }
    }

    /// Writes the profiles and `plan.json`, and a page with a comparison on the fleet that it recommends.
    async fn publish(&self, plan: Plan<'_>) -> Result<Findings, Failure> {
        let folder = &self.base.folder;
        for Fleet { candidate, .. } in &plan.fleets {
            write_file(&folder.join(&candidate.profile), |out| {
                out.write_all(candidate.timing.to_toml().as_bytes())
            })?;
        }
        let findings = plan.findings();
        write_json(&folder.join("plan.json"), &plan.json(&findings))?;
        let mut comparison = None;
        if let Some(best) = plan.fleets.first() {
            let fleet = self.with(&best.candidate.timing, best.workers);
            let compared = fleet.run(Watch { stop: self.stop, progress: &|_| () }).await?;
            let compared = comparison.insert(compared.ok_or(Failure::Interrupted)?);
            write_comparison(&fleet.folder, compared, Figures::Skip)?;
        }
        findings.save_markdown(&folder.join("summary.md"))?;
        write_page(
            folder,
            "How many GPUs?",
            &findings,
            &self.base.description(),
            comparison.as_ref(),
        )?;
        Ok(findings)
    }
}
