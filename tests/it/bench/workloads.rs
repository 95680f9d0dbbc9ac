use std::collections::HashSet;

use serde_json::json;

use super::{against, results};
use crate::rig::Fake;
use crate::rig::scripted::Reply;
use crate::support::Scratch;

#[test]
fn prompts_of_a_fixed_shape_and_their_warm_ups_all_begin_differently() {
    let server = Fake::replying(|_| Reply::tokens(1));
    let flags = "--requests 60 --warmup 4 --token-range 100-163 --input-tokens 8 --output-tokens 1 --extra-body '{\"top_k\":3,\"temperature\":null}'";
    Scratch::new().succeeds(&format!("bench --url {} {flags}", server.url));
    let bodies = server.bodies();
    assert_eq!(
        bodies.iter().map(|body| body["prompt"][0].as_u64().unwrap()).collect::<HashSet<_>>().len(),
        64
    );
    let body = &bodies[0];
    assert_eq!(
        (&body["model"], &body["top_k"], body.get("temperature")),
        (&json!("scripted"), &json!(3), None)
    );
}

#[test]
fn a_seed_repeats_the_prompts_and_still_finds_nothing_cached() {
    let here = Scratch::new();
    let workers = here.mocks(1, "--profile quick.toml");
    let [first, second, other] = [("a", "--seed 1"), ("b", "--seed 1"), ("c", "")].map(|(out, seed)| {
        here.succeeds(&format!("bench --url {} --requests 4 --input-tokens 300 --output-tokens 3 {seed} --out {out}", workers.urls[0]));
        here.json(&format!("{out}/bench.json"))
    });
    assert_eq!(first["workload"]["prompts_sha256"], second["workload"]["prompts_sha256"]);
    assert_ne!(first["workload"]["prompts_sha256"], other["workload"]["prompts_sha256"]);
    assert_eq!(
        (&second["summary"]["total_cached_tokens"], &second["source"]),
        (&json!(0), &json!("mock"))
    );
    let theirs = here.json("a/vllm-bench.json");
    assert_eq!(
        (&theirs["input_lens"], &theirs["total_output_tokens"]),
        (&json!([300, 300, 300, 300]), &json!(12))
    );
    assert_eq!(theirs["generated_texts"][0], " tok tok tok");
    assert!(theirs["p99_e2el_ms"].is_number() && here.path("a/figs/histograms.svg").is_file());
    assert_eq!(here.text("a/requests.jsonl").lines().count(), 4);
}

#[test]
fn answers_are_marked_and_the_warm_up_asks_nothing_of_the_run() {
    let server = Fake::replying(|_| Reply::saying("Of 3 boxes, #### 1,200."));
    let here = Scratch::new();
    here.write("sums.jsonl", "\u{feff}{\"question\":\"One?\",\"answer\":\"2*600\\n#### 1200\"}\r\n\r\n{\"question\":\"Two?\",\"answer\":\"#### -3\"}");
    let results =
        results(&here, &format!("bench --url {} --dataset sums.jsonl --out out", server.url));
    assert_eq!(results["summary"]["accuracy"], json!({"judged": 2, "right": 1, "share": 0.5}));
    let begins = server
        .bodies()
        .into_iter()
        .map(|body| body["messages"][0]["content"].as_str().unwrap()[..1].to_owned());
    assert_eq!(Vec::from_iter(begins), ["(", "O", "T"]);
    assert!(server.bodies()[1].get("ignore_eos").is_none());
}

#[test]
fn every_kind_of_row_is_read_and_unusable_ones_are_counted() {
    let server = Fake::replying(|_| Reply::saying("ok"));
    let here = Scratch::new();
    let rows = json!([
        {"conversations": [{"from": "gpt", "value": "hello"}, {"from": "human", "value": "a"}]},
        {"conversations": []},
        {"prompt": "b"},
        {"messages": [{"role": "system", "content": "c"}, {"role": "user", "content": "d"}]},
    ]);
    here.write("rows.json", rows.to_string());
    assert!(
        here.succeeds(&against(&server, "--dataset rows.json")).stderr.contains("1 rows without")
    );
    assert_eq!(
        Vec::from_iter(server.bodies().iter().map(|body| &body["messages"][0]["content"])),
        ["a", "b", "c"]
    );
    here.fails(&against(&server, "--dataset rows.json --api completions"), 2, "--api chat");
}

#[test]
fn a_rows_request_fields_are_sent_and_its_reference_answer_is_not() {
    let server = Fake::replying(|_| Reply::saying("ok"));
    let here = Scratch::new();
    let turns = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]);
    let with_tools =
        json!({"id": 1, "messages": turns, "tools": r#"[{"name": "f"}]"#, "temperature": 0.5});
    let conversation = json!({"conversations": turns, "tools": []});
    here.write("rows.jsonl", format!("# March\n{with_tools}\n// more\n{conversation}\n"));
    here.succeeds(&against(&server, "--dataset rows.jsonl"));
    let [first, second] = &server.bodies()[..] else { panic!() };
    assert_eq!(first["tools"], json!([{"type": "function", "function": {"name": "f"}}]));
    assert_eq!((&first["temperature"], first.get("id")), (&json!(0.5), None));
    assert!(second.get("tools").is_none());
    assert!([first, second].iter().all(|body| body["messages"] == json!([turns[0]])));
}

#[test]
fn the_chosen_share_carries_schemas_and_replies_are_held_to_them() {
    let server = Fake::replying(|_| Reply::saying("{\"age\": 3}"));
    let here = Scratch::new();
    here.write("schemas/age.json", r#"{"type":"object","required":["age"]}"#);
    here.write("schemas/name.json", r#"{"type":"object","required":["name"]}"#);
    let results =
        results(&here, &against(&server, "--schema schemas --schema-share 0.4 --requests 10"));
    assert_eq!(
        results["summary"]["schema_validity"],
        json!({"judged": 4, "right": 2, "share": 0.5})
    );
    let carried = server
        .bodies()
        .into_iter()
        .filter(|body| body["response_format"]["json_schema"]["schema"].is_object());
    assert_eq!(carried.count(), 4);

    here.write("schemas/wrong.json", r#"{"type":"objcet"}"#);
    let cause = "wrong.json: it is not a usable JSON Schema";
    here.fails(&against(&server, "--schema schemas/wrong.json"), 2, cause);
    assert!(
        here.succeeds(&format!("bench --url {} --schema schemas --requests 1", server.url))
            .stderr
            .contains(cause)
    );
}
