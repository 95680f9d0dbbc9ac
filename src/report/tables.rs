//! A comparison's tables.

use super::comparison::{Comparison, Mode};
use super::metric::{self, Metric, Unit};
use super::schema::CLASSES;
use super::table::{Cell, Table};
use crate::summary::Samples;

const SHOWN: [Metric; 11] = [
    metric::TTFT_MEAN,
    metric::TTFT_P90,
    metric::TPOT_MEAN,
    metric::E2E_MEAN,
    metric::E2E_P90,
    metric::E2E_P99,
    metric::SESSION_MEAN,
    metric::APC,
    metric::DECODE_TPS,
    metric::PASS_RATE,
    metric::GOODPUT,
];

pub(super) fn cell(metric: Metric, value: Option<f64>) -> Cell {
    if metric.unit == Unit::Share { Cell::fixed(value, 3) } else { Cell::number(value) }
}

fn basis(mode: &Mode) -> String {
    match mode.paired.len() {
        0 => "PARTIAL".to_owned(),
        1 => "one run".to_owned(),
        repeats => format!("mean of {repeats} repeats"),
    }
}

pub(super) fn results(comparison: &Comparison, mode: &Mode) -> Table {
    let has_slo = comparison.info.settings.slo.is_some();
    let shown = &SHOWN[..SHOWN.len() - if has_slo { 0 } else { 2 }];
    let ranking =
        mode.rankings.get(metric::E2E_MEAN.key).filter(|r| r.repeats > 1 && r.policies.len() > 1);
    let header = ["Policy"].into_iter().chain(shown.iter().map(|metric| metric.label));
    let header = header.chain(["Failed"]).chain(ranking.map(|_| "E2E mean above the best"));
    let title = format!("{} ({}, {}; times in ms)", mode.name, comparison.info.source, basis(mode));
    let mut table = Table::new(title, header);
    for policy in mode.runs.keys() {
        let gap = ranking.map(|ranking| {
            let estimate = ranking.policies.get(policy);
            let best = ranking.leading_mean();
            match estimate.and_then(|estimate| Some((estimate.mean, estimate.vs_best?))) {
                _ if *policy == ranking.leader => Cell::text("best"),
                Some((mean, (low, high))) => {
                    let tie = if ranking.best.contains(policy) { ", a tie" } else { "" };
                    Cell::text(format!("{:.0} ({low:.0} to {high:.0}){tie}", mean - best))
                }
                None => Cell::Unknown,
            }
        });
        let figures = shown.iter().map(|&metric| cell(metric, mode.mean(metric, policy)));
        table.push(policy, figures.chain([Cell::count(mode.failed(policy))]).chain(gap));
    }
    let limits = shown.iter().map(|&metric| cell(metric, mode.limit(metric)));
    table.push(
        "(floor, ceiling)",
        limits.chain([Cell::Unknown]).chain(ranking.map(|_| Cell::Unknown)),
    );
    table
}

/// Every estimate of the verdict, a row each, for a spreadsheet.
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
    let title = format!("{}: TTFT mean by prompt length ({}; ms)", mode.name, basis(mode));
    let mut table = Table::new(title, ["Policy"].into_iter().chain(names));
    for policy in mode.runs.keys() {
        table.push(policy, names.map(|class| Cell::number(class_ttft_ms(mode, policy, class))));
    }
    table
}
