//! A reply that has begun: its pace, its timeouts, and what a client is told when it breaks.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::rig::*;

/// A stream on a silent fleet, with its first token read.
pub fn begin(router: &Router, fleet: &Fleet, request: &Request) -> (Call, Reply) {
    let client = router.open(request);
    let (_, call) = fleet.next_call();
    call.open_stream().send(TOKEN);
    let mut reply = client.reply();
    assert_eq!(reply.piece().unwrap(), TOKEN);
    (call, reply)
}

fn first_event(events: &str) -> Value {
    serde_json::from_str(events.lines().find_map(|line| line.strip_prefix("data: ")).unwrap())
        .unwrap()
}

#[test]
fn each_event_reaches_the_client_before_the_next_is_sent() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "");
    let (call, mut reply) = begin(&router, &fleet, &stream("hi"));
    for piece in [TOKEN; 50].into_iter().chain([": keep-alive\r\n\r\n"]) {
        call.send(piece);
        assert_eq!(reply.piece().unwrap(), piece);
    }
    call.end(DONE);
    assert_eq!(reply.text(), DONE);
}

#[test]
fn a_break_inside_an_event_gives_the_client_none_of_it() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--disable-circuit-breaker");
    let breaks: [fn(&Call); 2] = [Call::cut, |call| _ = call.send("")];
    for break_off in breaks {
        let (call, mut reply) = begin(&router, &fleet, &stream("hi"));
        break_off(call.send(&TOKEN[..9]).send(&[&TOKEN[9..], &TOKEN[..20]].concat()));
        let rest = reply.text();
        assert_eq!(first_event(rest.strip_prefix(TOKEN).unwrap())["error"]["code"], 502);
    }
}

#[test]
fn no_worker_is_asked_to_compress() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "");
    for request in [chat("hi"), stream("hi")] {
        router.served_by(&request.header("accept-encoding", "gzip, br"));
        assert_eq!(fleet[0].last_call().header("accept-encoding"), Some("identity"));
    }
}

/// Repeats a step until the router's own clock has run for `--upload-timeout-secs`.
fn for_an_upload_timeout(router: &Router, mut step: impl FnMut()) {
    let _unfinished = Connection::to(&router.address).write(&chat(&text(0, 1000)).bytes()[..1000]);
    until("an upload to time out", || {
        step();
        router.metrics().sum("refusals_total cause=slow_upload") > 0.0
    });
}

#[test]
fn a_silent_stream_is_cut_only_once_its_engine_has_stopped_generating() {
    let fleet = Fleet::silent(1);
    let router = Router::over(
        &fleet,
        &format!("--idle-timeout-secs 2 --upload-timeout-secs 4 {QUICK_PROBES}"),
    );
    let (call, mut reply) = begin(&router, &fleet, &stream("hi"));
    let mut tokens = 0;
    for_an_upload_timeout(&router, || {
        tokens += 1;
        fleet[0].page("/metrics", 200, &format!("vllm:generation_tokens_total {tokens}\n"));
    });
    call.send(TOKEN);
    assert_eq!(reply.piece().unwrap(), TOKEN);
    assert_eq!(first_event(&reply.text())["error"]["code"], 504);
}

/// Offers 200 MB, and counts the megabytes that have been taken.
fn flood(worker: &Fake) -> Arc<AtomicUsize> {
    let taken = Arc::new(AtomicUsize::new(0));
    let counter = taken.clone();
    let megabyte = TOKEN.replace("\"a\"", &format!("\"{}\"", "a".repeat(1 << 14))).repeat(64);
    worker.script(move |call| {
        call.open_stream();
        while counter.load(Ordering::SeqCst) < 200 && call.try_send(&megabyte).is_ok() {
            counter.fetch_add(1, Ordering::SeqCst);
        }
    });
    taken
}

#[test]
fn a_client_that_reads_nothing_blocks_the_worker_and_is_cut_off_in_the_end() {
    let fleet = Fleet::of(1);
    let taken = flood(&fleet[0]);
    let router = Router::over(&fleet, "--send-timeout-secs 1");
    #[cfg(target_os = "linux")]
    let before = router.resident_megabytes();
    let _unread = router.send(&stream("hi"));
    router.await_log("--send-timeout-secs");
    fleet[0].last_call().sees_close();
    router.await_idle();
    // What was taken lies in the kernel's socket buffers.
    assert!(taken.load(Ordering::SeqCst) < 100);
    #[cfg(target_os = "linux")]
    assert!(router.resident_megabytes() < before + 30.0);
    assert_eq!(router.metrics().sum("requests_total outcome=cancelled"), 1.0);
}

#[test]
fn a_steady_stream_outlives_every_timeout() {
    let fleet = Fleet::silent(1);
    let flags = "--idle-timeout-secs 1 --first-token-timeout-secs 3 --request-timeout-secs 3 \
        --upload-timeout-secs 4 --send-timeout-secs 1";
    let router = Router::over(&fleet, flags);
    let known = begin(&router, &fleet, &stream("hi"));
    let client = router.open(&stream("hi"));
    let call = fleet[0].next_call();
    let strange = "data: {\"choices\":[{\"delta\":{\"content\":[\"a\"]}}]}\n\n";
    call.open_stream().send(strange);
    let mut streams = [(known, TOKEN), ((call, client.reply()), strange)];
    let mut sent = 0;
    for_an_upload_timeout(&router, || {
        streams.iter().for_each(|((call, _), event)| _ = call.send(event));
        sent += 1;
    });
    for ((call, reply), event) in &mut streams {
        call.end(DONE);
        assert!(reply.text().ends_with(&(event.repeat(sent) + DONE)));
    }
}

