//! `--concurrent-sessions`.

use serde_json::Value;

use super::with_trace;

const ONCE: &str = "compare --dispatch-mode thinktime --repeats 1 --policy leastwork";

#[test]
fn a_short_trace_is_copied_and_the_concurrency_reached_is_reported() {
    let here = with_trace(3);
    let outcome =
        here.succeeds(&format!("{ONCE} --trace trace.jsonl --concurrent-sessions 10 --out out"));
    assert!(outcome.stderr.contains("3 sessions copied to 40"), "{}", outcome.stderr);
    assert!(outcome.stdout.contains("Of the 10 concurrent sessions asked for, 10.0 ran"));
    let report = &here.json("out/thinktime.json")["leastwork"];
    assert_eq!((&report["n_ok"], &report["concurrency"]["asked"]), (&120.into(), &10.into()));
    assert!((report["concurrency"]["reached"].as_f64().unwrap() - 10.0).abs() < 1e-3);
    assert!(report["concurrency"]["span_s"].as_f64() < report["window_s"].as_f64());
}

#[test]
fn a_converted_trace_is_not_copied_again_and_runs_live_as_it_does_in_simulation() {
    let here = with_trace(3);
    here.succeeds("trace convert trace.jsonl --concurrent-sessions 2 --out loop.jsonl");
    let workers = here.mocks(2, "--profile quick.toml");
    let urls = workers.urls.join(" ");
    let live = here.succeeds(&format!("{ONCE} --trace loop.jsonl --out live --worker-urls {urls}"));
    here.succeeds(&format!("{ONCE} --trace trace.jsonl --concurrent-sessions 2 --out simulated"));
    assert!(!live.stderr.contains("copied"), "{}", live.stderr);
    let [live, simulated] = ["live", "simulated"]
        .map(|out| here.json(&format!("{out}/thinktime.json"))["leastwork"].clone());
    assert_eq!(live["trace"]["digest"], simulated["trace"]["digest"]);
    assert_eq!((&live["n_ok"], &live["concurrency"]["asked"]), (&24.into(), &2.into()));
    assert_eq!(live["working_set"]["pool_tokens"], 200_000);
}

/// Each worker runs one request at a time, in 1 s, so N sessions of one turn need N workers.
#[test]
fn the_capacity_search_sizes_the_fleet_for_the_sessions_asked_for() {
    let here = with_trace(1);
    let row = |n| format!(r#"{{"chat_id":{n},"timestamp":0,"input_length":9,"output_length":1}}"#);
    here.write("few.jsonl", [1, 2, 3].map(row).join("\n"));
    let profile = crate::support::QUICK_PROFILE.replace("step = 0.001", "step = 1");
    here.write("serial.toml", profile.replace("max_sequences = 256", "max_sequences = 1"));
    here.succeeds(
        "compare --trace few.jsonl --profile serial.toml --policy least_requests --repeats 1 \
         --dispatch-mode thinktime --concurrent-sessions 6 --workers 12 --slo-ttft-ms 1500 --out out",
    );
    let row = &here.json("out/capacity.json")["rows"][0];
    assert_eq!(
        (&row["fewest_workers"]["value"], &row["highest_load"]["value"]),
        (&6.0.into(), &2.0.into())
    );
}

#[test]
fn the_hit_rate_of_synthetic_agents_collapses_once_they_outgrow_the_pool() {
    let here = with_trace(1);
    here.succeeds("trace synth --kind agents --sessions 12 --out agents.jsonl");
    here.succeeds(&format!(
        "{ONCE} --trace agents.jsonl --profile qwen3-32b-2xh100 --workers 1 \
         --sweep concurrent_sessions=2,12 --out out"
    ));
    let [roomy, crowded] = [2, 12].map(|sessions| {
        let reports = here.json(&format!("out/concurrent_sessions-{sessions}/thinktime.json"));
        ["/apc", "/working_set/mean_over_pools"]
            .map(|key| reports["leastwork"].pointer(key).unwrap().as_f64().unwrap())
    });
    assert!(roomy[0] > 0.9 && roomy[1] < 1.0, "{roomy:?}");
    assert!(crowded[0] < 0.2 && crowded[1] > 1.5, "{crowded:?}");
}

#[test]
fn a_sweep_of_concurrent_sessions_shows_throughput_and_tails() {
    let here = with_trace(4);
    let outcome = here.succeeds(&format!(
        "{ONCE} --trace trace.jsonl --sweep concurrent-sessions=1,4 --slo-ttft-ms 60000 --out out"
    ));
    let sweep = here.json("out/sweep.json");
    let mean = |point: usize, metric: &str| {
        let ranking = &sweep["points"][point]["verdict"]["thinktime"][metric];
        ranking["policies"]["leastwork"]["mean"].as_f64().unwrap()
    };
    assert_eq!(sweep["axis"], "concurrent_sessions");
    assert_eq!([0, 1].map(|point| mean(point, "concurrency_reached").round()), [1.0, 4.0]);
    assert!(mean(1, "sustained_decode_tps") > 3.0 * mean(0, "sustained_decode_tps"));
    assert_eq!(sweep["slo_limit"]["thinktime"]["leastwork"]["value"], 4.0);
    for text in [outcome.stdout, here.text("out/figs/sweep-thinktime.svg")] {
        assert!(text.contains("TTFT p99") && text.contains("Sustained decode tok/s"));
    }
    here.fails("compare --sweep concurrent_sessions=1.5", 2, "whole numbers");
    here.fails("compare --concurrent-sessions 20000000", 2, "--concurrent-sessions would make");
}

#[test]
fn starts_are_spread_as_the_note_says_and_a_warm_up_can_be_left_out_afterwards() {
    let here = with_trace(4);
    let command = format!(
        "{ONCE} --trace trace.jsonl --sessions 400 --concurrent-sessions 4 --start-spread-secs 2 \
         --skip-figures --out out"
    );
    assert!(here.succeeds(&command).stderr.contains("first 4 sessions start evenly over 2 s"));
    let records = here.text("out/runs/thinktime/leastwork/0/requests.jsonl");
    let records = records.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let records = Vec::from_iter(records);
    let start = |session: u32| {
        let first = records.iter().find(|record| record["session"] == session);
        first.unwrap()["due_s"].as_f64().unwrap()
    };
    assert_eq!([0, 1, 2, 3].map(start), [0.0, 0.5, 1.0, 1.5]);

    let resumed = here.succeeds(&format!("{command} --resume --warmup-secs 2"));
    assert!(resumed.stdout.contains("after a warm-up of 2 s"));
    let later = records.iter().filter(|record| record["due_s"].as_f64() >= Some(2.0)).count();
    let report = &here.json("out/thinktime.json")["leastwork"];
    assert_eq!((&report["e2e_ms"]["n"], &report["n_ok"]), (&later.into(), &1200.into()));
    assert!(later < 1200);
}
