//! A stream that has no first event when its retry window ends.

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::Scratch;

const SHORT_WINDOW: &str = "--retry-window-secs 0.05";
const KEEP_ALIVE: &str = ": keep-alive\n\n";

/// Reads the headers and a few keep-alives.
fn kept_alive(client: Connection) -> Reply {
    let mut reply = client.reply();
    assert_eq!((reply.status, reply.header("x-warmlane-worker")), (200, None));
    assert!(reply.header("content-type").unwrap().starts_with("text/event-stream"));
    (0..3).for_each(|_| assert_eq!(reply.piece().unwrap(), KEEP_ALIVE));
    reply
}

fn rest_of(mut reply: Reply) -> String {
    reply.text().replace(KEEP_ALIVE, "")
}

fn data_of(events: &str) -> Value {
    events.lines().find_map(|line| line.strip_prefix("data: ")).unwrap().parse().unwrap()
}

#[test]
fn a_held_stream_is_kept_alive_and_then_told_where_it_went() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, &format!("{SHORT_WINDOW} --kv-tokens 100000"));
    let _first = router.open(&stream(&text(0, 90_000)));
    let call = fleet[0].next_call();
    let held = kept_alive(router.open(&stream(&text(1, 90_000))));
    assert_eq!((router.metrics().sum("held_requests"), fleet[0].count()), (1.0, 1));
    fleet[0].script(Call::succeed);
    call.succeed();
    let rest = rest_of(held);
    let (comments, events) = rest.split_once("\n\n").unwrap();
    assert!(comments.starts_with(": x-warmlane-worker: 0\n"), "{comments}");
    assert!(comments.contains(": x-warmlane-held-ms: "), "{comments}");
    assert_eq!(events, [TOKEN, DONE].concat());
}

#[test]
fn a_queued_stream_is_kept_alive_and_its_refusal_comes_as_an_event() {
    let fleet = Fleet::silent(1);
    let flags = "--max-concurrent-requests 1 --queue-timeout-secs 2";
    let router = Router::over(&fleet, &format!("{SHORT_WINDOW} {flags}"));
    let _first = (router.open(&stream("one")), fleet[0].next_call());
    let error = &data_of(&rest_of(kept_alive(router.open(&stream("two")))))["error"];
    assert_eq!(error["code"], 429);
    assert!(error["message"].as_str().unwrap().contains("--queue-timeout-secs"));
}

#[test]
fn it_is_still_tried_elsewhere_until_its_first_event() {
    let failures: [fn(&Call); 3] = [
        |call| call.fail(503),
        |call| call.open_stream().send(KEEP_ALIVE).cut(),
        |call| call.open_stream().end("data: {\"error\": {\"code\": 500}}\n\n"),
    ];
    for fail in failures {
        let fleet = Fleet::silent(2);
        let router = Router::over(&fleet, SHORT_WINDOW);
        let reply = kept_alive(router.open(&stream("hi")));
        fail(&fleet.next_call().1);
        let (second, call) = fleet.next_call();
        call.succeed();
        let rest = rest_of(reply);
        assert!(rest.starts_with(&format!(": x-warmlane-worker: {second}\n")), "{rest}");
        assert_eq!(rest.split_once("\n\n").unwrap().1, [TOKEN, DONE].concat());
    }
}

#[test]
fn a_late_error_comes_in_its_routes_own_format_with_the_workers_words() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, SHORT_WINDOW);
    let late_error = |route: &str| {
        let reply = kept_alive(router.open(&post(route, json!({"stream": true}))));
        fleet[0].next_call().fail(400);
        rest_of(reply)
    };
    let chat = data_of(&late_error(CHAT));
    assert_eq!(
        [&chat["error"]["code"], &chat["error"]["message"]],
        [&json!(400), &json!("scripted")]
    );
    let messages = late_error("/v1/messages");
    assert!(messages.contains("event: error\n"), "{messages}");
    let expected = json!({"type": "invalid_request_error", "message": "scripted"});
    assert_eq!(data_of(&messages)["error"], expected);
}

#[test]
fn a_reply_that_is_not_streamed_keeps_its_own_status_however_long_it_waits() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, SHORT_WINDOW);
    let client = router.open(&chat("plain"));
    let call = fleet[0].next_call();
    // A later stream's window has passed, so this request's has too.
    kept_alive(router.open(&stream("hi")));
    call.fail(400);
    assert_eq!(client.reply().refused(400, "scripted").worker(), 0);
}

#[test]
fn a_stream_that_falls_silent_is_kept_alive_only_between_events() {
    let fleet = Fleet::of(1);
    fleet[0].script(|call| _ = call.open_stream().send(TOKEN).send(&TOKEN[..9]));
    let router = Router::over(&fleet, SHORT_WINDOW);
    let mut reply = router.send(&stream("hi"));
    let call = wait_for("the request", || fleet[0].calls().pop());
    let mut text = String::new();
    fleet[0].fall_silent();
    kept_alive(router.open(&stream("another, by which time passes")));
    call.send(&TOKEN[9..]);
    while !(text.ends_with(KEEP_ALIVE) && text.replace(KEEP_ALIVE, "").ends_with(&TOKEN.repeat(2)))
    {
        let piece = reply.piece().unwrap();
        assert!(piece.ends_with("\n\n"), "{piece}");
        text += &piece;
    }
}

#[test]
fn replay_learns_the_worker_of_a_stream_whose_headers_could_not_name_it() {
    let here = Scratch::new();
    here.write("slow.toml", crate::support::QUICK_PROFILE.replace("front = 0.001", "front = 0.2"));
    let mock = here.mocks(2, "--profile slow.toml");
    let flags = format!("--worker-urls {} --policy round_robin", mock.urls.join(" "));
    let router = Router::start(Scratch::new(), &format!("serve {flags} --retry-window-secs 0.001"));
    let row = |n| json!({"timestamp": n, "input_length": 50, "output_length": 2, "hash_ids": [n]});
    here.write("t.jsonl", format!("{}\n{}\n", row(0), row(1)));
    here.succeeds(&format!("replay --url http://{} --trace t.jsonl --out out", router.address));
    let records = walkdir::WalkDir::new(here.path("out")).into_iter().map(Result::unwrap);
    let records = records.filter(|entry| entry.file_name() == "requests.jsonl").last().unwrap();
    let records = std::fs::read_to_string(records.path()).unwrap();
    let worker = |line: &str| line.parse::<Value>().unwrap()["worker"].as_u64().unwrap();
    assert_eq!(records.lines().map(worker).sum::<u64>(), 1, "{records}");
}
