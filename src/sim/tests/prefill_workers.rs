//! Fleets whose first worker only prefills.

use super::*;
use crate::scenario::{Action, ScenarioEvent};

/// A prompt of 1,000 tokens takes 1 s to compute and 0.5 s to pull, and a step 0.01 s.
fn profile() -> Profile {
    let untimed = Profile::untimed(100_000, 100_000, 100_000, 100);
    Profile { step: 0.01, prefill_per_token: 1e-3, transfer_per_token: 5e-4, ..untimed }
}

fn simulate_split(
    workload: &Workload,
    (policy, replicas): (&str, u32),
    [prefill, decode]: [&Profile; 2],
    crashes: &[(f64, usize)],
) -> Vec<Record> {
    let crash = |&(at_secs, worker): &(f64, usize)| ScenarioEvent {
        at_secs,
        worker,
        action: Action::Crash,
        factor: None,
        for_secs: None,
    };
    let scenario = Scenario { events: crashes.iter().map(crash).collect() };
    let schedule = Schedule::new(&workload.trace, DispatchMode::Thinktime, 1.0, None);
    let settings = DispatchSettings::for_experiment(!crashes.is_empty());
    let replication = Replication { replicas, delay_ms: Some(1.0) };
    let routers = Routers::new(&PolicySpec::preset(policy).unwrap(), settings, replication);
    let profiles = std::slice::from_ref(decode);
    let lineup = Lineup { profiles, prefill_workers: 1, prefill_profile: Some(prefill) };
    let mut records = Simulation::new(workload, schedule, routers, lineup, &[0, 1, 2])
        .with_scenario(Some(&scenario).filter(|_| !crashes.is_empty()))
        .run(&CancellationToken::new());
    records.sort_by_key(|record| record.index);
    assert_eq!(records.len(), workload.trace.requests.len());
    for record in &records {
        let parts: f64 = record.split_ms.unwrap().parts().iter().sum();
        assert!(record.is_ok() && (parts - record.e2e_ms()).abs() < 0.1, "{record:?}");
    }
    records
}

const ALWAYS: (&str, u32) = ("round_robin", 1);

#[track_caller]
fn assert_first_token(record: &Record, seconds: f64) {
    assert!((record.first_token_s.unwrap() - seconds).abs() < 0.05, "{record:?}");
}

#[test]
fn a_first_token_waits_for_the_prefill_and_the_transfer_on_any_model() {
    let windows = Profile { checkpoint_tokens: 128, window_tokens: 128, ..profile() };
    let states = Profile { checkpoint_tokens: 64, page_tokens: 64, ..profile() };
    let drafting = Profile { draft_tokens: 3, accepted_tokens: 2.0, ..profile() };
    for (profile, seconds) in [(profile(), 1.52), (windows, 1.58), (states, 1.56), (drafting, 1.52)]
    {
        let records = simulate_split(&separate(&[(0.0, 1000, 50)]), ALWAYS, [&profile; 2], &[]);
        assert_eq!((records[0].prefill_worker, records[0].cached_tokens), (Some(0), Some(0)));
        assert_first_token(&records[0], seconds);
    }
}

#[test]
fn pinned_blocks_keep_the_next_prompt_out_until_they_are_pulled_or_their_lease_ends() {
    let small = Profile { kv_tokens: 1500, ..profile() };
    let workload = separate(&[(0.0, 1000, 5), (0.1, 1000, 5)]);
    let records = simulate_split(&workload, ALWAYS, [&small, &profile()], &[]);
    assert_first_token(&records[1], 3.04);

    let puller = records[0].worker.unwrap();
    let records = simulate_split(&workload, ALWAYS, [&small, &profile()], &[(1.2, puller)]);
    assert_eq!(records[0].prefill_worker, None);
    assert_first_token(&records[1], 32.72);
}

#[test]
fn a_prefill_workers_crash_loses_no_request_at_any_stage() {
    let workload = separate(&[(0.0, 1000, 5), (0.1, 1000, 5), (20.0, 1000, 5)]);
    let records = simulate_split(&workload, ALWAYS, [&profile(); 2], &[(1.2, 0)]);
    let outcomes = records.iter().map(|record| (record.attempts, record.prefill_worker));
    assert_eq!(Vec::from_iter(outcomes), [(2, None), (1, None), (1, None)]);
}

#[test]
fn leastdelay_learns_the_link_and_splits_only_over_a_fast_one_with_any_number_of_replicas() {
    let workload = separate(&Vec::from_iter((0..200).map(|n| (2.0 * f64::from(n), 1000, 1000))));
    for replicas in [1, 2] {
        let late_splits = |transfer_per_token| {
            let decode = Profile { transfer_per_token, ..profile() };
            let records =
                simulate_split(&workload, ("leastdelay", replicas), [&profile(), &decode], &[]);
            records[100..].iter().filter(|record| record.prefill_worker.is_some()).count()
        };
        let [fast, slow] = [1e-5, 2e-2].map(late_splits);
        assert!(fast > 90 && slow < 5, "{replicas}: {fast} and {slow}");
    }
}
