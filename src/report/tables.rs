//! A comparison's tables.

use std::collections::BTreeMap;

use super::comparison::{Comparison, Mode};
use super::groups::GroupReport;
use super::metric::{self, Better, Metric, Unit};
use super::schema::{CLASSES, Report};
use super::table::{Cell, Table};
use super::verdict::Ranking;
use crate::formats::summary::Samples;

const MAIN: [Metric; 9] = [
    metric::TTFT_MEAN,
    metric::TTFT_P90,
    metric::TPOT_MEAN,
    metric::E2E_MEAN,
    metric::E2E_P90,
    metric::E2E_P99,
    metric::SESSION_MEAN,
    metric::APC,
    metric::DECODE_TPS,
];
const TAILS: [Metric; 8] = [
    metric::TTFT_P95,
    metric::TTFT_P99,
    metric::TTFT_MAX,
    metric::HELD_SHARE,
    metric::HELD_MAX,
    metric::TURNS_MOVED,
    metric::SESSIONS_MOVED,
    metric::TIME_TO_FINISH,
];
const CLOSED_LOOP: [Metric; 4] = [
    metric::CONCURRENCY,
    metric::SUSTAINED_DECODE_TPS,
    metric::WORKING_SET_MEAN,
    metric::WORKING_SET_PEAK,
];
pub(super) const TERMS: &str = "APC is automatic prefix caching, and its figure is the share of \
    prompt tokens found in the cache. The best possible, or floor, is each request alone on a worker \
    that never evicts. Under thinktime, a turn waits for the previous one to end and then for its \
    think time. Under tracets, it is sent at its timestamp in the trace.";
const LIMITS_ROW: &str = "(best possible)";

pub(super) fn cell(metric: Metric, value: Option<f64>) -> Cell {
    match metric.unit {
        Unit::Share => Cell::fixed(value, 3),
        Unit::Milliseconds => Cell::time(value),
        Unit::Seconds => Cell::time(value.map(|seconds| 1000.0 * seconds)),
        _ => Cell::number(value),
    }
}

pub(super) fn results(comparison: &Comparison, mode: &Mode) -> Vec<Table> {
    let title = format!("{}: tails, holds and moves", mode.name);
    let mut tables = vec![main(comparison, mode), means(title, mode, &TAILS)];
    if let Some(asked) = comparison.info.trace.concurrent_sessions {
        let title = format!("{}: the closed loop of {asked} sessions", mode.name);
        tables.push(means(title, mode, &CLOSED_LOOP));
    }
    tables.extend(groups(mode, "Priority", |report| &report.per_priority));
    tables.extend(groups(mode, "Tenant", |report| &report.per_tenant));
    tables
}

