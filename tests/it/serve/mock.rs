//! The mock worker's replies, held against those captured from vLLM.

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::{Mocks, QUICK_PROFILE, Scratch, captured};

fn start() -> (Scratch, Mocks) {
    let here = Scratch::new();
    let mocks = here.mocks(1, "--profile quick.toml --model smol");
    (here, mocks)
}

fn ask(mocks: &Mocks, request: &Request) -> Reply {
    Connection::to(&mocks.urls[0]).send(request).reply()
}

/// Fields that vLLM fills in and that the mock may leave out, since no client depends on them.
const LEFT_OUT: &str = "system_fingerprint created_cache_tokens prompt_token_ids token_ids \
    permission temperature top_p background max_output_tokens service_tier truncation \
    presence_penalty frequency_penalty incomplete_details cache_write_tokens logprobs \
    input_tokens_per_turn cached_tokens_per_turn tool_output_tokens output_tokens_per_turn \
    tool_output_tokens_per_turn";
/// Fields whose values clients branch on.
const SAME_VALUE: &str = "type object role status finish_reason stop_reason code param index \
    sequence_number model";

#[track_caller]
fn assert_same_shape(ours: &Value, real: &Value, at: &str) {
    let is_in = |list: &str, key: &str| list.split(' ').any(|listed| listed == key);
    match (ours, real) {
        (Value::Object(ours), Value::Object(real)) => {
            for key in ours.keys() {
                assert!(real.contains_key(key), "vLLM has no {at}.{key}");
            }
            for (key, real) in real {
                match ours.get(key) {
                    Some(ours) if is_in(SAME_VALUE, key) => assert_eq!(ours, real, "{at}.{key}"),
                    Some(ours) => assert_same_shape(ours, real, &format!("{at}.{key}")),
                    None => assert!(real.is_null() || is_in(LEFT_OUT, key), "no {at}.{key}"),
                }
            }
        }
        (Value::Array(ours), Value::Array(real)) => {
            assert_eq!(ours.len(), real.len(), "{at}");
            ours.iter().zip(real).for_each(|(ours, real)| assert_same_shape(ours, real, at));
        }
        _ => assert_eq!(std::mem::discriminant(ours), std::mem::discriminant(real), "{at}"),
    }
}

/// A stream's lines, with the data parsed and any other line as a key that must match.
fn lines(stream: &str) -> Value {
    let data = |line: &str| serde_json::from_str(line.strip_prefix("data: ")?).ok();
    stream.lines().map(|line| data(line).unwrap_or_else(|| json!({line: 0}))).collect()
}

#[test]
fn replies_and_errors_have_vllms_statuses_and_shapes() {
    let (_here, mocks) = start();
    let prompt = |rest: Value| with(rest, "prompt", json!([1000, 1001]));
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3});
    let responses = json!({"input": "Hi", "max_output_tokens": 3});
    let streamed = |body: &Value| with(body.clone(), "stream", true);
    let with_usage =
        |body: &Value| with(streamed(body), "stream_options", json!({"include_usage": true}));
    let completing = |body: Value| post(COMPLETIONS, body);
    let three = prompt(json!({"max_tokens": 3}));
    let bad_token = json!({"prompt": [999_999]});
    for (capture, status, request) in [
        ("completion-ids-cold.json", 200, completing(three.clone())),
        ("completion-ids-stream-warm.sse", 200, completing(with_usage(&three))),
        (
            "completion-stream-no-usage.sse",
            200,
            completing(streamed(&prompt(json!({"max_tokens": 2})))),
        ),
        ("chat.json", 200, post(CHAT, &chat)),
        ("chat-stream.sse", 200, post(CHAT, with_usage(&chat))),
        ("messages.json", 200, post("/v1/messages", &chat)),
        ("messages-stream.sse", 200, post("/v1/messages", streamed(&chat))),
        ("responses.json", 200, post("/v1/responses", &responses)),
        ("responses-stream.sse", 200, post("/v1/responses", streamed(&responses))),
        ("models.json", 200, get("/v1/models")),
        ("tokenize-prompt.json", 200, post("/tokenize", json!({"prompt": "Hi there"}))),
        ("err-404.json", 404, get("/nowhere")),
        ("err-bad-token.json", 400, completing(bad_token.clone())),
        ("err-bad-token-stream.sse", 200, completing(streamed(&bad_token))),
        ("err-empty-prompt.json", 400, completing(json!({"prompt": []}))),
        ("err-max-tokens-0.json", 400, completing(prompt(json!({"max_tokens": 0})))),
        ("err-min-gt-max.json", 400, completing(prompt(json!({"max_tokens": 2, "min_tokens": 5})))),
        (
            "err-stream-options-without-stream.json",
            400,
            completing(prompt(json!({"stream_options": {}}))),
        ),
        ("err-too-long.json", 400, completing(json!({"prompt": vec![1; 50_001]}))),
        ("err-unknown-model.json", 404, completing(prompt(json!({"model": "nope"})))),
    ] {
        let mut reply = ask(&mocks, &request);
        let is_stream = reply.header("content-type").unwrap().starts_with("text/event-stream");
        assert_eq!((reply.status, is_stream), (status, capture.ends_with(".sse")), "{capture}");
        let parse = |text: &str| if is_stream { lines(text) } else { text.parse().unwrap() };
        assert_same_shape(&parse(&reply.text()), &parse(&captured(capture)), capture);
    }
}

