//! A measured comparison beside its simulation.

use super::comparison::{Comparison, Mode};
use super::findings::Findings;
use super::metric::{APC, E2E_MEAN, TTFT_MEAN};
use super::table::{Cell, Table};
use super::tables::cell;
use crate::formats::summary::ratio;
use crate::run::Source;

const COMPARED: [super::metric::Metric; 3] = [TTFT_MEAN, E2E_MEAN, APC];

/// `None` unless one is simulated and the other not, and they share a trace, a mode and a policy.
pub(crate) fn agreement(measured: &Comparison, simulated: &Comparison) -> Option<Findings> {
    let source = measured.info.source;
    if source == Source::Simulated
        || simulated.info.source != Source::Simulated
        || measured.info.trace.digest != simulated.info.trace.digest
    {
        return None;
    }
    let mut findings =
        Findings::titled(format!("{source} beside simulated: {}", measured.info.trace.name));
    for real in &measured.modes {
        let Some(model) = simulated.modes.iter().find(|mode| mode.name == real.name) else {
            continue;
        };
        let shared: Vec<&String> =
            real.runs.keys().filter(|p| model.runs.contains_key(*p)).collect();
        if !shared.is_empty() {
            findings.tables.push(errors(source, real, model, &shared));
        }
        if shared.len() > 1 {
            findings.verdict.push(order(source, real, model, &shared));
        }
    }
    let real = &measured.info.settings;
    let model = &simulated.info.settings;
    if real.workers != model.workers || (real.speed != model.speed && !real.scaled_clock) {
        findings.warnings.push(
            "the two differ in workers or speed, so the error is not only the model's".to_owned(),
        );
    }
    (!findings.tables.is_empty()).then_some(findings)
}

fn errors(source: Source, real: &Mode, model: &Mode, policies: &[&String]) -> Table {
    let columns = COMPARED.iter().flat_map(|metric| {
        [format!("{} {source}", metric.label()), "simulated".to_owned(), "error %".to_owned()]
    });
    let mut table = Table::new(real.name, ["Policy".to_owned()].into_iter().chain(columns));
    for policy in policies {
        let cells = COMPARED.iter().flat_map(|&metric| {
            let real = real.mean(metric, policy);
            let model = model.mean(metric, policy);
            let error =
                real.zip(model).and_then(|(real, model)| ratio(100.0 * (model - real), real));
            [cell(metric, real), cell(metric, model), Cell::fixed(error, 1)]
        });
        table.push(policy, cells);
    }
    table
}

fn order(source: Source, real: &Mode, model: &Mode, policies: &[&String]) -> String {
    let ordered = |mode: &Mode| {
        let e2e = |policy: &str| mode.mean(E2E_MEAN, policy).unwrap_or(f64::INFINITY);
        let mut names: Vec<&str> = policies.iter().map(|policy| policy.as_str()).collect();
        names.sort_by(|a, b| e2e(a).total_cmp(&e2e(b)));
        names.join(", ")
    };
    let name = real.name;
    let real = ordered(real);
    let model = ordered(model);
    if real == model {
        format!("Under {name}, the order by mean E2E held: {real}.")
    } else {
        format!(
            "Under {name}, the order by mean E2E didn't hold: {source} {real}; simulated {model}."
        )
    }
}
