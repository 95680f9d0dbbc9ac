//! How much was asked of a router, so that two logs are compared only if that was alike.

use super::log::{AccessLog, End, Request};
use crate::formats::summary::{Samples, ratio};
use crate::report::table::{Cell, Table};

/// Figures further apart than this factor, or shares than this much, make another load.
const MOST_RATIO: f64 = 1.2;
const MOST_SHARE_GAP: f64 = 0.1;

fn figures(log: &AccessLog, workers: Option<u32>) -> [(String, Option<f64>); 4] {
    let arrivals = Samples::from_iter(log.requests.iter().map(|request| request.arrived_s));
    let minutes =
        arrivals.max().zip(arrivals.min()).map_or(0.0, |(last, first)| (last - first) / 60.0);
    let rate = |count: usize| ratio(count as f64, minutes * f64::from(workers.unwrap_or(1)));
    let mean = |of: fn(&Request) -> Option<u32>| {
        Samples::from_iter(log.requests.iter().filter_map(of).map(f64::from)).mean()
    };
    let sessions = log.requests.chunk_by(|a, b| a.session == b.session).count();
    let each = if workers.is_some() { " for each worker" } else { "" };
    [
        (format!("Requests a minute{each}"), rate(log.requests.len())),
        (format!("Conversations a minute{each}"), rate(sessions)),
        ("Mean prompt tokens".to_owned(), mean(|one| one.prompt_tokens)),
        (
            "Mean output tokens".to_owned(),
            mean(|one| one.output_tokens.filter(|_| one.end == End::Served)),
        ),
    ]
}

fn share_of(tenant: &str, log: &AccessLog) -> f64 {
    let own = log.requests.iter().filter(|request| log.tenant_of(request) == Some(tenant));
    own.count() as f64 / log.requests.len() as f64
}

/// The table, and a warning if the loads differ.
pub(super) fn compare(
    logs: [&AccessLog; 2],
    workers: Option<[u32; 2]>,
    tenants: &[&str],
) -> (Table, Option<String>) {
    let mut table = Table::new("Load", ["Figure", "Before", "After"]);
    let mut differences = Vec::new();
    let [before, after] = [0, 1].map(|side| figures(logs[side], workers.map(|both| both[side])));
    for ((name, before), (_, after)) in before.into_iter().zip(after) {
        if let Some(factor) = after.zip(before).and_then(|(after, before)| ratio(after, before))
            && !(MOST_RATIO.recip()..=MOST_RATIO).contains(&factor)
        {
            differences.push(format!("{} by {:+.0}%", name.to_lowercase(), 100.0 * (factor - 1.0)));
        }
        table.push(name, [before, after].map(Cell::number));
    }
    for tenant in tenants.iter().filter(|_| logs.iter().all(|log| !log.tenants.is_empty())) {
        let [before, after] = logs.map(|log| share_of(tenant, log));
        if (after - before).abs() > MOST_SHARE_GAP {
            differences
                .push(format!("the share of {tenant} by {:+.0} points", 100.0 * (after - before)));
        }
    }
    let hint =
        if workers.is_none() { " If the fleets differ in size, give --workers." } else { "" };
    let warning = (!differences.is_empty()).then(|| {
        format!(
            "the two loads differ, so a change may not be the router's doing: {}.{hint}",
            differences.join(", ")
        )
    });
    (table, warning)
}
