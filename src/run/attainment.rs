//! Whether a fleet holds an SLO, which takes more than a share of requests that pass.
//!
//! A session that is starved sends one late request while the others send hundreds on time, so its
//! lost time is counted too. And a queue that grows meets any limit on a trace that is short enough.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::{Objective, Record, Window};
use crate::formats::summary::ratio;

/// The share of their time that sessions may spend waiting past the limit.
pub(crate) const MOST_STALLED_SHARE: f64 = 0.05;
/// With no limit on TTFT, a session is stalled once it has waited this much longer than it would alone.
const PATIENCE_SECONDS: f64 = 10.0;
/// A fleet falls behind if waits grow by this share of the time that passes, and by a noticeable time.
const MOST_GROWTH: f64 = 0.1;
const NOTICEABLE_SECONDS: f64 = 1.0;
/// Sessions that all start within this time, by the trace's clock, are a batch, which has no rate.
const BATCH_SECONDS: f64 = 5.0;

#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    judged: usize,
    passed: usize,
    stalled_seconds: f64,
    session_seconds: f64,
}

/// Of one run, or of several together.
#[derive(Debug, Clone, Default)]
pub(crate) struct Attainment {
    /// Each tenant with an SLO of its own, and under `None` all the others.
    groups: BTreeMap<Option<Arc<str>>, Tally>,
    /// The seconds by which waits grew beyond what is allowed. It is negative where they didn't.
    excess_growth: f64,
    /// Likewise, those by which the mean request was delayed.
    excess_delay: f64,
}

impl Attainment {
    /// Judges the requests that were due in the window, of a trace that was played at this speed.
    pub fn of(
        objective: Objective<'_>,
        records: &[Record],
        window: Option<Window>,
        speed: f64,
    ) -> Self {
        let Some(window) = window else { return Self::default() };
        let mut groups = BTreeMap::<_, Tally>::new();
        let mut lives = HashMap::<_, Window>::default();
        for record in records {
            let group = objective.group_of(record).cloned();
            let own = Window { start: record.due_s, end: record.end_s };
            let life = lives.entry((record.session, group.clone())).or_insert(own);
            *life = Window { start: life.start.min(own.start), end: life.end.max(own.end) };
            if window.contains(record.due_s) {
                let slo = objective.of(record);
                // No fleet could spare it the time that it takes alone.
                let allowed = slo.ttft_ms.map_or(PATIENCE_SECONDS, |limit| {
                    (limit - record.floor_ttft_ms.unwrap_or(0.0)).max(0.0) / 1000.0
                });
                let tally = groups.entry(group).or_default();
                tally.judged += 1;
                tally.passed += usize::from(record.meets(slo));
                tally.stalled_seconds += (wait(record) - allowed).max(0.0);
            }
        }
        // In a fixed order, so that the sums are the same in every process.
        for ((_, group), life) in BTreeMap::from_iter(lives) {
            if let Some(tally) = groups.get_mut(&group) {
                tally.session_seconds += window.overlap(life.start, life.end);
            }
        }
        let last_start =
            super::SessionSpan::all_of(records).map(|span| span.due_s).fold(0.0, f64::max);
        let arrivals = Window { end: last_start.min(window.end), ..window };
        if arrivals.seconds() * speed < BATCH_SECONDS {
            return Self { groups, ..Self::default() };
        }
        let waits = records.iter().map(|record| (record.due_s, wait(record)));
        Self {
            groups,
            excess_growth: excess_growth(waits, arrivals).unwrap_or(0.0),
            excess_delay: excess_delay(records, window).unwrap_or(0.0),
        }
    }

    pub fn and(mut self, other: &Self) -> Self {
        for (group, more) in &other.groups {
            let tally = self.groups.entry(group.clone()).or_default();
            tally.judged += more.judged;
            tally.passed += more.passed;
            tally.stalled_seconds += more.stalled_seconds;
            tally.session_seconds += more.session_seconds;
        }
        self.excess_growth += other.excess_growth;
        self.excess_delay += other.excess_delay;
        self
    }

