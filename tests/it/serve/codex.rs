//! What Codex and OpenAI's SDKs need of a Responses stream that waits or fails.

use serde_json::{Value, json};

use crate::rig::*;

const SHORT_WINDOW: &str = "--retry-window-secs 0.05";
const KEEP_ALIVE: &str = "event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n";
const CREATED: &str = "data: {\"type\":\"response.created\",\"response\":{\"id\":\"r\"}}\n\n";
const DELTA: &str = "data: {\"type\":\"response.output_text.delta\",\"delta\":\"a\"}\n\n";

fn response() -> Request {
    post("/v1/responses", json!({"model": "m", "input": "hi", "stream": true}))
}

/// The rest of a stream's events, less its keep-alives.
fn events_of(mut reply: Reply) -> Vec<Value> {
    let text = reply.text().replace(KEEP_ALIVE, "");
    text.lines().filter_map(|line| line.strip_prefix("data: ")?.parse().ok()).collect()
}

fn types_of(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["type"].as_str().unwrap_or("")).collect()
}

#[test]
fn a_late_error_ends_in_response_failed_with_a_code_that_codex_knows() {
    for (status, message, code) in [
        (400, "This model's maximum context length is 8192 tokens.", "context_length_exceeded"),
        (400, "Input length (9) exceeds the maximum allowed length (8)", "context_length_exceeded"),
        (422, "Unknown tool", "invalid_prompt"),
        (429, "Slow down", "rate_limit_exceeded"),
        (503, "No room", "server_error"),
        (500, "No memory for that context length", "server_error"),
    ] {
        let fleet = Fleet::silent(1);
        let router = Router::over(&fleet, &format!("{SHORT_WINDOW} --disable-retries"));
        let reply = router.send(&response());
        fleet[0].next_call().reply(status, "", &json!({"error": {"message": message}}).to_string());
        let events = events_of(reply);
        assert_eq!(types_of(&events), ["error", "response.failed"]);
        assert_eq!(events[0]["error"]["message"], message);
        assert_eq!(events[1]["response"]["error"], json!({"code": code, "message": message}));
    }
}

#[test]
fn a_response_that_breaks_off_fails_under_its_own_id() {
    let fleet = Fleet::of(1);
    fleet[0].script(|call| call.open_stream().send(CREATED).send(DELTA).cut());
    let events = events_of(Router::over(&fleet, "").send(&response()));
    assert_eq!(types_of(&events)[2..], ["error", "response.failed"]);
    let failed = &events[3];
    assert_eq!([&failed["response"]["id"], &failed["sequence_number"]], [&json!("r"), &json!(3)]);
    assert_eq!(failed["response"]["error"]["code"], "server_error");
}

#[test]
fn a_response_whose_body_ends_before_its_last_event_fails() {
    let fleet = Fleet::of(1);
    fleet[0].script(|call| call.open_stream().send(CREATED).end(DELTA));
    let events = events_of(Router::over(&fleet, "").send(&response()));
    assert_eq!(types_of(&events)[2..], ["error", "response.failed"]);
}

#[test]
fn a_last_event_that_the_router_cannot_parse_is_not_taken_for_none() {
    let last = "data: {\"type\":\"response.completed\",\"response\":{\"a\":-Infinity}}\n\n";
    let fleet = Fleet::of(1);
    fleet[0].script(|call| call.open_stream().send(CREATED).send(DELTA).end(last));
    assert!(Router::over(&fleet, "").send(&response()).text().ends_with(last));
}

#[test]
fn a_workers_error_event_is_followed_by_exactly_one_response_failed() {
    let own =
        "data: {\"type\":\"response.failed\",\"response\":{\"error\":{\"code\":\"own\"}}}\n\n";
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--disable-circuit-breaker");
    for (status, ours) in [(400, "invalid_prompt"), (500, "server_error")] {
        for opening in [CREATED.to_owned(), [CREATED, DELTA].concat()] {
            for (ending, code) in [("data: [DONE]\n\n", ours), (own, "own")] {
                let error = json!({"error": {"message": "no", "code": status}});
                let start = format!("{opening}data: {error}\n\n");
                fleet[0].script(move |call| call.open_stream().send(&start).end(ending));
                let events = events_of(router.send(&response()));
                let types = types_of(&events);
                assert_eq!(types.iter().filter(|&&kind| kind == "response.failed").count(), 1);
                assert_eq!(events.last().unwrap()["response"]["error"]["code"], code, "{types:?}");
            }
        }
    }
}

#[test]
fn silences_are_broken_by_events_unless_the_client_would_fail_on_one() {
    let comment = ": keep-alive\n\n";
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, SHORT_WINDOW);
    for (header, value, filler) in [
        ("user-agent", "codex_exec/0.177.3", KEEP_ALIVE),
        ("x-stainless-lang", "js", comment),
        ("user-agent", "AsyncOpenAI/Python 3.76.1", comment),
        ("user-agent", "litellm/1.115.0", comment),
    ] {
        let mut reply = router.send(&response().header(header, value));
        (0..3).for_each(|_| assert_eq!(reply.piece().unwrap(), filler));
        fleet[0].next_call().open_stream().send(CREATED).send(DELTA);
        while !reply.piece().unwrap().contains(DELTA) {}
        assert_eq!(reply.piece().unwrap(), filler);
    }
}
