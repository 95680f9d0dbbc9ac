//! Reports and verdicts of runs whose right answer is known.

use serde_json::{Value, json};

use super::metric::Unit;
use super::schema::Report;
use super::verdict::{ERROR_RATE, Ranking};
use super::{Comparison, Digest, sentence};
use crate::engine::Profile;
use crate::routing::{PolicySpec, RouterSettings};
use crate::run::{GpuSample, Record, RequestError, Run, Workload};
use crate::sim::Simulation;
use crate::trace::{DispatchMode, Schedule, Shaping, synthesize};

fn record(
    index: usize,
    worker: usize,
    [due_s, first_token_s, end_s]: [f64; 3],
    [input, cached, output]: [u32; 3],
) -> Record {
    let fields = json!({
        "index": index, "chat_id": index, "session": index / 2, "turn": 1, "worker": worker, "decision": "why",
        "due_s": due_s, "sent_s": due_s, "held_ms": 0.0, "first_token_s": first_token_s, "last_token_s": end_s, "end_s": end_s,
        "input_length": input, "prompt_tokens": input, "cached_tokens": cached, "output_tokens": output, "best_cached_tokens": cached,
    });
    serde_json::from_value(fields).unwrap()
}

fn run(mode: &str, policy: &str, repeat: u32, records: Vec<Record>) -> Run {
    let info = json!({
        "version": 1, "warmlane": "0", "status": "complete", "source": "live", "dispatch_mode": mode, "policy": policy,
        "definition": {}, "repeat": repeat, "seed": 0,
        "trace": {"name": "t", "digest": "0", "requests": records.len(), "sessions": 1, "synthetic": false, "notes": []},
        "settings": {"policies": ["a", "b"], "dispatch_modes": ["thinktime", "tracets"], "repeats": 4, "workers": 3, "worker_urls": [],
            "profiles": [], "speed": 1.0, "scaled_clock": false, "command": []},
    });
    Run { info: serde_json::from_value(info).unwrap(), records, gpu: Vec::new() }
}

#[test]
fn figures_mean_what_they_do_in_the_study() {
    let error = Some(RequestError { cause: "timeout".to_owned(), message: String::new() });
    let records = vec![
        record(0, 0, [2.0, 3.0, 5.0], [4999, 0, 11]),
        record(1, 0, [6.0, 9.0, 9.0], [5000, 4000, 1]),
        record(2, 1, [2.0, 4.0, 8.0], [50_001, 2000, 8]),
        Record { error, ..record(3, 1, [9.0, 10.0, 12.0], [100, 0, 5]) },
    ];
    let gpu = [(1.0, 0, 100.0), (3.0, 0, 20.0), (4.0, 0, 60.0), (4.0, 1, 10.0), (13.0, 1, 100.0)];
    let gpu = gpu
        .map(|(time_s, worker, util)| GpuSample {
            time_s,
            worker,
            utilization_percent: Some(util),
            memory_mib: Some(util),
        })
        .into();
    let report = json!(Report::of(&Run { gpu, ..run("tracets", "a", 0, records) }));
    for (pointer, expected) in [
        ("/n_total", json!(4)),
        ("/n_ok", json!(3)),
        ("/errors", json!({"timeout": 1})),
        ("/window_s", json!(10.0)),
        ("/ttft_ms", json!({"n": 3, "mean": 2000.0, "p50": 2000.0, "p90": 3000.0, "p99": 3000.0})),
        ("/tpot_ms/n", json!(2)),
        ("/tpot_ms/p50", json!(200.0)),
        ("/apc", json!(0.1)),
        ("/throughput/total_tps", json!(5402.0)),
        ("/per_worker/0/decode_tps", json!(1.2)),
        ("/per_worker/0/gpu_util_mean", json!(40.0)),
        ("/per_worker/0/busy_share", Value::Null),
        ("/per_worker/2/n", json!(0)),
        ("/per_worker/2/ttft_p90_ms", Value::Null),
        ("/spread/n_ratio", Value::Null),
        ("/spread/gpu_util_ratio", json!(4.0)),
        ("/per_class/WARM<5k/n", json!(1)),
        ("/per_class/MED5-20k/n", json!(1)),
        ("/per_class/HEAVY20-50k/ttft_ms/mean", Value::Null),
        ("/session_ms/n", json!(1)),
        ("/session_ms/mean", json!(7000.0)),
        ("/gpu_captured", json!(true)),
    ] {
        assert_eq!(report.pointer(pointer), Some(&expected), "{pointer}");
    }
}

