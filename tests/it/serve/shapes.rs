//! Requests with several choices or several prompts.

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::Scratch;

#[test]
fn choices_decode_side_by_side_in_the_time_per_token() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "");
    let step = |choices: u32| -> String {
        let event =
            |index| format!("data: {}\n\n", json!({"choices": [{"index": index, "text": "a"}]}));
        (0..choices).map(event).collect()
    };
    let client = router.open(&post(COMPLETIONS, json!({"prompt": "hi", "n": 4, "stream": true})));
    let call = fleet[0].next_call();
    call.open_stream().send(&step(4));
    let mut reply = client.reply();
    // One choice goes on alone, so the mean length would be too short.
    for _ in 0..2 {
        reply.piece().unwrap();
        router.metrics();
        call.send(&step(1));
    }
    call.end("data: [DONE]\n\n");
    reply.text();
    let metrics = router.metrics();
    assert_eq!(metrics.sum("output_tokens_total"), 6.0);
    let decoding = metrics.sum("e2e_seconds_sum") - metrics.sum("ttft_seconds_sum");
    let tpot = metrics.sum("tpot_seconds_sum");
    assert!(0.0 < tpot && tpot <= decoding / 2.0, "{tpot} of {decoding}");
}

#[test]
fn a_batch_costs_its_prompts_and_not_one_prompt_as_long_as_all() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "");
    let prefill = |prompt: Value| {
        let explained = router.admin(&post("/explain", json!({"prompt": prompt}))).json();
        explained["workers"][0]["terms"]["prefill"].as_f64().unwrap()
    };
    let (each, all) = (prefill(json!(vec![1; 1000])), prefill(json!(vec![vec![1; 1000]; 100])));
    assert!((all / each - 100.0).abs() < 0.01, "{each} {all}");
}

#[test]
fn each_prompt_and_each_choice_is_a_row_of_the_recording() {
    let mocks = Scratch::new().mocks(1, "--profile quick.toml");
    let router = Router::start(
        Scratch::new(),
        &format!("serve --worker-urls {} --record t.jsonl", mocks.urls[0]),
    );
    let body = json!({"prompt": [vec![1; 640], vec![2; 320]], "n": 2, "max_tokens": 5});
    let choices = router.send(&post(COMPLETIONS, body)).json()["choices"].as_array().unwrap().len();
    router.await_metric("recorded_requests_total outcome=written", 1.0);
    let rows: Vec<Value> =
        router.here.text("t.jsonl").lines().map(|row| row.parse().unwrap()).collect();
    let lengths = rows.iter().map(|row| json!([row["input_length"], row["output_length"]]));
    assert_eq!(
        (choices, Value::from_iter(lengths)),
        (4, json!([[640, 5], [640, 5], [320, 5], [320, 5]]))
    );
    assert!(
        rows[0]["hash_ids"] == rows[1]["hash_ids"]
            && rows[1]["hash_ids"][0] != rows[2]["hash_ids"][0]
    );
}

#[test]
fn many_choices_of_a_long_prompt_make_few_rows() {
    let fleet = Fleet::of(1);
    fleet[0].script(|call| call.reply(200, "", r#"{"choices": [{"text": "a"}]}"#));
    let router = Router::over(&fleet, "--record t.jsonl --record-block-size 512");
    router.served_by(&post(COMPLETIONS, json!({"prompt": vec![1; 1 << 16], "n": 1024})));
    router.await_metric("recorded_requests_total outcome=written", 1.0);
    assert_eq!(router.here.text("t.jsonl").lines().count(), 129);
}