#[test]
fn a_stalled_stream_ends_in_an_error_event_is_not_replayed_and_frees_its_load() {
    let fleet = Fleet::silent(2);
    let router = Router::over(&fleet, "--idle-timeout-secs 0.1");
    let (call, mut reply) = begin(&router, &fleet, &stream("hi"));
    let error = &first_event(&reply.text())["error"];
    assert_eq!(error["code"], 504);
    assert!(error["message"].as_str().unwrap().contains("--idle-timeout-secs"));
    call.sees_close();
    router.await_idle();
    assert_eq!(fleet.counts().iter().sum::<usize>(), 1);
    assert_eq!(router.metrics().sum("failures_total"), 1.0);
}

#[test]
fn a_long_prefill_is_not_idleness_and_its_headers_are_held_only_so_long() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--idle-timeout-secs 0.05 --retry-window-secs 0.3");
    let client = router.open(&stream("hi"));
    let call = fleet[0].next_call();
    call.open_stream();
    let mut reply = client.reply();
    call.end(&[TOKEN, DONE].concat());
    assert!(reply.status == 200 && reply.text().ends_with(&[TOKEN, DONE].concat()));
}

#[test]
fn keep_alive_comments_do_not_put_off_the_first_token_timeout() {
    let fleet = Fleet::of(1);
    fleet[0].script(|call| {
        call.open_stream();
        until("the router to hang up", || call.try_send(": keep-alive\n\n").is_err());
    });
    let router = Router::over(&fleet, "--first-token-timeout-secs 0.5 --retry-window-secs 0");
    assert!(router.send(&stream("hi")).text().contains("--first-token-timeout-secs"));
}

#[test]
fn a_broken_stream_ends_in_an_error_in_its_routes_own_format() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "");
    for (path, start, end, pointer, value) in [
        (COMPLETIONS, "data: ", "data: [DONE]\n\n", "/error/code", json!(502)),
        (CHAT, "data: ", "data: [DONE]\n\n", "/error/code", json!(502)),
        ("/v1/messages", "event: error\n", "}\n\n", "/error/type", json!("api_error")),
        ("/v1/responses", "event: error\n", "}\n\n", "/sequence_number", json!(1)),
    ] {
        let (call, mut reply) = begin(&router, &fleet, &post(path, json!({"stream": true})));
        call.cut();
        let rest = reply.text();
        assert!(rest.starts_with(start) && rest.ends_with(end), "{path}: {rest}");
        assert_eq!(first_event(&rest).pointer(pointer), Some(&value), "{path}: {rest}");
    }
    router.await_idle();
}

#[test]
fn a_plain_reply_that_breaks_is_never_passed_off_as_whole() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--retry-window-secs 0.05");
    for framing in ["content-length: 9\r\n\r\n{", "transfer-encoding: chunked\r\n\r\n1\r\n{\r\n"] {
        let client = router.open(&chat("hi"));
        let call = fleet[0].next_call();
        call.write(format!("HTTP/1.1 200 OK\r\n{framing}")).unwrap();
        let mut reply = client.reply();
        call.cut();
        assert!((0..3).any(|_| reply.piece().is_err()), "{framing}");
    }
    router.await_idle();
}

#[test]
fn an_error_in_a_stream_is_passed_on_and_counts_once_another_worker_serves_the_request() {
    let fleet = Fleet::silent(2);
    let router = Router::over(&fleet, "--policy sticky --cb-failure-threshold 1");
    for code in [400, 500] {
        let (call, mut reply) = begin(&router, &fleet, &stream("hi"));
        let error = format!("data: {{\"error\": {{\"code\": {code}}}}}\n\ndata: [DONE]\n\n");
        call.end(&error);
        assert_eq!((reply.worker(), reply.text()), (0, error));
        assert_eq!(router.each("state"), ["serving"; 2]);
    }
    fleet[1].script(Call::succeed);
    assert_eq!(router.served_by(&stream("hi")), 1);
    router.await_log("worker is ejected");
}

#[test]
fn a_reply_that_streams_without_being_asked_to_is_passed_on_as_it_comes() {
    let fleet = Fleet::silent(1);
    // The window's end would otherwise release what had been kept back.
    let router = Router::over(&fleet, "--extra-route /v1/audio/speech --retry-window-secs 1000");
    for (route, kind, piece) in [
        ("/v1/audio/speech", "audio/pcm", "\x01\x02"),
        ("/v1/audio/speech", "application/json", "{\"n\": 1}\n"),
        ("/v1/audio/speech", "text/event-stream", "{\"n\": 1}\n"),
        ("/v1/audio/speech", "text/event-stream", "{\"n\": 1}\n\n"),
        ("/v1/audio/speech", "text/event-stream", "data: {\"n\": 1}\n"),
        ("/invocations", "application/x-ndjson", "{\"n\": 1}\n"),
    ] {
        let client = router.open(&post(route, r#"{"model": "m", "input": "Good morning."}"#));
        let call = fleet[0].next_call();
        let head = format!("HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\n");
        call.write(head + "transfer-encoding: chunked\r\n\r\n").unwrap();
        call.send(piece);
        let mut reply = client.reply();
        assert_eq!(reply.piece().unwrap(), piece);
        call.send(piece);
        assert_eq!(reply.piece().unwrap(), piece);
        call.end(piece);
        assert_eq!(reply.text(), piece);
    }
    router.await_metric("requests_total outcome=ok", 6.0);
}