#[test]
fn the_verdict_says_who_wins_and_whether_the_mode_changes_that() {
    let verdict = |seconds: [f64; 4], repeats: u32| {
        let arms = [("thinktime", "a"), ("thinktime", "b"), ("tracets", "a"), ("tracets", "b")];
        let runs = arms.into_iter().zip(seconds).flat_map(|((mode, policy), end)| {
            (0..repeats).map(move |repeat| {
                Digest::of(&run(
                    mode,
                    policy,
                    repeat,
                    vec![record(0, 0, [0.0, 0.5, end], [9, 0, 2])],
                ))
            })
        });
        sentence::verdict(&Comparison::new(runs.collect()).unwrap()).join(" ")
    };
    assert!(
        verdict([1.0, 4.0, 1.0, 2.0], 4)
            .starts_with("Under thinktime, a wins: its mean E2E is 75.0% below")
    );
    assert!(verdict([1.0, 4.0, 1.0, 2.0], 4).ends_with("doesn't change the winner."));
    assert!(verdict([1.0, 4.0, 3.0, 2.0], 4).ends_with("mode changes the winner."));
    assert!(verdict([1.0, 4.0, 2.0, 2.0], 4).contains("tie between a and b"));
    assert!(!verdict([1.0, 4.0, 1.0, 2.0], 1).contains("wins"));
}

#[test]
fn a_repeat_that_wholly_failed_drops_out_for_all_and_a_policy_that_always_did_is_named() {
    let verdict = |fails: fn(&str, u32) -> bool| {
        let arms = [("a", 1.0), ("b", 2.0), ("c", 4.0)];
        let runs = arms.into_iter().flat_map(|arm| (0..4).map(move |repeat| (arm, repeat)));
        let digests = runs.map(|((policy, end), repeat)| {
            let error = RequestError { cause: "timeout".to_owned(), message: String::new() };
            let error = fails(policy, repeat).then_some(error);
            let records = vec![Record { error, ..record(0, 0, [0.0, 0.5, end], [9, 0, 2]) }];
            Digest::of(&run("tracets", policy, repeat, records))
        });
        sentence::verdict(&Comparison::new(digests.collect()).unwrap()).join(" ")
    };
    let once = verdict(|policy, repeat| (policy, repeat) == ("a", 1));
    assert!(once.contains("a wins") && once.contains("1 of a's requests failed"), "{once}");
    let always = verdict(|policy, _| policy == "a");
    assert!(always.contains("b wins") && always.contains("every request of a failed"), "{always}");
}

#[test]
fn equal_policies_with_their_own_draws_get_a_false_winner_no_more_often_than_stated() {
    let shaping = Shaping { start_spread: Some(1.0), fit_tokens: Some(2000), ..Shaping::default() };
    let workload = Workload::new(String::new(), shaping.apply(synthesize(8, 1), 0).unwrap());
    let (policy, profiles) =
        (PolicySpec::preset("random").unwrap(), [Profile::preset("h20").unwrap()]);
    let mean_e2e = |starts: u64, draws: u64| {
        let schedule = Schedule::new(&workload.trace, DispatchMode::Thinktime, 1.0, Some(starts));
        let settings = RouterSettings { seed: draws, ..RouterSettings::default() };
        let routers = crate::sim::Routers::new(&policy, settings, Default::default());
        let records = Simulation::new(&workload, schedule, routers, &profiles, &[0, 1])
            .run(&Default::default());
        records.iter().map(Record::e2e_ms).sum::<f64>() / records.len() as f64
    };
    let (seeds, repeats) = (100, 6);
    let has_a_winner = |seed: &u64| {
        let arms = [("a", 0), ("b", 1), ("c", 2)].map(|(name, arm)| {
            (
                name,
                (seed * repeats..(seed + 1) * repeats)
                    .map(|run| mean_e2e(run, 3 * run + arm))
                    .collect(),
            )
        });
        Ranking::of(&arms, Unit::Milliseconds).unwrap().winner().is_some()
    };
    assert_ne!(mean_e2e(0, 0), mean_e2e(0, 1));
    assert!((0..seeds).filter(has_a_winner).count() as f64 <= ERROR_RATE * seeds as f64);
}
