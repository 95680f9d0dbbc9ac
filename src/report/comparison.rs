//! The runs of one comparison, arranged by mode, policy and repeat, and ranked.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use indexmap::IndexMap;
use serde::Serialize;

use super::curves::Curves;
use super::groups::Group;
use super::metric::{self, Metric};
use super::saturation::looks_saturated;
use super::schema::Report;
use super::verdict::Ranking;
use super::words::listed;
use crate::run::{Attainment, Autoscale, Run, RunInfo, RunSettings, Source, Status};
use crate::trace::DispatchMode;

const MOST_GROUPS_SHOWN: usize = 6;

/// All that reports need of a run, in a size that doesn't grow with its trace.
#[derive(Debug, Clone)]
pub(crate) struct RunSummary {
    pub info: RunInfo,
    pub report: Report,
    pub(super) saturated: bool,
    /// Of repeat 0 only.
    pub(super) curves: Curves,
}

impl RunSummary {
    pub fn of(run: &Run) -> Self {
        let report = Report::of(run);
        let curves = (run.info.repeat == 0).then(|| Curves::of(run, report.gpu_captured));
        Self {
            info: run.info.clone(),
            saturated: looks_saturated(&run.after_warmup()),
            curves: curves.unwrap_or_default(),
            report,
        }
    }
}

/// The runs in one dispatch mode.
#[derive(Debug)]
pub(super) struct Mode {
    pub name: DispatchMode,
    /// Each policy's runs, of which there is at least one, in order of repeat.
    pub runs: IndexMap<String, Vec<RunSummary>>,
    /// The repeats in which every policy that ever served a request did so. Only these can be compared.
    pub paired: BTreeSet<u32>,
    pub rankings: IndexMap<String, Ranking>,
}

fn only_failed(runs: &[RunSummary]) -> bool {
    runs.iter().all(|run| run.info.status == Status::Complete && run.report.n_ok == 0)
}

impl Mode {
    fn new(name: DispatchMode, runs: IndexMap<String, Vec<RunSummary>>) -> Self {
        let completed = |runs: &Vec<RunSummary>| -> BTreeSet<u32> {
            let complete = runs.iter().filter(|run| run.info.status == Status::Complete);
            complete.filter(|run| run.report.n_ok > 0).map(|run| run.info.repeat).collect()
        };
        let paired = runs
            .values()
            .filter(|runs| !only_failed(runs))
            .map(completed)
            .reduce(|a, b| &a & &b)
            .unwrap_or_default();
        let mut mode = Self { name, runs, paired, rankings: IndexMap::new() };
        let metrics = metric::ALL.into_iter().chain(mode.groups().flat_map(Metric::all_of));
        let ranked = metrics.filter_map(|metric| Some((metric.key(), mode.rank(metric)?)));
        mode.rankings = ranked.collect();
        mode
    }

    /// The paired repeats of a policy or, if there are none, what there is of its first run.
    pub fn counted(&self, policy: &str) -> impl Iterator<Item = &RunSummary> {
        let runs = self.runs.get(policy).into_iter().flatten().enumerate();
        let counts = |(place, run): &(usize, &RunSummary)| {
            if self.paired.is_empty() {
                *place == 0
            } else {
                self.paired.contains(&run.info.repeat)
            }
        };
        runs.filter(counts).map(|(_, run)| run)
    }

    /// Of those repeats together.
    pub fn attainment(&self, policy: &str) -> Attainment {
        self.counted(policy).fold(Attainment::default(), |all, run| all.and(&run.report.attainment))
    }

    /// What a table's figures rest on.
    pub fn basis(&self) -> String {
        match self.paired.len() {
            0 => "PARTIAL".to_owned(),
            1 => "one run".to_owned(),
            repeats => format!("mean of {repeats} repeats"),
        }
    }

    fn rank(&self, metric: Metric) -> Option<Ranking> {
        let working = self.runs.iter().filter(|(_, runs)| !only_failed(runs));
        let values = working.filter_map(|(policy, _)| {
            let values = self.counted(policy).map(|run| metric.read(&run.report));
            Some((policy.as_str(), values.collect::<Option<Vec<f64>>>()?))
        });
        Ranking::of(&values.collect::<Vec<_>>(), metric.better)
    }

    pub fn ranking(&self, metric: Metric) -> Option<&Ranking> {
        self.rankings.get(&metric.key())
    }

