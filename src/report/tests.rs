//! Reports and verdicts of runs whose right answer is known.

use serde_json::{Value, json};

use super::figure::Chart;
use super::metric::Better;
use super::schema::Report;
use super::table::Table;
use super::verdict::{ERROR_RATE, Ranking};
use super::warnings::warnings;
use super::{Comparison, RunSummary, sentence, tables};
use crate::dispatch::DispatchSettings;
use crate::engine::Profile;
use crate::routing::PolicySpec;
use crate::run::{GpuSample, Record, RequestError, Run, Slo, Split, WorkingSet, Workload};
use crate::sim::Simulation;
use crate::trace::{DispatchMode, Schedule, Shaping, synthesize};

pub(super) fn record(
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

pub(super) fn run(mode: &str, policy: &str, repeat: u32, records: Vec<Record>) -> Run {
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
        (
            "/ttft_ms",
            json!({"n": 3, "mean": 2000.0, "p50": 2000.0, "p90": 3000.0, "p95": 3000.0, "p99": 3000.0, "max": 3000.0}),
        ),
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
                RunSummary::of(&run(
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
    let verdict = |rank_by: &str, fails: fn(&str, u32) -> bool| {
        let arms = [("a", 1.0), ("b", 2.0), ("c", 4.0)];
        let runs = arms.into_iter().flat_map(|arm| (0..4).map(move |repeat| (arm, repeat)));
        let summaries = runs.map(|((policy, end), repeat)| {
            let error = RequestError { cause: "timeout".to_owned(), message: String::new() };
            let error = fails(policy, repeat).then_some(error);
            let records = vec![Record { error, ..record(0, 0, [0.0, 0.5, end], [9, 0, 2]) }];
            let mut run = run("tracets", policy, repeat, records);
            run.info.settings.rank_by = Some(rank_by.to_owned());
            RunSummary::of(&run)
        });
        sentence::verdict(&Comparison::new(summaries.collect()).unwrap()).join(" ")
    };
    let once = verdict("e2e_mean", |policy, repeat| (policy, repeat) == ("a", 1));
    assert!(once.contains("a wins") && once.contains("1 of a's requests failed"), "{once}");
    // Failing everything is also the quickest way to finish.
    for metric in ["e2e_mean", "time_to_finish_s"] {
        let said = verdict(metric, |policy, _| policy == "a");
        assert!(said.contains("b wins") && said.contains("every request of a failed"), "{said}");
    }
}

#[test]
fn equal_policies_with_their_own_draws_get_a_false_winner_no_more_often_than_stated() {
    let shaping = Shaping { start_spread: Some(1.0), fit_tokens: Some(2000), ..Shaping::default() };
    let workload = Workload::new(String::new(), shaping.apply(synthesize(8, 1), 0).unwrap());
    let policy = PolicySpec::preset("random").unwrap();
    let profiles = [Profile::preset("h20").unwrap()];
    let mean_e2e = |starts: u64, draws: u64| {
        let schedule = Schedule::new(&workload.trace, DispatchMode::Thinktime, 1.0, Some(starts));
        let settings = DispatchSettings { seed: draws, ..DispatchSettings::for_experiment(false) };
        let routers = crate::sim::Routers::new(&policy, settings, Default::default());
        let records = Simulation::new(&workload, schedule, routers, &profiles, &[0, 1])
            .run(&Default::default());
        records.iter().map(Record::e2e_ms).sum::<f64>() / records.len() as f64
    };
    let seeds = 100;
    let repeats = 6;
    let has_a_winner = |seed: &u64| {
        let arms = [("a", 0), ("b", 1), ("c", 2)].map(|(name, arm)| {
            (
                name,
                (seed * repeats..(seed + 1) * repeats)
                    .map(|run| mean_e2e(run, 3 * run + arm))
                    .collect(),
            )
        });
        Ranking::of(&arms, Better::Lower).unwrap().winner().is_some()
    };
    assert_ne!(mean_e2e(0, 0), mean_e2e(0, 1));
    assert!((0..seeds).filter(has_a_winner).count() as f64 <= ERROR_RATE * seeds as f64);
}

#[test]
fn holds_and_moves_are_counted_with_or_without_parents_in_the_records() {
    let turn = |index: usize, session, turn, worker, held_ms| Record {
        session,
        turn,
        held_ms,
        parent: (turn > 1).then(|| index - 1),
        ..record(index, worker, [0.0, 1.0, 2.0], [9, 0, 2])
    };
    let records = [
        turn(0, 0, 1, 0, 0.0),
        turn(1, 0, 2, 1, 700.0),
        turn(2, 0, 3, 1, 0.0),
        turn(3, 0, 4, 1, 0.0),
        turn(4, 1, 1, 2, 20.0),
        turn(5, 1, 2, 2, 0.0),
        turn(6, 2, 1, 0, 0.0),
        turn(7, 3, 1, 1, 0.0),
    ];
    let changed = |change: fn(Record) -> Record| {
        json!(Report::of(&run("tracets", "a", 0, records.iter().cloned().map(change).collect())))
    };
    for report in [changed(|record| record), changed(|record| Record { parent: None, ..record })] {
        assert_eq!(
            report["moved"],
            json!({"turns": 1, "turn_share": 0.25, "sessions": 1, "session_share": 0.5})
        );
        assert_eq!(
            (&report["held_share"], &report["held_ms"]["max"]),
            (&json!(0.25), &json!(700.0))
        );
    }
    let outside = changed(|record| Record { worker: None, decision: None, held_ms: 0.0, ..record });
    assert!(outside["moved"].is_null() && outside["held_share"].is_null());
}

/// Two sessions at once: three slow ones, and then a fourth whose many quick turns drain the run.
fn closed_loop(lag: f64) -> Run {
    let slow = [[0.0, 5.0, 10.0], [0.0, 5.0, 20.0], [10.0, 15.0, 30.0]];
    let quick = (20..30).map(f64::from).map(|due| [due, due + 0.1, due + 1.0]);
    let records = slow.into_iter().chain(quick).enumerate().map(|(index, times)| Record {
        session: index.min(3),
        sent_s: times[0] + lag,
        ..record(index, 0, times, [9, 0, 30])
    });
    let mut run = run("thinktime", "a", 0, records.collect());
    run.info.trace.concurrent_sessions = Some(2);
    run.info.settings.slo = Some(Slo { ttft_ms: Some(1000.0), tpot_ms: None, target: 0.5 });
    run
}

#[test]
fn a_closed_loop_is_judged_only_until_its_last_session_starts() {
    let mut run = closed_loop(0.0);
    let report = json!(Report::of(&run));
    assert_eq!(
        report["concurrency"],
        json!({"asked": 2, "reached": 2.0, "span_s": 20.0, "decode_tps": 3.5})
    );
    assert_eq!((&report["slo"]["judged"], &report["slo"]["pass_rate"]), (&json!(4), &json!(0.25)));
    assert_eq!((&report["slo"]["goodput_rps"], &report["ttft_ms"]["n"]), (&json!(0.0), &json!(13)));

    run.info.trace.concurrent_sessions = None;
    assert_eq!(Report::of(&run).slo.unwrap().pass_rate, Some(10.0 / 13.0));
}

#[test]
fn a_closed_loop_is_judged_only_once_it_is_full() {
    let mut run = closed_loop(0.0);
    run.info.trace.ramp_s = Some(20.0);
    run.info.settings.speed = 4.0;
    let report = Report::of(&run);
    assert_eq!((report.concurrency.unwrap().span_s, report.slo.unwrap().judged), (15.0, 2));
    assert_eq!(report.ttft_ms.n, 13);
}

#[test]
fn a_warm_up_is_left_out_of_latencies_and_the_slo_but_not_of_the_counts() {
    let mut run = closed_loop(0.0);
    run.info.settings.warmup_secs = Some(10.0);
    let report = Report::of(&run);
    assert_eq!((report.n_ok, report.n_warmup, report.e2e_ms.n), (13, 2, 11));
    assert_eq!((report.session_ms.n, report.slo.unwrap().judged), (2, 2));
    assert_eq!((report.concurrency.unwrap().span_s, report.window_s), (10.0, Some(30.0)));

    for (secs, is_too_long) in [(10.0, false), (25.0, true), (99.0, true)] {
        run.info.settings.warmup_secs = Some(secs);
        let said = warnings(&Comparison::new(vec![RunSummary::of(&run)]).unwrap());
        assert_eq!(said.iter().any(|text| text.contains("--warmup-secs")), is_too_long);
    }
}

#[test]
fn a_closed_loop_that_fell_short_is_warned_of() {
    let warns = |lag: f64| {
        let comparison = Comparison::new(vec![RunSummary::of(&closed_loop(lag))]).unwrap();
        warnings(&comparison).into_iter().find(|text| text.contains("concurrent sessions"))
    };
    assert_eq!(warns(0.1), None);
    assert!(warns(8.0).unwrap().starts_with("only 0.8 of the 2 "));
}

/// The verdict on two policies. `a` answers 97 requests in 1 s and holds 3 for `held` seconds more,
/// and `b` answers all 100 in 2 s.
fn verdict_with_a_tail(held: f64, change: impl Fn(&mut Run)) -> String {
    let summary = |(policy, repeat): (&str, u32)| {
        let request = |index: usize| {
            let held = if policy == "a" && index < 3 { held } else { 0.0 };
            let due = index as f64;
            let ttft = if policy == "a" { 1.0 + held } else { 2.0 };
            let times = [due, due + ttft, due + ttft];
            Record { held_ms: 1000.0 * held, ..record(index, 0, times, [9, 0, 1]) }
        };
        let mut run = run("thinktime", policy, repeat, (0..100).map(request).collect());
        change(&mut run);
        RunSummary::of(&run)
    };
    let runs = [("a", 0), ("a", 1), ("b", 0), ("b", 1)].map(summary);
    sentence::verdict(&Comparison::new(runs.into()).unwrap()).join(" ")
}

#[test]
fn the_verdict_names_the_winners_prices_if_they_are_material() {
    assert_eq!(
        verdict_with_a_tail(9.0, |_| ()),
        "Under thinktime, a wins: its mean E2E is 36.5% below that of the next best, b (36.5% to \
         36.5%); but its TTFT p99 is 5.0 times b's, its maximum TTFT is 5.0 times b's, its E2E p99 \
         is 5.0 times b's and its longest hold is 9 s (it holds 3% of requests)."
    );
    assert!(!verdict_with_a_tail(1.5, |_| ()).contains("but"));
}

#[test]
fn ranking_by_another_metric_changes_the_winner_and_makes_mean_e2e_a_price() {
    let by =
        |key: &str| verdict_with_a_tail(9.0, |run| run.info.settings.rank_by = Some(key.into()));
    assert_eq!(
        by("ttft_p99"),
        "Under thinktime, b wins: its TTFT p99 is 80.0% below that of the next best, a (80.0% to \
         80.0%); but its mean E2E is 1.6 times a's."
    );
    assert!(by("held_share").contains("b wins: its share of requests held is 100.0% below"));
    assert!(by("decode_tps").contains("a wins: its decode throughput is 1.0% above"));
    assert!(
        by("turns_moved").contains("no verdict, since the share of turns moved wasn't measured")
    );
}

#[test]
fn the_verdict_says_by_how_much_the_working_set_exceeds_the_pools() {
    let with_pools = |tokens: u64| {
        verdict_with_a_tail(0.0, |run| {
            run.info.pool_tokens = Some(tokens);
            run.info.working_set = Some(WorkingSet { mean_tokens: 1500.0, peak_tokens: 2000 });
        })
    };
    assert!(
        with_pools(1000)
            .ends_with("2.00 times the pools at their peak, and 1.50 times on average.")
    );
    assert!(!with_pools(2000).contains("working set"));
}

/// Each policy has one request a repeat, which takes these seconds.
fn comparison_of(a: &[f64], b: &[f64], change: impl Fn(&mut Run)) -> Comparison {
    let runs = [("a", a), ("b", b)].into_iter().flat_map(|(policy, ends)| {
        (0..).zip(ends).map(move |(repeat, &end)| {
            run("thinktime", policy, repeat, vec![record(0, 0, [0.0, 0.5, end], [9, 0, 2])])
        })
    });
    let summary = |mut run| {
        change(&mut run);
        RunSummary::of(&run)
    };
    Comparison::new(runs.map(summary).collect()).unwrap()
}

fn main_table(comparison: &Comparison) -> Table {
    tables::results(comparison, &comparison.modes[0]).remove(0)
}

#[test]
fn too_few_repeats_are_undecided_and_never_a_tie() {
    let far = comparison_of(&[6.0, 7.0], &[40.0, 77.0], |_| ());
    let said = sentence::verdict(&far).join(" ") + &main_table(&far).to_string();
    assert!(said.contains("undecided between a and b") && said.contains("--repeats"), "{said}");
    assert!(said.contains("), undecided") && !said.contains("tie"), "{said}");

    let near = comparison_of(&[6.0, 7.0, 8.0], &[6.02, 6.99, 8.01], |_| ());
    assert!(
        sentence::verdict(&near)[0].contains("a tie between a and b on mean E2E, to within 5%")
    );
}

#[test]
fn a_lead_is_never_said_to_reach_over_100_percent_below() {
    let noisy = comparison_of(&[1.0; 3], &[15.0, 20.0, 25.0], |_| ());
    let said = &sentence::verdict(&noisy)[0];
    assert!(said.contains("95.0% below that of the next best, b (32.9% to 100.0%)"), "{said}");
}

#[test]
fn failures_are_a_mean_like_the_rest_of_their_table() {
    let comparison = comparison_of(&[1.0; 4], &[2.0; 4], |run| {
        let error = Some(RequestError::timeout(Default::default()));
        let failed = Record { error, ..run.records[0].clone() };
        run.records.extend(vec![failed; run.info.repeat as usize]);
    });
    let table = main_table(&comparison);
    let column = table.header.iter().position(|name| name == "Failed per run").unwrap();
    assert_eq!(table.rows[0][column].to_string(), "1.50");
}

#[test]
fn the_verdict_names_each_tenants_winner_and_can_be_about_one() {
    let verdict = |rank_by: &str| {
        let comparison = comparison_of(&[10.0; 2], &[20.0; 2], |run| {
            let end = if run.info.policy == "a" { 4.0 } else { 1.0 };
            let chat = record(1, 0, [0.0, 0.5, end], [9, 0, 2]);
            run.records.push(Record { tenant: Some("chat: a=b".into()), ..chat });
            run.records[0].tenant = Some("batch".into());
            run.info.settings.rank_by = Some(super::metric_key(rank_by).unwrap());
        });
        sentence::verdict(&comparison)
    };
    let overall = verdict("e2e_mean");
    assert!(overall[0].contains("a wins"));
    assert_eq!(
        overall[1],
        "Under thinktime, on mean E2E, a wins for tenant batch (by 50.0% over b); b wins for tenant \
         chat: a=b (by 75.0% over a)."
    );
    let for_chat = &verdict("e2e-mean:tenant=chat: a=b")[0];
    assert!(for_chat.contains("b wins: its mean E2E for tenant chat: a=b is 75.0% below"));
    assert!(for_chat.contains("but its mean E2E is 1.5 times a's"), "{for_chat}");
}

#[test]
fn a_timeline_leaves_out_a_long_tail_of_stragglers() {
    let burst = (0..99).map(|index| (index, index as f64));
    let records = burst.chain([(99, 959.0)]);
    let records = records.map(|(index, due)| record(index, 0, [due, due, due + 1.0], [9, 0, 2]));
    let summary = RunSummary::of(&run("thinktime", "a", 0, records.collect()));
    let comparison = Comparison::new(vec![summary]).unwrap();
    let panels = comparison.load_panels(&comparison.modes[0]);
    let Chart::Shades { rows, x_end, .. } = &panels[0].chart else { panic!() };
    assert_eq!((*x_end, rows[0].len()), (95.0, 48));
    assert!(rows[0].iter().all(|cell| (cell.unwrap() - 1.0).abs() < 1e-6), "{:?}", rows[0]);
}

#[test]
fn the_verdict_says_where_the_winners_gain_came_from() {
    let comparison = comparison_of(&[10.0; 2], &[14.0; 2], |run| {
        let ([hold, queue, decode, stall], tokens) = match &*run.info.policy {
            "a" => ([1000.0, 0.0, 8000.0, 1000.0], 100),
            _ => ([0.0, 1500.0, 8100.0, 4400.0], 400),
        };
        let record = &mut run.records[0];
        record.split_ms = Some(Split { hold, queue, decode, stall, ..Split::default() });
        record.miss_cause = Some(crate::run::MissCause::Evicted);
        record.recomputed_tokens = Some(tokens);
    });
    assert_eq!(
        sentence::verdict(&comparison)[1],
        "Under thinktime, a's gain on b of 4.00 s in mean E2E comes from 3.40 s less in stalls and \
         1.50 s less in engine queues, against 1.00 s more in holds; it recomputes 0.25 times as \
         many tokens after evictions and moves."
    );
}
