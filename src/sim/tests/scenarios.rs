//! Workers that fail and change.

use super::*;
use crate::scenario::{Action, ScenarioEvent};

/// A request each second, of 1 s of prefill and 4 s of decoding, on two workers. In order of index.
fn simulate_under(events: &[(f64, usize, Action)], withheld: &[Withheld]) -> Vec<Record> {
    let workload = separate(&Vec::from_iter((0..120).map(|n| (f64::from(n), 1000, 40))));
    let untimed = Profile::untimed(1_000_000, 100_000, 100_000, 100);
    let profiles = [Profile { step: 0.1, prefill_per_token: 0.001, ..untimed }];
    let event = |&(at_secs, worker, action): &(f64, usize, Action)| ScenarioEvent {
        at_secs,
        worker,
        action,
        factor: None,
        for_secs: None,
    };
    let scenario = Scenario { events: events.iter().map(event).collect() };
    let schedule = Schedule::new(&workload.trace, DispatchMode::Thinktime, 1.0, None);
    let policy = PolicySpec::preset("round_robin").unwrap();
    let settings = DispatchSettings::for_experiment(true);
    let routers = Routers::new(&policy, settings, Replication::default());
    let mut records = Simulation::new(&workload, schedule, routers, &profiles, &[0, 1])
        .withholding(&withheld.iter().copied().collect())
        .with_scenario(Some(&scenario))
        .run(&CancellationToken::new());
    records.sort_by_key(|record| record.index);
    assert_eq!(records.len(), 120);
    records
}

fn causes(records: &[Record]) -> Vec<&str> {
    records.iter().filter_map(|record| Some(&*record.error.as_ref()?.cause)).collect()
}

fn sent_to(records: &[Record], worker: usize) -> Vec<usize> {
    let there = records.iter().filter(|record| record.worker == Some(worker));
    there.map(|record| record.index).collect()
}

#[test]
fn a_crash_loses_only_the_streams_that_have_begun_and_a_restart_brings_the_worker_back() {
    let events = [(20.5, 0, Action::Crash), (60.5, 0, Action::Restart)];
    let records = simulate_under(&events, &[]);
    let lost = Vec::from_iter(records.iter().filter(|record| !record.is_ok()));
    assert!(lost.iter().all(|it| it.end_s == 20.5 && it.first_token_s.is_some()), "{lost:?}");
    assert_eq!(causes(&records), ["error_event"; 3]);
    assert_eq!((records[20].attempts, records[20].worker), (2, Some(1)));
    assert!(records[30..].iter().all(|record| record.attempts == 1));
    let back = sent_to(&records, 0).into_iter().find(|&index| index > 20).unwrap();
    assert!((62..=64).contains(&back), "{back}");
    assert_eq!(causes(&simulate_under(&events, &[Withheld::Streaming])), [""; 0]);
}

#[test]
fn with_every_worker_down_a_new_request_gets_503() {
    let records = simulate_under(&[(0.0, 0, Action::Crash), (0.0, 1, Action::Crash)], &[]);
    assert_eq!(causes(&records), ["http_503"; 120]);
}

#[test]
fn a_hung_workers_streams_are_cut_at_the_idle_timeout_and_the_rest_move_at_the_first_tokens() {
    let records = simulate_under(&[(20.5, 0, Action::Hang)], &[]);
    let lost = Vec::from_iter(records.iter().filter(|record| !record.is_ok()));
    assert!(
        !lost.is_empty() && lost.iter().all(|it| (140.0..146.0).contains(&it.end_s)),
        "{lost:?}"
    );
    let moved = &records[22];
    assert!(moved.is_ok() && moved.attempts == 2 && moved.ttft_ms() > Some(600_000.0), "{moved:?}");
}

#[test]
fn a_drain_and_a_join_lose_nothing() {
    let records = simulate_under(&[(30.5, 0, Action::Drain), (60.5, 2, Action::Join)], &[]);
    assert!(records.iter().all(|record| record.is_ok() && record.attempts == 1));
    assert_eq!((sent_to(&records, 0).last(), sent_to(&records, 2).first()), (Some(&30), Some(&61)));
}

#[test]
fn a_slow_worker_takes_its_factor_times_as_long() {
    let [slow, well] =
        [&[(0.0, 0, Action::Slow)][..], &[]].map(|events| simulate_under(events, &[]));
    assert!((slow[0].ttft_ms().unwrap() / well[0].ttft_ms().unwrap() - 4.0).abs() < 1e-6);
    assert_eq!(slow[1], well[1]);
}