    /// The tenants and the priorities, those with most requests first.
    pub fn groups(&self) -> impl Iterator<Item = Group<'_>> {
        let furthest = self.first_runs().max_by_key(|(_, run)| run.report.n_total);
        let mut groups = Vec::from_iter(furthest.into_iter().flat_map(|(_, r)| r.report.groups()));
        groups.sort_by_key(|(_, report)| Reverse(report.n_total));
        groups.into_iter().map(|(group, _)| group)
    }

    /// Those of a kind that sentences and figures have room for.
    pub fn largest_groups(&self, kind: &str) -> impl Iterator<Item = Group<'_>> {
        self.groups().filter(move |group| group.kind() == kind).take(MOST_GROUPS_SHOWN)
    }

    pub fn mean(&self, metric: Metric, policy: &str) -> Option<f64> {
        Some(self.ranking(metric)?.policies.get(policy)?.mean)
    }

    /// The mean of the policy that leads on `ranked_by`, for a figure that describes the traffic.
    pub fn leaders_mean(&self, metric: Metric, ranked_by: Metric) -> Option<f64> {
        let ranking = self.ranking(ranked_by).or(self.ranking(metric))?;
        self.mean(metric, &ranking.leader)
    }

    pub fn first_runs(&self) -> impl Iterator<Item = (&str, &RunSummary)> {
        self.runs.iter().map(|(policy, runs)| (policy.as_str(), &runs[0]))
    }

    /// The floor or ceiling of a metric, from the run that got furthest.
    pub fn limit(&self, metric: Metric) -> Option<f64> {
        metric.limit(&self.first_runs().max_by_key(|(_, run)| run.report.n_total)?.1.report)
    }

    /// The policies that the rankings leave out, since they served nothing.
    pub fn broken(&self) -> Vec<String> {
        self.runs
            .iter()
            .filter(|(_, runs)| only_failed(runs))
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub fn failed(&self, policy: &str) -> usize {
        self.runs.get(policy).into_iter().flatten().map(|run| run.report.failed()).sum()
    }
}

#[derive(Debug)]
pub(crate) struct Comparison {
    /// Of any one run, for what all have in common.
    pub info: RunInfo,
    pub(super) policies: Vec<String>,
    pub(super) modes: Vec<Mode>,
}

impl Comparison {
    /// `None` if there are no runs.
    pub fn new(mut summaries: Vec<RunSummary>) -> Option<Self> {
        let settings = summaries.first()?.info.settings.clone();
        summaries.sort_by_cached_key(|RunSummary { info, .. }| {
            let mode = settings.modes.iter().position(|mode| *mode == info.mode);
            let policy = settings.policies.iter().position(|policy| *policy == info.policy);
            (mode, policy, info.repeat)
        });
        let info = summaries[0].info.clone();
        let mut policies: indexmap::IndexSet<String> = settings.policies.into_iter().collect();
        let mut modes = IndexMap::<_, IndexMap<_, Vec<_>>>::new();
        for summary in summaries {
            policies.insert(summary.info.policy.clone());
            let runs = modes.entry(summary.info.mode).or_default();
            runs.entry(summary.info.policy.clone()).or_default().push(summary);
        }
        let modes = modes.into_iter().map(|(name, runs)| Mode::new(name, runs)).collect();
        Some(Self { info, policies: policies.into_iter().collect(), modes })
    }

    pub(super) fn runs(&self) -> impl Iterator<Item = &RunSummary> {
        self.modes.iter().flat_map(|mode| mode.runs.values().flatten())
    }

    pub fn unplanned_failures(&self) -> usize {
        self.runs().map(|run| run.report.unplanned_failures()).sum()
    }

    pub fn is_partial(&self) -> bool {
        let complete = self.runs().filter(|run| run.info.status == Status::Complete);
        complete.count() < self.info.settings.planned_runs()
    }