#[test]
fn every_series_is_one_of_vllms_with_labels_that_it_has() {
    let (_here, mocks) = start();
    let real = Metrics::parse(&captured("metrics.txt")).0;
    let ours = Metrics::parse(&ask(&mocks, &get("/metrics")).text()).0;
    assert!(ours.len() > 10);
    // The captured worker had no connector.
    for series in ours.keys().filter(|series| !series.starts_with("vllm:nixl_")) {
        let mut parts = series.split(['{', ',']);
        let name = parts.next();
        let real = real.keys().find(|real| real.split('{').next() == name).expect(series);
        for (label, _) in parts.filter_map(|part| part.split_once('=')) {
            assert!(real.contains(&format!("{label}=")), "{series}");
        }
    }
}

#[test]
fn hits_are_whole_pages_never_the_whole_prompt_and_apart_for_each_salt() {
    let (_here, mocks) = start();
    let cached = |salt: &str| {
        let body = json!({"prompt": vec![7; 2048], "max_tokens": 1, "cache_salt": salt});
        let reply = ask(&mocks, &post(COMPLETIONS, body)).json();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    let [cold, warm, salted] = ["a", "a", "b"].map(cached);
    assert_eq!([cold, salted], [0, 0]);
    assert!((1024..2048).contains(&warm) && warm % 16 == 0, "{warm}");
    assert_eq!(ask(&mocks, &post("/reset_prefix_cache", "")).json()["success"], true);
    assert_eq!(cached("a"), 0);
}

#[test]
fn closing_the_connection_aborts_the_request() {
    let (_here, mocks) = start();
    let running = || {
        let page = Metrics::parse(&ask(&mocks, &get("/metrics")).text()).0;
        let value = |name| *page.iter().find(|(series, _)| series.contains(name)).unwrap().1;
        (value("num_requests_running"), value("request_success_total"))
    };
    for streamed in [true, false] {
        let body = json!({"prompt": [1], "max_tokens": 49_000, "stream": streamed});
        let client = Connection::to(&mocks.urls[0]).send(&post(COMPLETIONS, body));
        until("it to run", || running() == (1.0, 0.0));
        drop(client);
        until("it to stop unfinished", || running() == (0.0, 0.0));
    }
}

#[test]
fn a_reply_stops_at_its_own_length_unless_the_request_forbids_that() {
    let mocks = Scratch::new().mocks(1, "--profile quick.toml --output-tokens 5");
    for (sampling, tokens, reason) in [
        (json!({}), 5, "stop"),
        (json!({"max_tokens": 3}), 3, "length"),
        (json!({"max_tokens": 9, "min_tokens": 7}), 7, "stop"),
        (json!({"max_tokens": 9, "ignore_eos": true}), 9, "length"),
    ] {
        let reply = ask(&mocks, &post(CHAT, with(sampling, "messages", "hi"))).json();
        assert_eq!(reply["usage"]["completion_tokens"], tokens);
        assert_eq!(reply["choices"][0]["finish_reason"], reason);
    }
}

#[test]
fn a_response_is_announced_before_the_engine_has_seen_it_and_a_bad_one_is_then_dropped() {
    let (_here, mocks) = start();
    ask(&mocks, &post("/sleep", "")).ok();
    let kinds = |events: &str| {
        Vec::from_iter(events.lines().filter(|line| line.starts_with("event")).map(str::to_owned))
    };
    let announcement = kinds(&captured("responses-stream-bad-schema.sse"));
    let body = json!({"input": "hi", "stream": true});
    assert_eq!(kinds(&ask(&mocks, &post("/v1/responses", &body)).piece().unwrap()), announcement);
    let bad = with(body, "text", json!({"format": {"schema": {"type": "nope"}}}));
    let mut reply = ask(&mocks, &post("/v1/responses", bad));
    assert_eq!(kinds(&reply.piece().unwrap()), announcement);
    assert!(reply.piece().is_err());
}

#[test]
fn under_speculative_decoding_an_event_has_a_steps_tokens() {
    let here = Scratch::new();
    here.write("drafting.toml", format!("{QUICK_PROFILE}draft_tokens = 2\naccepted_tokens = 2\n"));
    let mocks = here.mocks(1, "--profile drafting.toml");
    let events =
        |path, body| lines(&ask(&mocks, &post(path, body)).text()).as_array().unwrap().clone();

    let chunks = events(COMPLETIONS, json!({"prompt": [1, 2], "max_tokens": 8, "stream": true}));
    let texts = chunks.iter().filter_map(|chunk| chunk["choices"][0]["text"].as_str());
    assert_eq!(Vec::from_iter(texts.map(|text| text.split_whitespace().count())), [1, 3, 3, 1]);

    let named =
        events("/v1/responses", json!({"input": "a", "max_output_tokens": 8, "stream": true}));
    let numbers =
        Vec::from_iter(named.iter().filter_map(|event| event["sequence_number"].as_u64()));
    assert_eq!(numbers, Vec::from_iter(0..12));
}
