//! Where each request's time went.

use proptest::prelude::*;

use super::*;
use crate::run::Split;
use crate::scenario::{Action, ScenarioEvent};

/// A step takes 0.1 s, and 1 ms for each token that it prefills.
fn plain(kv_tokens: u32, step_tokens: u32, sequences: u32) -> Profile {
    let untimed = Profile::untimed(kv_tokens, kv_tokens, step_tokens, sequences);
    Profile { step: 0.1, prefill_per_token: 0.001, async_scheduling: false, ..untimed }
}

fn on_one_worker(profile: &Profile, requests: &[(f64, u32, u32)]) -> Vec<Record> {
    let mut records =
        simulate_on(profile, "sticky", &separate(requests), 1, Replication::default());
    records.sort_by_key(|record| record.index);
    records
}

fn parts(record: &Record) -> [f64; 6] {
    record.split_ms.unwrap().parts().map(f64::round)
}

#[test]
fn a_prefill_stalls_the_reply_beside_it_and_prefills_stall_one_another() {
    let records = on_one_worker(
        &plain(100_000, 100_000, 9),
        &[(0.0, 100, 51), (1.05, 3000, 1), (1.06, 1000, 1)],
    );
    assert_eq!(parts(&records[0]), [0.0, 0.0, 200.0, 5000.0, 4000.0, 0.0]);
    assert_eq!(parts(&records[1]), [0.0, 50.0, 3100.0, 0.0, 1000.0, 0.0]);
    assert_eq!(parts(&records[2]), [0.0, 40.0, 1100.0, 0.0, 3000.0, 0.0]);
}

#[test]
fn a_request_queues_for_a_full_engine_and_a_preempted_one_prefills_again() {
    let serial = on_one_worker(&plain(100_000, 100_000, 1), &[(0.0, 100, 11), (0.0, 100, 1)]);
    assert_eq!(parts(&serial[1]), [0.0, 1200.0, 200.0, 0.0, 0.0, 0.0]);

    let crowded = on_one_worker(&plain(1024, 1024, 9), &[(0.0, 400, 300), (0.55, 400, 300)]);
    assert_eq!([0, 1].map(|index| crowded[index].preemptions), [Some(0), Some(1)]);
    let Split { queue, prefill, .. } = crowded[1].split_ms.unwrap();
    assert!(queue > 15_000.0 && prefill > 700.0, "{queue} {prefill}");
}

proptest! {
    #![proptest_config(crate::seeded_cases(150))]

    #[test]
    fn the_parts_of_each_record_sum_to_its_latency(
        requests in prop::collection::vec((0.0..8.0, 1..3000_u32, 1..200_u32), 1..25),
        policy in prop::sample::select(&["leastdelay", "dynamo_queue", "round_robin"][..]),
        action in prop::option::of(prop::sample::select(&[Action::Crash, Action::Hang, Action::Slow, Action::Restart][..])),
        (step_tokens, async_scheduling, draft_tokens) in (64..4000_u32, any::<bool>(), 0..3_u32),
        patience in prop::option::of(1..20_u64),
    ) {
        let profiles = [Profile { front: 0.013, async_scheduling, draft_tokens, ..plain(4096, step_tokens, 8) }];
        let event = |action| ScenarioEvent { at_secs: 4.0, worker: 0, action, factor: None, for_secs: None };
        let scenario = action.map(|action| Scenario { events: vec![event(action)] });
        let workload = separate(&requests);
        let schedule = Schedule::new(&workload.trace, DispatchMode::Thinktime, 1.0, None);
        let settings = DispatchSettings::for_experiment(scenario.is_some());
        let routers = Routers::new(&PolicySpec::preset(policy).unwrap(), settings, Replication::default());
        let records = Simulation::new(&workload, schedule, routers, &profiles, &[0, 1])
            .with_scenario(scenario.as_ref())
            .with_token_timeout(Duration::from_secs(patience.unwrap_or(1800)))
            .run(&CancellationToken::new());
        prop_assert_eq!(records.len(), requests.len());
        for record in records {
            let split = record.split_ms.unwrap();
            prop_assert!((split.parts().iter().sum::<f64>() - record.e2e_ms()).abs() < 0.01, "{record:?}");
            // A fault is what the engine doesn't account for, so it must not hide an error there.
            prop_assert!(split.fault < 0.01 || scenario.is_some() || !record.is_ok(), "{record:?}");
            if record.preemptions == Some(0) {
                prop_assert!(split.hold + split.queue + split.prefill < record.ttft_ms().unwrap() + 0.01, "{record:?}");
            }
        }
    }
}
