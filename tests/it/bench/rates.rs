use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use super::{against, results};
use crate::rig::Fake;
use crate::rig::scripted::Reply;
use crate::support::Scratch;

const SHAPE: &str = "--requests 2 --input-tokens 8 --output-tokens 2";

#[test]
fn matching_rotates_the_rates_passes_over_any_with_a_failure_and_freezes_its_choice() {
    let turn = AtomicUsize::new(0);
    let server = Fake::replying(move |_| match turn.fetch_add(1, Ordering::Relaxed) {
        0 | 4 => Reply::status(500),
        _ => Reply::tokens(2),
    });
    let here = Scratch::new();
    let flags = "--rate 100,200,300 --gpu-count 2 --match-ttft-ms 5 --match-tpot-ms 5 --restart-command 'echo >> restarts'";
    here.fails(&against(&server, &format!("{SHAPE} {flags}")), 1, "2 requests failed");
    let found = here.json("out/bench.json");
    assert_eq!(
        found["order"],
        json!([200.0, 400.0, 600.0, 400.0, 600.0, 200.0, 600.0, 200.0, 400.0])
    );
    assert_eq!(
        (&found["matched_rate"], &found["rates"][1]["summary"]["completed"]),
        (&json!(400.0), &json!(6))
    );
    assert_eq!(here.text("restarts").len(), 9);

    here.succeeds(&format!("bench --url {} --config out/workload.toml --out frozen", server.url));
    assert_eq!(here.json("frozen/bench.json")["workload"]["rate"], 400.0);
    assert_eq!(
        server.bodies().iter().map(|body| body["prompt"].to_string()).collect::<HashSet<_>>().len(),
        20
    );
}

#[test]
fn the_rates_that_finished_are_reported_when_the_server_dies() {
    let turn = AtomicUsize::new(0);
    let server = Fake::replying(move |_| match turn.fetch_add(1, Ordering::Relaxed) {
        ..6 => Reply::tokens(2),
        _ => Reply::status(500),
    });
    let here = Scratch::new();
    let url = &server.url;
    let command =
        format!("bench --url {url} {SHAPE} --find-rate --rate 100 --slo-ttft-ms 1e9 --out out");
    assert!(here.fails(&command, 1, "every warm-up request failed").stdout.contains("PARTIAL"));
    assert_eq!(here.json("out/bench.json")["highest_feasible_rate"], 200.0);
}

#[test]
fn a_rate_at_which_the_queue_grows_is_not_feasible_though_every_request_passes() {
    let turn = AtomicUsize::new(0);
    let server = Fake::replying(move |_| {
        let wait = if turn.fetch_add(1, Ordering::Relaxed) < 6 { 0 } else { 3000 };
        Reply::status(200).delta(wait, json!({"content": "a"})).finished(0, 2)
    });
    let here = Scratch::new();
    let flags = "--requests 12 --input-tokens 8 --output-tokens 2 --rate 20 --slo-ttft-ms 1e9";
    let slo = &results(&here, &against(&server, flags))["summary"]["slo"];
    assert_eq!((&slo["pass_rate"], &slo["feasible"]), (&json!(1.0), &json!(false)));
}

#[test]
fn a_search_says_when_no_rate_is_feasible() {
    let server =
        Fake::replying(|_| Reply::status(200).delta(5, json!({"content": "a"})).finished(0, 2));
    let here = Scratch::new();
    let found = results(
        &here,
        &against(&server, &format!("{SHAPE} --find-rate --rate 800 --slo-ttft-ms 4")),
    );
    assert_eq!((&found["highest_feasible_rate"], &found["order"][4]), (&json!(null), &json!(50.0)));
    assert!(here.path("out/figs/rate-curve.png").is_file());
    here.fails(&against(&server, "--find-rate"), 2, "--slo-ttft-ms");
}
