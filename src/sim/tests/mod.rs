//! Whole simulations whose outcome is known.

mod classes;
mod overload;
mod prefill_workers;
mod scenarios;
mod split;

use super::*;
use crate::dispatch::{DispatchSettings, WorkerInfo};
use crate::engine::Profile;
use crate::routing::PolicySpec;
use crate::run::Replication;
use crate::trace::{DispatchMode, synthesize};

fn simulate(policy: &str, workload: &Workload, workers: usize) -> Vec<Record> {
    simulate_on(&Profile::preset("h20").unwrap(), policy, workload, workers, Replication::default())
}

fn simulate_on(
    profile: &Profile,
    policy: &str,
    workload: &Workload,
    workers: usize,
    replication: Replication,
) -> Vec<Record> {
    let schedule = Schedule::new(&workload.trace, DispatchMode::Thinktime, 1.0, None);
    let policy = PolicySpec::preset(policy).unwrap();
    let routers = Routers::new(&policy, DispatchSettings::for_experiment(false), replication);
    let profiles = [profile.clone()];
    let order = Vec::from_iter(0..workers);
    Simulation::new(workload, schedule, routers, &profiles, &order).run(&CancellationToken::new())
}

#[test]
fn replicas_that_share_keep_a_single_routers_hits_and_isolated_ones_lose_them() {
    let workload = Workload::new(String::new(), synthesize(120, 3));
    for policy in ["leastdelay", "leastwork"] {
        let [single, sharing, isolated] =
            [(1, None), (4, Some(5.0)), (4, None)].map(|(replicas, delay_ms)| {
                let h20 = Profile::preset("h20").unwrap();
                let records =
                    simulate_on(&h20, policy, &workload, 8, Replication { replicas, delay_ms });
                assert_eq!(records.len(), workload.trace.requests.len());
                let total = |tokens: fn(&Record) -> Option<u32>| {
                    records.iter().filter_map(tokens).map(f64::from).sum::<f64>()
                };
                total(|record| record.cached_tokens) / total(|record| record.prompt_tokens)
            });
        assert!(
            sharing > single - 0.02 && isolated < single - 0.05,
            "{policy}: {single} {sharing} {isolated}"
        );
    }
}

#[test]
fn every_policy_serves_every_request_the_same_way_each_time() {
    let workload = Workload::new(String::new(), synthesize(40, 3));
    for policy in PolicySpec::preset_names() {
        let records = simulate(policy, &workload, 2);
        assert_eq!(records.len(), workload.trace.requests.len(), "{policy}");
        assert_eq!(records, simulate(policy, &workload, 2), "{policy}");
    }
}

#[test]
fn leastdelay_does_not_starve_workers_whose_prefills_overlap() {
    let free = Profile::untimed(10_000_000, 9000, 1_000_000, 1000);
    let distant = Profile { front: 1.0, ..free.clone() };
    let slow = Profile { step: 0.5, ..free };
    for (profile, output, rate) in [
        (&distant, 1, 40.0),
        (&slow, 1, 40.0),
        (&slow, 6, 40.0),
        (&slow, 2, 9.0),
        (&distant, 6, 9.0),
    ] {
        let row = |n: u32| {
            let row = serde_json::json!({"timestamp": f64::from(n) / rate, "chat_id": n, "hash_ids": [n],
                "input_length": 8000, "output_length": output, "block_size": 8000});
            format!("{row}\n")
        };
        let workload = Workload::new(
            String::new(),
            crate::trace::parse(&(0..1500).map(row).collect::<String>()),
        );
        let records = simulate_on(profile, "leastdelay", &workload, 2, Replication::default());
        let held = records.iter().map(|record| record.held_ms / 1000.0).fold(0.0, f64::max);
        assert!(held < 15.0, "{held} s with {output} tokens at {rate} on {profile:?}");
    }
}

#[test]
fn a_lone_session_on_one_worker_runs_at_its_floor() {
    let trace = crate::trace::parse(
        r#"{"chat_id":1,"timestamp":0,"input_length":1100,"output_length":40,"hash_ids":[1,2,3]}
           {"chat_id":2,"parent_chat_id":1,"timestamp":9,"time_to_parent_chat":2,"input_length":2000,"output_length":9,"hash_ids":[1,2,4,5]}"#,
    );
    let records = simulate("leastwork", &Workload::new(String::new(), trace), 1);
    assert_eq!(records[1].cached_tokens, Some(1024));
    assert!((records[1].due_s - records[0].end_s - 2.0).abs() < 1e-5);
    assert!(
        records.iter().all(|record| (record.e2e_ms() - record.floor_e2e_ms.unwrap()).abs() < 0.01)
    );
}

