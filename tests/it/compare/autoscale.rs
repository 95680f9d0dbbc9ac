//! A simulated fleet that grows and shrinks.

use serde_json::{Value, json};

use crate::support::Scratch;

const COMPARE: &str =
    "compare --trace trace.jsonl --policy leastdelay --dispatch-mode tracets --repeats 1";

/// A long prompt every 20 s for 1,000 s, and one every 1.5 s from 100 s to 400 s.
fn with_a_surge() -> Scratch {
    let here = Scratch::new();
    let calm = (0..50).map(|n| 20.0 * f64::from(n));
    let mut times = Vec::from_iter(calm.chain((0..200).map(|n| 100.1 + 1.5 * f64::from(n))));
    times.sort_by(f64::total_cmp);
    let row = |(id, time): (usize, &f64)| {
        let row =
            json!({"chat_id": id, "timestamp": time, "input_length": 16_000, "output_length": 20});
        format!("{row}\n")
    };
    here.write("trace.jsonl", String::from_iter(times.iter().enumerate().map(row)));
    here
}

fn report(here: &Scratch, flags: &str, out: &str) -> Value {
    here.succeeds(&format!("{COMPARE} {flags} --out {out}"));
    here.json(&format!("{out}/tracets.json"))["leastdelay"].clone()
}

#[test]
fn the_fleet_follows_a_surge_up_and_down_and_loses_no_request() {
    let here = with_a_surge();
    let scaled = report(&here, "--autoscale 1..4 --worker-startup-secs 40", "scaled");
    let run = "scaled/runs/tracets/leastdelay/0";
    let sizes: Vec<(f64, usize)> =
        serde_json::from_value(here.json(&format!("{run}/run.json"))["fleet_sizes"].clone())
            .unwrap();
    let (asked_at, _) = sizes[1];
    assert!(sizes[0] == (0.0, 1) && (100.0..=135.0).contains(&asked_at), "{sizes:?}");
    assert_eq!((&scaled["peak_workers"], sizes.last().unwrap().1), (&json!(3), 1), "{sizes:?}");
    assert_eq!(scaled["n_ok"], 250);

    let records = here.text(&format!("{run}/requests.jsonl"));
    let records = records.lines().map(|line| line.parse::<Value>().unwrap());
    let on_new = records.filter(|record| record["worker"] != 0);
    let first_token = on_new.filter_map(|record| record["first_token_s"].as_f64()).reduce(f64::min);
    assert!((40.0..50.0).contains(&(first_token.unwrap() - asked_at)), "{first_token:?}");

    let figure = |report: &Value, key: &str| report[key].as_f64().unwrap();
    let end = figure(&scaled, "window_s");
    let ends = sizes.iter().skip(1).map(|&(at, _)| at).chain([end]);
    let paid: f64 =
        sizes.iter().zip(ends).map(|(&(from, size), to)| size as f64 * (to - from)).sum();
    assert!((figure(&scaled, "worker_seconds") - paid).abs() < 0.01);
    let fixed = report(&here, "--workers 4 --skip-figures", "fixed");
    assert_eq!(figure(&fixed, "worker_seconds"), 4.0 * figure(&fixed, "window_s"));
    assert!(here.text("scaled/index.html").contains("Workers and latency over time"));
}

#[test]
fn a_rule_on_the_engines_gauges_misses_what_the_router_holds() {
    let here = with_a_surge();
    let peak = |rule: &str| {
        let flags = format!("--autoscale 1..4 --autoscale-on {rule} --skip-figures");
        report(&here, &flags, rule)["peak_workers"].as_u64().unwrap()
    };
    assert!(peak("kv") < peak("wanted"));
}

#[test]
fn bounds_and_flags_that_make_no_sense_are_refused() {
    let here = with_a_surge();
    for (flags, cause) in [
        ("--autoscale 4", "MIN..MAX"),
        ("--autoscale 0..4", "from 1"),
        ("--autoscale 4..2", "above MAX"),
        ("--autoscale 1..2 --workers 2", "--workers"),
        ("--autoscale 1..2 --sweep workers=1,2", "--autoscale"),
        ("--autoscale 1..2 --fleet mock", "only in simulation"),
        ("--worker-startup-secs 1", "--autoscale"),
    ] {
        here.fails(&format!("{COMPARE} {flags}"), 2, cause);
    }
}
