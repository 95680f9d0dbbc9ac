//! `--scenario`, in `compare` and in `mock`.

use std::net::TcpStream;

use serde_json::{Value, json};

use super::with_trace;
use crate::rig::{COMPLETIONS, Connection, post, until};
use crate::support::{QUICK_PROFILE, Scratch};

const COMPARE: &str =
    "compare --trace trace.jsonl --policy round_robin --dispatch-mode thinktime --workers 2";

fn scenario(events: &[(f64, usize, &str)]) -> String {
    let table = |(at, worker, action): &(f64, usize, &str)| {
        format!("[[events]]\nat_secs = {at}\nworker = {worker}\naction = '{action}'\n")
    };
    format!("version = 1\n{}", String::from_iter(events.iter().map(table)))
}

/// Makes the runs on mock workers, and returns all their records and the report of repeat 0.
fn on_mocks(events: &[(f64, usize, &str)], flags: &str, repeats: u32) -> (Vec<Value>, Value) {
    let here = with_trace(12);
    here.write("quick.toml", QUICK_PROFILE);
    here.write("events.toml", scenario(events));
    here.succeeds(&format!(
        "{COMPARE} --fleet mock --profile quick.toml --scenario events.toml --skip-figures \
         --repeats {repeats} --out out {flags}"
    ));
    let file =
        |repeat| here.text(&format!("out/runs/thinktime/round_robin/{repeat}/requests.jsonl"));
    let lines = String::from_iter((0..repeats).map(file));
    let records = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    (records, here.json("out/thinktime.json")["round_robin"].take())
}

#[test]
fn requests_for_a_crashed_worker_are_retried_on_another_whatever_the_workers_order() {
    let (records, report) = on_mocks(&[(0.0, 1, "crash")], "", 4);
    assert!(records.iter().all(|record| record["worker"] == 0 && record["error"].is_null()));
    assert_eq!(report["status"], "complete");
    let retried = report["scenario"]["retried"].as_u64().unwrap();
    assert!(retried > 0);
    assert_eq!(report["scenario"]["attempts"], 36 + retried);
}

#[test]
fn a_drained_worker_is_sent_nothing() {
    let (records, _) = on_mocks(&[(0.0, 0, "drain")], "", 1);
    assert!(records.iter().all(|record| record["worker"] == 1 && record["attempts"] == 1));
}

#[test]
fn a_worker_that_joins_has_the_next_index() {
    let events = [(0.0, 2, "join"), (0.0, 0, "drain"), (0.0, 1, "drain")];
    let (records, report) = on_mocks(&events, "--speed 0.2", 1);
    assert!(records.iter().any(|record| record["worker"] == 2));
    assert!(report["per_worker"]["2"]["n"].as_u64().unwrap() > 0);
}

#[test]
fn what_a_scenario_loses_is_a_result_and_not_a_failure_of_the_command() {
    let events = [(0.0, 0, "hang"), (0.0, 1, "hang")];
    let (_, report) = on_mocks(&events, "--speed 100 --token-timeout-secs 5", 1);
    assert_eq!(report["status"], "complete");
    assert_eq!(report["scenario"]["losses"], json!({"timeout": 36}));
    assert_eq!(report["scenario"]["events"][0]["recovery_s"], Value::Null);
}

#[test]
fn a_scenario_that_cannot_happen_is_refused_before_anything_is_written() {
    let here = with_trace(2);
    here.write("events.toml", scenario(&[(1.0, 2, "crash")]));
    let no_worker = "events.toml, line 4: there is no worker 2";
    for (command, cause) in [
        ("compare --workers 2", no_worker),
        ("compare --sweep workers=3,2", no_worker),
        ("mock --workers 2 --port 0", no_worker),
    ] {
        here.fails(&format!("{command} --scenario events.toml"), 2, cause);
    }
    let mocks = here.mocks(1, "");
    for flag in ["--worker-urls ", "--router outside="] {
        let command = format!("compare --scenario events.toml {flag}{}", mocks.urls[0]);
        here.fails(&command, 2, "needs simulated workers, or --fleet mock");
    }
    here.fails("compare --scenario missing.toml", 2, "missing.toml");
    here.fails("compare --rank-by lost_requests", 2, "needs --scenario");
    assert!(!here.path("results").exists());
}

#[test]
fn a_config_finds_its_scenario_and_resuming_notices_a_change_in_it() {
    let here = with_trace(4);
    here.write("plans/run.toml", "scenario = 'events'\nslo_ttft_ms = 1000\nrepeats = 1");
    here.write("plans/events", scenario(&[(0.02, 1, "slow")]));
    let command = format!("{COMPARE} --config plans/run.toml --out out");
    here.succeeds(&command);
    assert!(here.text("out/index.html").contains("1: slow of worker 1 at 0.02 s"));
    assert!(here.text("out/summary.md").contains("| Requests lost |"));
    assert!(here.path("out/figs/scenario-thinktime.svg").exists());
    assert!(!here.path("out/capacity.json").exists());
    here.succeeds(&format!("{command} --resume --skip-figures"));
    here.write("plans/events", scenario(&[(0.02, 0, "slow")]));
    here.fails(&format!("{command} --resume"), 2, "`scenario.events` was");
}

#[test]
fn the_example_fits_the_fleet_that_it_names() {
    let here = with_trace(2);
    here.write("example.toml", include_str!("../../../examples/scenarios/crash-and-join.toml"));
    here.succeeds(
        "compare --trace trace.jsonl --workers 4 --scenario example.toml --repeats 1 --skip-figures",
    );
}

#[test]
fn the_mock_lists_its_joiners_and_acts_on_its_own_clock() {
    let here = Scratch::new();
    here.write(
        "events.toml",
        scenario(&[(500.0, 1, "join"), (500.0, 0, "crash"), (1e8, 2, "join")]),
    );
    let mocks = here.mocks_with_joiners(1, 2, "--scenario events.toml --speed 10000");
    let listens =
        |worker: usize| TcpStream::connect(&mocks.urls[worker]["http://".len()..]).is_ok();
    until("the crash", || !listens(0));
    let request = post(COMPLETIONS, json!({"prompt": [1], "max_tokens": 2}));
    Connection::to(&mocks.urls[1]).send(&request).reply().ok();
    assert!(!listens(2));
}