/// Requests of `(timestamp, input, output)` with nothing in common, each a session of its own.
fn separate(requests: &[(f64, u32, u32)]) -> Workload {
    let row = |(n, &(timestamp, input, output)): (usize, &(f64, u32, u32))| {
        let row = serde_json::json!({"chat_id": n, "timestamp": timestamp,
            "input_length": input, "output_length": output});
        format!("{row}\n")
    };
    let rows: String = requests.iter().enumerate().map(row).collect();
    Workload::new(String::new(), crate::trace::parse(&rows))
}

/// On one worker whose step takes 0.1 s, and 1 ms for each token that it prefills. In order of index.
fn simulate_with_timeout(policy: &str, workload: &Workload, timeout_secs: f64) -> Vec<Record> {
    let untimed = Profile::untimed(1_000_000, 100_000, 100_000, 100);
    let profiles = [Profile { step: 0.1, prefill_per_token: 0.001, ..untimed }];
    let schedule = Schedule::new(&workload.trace, DispatchMode::Thinktime, 1.0, None);
    let policy = PolicySpec::preset(policy).unwrap();
    let routers =
        Routers::new(&policy, DispatchSettings::for_experiment(false), Replication::default());
    let mut records = Simulation::new(workload, schedule, routers, &profiles, &[0])
        .with_token_timeout(Duration::from_secs_f64(timeout_secs))
        .run(&CancellationToken::new());
    records.sort_by_key(|record| record.index);
    records
}

fn has_timed_out(record: &Record) -> bool {
    record.error.as_ref().is_some_and(|error| error.cause == "timeout")
}

#[test]
fn a_reply_that_keeps_coming_outlasts_the_token_timeout_unchanged() {
    let workload = separate(&[(0.0, 100, 500), (3.05, 100, 500)]);
    let records = simulate_with_timeout("sticky", &workload, 1.0);
    assert!(records.iter().all(|record| record.is_ok() && record.e2e_ms() > 50_000.0));
    assert_eq!(records, simulate_with_timeout("sticky", &workload, 1e6));
}

#[test]
fn a_stalled_reply_times_out_counting_from_its_last_token() {
    let workload = separate(&[(0.0, 100, 500), (10.05, 5000, 1)]);
    let stalled = &simulate_with_timeout("sticky", &workload, 2.0)[0];
    assert!(has_timed_out(stalled));
    assert_eq!(
        (stalled.first_token_s, stalled.last_token_s, stalled.end_s),
        (Some(0.2), Some(10.1), 12.1)
    );
}

#[test]
fn a_request_that_timed_out_leaves_its_engine_and_its_session_goes_on() {
    let trace = crate::trace::parse(
        r#"{"chat_id":1,"timestamp":0,"input_length":3000,"output_length":1}
           {"chat_id":2,"timestamp":0.5,"input_length":50000,"output_length":1}
           {"chat_id":3,"parent_chat_id":2,"timestamp":9,"time_to_parent_chat":1,"input_length":100,"output_length":1}"#,
    );
    let records = simulate_with_timeout("sticky", &Workload::new(String::new(), trace), 2.0);
    assert!(has_timed_out(&records[0]) && has_timed_out(&records[1]));
    assert_eq!((records[1].end_s, records[1].first_token_s), (2.5, None));
    assert_eq!((records[2].due_s, records[2].end_s), (3.5, 3.7));
}

#[test]
fn a_held_request_that_times_out_is_never_sent() {
    let workload = separate(&[(0.0, 90_000, 1); 12]);
    let records = simulate_with_timeout("leastdelay", &workload, 0.5);
    let withdrawn = Vec::from_iter(records.iter().filter(|record| record.worker.is_none()));
    assert!(records.len() == 12 && records.iter().all(has_timed_out));
    assert!(!withdrawn.is_empty() && withdrawn.iter().all(|record| record.held_ms == 500.0));
}
