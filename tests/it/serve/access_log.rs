//! `--access-log`: one line for every request, however it ends.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::rig::*;
use crate::support::{Process, Scratch};

const LOGGED: &str = "--access-log access.jsonl";

#[track_caller]
fn lines_of(router: &Router, file: &str, count: usize) -> Vec<Value> {
    let text = wait_for("the log's lines", || {
        let text = std::fs::read_to_string(router.here.path(file)).ok()?;
        (text.matches('\n').count() >= count).then_some(text)
    });
    assert_eq!(text.lines().count(), count, "{text}");
    text.lines().map(|line| line.parse().unwrap()).collect()
}

#[track_caller]
fn assert_has(line: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(line.get(key), Some(value), "{key} of {line}");
    }
}

#[test]
fn a_served_request_has_its_placement_times_and_tokens_and_nothing_private() {
    let fleet = Fleet::of(2);
    let usage = json!({"prompt_tokens": 90, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 64}});
    let usage = format!("data: {}\n\n", json!({"choices": [], "usage": usage}));
    fleet[0].script(|call| call.fail(503));
    fleet[1].script(move |call| call.open_stream().send(TOKEN).send(&usage).end(DONE));
    let router =
        Router::over(&fleet, &format!("{LOGGED} --policy sticky --client-api-keys SECRET"));
    let request = stream("SECRET").session("SECRET").bearer("SECRET");
    router.send(&request.clone().header("x-request-id", "a\"b")).ok();
    router.send(&request).ok();
    let [first, second] = &lines_of(&router, "access.jsonl", 2)[..] else { unreachable!() };
    let expected = json!({
        "request_id": "a\"b", "route": CHAT, "model": "m", "status": 200, "outcome": "ok",
        "worker": 1, "worker_url": fleet[1].url, "attempts": 2, "held_ms": 0.0, "waited_for": null,
        "prompt_tokens": 90, "cached_tokens": 64, "output_tokens": 1, "predicted_cached_tokens": 0,
    });
    assert_has(first, expected);
    assert_has(second, json!({"attempts": 1, "moved": false, "session": first["session"]}));
    let times = ["dispatched_ms", "ttft_ms", "e2e_ms"].map(|key| first[key].as_f64().unwrap());
    let failed = [first, second].map(|line| line["failed_attempts_ms"].as_f64().unwrap());
    assert!(failed[0] <= times[0] && failed[1] == 0.0, "{failed:?}");
    assert!(times.is_sorted() && first["decision"].is_string() && first["session"].is_string());
    assert!(!router.here.text("access.jsonl").contains("SECRET"));
}

#[test]
fn a_sessions_hash_is_the_same_only_under_the_same_key() {
    let fleet = Fleet::of(1);
    let [first, again, other] = ["first", "first", "other"].map(|secret| {
        let here = Scratch::new();
        here.write("key", secret.repeat(4));
        let flags = "--access-log access.jsonl --record-key-file key";
        let router = Router::start(here, &format!("serve --worker-urls {} {flags}", fleet[0].url));
        router.served_by(&chat("My PIN is 17"));
        lines_of(&router, "access.jsonl", 1)[0]["session"].clone()
    });
    assert!(first == again && first != other, "{first} {again} {other}");
}

#[test]
fn refused_and_failed_requests_have_a_line_with_null_for_what_is_not_known() {
    let fleet = Fleet::of(1);
    fleet[0].script(|call| call.fail(400));
    let router = Router::over(&fleet, &format!("{LOGGED} --threads 1"));
    router.send(&post(CHAT, json!({"model": "x\n".repeat(5000)}))).text();
    router.send(&get("/nowhere?key=SECRET")).text();
    router.send(&chat("hi")).text();
    let lines = lines_of(&router, "access.jsonl", 3);
    let unknown = json!({"worker": null, "decision": null, "ttft_ms": null, "prompt_tokens": null, "cached_tokens": null});
    assert_has(&lines[0], unknown);
    let expected = json!({"status": 404, "outcome": "refused", "cause": "unknown_model", "model": "x\n".repeat(100)});
    assert_has(&lines[0], expected);
    assert_has(&lines[1], json!({"route": "/nowhere", "cause": "unknown_route"}));
    assert_has(&lines[2], json!({"status": 400, "outcome": "client_error", "worker": 0}));
    assert_eq!(router.metrics().sum("client_requests_total"), 3.0);
}

#[test]
fn a_request_that_is_left_while_held_is_logged_counted_and_recorded() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, &format!("{LOGGED} --kv-tokens 100000 --record trace.jsonl"));
    let _first = (router.open(&stream(&text(0, 90_000))), fleet[0].next_call());
    let held = router.open(&stream(&text(1, 90_000)));
    router.await_metric("held_requests", 1.0);
    drop(held);
    let expected = json!({"status": null, "outcome": "abandoned", "cause": "hold", "waited_for": "room", "worker": null});
    assert_has(&lines_of(&router, "access.jsonl", 1)[0], expected);
    assert!(lines_of(&router, "trace.jsonl", 1)[0]["input_length"].as_u64().unwrap() > 80_000);
    let counts = ["abandoned_requests_total stage=hold", "hold_seconds_count"];
    assert_eq!(counts.map(|selector| router.metrics().sum(selector)), [1.0; 2]);
}

#[test]
fn it_follows_a_file_that_is_renamed_or_truncated_and_loses_nothing_at_a_shutdown() {
    let fleet = Fleet::of(1);
    let mut router = Router::over(&fleet, LOGGED);
    router.served_by(&chat("one"));
    lines_of(&router, "access.jsonl", 1);
    std::fs::rename(router.here.path("access.jsonl"), router.here.path("rotated")).unwrap();
    router.served_by(&chat("two"));
    lines_of(&router, "access.jsonl", 1);
    router.here.write("access.jsonl", "");
    router.served_by(&chat("three"));
    router.signal(Signal::TERM);
    assert_eq!(router.exit_status(), Some(0));
    lines_of(&router, "access.jsonl", 1);
    lines_of(&router, "rotated", 1);
}

#[test]
fn a_file_that_cannot_be_opened_is_refused_at_the_start() {
    let command = "serve --worker-urls --port 0 --prometheus-port 0 --access-log missing/log";
    Scratch::new().fails(command, 2, "--access-log");
}

#[test]
fn logs_that_nobody_reads_are_dropped_and_counted_and_stop_neither_serving_nor_a_shutdown() {
    let fleet = Fleet::of(1);
    let here = Scratch::new();
    let flags = "--access-log - --log-level debug --port 0 --prometheus-port 0";
    let mut command = here.command(&format!("serve --worker-urls {} {flags}", fleet[0].url));
    let mut child = Process(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let mut stderr = BufReader::new(child.0.stderr.take().unwrap());
    let listening =
        (&mut stderr).lines().map(Result::unwrap).find(|line| line.contains("listening"));
    let mut router = Router::listening(child, here, &listening.unwrap());
    let refused = get(&"/x".repeat(100)).header("x-request-id", "x".repeat(256));
    until("both logs to drop lines", || {
        (0..500)
            .fold(Connection::to(&router.address), |open, _| open.send(&refused).reply().reuse());
        !router.metrics().values("log_lines_dropped_total").contains(&0.0)
    });
    assert_eq!(router.metrics().values("log_lines_dropped_total").len(), 2);
    router.served_by(&chat("hi"));
    router.signal(Signal::TERM);
    assert_eq!(router.exit_status(), Some(0));
}
