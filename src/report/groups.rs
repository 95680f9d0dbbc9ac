//! A run's figures for each priority and for each tenant.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use foldhash::HashMap;
use serde::Serialize;

use crate::formats::summary::{Summary, ratio};
use crate::run::{Objective, Record};
use crate::trace::Tags;

/// Past this many, only the groups with the most requests are reported.
const MOST_GROUPS: usize = 50;
const NO_TENANT: &str = "(none)";

/// The requests of one tenant, or of one priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Group<'a> {
    Tenant(&'a str),
    Priority(i32),
}

impl<'a> Group<'a> {
    /// From the form that `key` gives.
    pub fn with_key(key: &'a str) -> Option<Self> {
        match key.split_once('=')? {
            ("tenant", name) => Some(Self::Tenant(name)),
            ("priority", number) => number.parse().ok().map(Self::Priority),
            _ => None,
        }
    }

    pub fn key(self) -> String {
        self.to_string().replacen(' ', "=", 1)
    }

    pub fn kind(self) -> &'static str {
        match self {
            Self::Tenant(_) => "tenant",
            Self::Priority(_) => "priority",
        }
    }

    pub fn has(self, tags: &Tags) -> bool {
        match self {
            Self::Tenant(name) => tags.tenant.as_deref().unwrap_or(NO_TENANT) == name,
            Self::Priority(priority) => tags.priority == priority,
        }
    }
}

impl fmt::Display for Group<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tenant(name) => write!(formatter, "tenant {name}"),
            Self::Priority(priority) => write!(formatter, "priority {priority}"),
        }
    }
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct GroupReport {
    pub n_total: usize,
    pub n_ok: usize,
    pub ttft_ms: Summary,
    pub tpot_ms: Summary,
    pub e2e_ms: Summary,
    pub floor_e2e_ms: Summary,
    pub held_ms: Summary,
    pub slo_pass_rate: Option<f64>,
    /// Its share of the prompt tokens that were sent while several groups had requests held.
    pub contended_share: Option<f64>,
}

pub(super) fn per_priority(
    records: &[Record],
    slo: Option<Objective<'_>>,
) -> BTreeMap<i32, GroupReport> {
    split(records, slo, |record| record.priority)
}

pub(crate) fn per_tenant(
    records: &[Record],
    slo: Option<Objective<'_>>,
) -> BTreeMap<String, GroupReport> {
    let groups = split(records, slo, |record| record.tenant.as_deref().unwrap_or(NO_TENANT));
    groups.into_iter().map(|(name, report)| (name.to_owned(), report)).collect()
}

/// Empty if all the requests are of one group.
fn split<'a, K: Copy + Ord + std::hash::Hash>(
    records: &'a [Record],
    slo: Option<Objective<'_>>,
    key: impl Fn(&'a Record) -> K,
) -> BTreeMap<K, GroupReport> {
    if records.windows(2).all(|pair| key(&pair[0]) == key(&pair[1])) {
        return BTreeMap::new();
    }
    let mut groups = BTreeMap::<K, Vec<&Record>>::new();
    records.iter().for_each(|record| groups.entry(key(record)).or_default().push(record));
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, members)| Reverse(members.len()));
    let contended = contended_tokens(records, key);
    let all_contended = contended.values().sum::<u64>() as f64;
    let report = |(group, members): (K, Vec<&Record>)| {
        let succeeded = || members.iter().filter(|record| record.is_ok());
        let report = GroupReport {
            n_total: members.len(),
            n_ok: succeeded().count(),
            ttft_ms: succeeded().filter_map(|record| record.ttft_ms()).collect(),
            tpot_ms: succeeded().filter_map(|record| record.tpot_ms()).collect(),
            e2e_ms: succeeded().map(|record| record.e2e_ms()).collect(),
            floor_e2e_ms: members.iter().filter_map(|record| record.floor_e2e_ms).collect(),
            held_ms: members.iter().map(|record| record.held_ms).collect(),
            slo_pass_rate: slo.and_then(|slo| {
                let passed = members.iter().filter(|record| slo.is_met_by(record));
                ratio(passed.count() as f64, members.len() as f64)
            }),
            contended_share: ratio(
                contended.get(&group).map_or(0.0, |&own| own as f64),
                all_contended,
            ),
        };
        (group, report)
    };
    groups.into_iter().take(MOST_GROUPS).map(report).collect()
}

fn contended_tokens<'a, K: Copy + Eq + std::hash::Hash>(
    records: &'a [Record],
    key: impl Fn(&'a Record) -> K,
) -> HashMap<K, u64> {
    let release = |record: &'a Record| (record.sent_s + record.held_ms / 1000.0, false, record);
    let held = records.iter().filter(|record| record.held_ms > 0.0);
    let mut events = Vec::from_iter(held.map(|record| (record.sent_s, true, record)));
    events.extend(records.iter().map(release));
    events.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut waiting, mut tokens) = (HashMap::<K, usize>::default(), HashMap::default());
    for (_, is_arrival, record) in events {
        let group = key(record);
        if is_arrival {
            *waiting.entry(group).or_default() += 1;
            continue;
        }
        if waiting.len() > 1 && record.is_ok() {
            *tokens.entry(group).or_default() += u64::from(record.input_length);
        }
        if let Some(count) = waiting.get_mut(&group)
            && record.held_ms > 0.0
        {
            *count -= 1;
            if *count == 0 {
                waiting.remove(&group);
            }
        }
    }
    tokens
}
