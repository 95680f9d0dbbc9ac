//! Where the time went: the page, `--timeline` and `--explain`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::with_trace;
use crate::support::Scratch;

const SMALL: &str = "compare --trace trace.jsonl --dispatch-mode thinktime --workers 3";

fn records(here: &Scratch, run: &str) -> Vec<Value> {
    let text = here.text(&format!("out/runs/thinktime/{run}/requests.jsonl"));
    let mut records = Vec::<Value>::from_iter(text.lines().flat_map(serde_json::from_str));
    records.sort_by_key(|record| record["index"].as_u64());
    records
}

#[test]
fn the_page_splits_each_policys_latency_and_its_misses() {
    let here = with_trace(20);
    here.succeeds(&format!("{SMALL} --repeats 1 --policy random,sticky --out out"));
    let reports = here.json("out/thinktime.json");
    for (policy, has_moved) in [("random", true), ("sticky", false)] {
        let report = &reports[policy];
        let sum: f64 =
            report["split_ms"].as_object().unwrap().values().flat_map(Value::as_f64).sum();
        assert!((sum - report["e2e_ms"]["mean"].as_f64().unwrap()).abs() < 0.01);
        assert_eq!(report["recomputed_tokens"]["moved"].as_u64() > Some(0), has_moved);
    }
    let page = here.text("out/index.html");
    assert!(page.contains("Where the time went") && page.contains("Why the cache missed"));
    assert!(here.text("out/figs/time.svg").contains("engine queues"));
    assert!(here.text("out/figs/misses.svg").contains("moved"));
    assert!(!here.path("out/runs/thinktime/sticky/0/timeline.json").exists());
}

#[test]
fn a_timeline_has_every_attempt_and_hold_and_each_workers_kv_use() {
    let here = with_trace(20);
    here.write(
        "crash.toml",
        "version = 1\n[[events]]\nat_secs = 0.1\nworker = 1\naction = 'restart'",
    );
    here.write("queue.toml", "rule = 'dynamo_queue'\nqueue_threshold = 0");
    let flags = "--repeats 1 --policy queue.toml --scenario crash.toml --timeline --skip-figures";
    here.succeeds(&format!("{SMALL} {flags} --out out"));
    let timeline = here.json("out/runs/thinktime/queue/0/timeline.json");
    let events = timeline["traceEvents"].as_array().unwrap();
    let of = |phase: &'static str, name: &'static str| {
        events.iter().filter(move |event| event["ph"] == phase && event["name"] == name)
    };
    let names = Vec::from_iter(of("M", "process_name").map(|event| &event["args"]["name"]));
    assert_eq!(names, ["router", "worker 0", "worker 1", "worker 2"]);
    let mut micros = BTreeMap::<u64, [i64; 2]>::new();
    for (place, name) in ["held", "request"].into_iter().enumerate() {
        for (begin, end) in of("b", name).zip(of("e", name)) {
            assert_eq!(begin["id2"], end["id2"]);
            let length = end["ts"].as_i64().unwrap() - begin["ts"].as_i64().unwrap();
            micros.entry(begin["args"]["index"].as_u64().unwrap()).or_default()[place] += length;
        }
    }
    let records = records(&here, "queue/0");
    for (record, [held, on_workers]) in records.iter().zip(micros.into_values()) {
        let number = |key: &str| record[key].as_f64().unwrap();
        assert!((held as f64 - 1e3 * number("held_ms")).abs() < 5.0, "{record}");
        assert!(
            ((held + on_workers) as f64 - 1e6 * (number("end_s") - number("sent_s"))).abs() < 5.0
        );
    }
    let attempts: u64 = records.iter().flat_map(|record| record["attempts"].as_u64()).sum();
    assert!(
        attempts > 60
            && of("b", "request").count() as u64 == attempts
            && of("b", "held").count() > 0
    );
    assert!(
        of("C", "KV pool")
            .any(|event| event["pid"] == 4 && event["args"]["used %"].as_f64() > Some(0.0))
    );
}

#[test]
fn a_mock_run_has_causes_of_misses_and_a_timeline_but_no_split() {
    let here = with_trace(2);
    here.succeeds(&format!(
        "{SMALL} --fleet mock --speed 20 --policy sticky --timeline --skip-figures --out out"
    ));
    for record in records(&here, "sticky/0") {
        assert_eq!(record["miss_cause"] == "new", record["turn"] == 1);
        assert!(record["split_ms"].is_null());
    }
    let timeline = here.text("out/runs/thinktime/sticky/0/timeline.json");
    assert_eq!(timeline.matches(r#""name":"request""#).count(), 2 * 6);
    here.fails(&format!("{SMALL} --fleet mock --explain 0"), 2, "only in simulation");
}

#[test]
fn an_explanation_is_of_the_very_run_that_was_recorded_under_every_policy() {
    let here = with_trace(12);
    let policies = Vec::from_iter(warmlane::routing::PolicySpec::preset_names());
    let command = format!(
        "{SMALL} --kv-tokens 2500 --repeats 2 --policy {} --skip-figures --out out",
        policies.join(",")
    );
    here.succeeds(&command);
    let said = here.succeeds(&format!("{command} --explain 30:1")).stdout;
    let explanations = Vec::from_iter(said.split("simulated: request 30 ").skip(1));
    assert_eq!(explanations.len(), policies.len());
    for (policy, text) in policies.into_iter().zip(explanations) {
        let record = &records(&here, &format!("{policy}/1"))[30];
        let worker = &record["worker"];
        let decision = record["decision"].as_str().unwrap();
        let sent_s = record["sent_s"].as_f64().unwrap();
        for part in [
            format!("under {policy},"),
            format!("At {sent_s:.3} s"),
            format!("worker {worker} ({decision})"),
        ] {
            assert!(text.contains(&part), "{part}: {text}");
        }
        let last_table = text.rsplit("the policy chose").next().unwrap();
        let rows = Vec::from_iter(last_table.lines().skip(2).take_while(|line| !line.is_empty()));
        assert!(rows.len() == 3 && last_table.contains("Score"), "{text}");
        assert!(rows[worker.as_u64().unwrap() as usize].contains("(chosen)"), "{text}");
    }
    for wrong in ["36", "0:2"] {
        here.fails(
            &format!("{command} --explain {wrong}"),
            2,
            "from 0 to 35, and the repeats from 0 to 1",
        );
    }
}