/// A row for each policy and group, if the trace has several groups.
fn groups<K: Ord + ToString>(
    mode: &Mode,
    name: &str,
    groups_of: fn(&Report) -> &BTreeMap<K, GroupReport>,
) -> Option<Table> {
    type Column = (&'static str, fn(Option<f64>) -> Cell, fn(&GroupReport) -> Option<f64>);
    let columns: [Column; 6] = [
        ("TTFT mean", Cell::time, |group| group.ttft_ms.mean),
        ("TTFT p99", Cell::time, |group| group.ttft_ms.p99),
        ("E2E mean", Cell::time, |group| group.e2e_ms.mean),
        ("E2E floor", Cell::time, |group| group.floor_e2e_ms.mean),
        ("Hold mean", Cell::time, |group| group.held_ms.mean),
        ("Share while several wait", Cell::number, |group| group.contended_share),
    ];
    let title = format!("{}: by {}", mode.name, name.to_lowercase());
    let labels = columns.map(|(label, ..)| label);
    let mut table = Table::new(title, ["Policy", name, "Requests"].into_iter().chain(labels));
    for (policy, first) in mode.first_runs() {
        for (key, group) in groups_of(&first.report) {
            let mean = |(_, cell, read): Column| {
                let runs = mode.counted(policy).filter_map(|run| groups_of(&run.report).get(key));
                cell(runs.filter_map(read).collect::<Samples>().mean())
            };
            let names = [Cell::text(key.to_string()), Cell::count(group.n_total)];
            table.push(policy, names.into_iter().chain(columns.map(mean)));
        }
    }
    (!table.rows.is_empty()).then_some(table)
}

/// A row for each policy, and one for the floors and ceilings if there are any.
fn means(title: String, mode: &Mode, metrics: &[Metric]) -> Table {
    let labels = metrics.iter().map(|metric| metric.label());
    let mut table = Table::new(title, ["Policy".to_owned()].into_iter().chain(labels));
    for policy in mode.runs.keys() {
        table.push(policy, metrics.iter().map(|&metric| cell(metric, mode.mean(metric, policy))));
    }
    if metrics.iter().any(|&metric| mode.limit(metric).is_some()) {
        table.push(LIMITS_ROW, metrics.iter().map(|&metric| cell(metric, mode.limit(metric))));
    }
    table
}

fn main(comparison: &Comparison, mode: &Mode) -> Table {
    let mut shown = MAIN.to_vec();
    let ranked_by = comparison.ranked_by();
    if comparison.info.settings.slo.is_some() {
        shown.extend([metric::PASS_RATE, metric::STALLED, metric::GOODPUT]);
    }
    shown.extend(comparison.info.settings.autoscale.map(|_| metric::WORKER_TIME));
    if !shown.contains(&ranked_by) {
        shown.push(ranked_by);
    }
    let title = format!("{} ({}, {})", mode.name, comparison.info.source, mode.basis());
    let mut table = means(title, mode, &shown);
    let failed = mode.runs.iter().map(|(policy, runs)| match mode.failed(policy) {
        failed if failed == 0 || runs.len() == 1 => Cell::count(failed),
        failed => Cell::number(Some(failed as f64 / runs.len() as f64)),
    });
    table.add_column("Failed per run", failed);
    if let Some(ranking) = mode.ranking(ranked_by)
        && ranking.repeats > 1
        && ranking.policies.len() > 1
    {
        let side = if ranked_by.better == Better::Lower { "above" } else { "below" };
        let gaps = mode.runs.keys().map(|policy| gap(ranking, ranked_by, policy));
        table.add_column(format!("{} {side} the best", ranked_by.label()), gaps);
    }
    table
}

fn gap(ranking: &Ranking, metric: Metric, policy: &String) -> Cell {
    if *policy == ranking.leader {
        return Cell::text("best");
    }
    let Some((gap, (low, high))) = ranking.shortfall(policy, metric.better) else {
        return Cell::Unknown;
    };
    let [gap, low, high] = [gap, low, high].map(|value| cell(metric, Some(value)));
    let tie = match policy {
        _ if ranking.undecided.contains(policy) => ", undecided",
        _ if ranking.best.contains(policy) => ", a tie",
        _ => "",
    };
    Cell::text(format!("{gap} ({low} to {high}){tie}"))
}

/// Every estimate of the verdict, a row each, for a spreadsheet.
/// The contents of `summary.csv`.
pub(super) fn summary(comparison: &Comparison) -> Table {
    let mut table = estimates(comparison);
    let errors = vec![comparison.estimate_error(); table.rows.len()];
    mark_estimated_rows(&mut table, errors);
    table
}

/// Adds the usual error of each row's profile, if any is an estimate.
pub(super) fn mark_estimated_rows(table: &mut Table, errors: Vec<Option<f64>>) {
    if errors.iter().any(Option::is_some) {
        table.add_column("estimate_error", errors.into_iter().map(Cell::number));
    }
}

pub(super) fn estimates(comparison: &Comparison) -> Table {
    let header =
        "source dispatch_mode metric policy mean low high vs_best_low vs_best_high repeats";
    let mut table = Table::new("", header.split(' '));
    for mode in &comparison.modes {
        for (key, ranking) in &mode.rankings {
            for (policy, estimate) in &ranking.policies {
                let (gap_low, gap_high) = estimate.vs_best.unzip();
                let names = [Cell::text(mode.name), Cell::text(key), Cell::text(policy)];
                let figures = [Some(estimate.mean), estimate.low, estimate.high, gap_low, gap_high];
                let cells = names.into_iter().chain(figures.map(Cell::number));
                table.push(comparison.info.source, cells.chain([Cell::count(ranking.repeats)]));
            }
        }
    }
    table
}

/// A policy's mean TTFT in one class, across repeats.
pub(super) fn class_ttft_ms(mode: &Mode, policy: &str, class: &str) -> Option<f64> {
    let means = mode.counted(policy).filter_map(|run| run.report.per_class[class].ttft_ms.mean);
    means.collect::<Samples>().mean()
}

pub(super) fn classes(mode: &Mode) -> Table {
    let names = CLASSES.map(|(name, _)| name);
    let title = format!("{}: TTFT mean by prompt length ({})", mode.name, mode.basis());
    let mut table = Table::new(title, ["Policy"].into_iter().chain(names));
    for policy in mode.runs.keys() {
        table.push(policy, names.map(|class| Cell::time(class_ttft_ms(mode, policy, class))));
    }
    table
}
