//! Times are held only to the bounds that a scripted pause makes certain, however slow the machine.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use super::{against, number, results};
use crate::rig::Fake;
use crate::rig::scripted::Reply;
use crate::support::Scratch;

#[test]
fn the_first_token_is_the_first_event_with_one_reasoning_included() {
    let server = Fake::replying(|_| {
        Reply::status(200)
            .delta(10, json!({"role": "assistant", "content": ""}))
            .delta(190, json!({"reasoning": "hm"}))
            .delta(50, json!({"content": "yes"}))
            .finished(0, 2)
    });
    let row = &results(
        &Scratch::new(),
        &against(&server, "--requests 1 --input-tokens 8 --output-tokens 2"),
    )["requests"][0];
    assert!(number(&row["ttft_ms"]) >= 200.0);
    assert_eq!((row["itl_ms"].as_array().unwrap().len(), row["text"].as_str()), (1, Some("yes")));
}

#[test]
fn time_spent_waiting_for_a_slot_counts_and_is_reported() {
    let server =
        Fake::replying(|_| Reply::status(200).delta(100, json!({"content": "a"})).finished(0, 1));
    let flags = "--requests 8 --rate 50 --concurrency 1 --input-tokens 8 --output-tokens 1";
    let results = results(&Scratch::new(), &against(&server, flags));
    assert!(number(&results["summary"]["e2e_ms"]["max"]) >= 800.0 - 140.0);
    assert!(number(&results["summary"]["lag_ms"]["max"]) >= 700.0 - 140.0);
    assert_eq!(results["workload"]["last_due_s"], 0.14);
}

#[test]
fn a_200_is_not_taken_for_success_and_failures_stay_in_the_slos_denominator() {
    let turn = AtomicUsize::new(0);
    let server = Fake::replying(move |_| {
        let begun = Reply::status(200).delta(0, json!({"content": "a"}));
        match turn.fetch_add(1, Ordering::Relaxed) {
            0 => begun
                .event(0, json!({"error": {"message": "out of memory", "code": 500}}))
                .event(0, "[DONE]"),
            1 => begun,
            2 => Reply::tokens(10),
            3 => begun.event(0, "[DONE]"),
            _ => Reply::tokens(1024),
        }
    });
    let here = Scratch::new();
    here.fails(
        &against(&server, "--requests 5 --input-tokens 8 --output-tokens 1024 --slo-ttft-ms 1e9"),
        1,
        "4 requests failed",
    );
    let results = here.json("out/bench.json");
    assert_eq!(
        results["summary"]["errors"],
        json!({"error_event": 1, "cut_short": 1, "short_output": 1, "no_usage": 1})
    );
    assert_eq!(results["requests"][0]["error"]["message"], "out of memory");
    let slo = &results["summary"]["slo"];
    assert_eq!((&slo["pass_rate"], &slo["feasible"]), (&json!(0.2), &json!(false)));
}

#[test]
fn reads_are_not_events_and_events_are_not_tokens() {
    let server = Fake::replying(|_| {
        Reply::status(200)
            .delta(0, json!({"content": "né"}))
            .delta(0, json!({"content": "日本"}))
            .finished(0, 7)
            .byte_by_byte()
    });
    let row = &results(
        &Scratch::new(),
        &against(&server, "--requests 1 --input-tokens 8 --output-tokens 7"),
    )["requests"][0];
    assert_eq!((row["text"].as_str(), row["output_tokens"].as_u64()), (Some("né日本"), Some(7)));
    // The usage came later still, and is no part of the gap.
    assert_eq!(row["itl_ms"].as_array().unwrap().len(), 1);
    assert!((number(&row["tpot_ms"]) * 6.0 - number(&row["itl_ms"][0])).abs() < 1e-6);
}

#[test]
fn events_with_no_token_do_not_put_off_the_timeout() {
    let server = Fake::replying(|_| {
        (0..100).fold(Reply::status(200), |reply, _| reply.delta(20, json!({}))).finished(0, 1)
    });
    let flags = "--requests 1 --input-tokens 8 --output-tokens 1 --token-timeout-secs 0.5";
    Scratch::new().fails(&against(&server, flags), 1, "no token for 500ms");
}

#[test]
fn the_first_cause_ends_a_hopeless_run_and_no_table_is_printed() {
    let loading = Fake::loading();
    let broken = Fake::replying(|_| Reply::status(500));
    let miscounting = Fake::replying(|_| Reply::tokens(128));
    for (server, flags, status, cause) in [
        (&loading, "", 1, "is not ready"),
        (&broken, "--dataset unusable.jsonl", 2, "no usable prompt"),
        (&broken, "--warmup 10", 1, "every warm-up request failed, the first with http_500"),
        (&broken, "--warmup 0 --requests 2", 1, "every request failed, the first with http_500"),
        (&miscounting, "--input-tokens 9", 1, "counted 8 of 9"),
    ] {
        let here = Scratch::new();
        here.write("unusable.jsonl", "{\"question\": \" \"}\n{\"id\": 2}");
        let outcome = here.fails(&format!("bench --url {} {flags}", server.url), status, cause);
        assert_eq!((outcome.stdout.as_str(), outcome.stderr.lines().count()), ("", 1));
    }
    assert_eq!(broken.bodies().len(), 12);
}

#[test]
fn an_aborted_stream_is_a_failure() {
    let turn = AtomicUsize::new(0);
    let server = Fake::replying(move |_| {
        let reason = if turn.fetch_add(1, Ordering::Relaxed) == 0 { "stop" } else { "abort" };
        let ending = json!({"choices": [{"delta": {}, "finish_reason": reason}]});
        Reply::status(200).delta(0, json!({"content": "a"})).event(0, ending).finished(0, 1)
    });
    let here = Scratch::new();
    let flags = "--requests 3 --input-tokens 8 --output-tokens 1";
    here.fails(&against(&server, flags), 1, "2 requests failed");
    assert_eq!(here.json("out/bench.json")["summary"]["errors"], json!({"aborted": 2}));
}

#[test]
fn choices_are_timed_side_by_side() {
    let server = Fake::replying(|_| {
        let event = |reply: Reply, n: u64| {
            reply.event(
                if n.is_multiple_of(4) { 20 } else { 0 },
                json!({"choices": [{"index": n % 4, "text": "a"}]}),
            )
        };
        (0..12).fold(Reply::status(200), event).finished(0, 12)
    });
    let flags = r#"--requests 1 --input-tokens 8 --output-tokens 3 --extra-body '{"n":4}'"#;
    let row = &results(&Scratch::new(), &against(&server, flags))["requests"][0];
    let gaps = Vec::from_iter(row["itl_ms"].as_array().unwrap().iter().map(number));
    assert_eq!((gaps.len(), number(&row["output_tokens"])), (4 * 2, 12.0));
    assert!(number(&row["tpot_ms"]) >= (gaps[0] + gaps[1]) / 2.0 - 0.01);
}

#[test]
fn a_reply_that_comes_in_one_event_has_no_tpot_and_all_its_tokens_count_in_the_peak() {
    let server = Fake::replying(|_| Reply::tokens(50));
    let here = Scratch::new();
    let flags = "--requests 1 --input-tokens 8 --output-tokens 50 --slo-tpot-ms 5";
    assert!(here.succeeds(&against(&server, flags)).stderr.contains("TPOT is unknown"));
    let summary = &here.json("out/bench.json")["summary"];
    assert!(summary["tpot_ms"]["mean"].is_null() && summary["slo"]["passed"] == 0);
    assert_eq!(here.json("out/vllm-bench.json")["max_output_tokens_per_s"], 50);
}