    /// The tenant whose requests pass least often, and how often. It is `None` for all those that have
    /// no SLO of their own.
    pub fn worst_group(&self) -> Option<(Option<&Arc<str>>, f64)> {
        let rates = self.groups.iter().filter_map(|(group, tally)| {
            Some((group.as_ref(), ratio(tally.passed as f64, tally.judged as f64)?))
        });
        rates.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Of the group that fares worst, so that a large tenant can't hide a small one.
    pub fn pass_rate(&self) -> Option<f64> {
        self.worst_group().map(|(_, rate)| rate)
    }

    /// Likewise.
    pub fn stalled_share(&self) -> Option<f64> {
        let share = |tally: &Tally| ratio(tally.stalled_seconds, tally.session_seconds);
        Some(self.groups.values().filter_map(share).reduce(f64::max)?.min(1.0))
    }

    pub fn keeps_up(&self) -> bool {
        self.excess_growth <= 0.0 && self.excess_delay <= 0.0
    }

    pub fn holds(&self, target: f64) -> bool {
        self.pass_rate().is_some_and(|rate| rate >= target)
            && self.stalled_share().is_none_or(|share| share < MOST_STALLED_SHARE)
            && self.keeps_up()
    }
}

/// How much longer than alone it waited for its first token, or for its failure.
fn wait(record: &Record) -> f64 {
    let alone = record.floor_ttft_ms.unwrap_or(0.0) / 1000.0;
    (record.first_token_s.unwrap_or(record.end_s) - record.due_s - alone).max(0.0)
}

/// A fleet that is short of time for decode takes every request at once and then runs them all slowly,
/// so no wait grows. It has fallen behind if they end late by half as long as they kept coming.
fn excess_delay(records: &[Record], window: Window) -> Option<f64> {
    let judged = || records.iter().filter(|record| window.contains(record.due_s));
    let last_due = judged().map(|record| record.due_s).reduce(f64::max)?;
    let delays = judged().filter_map(|record| Some(record.e2e_ms() - record.floor_e2e_ms?));
    let mean_ms = ratio(delays.sum(), judged().count() as f64)?;
    Some(mean_ms / 1000.0 - ((last_due - window.start) / 2.0).max(PATIENCE_SECONDS))
}

/// The seconds by which waits grew beyond what is allowed, from one half of the window to the other.
/// Each is given after the time at which its request was due. `None` if a half has no requests.
pub(crate) fn excess_growth(
    waits: impl Iterator<Item = (f64, f64)> + Clone,
    window: Window,
) -> Option<f64> {
    let Window { start, end } = window;
    let middle = start.midpoint(end);
    let mean_wait = |is_in: &dyn Fn(f64) -> bool| {
        let due = || waits.clone().filter(|&(due, _)| is_in(due));
        ratio(due().map(|(_, wait)| wait).sum(), due().count() as f64)
    };
    let early = mean_wait(&|due| (start..middle).contains(&due))?;
    let late = mean_wait(&|due| (middle..=end).contains(&due))?;
    Some(late - early - (MOST_GROWTH * (end - middle)).max(NOTICEABLE_SECONDS))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::{Slo, Workload};
    use crate::trace::synthesize;

    fn within(ttft_ms: Option<f64>) -> Slo {
        Slo { ttft_ms, tpot_ms: None, target: 0.95 }
    }

    /// Each request is its session, when it is due, and how long it waits.
    fn records(requests: impl Iterator<Item = (usize, f64, f64)>) -> Vec<Record> {
        let blank = Workload::new(String::new(), synthesize(1, 1)).blank_record(0, &[]);
        let record = |(session, due_s, wait): (usize, f64, f64)| Record {
            session,
            due_s,
            first_token_s: Some(due_s + wait),
            end_s: due_s + wait,
            tenant: Some(session.to_string().into()),
            ..blank.clone()
        };
        requests.map(record).collect()
    }

    fn judge(slo: Slo, tenants: &[(&str, Slo)], records: &[Record]) -> Attainment {
        let tenants = &tenants.iter().map(|&(name, slo)| (name.to_owned(), slo)).collect();
        Attainment::of(Objective { slo, tenants }, records, Window::of(records), 1.0)
    }

    /// One session has a turn every second for 100 s, while another waits for its only one.
    fn one_waits(seconds: f64) -> Vec<Record> {
        records((0..100).map(|turn| (0, turn.into(), 1.0)).chain([(1, 0.0, seconds)]))
    }

    #[test]
    fn a_starved_session_counts_by_its_time_with_or_without_a_limit() {
        for (limit, share) in [(Some(2000.0), 0.49), (None, 0.45)] {
            let starved = judge(within(limit), &[], &one_waits(100.0));
            assert!(starved.pass_rate() > Some(0.99) && !starved.holds(0.95));
            assert_eq!(starved.stalled_share(), Some(share));
            assert!(judge(within(limit), &[], &one_waits(5.0)).holds(0.95));
        }
    }

    #[test]
    fn a_queue_that_grows_fails_any_limit_and_a_steady_one_does_not() {
        let holds = |wait: fn(f64) -> f64| {
            let all = records((0..50).map(|n| (n, n as f64, wait(n as f64))));
            judge(within(Some(1e6)), &[], &all).holds(0.95)
        };
        assert!(holds(|_| 30.0) && holds(|due| 0.05 * due) && !holds(|due| 0.2 * due));
    }

    #[test]
    fn a_fleet_that_answers_at_once_but_decodes_for_far_longer_than_its_traffic_falls_behind() {
        let keeps_up = |decode_seconds: f64| {
            let mut all = records((0..50).map(|n| (n, n as f64, 0.0)));
            for record in &mut all {
                record.floor_e2e_ms = Some(100_000.0);
                record.end_s += decode_seconds;
            }
            judge(within(Some(2000.0)), &[], &all).keeps_up()
        };
        assert!(keeps_up(120.0) && !keeps_up(130.0));
    }

    #[test]
    fn a_batch_has_only_its_limits_to_meet_but_a_trace_that_is_played_fast_is_no_batch() {
        let all = records((0..50).map(|n| (n, n as f64 / 50.0, n as f64)));
        let objective = Objective { slo: within(Some(60_000.0)), tenants: &BTreeMap::new() };
        let holds = |speed| Attainment::of(objective, &all, Window::of(&all), speed).holds(0.95);
        assert!(holds(1.0) && !holds(50.0));
    }

    #[test]
    fn each_tenant_must_meet_its_own_limit() {
        let holds = |limit| {
            judge(within(Some(2000.0)), &[("1", within(Some(limit)))], &one_waits(5.0)).holds(0.95)
        };
        assert!(holds(5000.0) && !holds(4999.0));
    }
}