    pub(super) fn ranked_by(&self) -> Metric<'_> {
        Metric::ranked_by(&self.info.settings)
    }

    /// The policy that wins in the first mode, if one does without clearly losing more requests
    /// to a scenario than another.
    pub fn winner(&self) -> Option<&str> {
        let mode = self.modes.first()?;
        let winner = mode.ranking(self.ranked_by())?.winner()?;
        let losses = mode.ranking(metric::LOST);
        losses.is_none_or(|losses| losses.best.iter().any(|name| name == winner)).then_some(winner)
    }

    /// The sessions that a closed loop was to run at once, and the fewest that any policy averaged.
    pub(super) fn concurrency(&self) -> Option<(usize, f64)> {
        let rankings = self.modes.iter().filter_map(|m| m.ranking(metric::CONCURRENCY));
        let reached = rankings.flat_map(|r| r.policies.values()).map(|estimate| estimate.mean);
        self.info.trace.concurrent_sessions.zip(reached.reduce(f64::min))
    }

    /// The contents of `verdict.json`.
    pub(super) fn verdict_json(&self) -> impl Serialize {
        /// The mark goes on each ranking, because programs iterate over the modes and the metrics.
        #[derive(Serialize)]
        struct Marked<'a> {
            #[serde(flatten)]
            ranking: &'a Ranking,
            #[serde(skip_serializing_if = "Option::is_none")]
            estimate_error: Option<f64>,
        }
        let estimate_error = self.estimate_error();
        let modes = self.modes.iter().map(|mode| {
            let rankings = mode.rankings.iter();
            let marked = rankings.map(|(key, ranking)| (key, Marked { ranking, estimate_error }));
            (mode.name, marked.collect::<IndexMap<_, _>>())
        });
        modes.collect::<IndexMap<_, _>>()
    }

    /// What ran where, in a line.
    pub(super) fn headline(&self) -> String {
        let RunInfo { source, trace, settings, .. } = &self.info;
        let partial = if self.is_partial() { ", PARTIAL" } else { "" };
        let estimated = self.estimated();
        let synthetic = if trace.synthetic { "synthetic, " } else { "" };
        let at_once =
            trace.concurrent_sessions.map(|count| format!(", {count} at once")).unwrap_or_default();
        let workers = match settings.workers {
            0 => String::new(),
            1 => " on 1 worker".to_owned(),
            workers if settings.prefill_workers > 0 => {
                let prefill = settings.prefill_workers;
                format!(
                    " on {prefill} prefill and {} decode workers",
                    workers.saturating_sub(prefill)
                )
            }
            workers => format!(" on {workers} workers"),
        };
        let workers = settings.autoscale.map_or(workers, |Autoscale { min_workers, startup_secs, rule }| {
            format!(" on {min_workers} to {} workers that start in {startup_secs} s, scaled on `{rule}`", settings.workers)
        });
        let replicas = match (settings.replication.replicas, settings.replication.delay_ms) {
            (..=1, _) => String::new(),
            (replicas, Some(delay)) => format!(" behind {replicas} replicas {delay} ms apart"),
            (replicas, None) => format!(" behind {replicas} isolated replicas"),
        };
        let pace = match settings.speed {
            speed if speed == 1.0 || settings.scaled_clock => String::new(),
            speed => format!(", sent at {speed} times its pace"),
        };
        let events = match settings.scenario.as_ref().map(|scenario| scenario.events.len()) {
            None => String::new(),
            Some(1) => ", through a scenario of 1 event".to_owned(),
            Some(events) => format!(", through a scenario of {events} events"),
        };
        let warmup = settings.warmup_secs.map(|secs| format!(", after a warm-up of {secs} s"));
        let warmup = warmup.unwrap_or_default();
        let point =
            settings.sweep.as_ref().map(|point| format!(", at {point}")).unwrap_or_default();
        format!(
            "{source}{estimated}{partial}: {} ({synthetic}{} requests, {} sessions{at_once}){workers}{replicas}{pace}{events}{warmup}{point}{}",
            trace.name,
            trace.requests,
            trace.sessions,
            self.withholding()
        )
    }

    /// What the headline leaves unsaid of the workers and the SLO.
    pub(super) fn conditions(&self) -> Vec<String> {
        let RunSettings { profiles, profile_names, .. } = &self.info.settings;
        let profiles = profiles.iter().enumerate().map(|(place, profile)| {
            let name = profile_names.get(place).unwrap_or(&profile.description);
            let name = if name.is_empty() { "unnamed" } else { name.trim_end_matches('.') };
            format!("Profile: {name}, with a KV pool of {} tokens.", profile.kv_tokens)
        });
        let RunInfo { source, settings, .. } = &self.info;
        let is_modelled_split = settings.prefill_workers > 0 && *source != Source::Live;
        let decode = settings.profiles.iter().take(is_modelled_split.into());
        let own = settings.prefill_profile.as_ref().filter(|_| is_modelled_split);
        let own = own.map(|profile| {
            format!("Prefill workers have another, with a KV pool of {} tokens.", profile.kv_tokens)
        });
        let slo = settings.objective().map(|slo| format!("SLO: {slo}."));
        profiles
            .chain(own)
            .chain(decode.map(|profile| profile.link_in_words()))
            .chain(slo)
            .collect()
    }

    /// `Some` if its figures come from an estimate, with the usual error if that is known.
    fn estimate(&self) -> Option<Option<f64>> {
        let RunInfo { source, settings, .. } = &self.info;
        let profile = settings.profiles.iter().find(|one| one.estimate_caveat().is_some())?;
        (*source != Source::Live).then_some(profile.estimate_error)
    }

    pub(super) fn estimate_error(&self) -> Option<f64> {
        self.estimate().flatten()
    }

    /// What follows the source in a headline, if the workers' timing wasn't measured.
    pub(super) fn estimated(&self) -> String {
        match self.estimate() {
            Some(Some(error)) => format!(" from an estimate (±{error:.0}%)"),
            Some(None) => " from an estimate".to_owned(),
            None => String::new(),
        }
    }

    /// The end of a headline, if the router was kept from knowing anything.
    pub(super) fn withholding(&self) -> String {
        let withheld = Vec::from_iter(self.info.settings.withheld.iter().map(ToString::to_string));
        if withheld.is_empty() {
            String::new()
        } else {
            format!(", withholding {}", listed(&withheld))
        }
    }
}
