//! Each limit refuses in OpenAI's shape, names its setting, and leaves nothing behind.

use crate::rig::*;

fn body_of(bytes: usize) -> String {
    format!("{{\"prompt\":\"{}\"}}", "x".repeat(bytes - 13))
}

#[test]
fn ten_mebibytes_pass_by_default() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "");
    let body = body_of(10 << 20);
    router.served_by(&post(COMPLETIONS, &body));
    assert!(*fleet[0].last_call().body == *body.as_bytes());
    router.await_idle();
}

#[test]
fn one_byte_over_the_limit_is_refused_with_or_without_a_length() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--max-payload-size 100000");
    for framed in [|request| request, Request::chunked] {
        let sized = |bytes| framed(post(COMPLETIONS, body_of(bytes)));
        router.served_by(&sized(100_000));
        router.send(&sized(100_001)).refused(413, "100000 bytes (--max-payload-size)");
        // More than the sockets hold, from a client that sends it all before it reads.
        router.send(&sized(20 << 20)).refused(413, "--max-payload-size");
    }
    let asking_first = post(COMPLETIONS, body_of(200_000)).header("expect", "100-continue");
    let waiting = Connection::to(&router.address).write(&asking_first.bytes()[..200]);
    waiting.reply().refused(413, "--max-payload-size");
    assert_eq!(fleet.counts(), [2]);
    router.await_idle();
}

#[test]
fn json_may_be_as_deep_as_the_limit_and_no_deeper() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--max-json-depth 512");
    for key in ["prompt", "tools", "messages"] {
        for (open, close) in [("[", "]"), ("{\"content\":", "}"), ("{\"x\":", "}")] {
            let nested = |depth: usize| {
                let body =
                    format!("{{\"{key}\":{}\"\"{}}}", open.repeat(depth), close.repeat(depth));
                post(if key == "prompt" { COMPLETIONS } else { CHAT }, body)
            };
            router.served_by(&nested(511));
            router.send(&nested(512)).refused(400, "--max-json-depth");
            router.send(&nested(100_000)).refused(400, "--max-json-depth");
        }
    }
}

#[test]
fn past_the_limit_requests_queue_and_past_the_queue_they_are_refused() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--max-concurrent-requests 1 --queue-size 1");
    let (first, mut reply) = super::streams::begin(&router, &fleet, &stream("first"));
    let leaving = router.open(&chat("leaving"));
    router.await_metric("queued_requests", 1.0);
    let refused = router.send(&chat("third")).refused(429, "--queue-size");
    assert_eq!(refused.header("retry-after"), Some("1"));
    router.send(&get("/readiness")).ok();

    drop(leaving);
    router.await_metric("queued_requests", 0.0);
    let waiting = router.open(&chat("waiting"));
    router.await_metric("queued_requests", 1.0);
    first.end(DONE);
    assert_eq!(reply.text(), DONE);
    let next = fleet[0].next_call();
    assert!(next.mentions("waiting"));
    next.succeed();
    waiting.reply().ok();
    router.await_idle();
}

#[test]
fn a_request_waits_in_the_queue_only_so_long() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--max-concurrent-requests 1 --queue-timeout-secs 0.05");
    let _first = (router.open(&chat("first")), fleet[0].next_call());
    router.send(&chat("second")).refused(429, "--queue-timeout-secs");
    assert_eq!(router.metrics().sum("refusals_total cause=queue_timeout"), 1.0);
}

#[test]
fn bodies_count_towards_the_buffer_only_until_their_replies_begin() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--policy leastwork --max-buffered-bytes 100000");
    let large = stream(&text(0, 15_000));
    let client = router.open(&large);
    let call = fleet[0].next_call();
    router.send(&large).refused(503, "--max-buffered-bytes");
    call.open_stream().send(TOKEN);
    let _open = client.reply();
    fleet[0].script(Call::succeed);
    router.served_by(&large);
}

#[test]
fn a_slow_upload_is_refused_and_unfinished_headers_are_hung_up_on() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--upload-timeout-secs 1");
    let bytes = chat(&text(0, 1000)).bytes();
    let [in_body, in_headers] =
        [1000, 30].map(|sent| Connection::to(&router.address).write(&bytes[..sent]));
    in_body.reply().refused(408, "--upload-timeout-secs");
    assert!(in_headers.closes_silently());
    router.await_idle();
}

#[test]
fn headers_and_bodies_are_read_alike_however_many_connections_are_open() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "");
    for others in [0, 200] {
        let _open: Vec<_> = (0..others).map(|_| Connection::to(&router.address)).collect();
        let with_cookie = |bytes| chat("hi").header("cookie", "c".repeat(bytes));
        router.served_by(&with_cookie(16_000));
        assert_eq!(router.send(&with_cookie(16_384)).status, 431);
        let body = body_of(1 << 20);
        router.served_by(&post(COMPLETIONS, &body));
        assert!(*fleet[0].last_call().body == *body.as_bytes());
    }
}

#[test]
fn a_refusal_on_anthropics_route_is_in_anthropics_shape() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--max-payload-size 10");
    let body = router.send(&post("/v1/messages", body_of(100))).json();
    assert_eq!([&body["type"], &body["error"]["type"]], ["error", "request_too_large"]);
}
