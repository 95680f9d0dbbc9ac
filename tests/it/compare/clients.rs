//! What clients withhold, and when they give up.

use serde_json::{Value, json};

use super::with_trace;
use crate::rig::{Call, Fake};

const ONCE: &str = "compare --dispatch-mode thinktime --repeats 1 --workers 2";

#[test]
fn each_thing_withheld_changes_what_a_learning_policy_does_and_no_record_lies() {
    let here = with_trace(1);
    let records = |out: &str, flags: &str| {
        here.succeeds(&format!("{ONCE} --sessions 150 --policy leastdelay --out {out} {flags}"));
        here.text(&format!("{out}/runs/thinktime/leastdelay/0/requests.jsonl"))
    };
    let informed = records("informed", "");
    for withheld in ["usage", "streaming", "tokens"] {
        let records = records(withheld, &format!("--withhold {withheld}"));
        assert!(records != informed, "{withheld}");
        for record in records.lines().map(|line| line.parse::<Value>().unwrap()) {
            assert_eq!(record["prompt_tokens"], record["input_length"]);
            assert!(record["first_token_s"].is_number() && record["cached_tokens"].is_number());
        }
    }
}

#[test]
fn what_is_withheld_is_stated_and_stored() {
    let here = with_trace(4);
    let command = format!("{ONCE} --trace trace.jsonl --policy sticky --out out");
    let outcome = here.succeeds(&format!("{command} --withhold tokens,usage,tokens"));
    assert!(outcome.stdout.lines().next().unwrap().ends_with(", withholding usage and tokens"));
    let run = here.json("out/runs/thinktime/sticky/0/run.json");
    assert_eq!(run["settings"]["withheld"], json!(["usage", "tokens"]));
    here.fails(&format!("{command} --resume"), 2, "`withheld` was");
    here.fails("compare --withhold tokens --fleet mock", 2, "work only in simulation");
    here.fails("compare --withhold prompts", 2, "usage, streaming, sessions, tokens");
}

#[test]
fn real_workers_can_be_asked_for_no_usage_and_told_no_names() {
    let here = with_trace(2);
    let worker = Fake::new();
    let flags = format!("--trace trace.jsonl --policy sticky --worker-urls {}", worker.url);
    here.succeeds(&format!("compare --dispatch-mode tracets {flags} --withhold usage,sessions"));
    let calls = worker.calls();
    let replayed = &calls[calls.len() - 6..];
    let is_bare = |call: &Call| !call.mentions("usage") && call.header("x-session-id").is_none();
    assert!(replayed.iter().all(|call| call.mentions("ignore_eos") && is_bare(call)));
}

#[test]
fn a_token_timeout_fails_the_same_requests_in_simulation_as_on_mock_workers() {
    let here = with_trace(2);
    here.write("slow.toml", crate::support::QUICK_PROFILE.replace("front = 0.001", "front = 100"));
    let command = format!("{ONCE} --trace trace.jsonl --policy sticky --profile slow.toml");
    for (out, fleet) in [("simulated", ""), ("mock", "--fleet mock --speed 10")] {
        let command = format!("{command} --token-timeout-secs 1 --out {out} {fleet}");
        here.fails(&command, 1, "--token-timeout-secs");
        let report = &here.json(&format!("{out}/thinktime.json"))["sticky"];
        assert_eq!(report["errors"], json!({"timeout": 6}), "{out}");
    }
}
