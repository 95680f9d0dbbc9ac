//! A scenario's tables. Their figures are means across repeats.

use std::collections::BTreeSet;

use crate::formats::summary::Samples;
use crate::report::comparison::{Comparison, Mode};
use crate::report::losses::ScenarioReport;
use crate::report::table::{Cell, Table};
use crate::scenario::{Scenario, ScenarioEvent};

pub(in crate::report) fn results(comparison: &Comparison, mode: &Mode) -> Vec<Table> {
    let scenario = comparison.info.settings.scenario.iter();
    scenario.flat_map(|scenario| [losses_table(mode), recovery_table(mode, scenario)]).collect()
}

/// A policy that served nothing is in no ranking, but its losses must still be shown.
fn reports<'a>(mode: &'a Mode, policy: &str) -> Vec<&'a ScenarioReport> {
    let mut runs = Vec::from_iter(mode.counted(policy));
    if runs.is_empty() {
        runs.extend(mode.runs.get(policy).into_iter().flatten());
    }
    runs.into_iter().filter_map(|run| run.report.scenario.as_ref()).collect()
}

fn losses_table(mode: &Mode) -> Table {
    let all = mode.runs.keys().flat_map(|policy| reports(mode, policy));
    let causes: BTreeSet<&String> = all.flat_map(|report| report.losses.keys()).collect();
    let header = ["Policy", "Attempts", "Requests retried", "Requests lost"].map(str::to_owned);
    let by_cause = causes.iter().map(|cause| format!("to {cause}"));
    let title = format!("{}: attempts and losses ({})", mode.name, mode.basis());
    let mut table = Table::new(title, header.into_iter().chain(by_cause));
    for policy in mode.runs.keys() {
        let reports = reports(mode, policy);
        let mean = |count: &dyn Fn(&ScenarioReport) -> f64| {
            let counts: Samples = reports.iter().map(|report| count(report)).collect();
            Cell::fixed(counts.mean(), usize::from(reports.len() > 1))
        };
        let totals = [
            mean(&|report| report.attempts as f64),
            mean(&|report| report.retried as f64),
            mean(&|report| report.lost as f64),
        ];
        let lost_to = |&cause: &&String| {
            mean(&|report| report.losses.get(cause).map_or(0.0, |&count| count as f64))
        };
        table.push(policy, totals.into_iter().chain(causes.iter().map(lost_to)));
    }
    table
}

fn recovery_table(mode: &Mode, scenario: &Scenario) -> Table {
    let title = format!("{}: time to recover ({})", mode.name, mode.basis());
    let policies = mode.runs.keys().map(String::as_str);
    let mut table = Table::new(title, ["Event"].into_iter().chain(policies));
    for (place, event) in scenario.events.iter().enumerate() {
        let cell = |policy: &String| {
            if mode.paired.is_empty() {
                return Cell::Unknown;
            }
            let reports = reports(mode, policy);
            let times: Samples =
                reports.iter().filter_map(|report| report.events.get(place)?.recovery_s).collect();
            match times.values().len() {
                0 => Cell::text("never"),
                all if all == reports.len() => Cell::time(times.mean().map(|secs| 1000.0 * secs)),
                some => {
                    Cell::text(format!("never in {} of {}", reports.len() - some, reports.len()))
                }
            }
        };
        table.push(event_name(place, event), mode.runs.keys().map(cell));
    }
    table
}

/// An event with its number, by which figures mark it.
pub(super) fn event_name(place: usize, event: &ScenarioEvent) -> String {
    let ScenarioEvent { at_secs, worker, action, .. } = event;
    format!("{}: {action} of worker {worker} at {at_secs} s", place + 1)
}
