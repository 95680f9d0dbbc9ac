//! A before and after, from two routers' access logs.

mod estimate;
mod load;
mod log;

use std::collections::BTreeSet;
use std::ops::Range;

use self::estimate::{Change, Mean, Term};
pub(crate) use self::log::AccessLog;
use self::log::{End, Request};
use super::findings::Findings;
use super::table::{Cell, Table};
use crate::formats::summary::Samples;

const LENGTHS: [(&str, Range<u32>); 4] = [
    ("under 2,000 tokens", 0..2000),
    ("2,000 to 16,000", 2000..16_000),
    ("16,000 to 64,000", 16_000..64_000),
    ("64,000 and more", 64_000..u32::MAX),
];
const TERMS: &str = "Latencies are those of served requests. A lost request failed, was shed or was \
    given up on, and a rejected one got a client error. Intervals are 95%, over conversations, and need 5 on each side.";

struct Measure {
    name: &'static str,
    /// Otherwise it is a share.
    is_time: bool,
    term: Term,
}

fn served(request: &Request) -> Option<&Request> {
    (request.end == End::Served).then_some(request)
}

const MEASURES: [Measure; 5] = [
    Measure { name: "Mean TTFT", is_time: true, term: |one| Some((served(one)?.ttft_ms?, 1.0)) },
    Measure { name: "Mean E2E", is_time: true, term: |one| Some((served(one)?.e2e_ms, 1.0)) },
    Measure {
        name: "Hit rate",
        is_time: false,
        term: |one| Some((one.cached_tokens?.into(), one.prompt_tokens?.into())),
    },
    Measure {
        name: "Lost requests",
        is_time: false,
        term: |one| Some((f64::from(one.end == End::Lost), 1.0)),
    },
    Measure {
        name: "Rejected requests",
        is_time: false,
        term: |one| Some((f64::from(one.end == End::BadRequest), 1.0)),
    },
];

/// Some of the requests, before and after.
struct Group<'a> {
    name: String,
    sides: [Vec<&'a Request>; 2],
}

impl<'a> Group<'a> {
    fn of(
        name: String,
        logs: [&'a AccessLog; 2],
        has: impl Fn(&AccessLog, &Request) -> bool,
    ) -> Self {
        let sides = logs.map(|log| log.requests.iter().filter(|one| has(log, one)).collect());
        Self { name, sides }
    }
}

impl Measure {
    fn means(&self, group: &Group<'_>) -> [Option<Mean>; 2] {
        group.sides.each_ref().map(|requests| Mean::of(requests, self.term))
    }

    fn change(&self, group: &Group<'_>) -> Option<Change> {
        let [before, after] = self.means(group);
        if self.is_time {
            Change::relative(before?, after?)
        } else {
            Some(Change::difference(before?, after?))
        }
    }

    fn amount(&self, change: f64) -> String {
        if self.is_time { format!("{:+.0}%", 100.0 * change) } else { format!("{change:+.3}") }
    }

    fn interval(&self, change: Change) -> Option<String> {
        change.interval.map(|(low, high)| format!("{} to {}", self.amount(low), self.amount(high)))
    }

    /// `None` if neither log has the figure, or it is always 0.
    fn table(&self, groups: &[Group<'_>]) -> Option<Table> {
        self.means(groups.first()?).iter().flatten().find(|mean| mean.value > 0.0)?;
        let mut header = vec!["Requests", "Before", "After", "Change", "Interval"];
        header.extend(["p90 before", "p90 after"].into_iter().filter(|_| self.is_time));
        let mut table = Table::new(self.name, header);
        for group in groups {
            let means = self.means(group).map(|mean| mean.map(|mean| mean.value));
            let mut cells =
                Vec::from(means.map(|mean| {
                    if self.is_time { Cell::time(mean) } else { Cell::fixed(mean, 3) }
                }));
            let change = self.change(group);
            let texts =
                [change.map(|it| self.amount(it.value)), change.and_then(|it| self.interval(it))];
            cells.extend(texts.map(|text| text.map_or(Cell::Unknown, Cell::Text)));
            for requests in group.sides.iter().filter(|_| self.is_time) {
                let times = requests.iter().filter_map(|&one| Some((self.term)(one)?.0));
                cells.push(Cell::time(Samples::from_iter(times).percentile(90)));
            }
            table.push(&group.name, cells);
        }
        Some(table)
    }

    fn verdict(&self, all: &Group<'_>) -> Option<String> {
        let change = self.change(all)?;
        let name = self.name;
        let amount = self.amount(change.value);
        match self.interval(change) {
            Some(interval) if change.is_clear() => {
                Some(format!("{name} changed by {amount} ({interval})."))
            }
            _ if !self.is_time => None,
            Some(interval) => Some(format!("{name} can't be told apart: {amount} ({interval}).")),
            None => Some(format!("{name} differs by {amount}, on too little to judge.")),
        }
    }
}

/// `workers` is how many served each, if they differ.
pub(crate) fn before_and_after(logs: [&AccessLog; 2], workers: Option<[u32; 2]>) -> Findings {
    let tenants = BTreeSet::from_iter(logs.iter().flat_map(|log| &log.tenants).map(String::as_str));
    let tenants = Vec::from_iter(tenants);
    let mut groups = vec![Group::of("all".to_owned(), logs, |_, _| true)];
    groups.extend(tenants.iter().map(|&tenant| {
        Group::of(format!("tenant {tenant}"), logs, |log, one| log.tenant_of(one) == Some(tenant))
    }));
    groups.extend(LENGTHS.iter().map(|(name, lengths)| {
        let is_within = |tokens| lengths.contains(&tokens);
        Group::of(format!("prompts of {name}"), logs, |_, one| {
            one.prompt_tokens.is_some_and(is_within)
        })
    }));
    groups.retain(|group| group.sides.iter().any(|requests| !requests.is_empty()));

    let (load, other_load) = load::compare(logs, workers, &tenants);
    let mut counts = Table::new("Counts", ["Requests", "Before", "After"]);
    for group in &groups {
        counts
            .push(&group.name, group.sides.each_ref().map(|requests| Cell::count(requests.len())));
    }
    let measures = MEASURES.iter().filter_map(|measure| measure.table(&groups));
    let unreadable = logs.iter().filter(|log| log.unreadable_lines > 0).map(|log| {
        format!(
            "{}: {} lines are not an access log's, and are left out",
            log.name, log.unreadable_lines
        )
    });
    Findings {
        tables: [load, counts].into_iter().chain(measures).collect(),
        verdict: MEASURES.iter().filter_map(|measure| measure.verdict(&groups[0])).collect(),
        warnings: other_load.into_iter().chain(unreadable).collect(),
        terms: Some(TERMS),
        ..Findings::titled(format!("Before: {}. After: {}", logs[0].name, logs[1].name))
    }
}
