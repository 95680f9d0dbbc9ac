//! Workers that pass their probes and fail their requests, in each way that engines do.

use serde_json::json;

use crate::rig::*;
use crate::support::captured;

const ROLE: &str =
    "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";
const ABORT: &str =
    "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"abort\"}]}\n\ndata: [DONE]\n\n";
const ANNOUNCEMENT: &str = "event: response.created\ndata: {\"type\":\"response.created\"}\n\n\
    event: response.in_progress\ndata: {\"type\":\"response.in_progress\"}\n\n";
const LONG_EJECTION: &str = "--cb-timeout-duration-secs 1000";

#[test]
fn one_that_fails_at_once_is_taken_out_logged_and_counted() {
    type Fault = fn(&Call);
    let faults: [(Request, usize, Fault); 8] = [
        (stream("hi"), 2, |call| call.fail(401)),
        (stream("hi"), 2, |call| call.fail(404)),
        (chat("hi"), 0, |call| call.reply(200, "", r#"{"error":{"message":"dead"}}"#)),
        (chat("hi"), 0, |call| call.reply(200, "", "")),
        (stream("hi"), 0, |call| call.reply(500, "", &captured("err-draining.json"))),
        (chat("hi"), 0, |call| call.reply(200, "", r#"{"choices":[{"finish_reason":"abort"}]}"#)),
        (stream("hi"), 0, |call| _ = call.open_stream().send("")),
        (stream("hi"), 0, |call| call.open_stream().end(&[ROLE, ABORT].concat())),
    ];
    for (case, (request, lost, fault)) in faults.into_iter().enumerate() {
        let fleet = Fleet::of(4);
        fleet[3].script(fault);
        let router = Router::over(&fleet, &format!("--policy round_robin {LONG_EJECTION}"));
        let mut from_it = 0;
        until("its ejection", || {
            from_it += usize::from(router.send(&request).worker() == 3);
            router.each("state")[3] == "ejected"
        });
        assert_eq!((from_it, fleet[3].count()), (lost, lost + 3), "case {case}");
        assert!(router.each("trouble")[3].as_str().unwrap().contains("requests failed"));
        assert_eq!(router.metrics().values("ejections_total"), [0.0, 0.0, 0.0, 1.0]);
        router.await_log("worker is ejected");
    }
}

#[test]
fn one_that_answers_429_costs_no_request() {
    let fleet = Fleet::of(2);
    fleet[0].script(|call| call.fail(429));
    let router = Router::over(&fleet, "--policy sticky");
    assert!((0..300).all(|session| router.served_by(&chat("hi").session(session)) == 1));
    assert!(fleet[0].count() < 30);
}

#[test]
fn an_abort_after_tokens_is_passed_on_as_it_came_and_counted_as_a_failure() {
    for (path, capture) in
        [(CHAT, "chat-stream-aborted.sse"), ("/v1/messages", "messages-stream-aborted.sse")]
    {
        let fleet = Fleet::of(1);
        let events = captured(capture);
        let sent = events.clone();
        fleet[0].script(move |call| call.open_stream().end(&sent));
        let router = Router::over(&fleet, "");
        assert_eq!(router.send(&post(path, json!({"stream": true}))).text(), events);
        router.await_metric("requests_total outcome=worker_error", 1.0);
    }
}

#[test]
fn a_responses_announcement_defeats_no_retry_and_a_bad_request_ejects_nobody() {
    let fleet = Fleet::of(3);
    for (index, worker) in fleet.iter().enumerate() {
        worker.script(move |call| {
            call.open_stream().send(ANNOUNCEMENT);
            if call.mentions("schema") || index == 0 && call.mentions("unlucky") {
                call.cut()
            } else {
                call.end(&captured("responses-stream.sse"))
            }
        });
    }
    let router = Router::over(&fleet, &format!("--policy sticky {LONG_EJECTION}"));
    let asking = |input: &str| post("/v1/responses", json!({"input": input, "stream": true}));
    for number in 0..9 {
        router.send(&asking(&format!("schema {number}"))).refused(502, "the connection broke");
    }
    assert_eq!(router.each("state"), ["serving"; 3]);
    let mut reply = router.send(&asking("unlucky").session("new"));
    assert_eq!(reply.text(), ANNOUNCEMENT.to_owned() + &captured("responses-stream.sse"));
    assert_eq!(reply.worker(), 1);
}

#[test]
fn an_error_event_with_only_a_type_is_blamed_by_that() {
    for (kind, attempts) in [("invalid_request_error", 1), ("overloaded_error", 4)] {
        let fleet = Fleet::of(4);
        let event = format!(
            "event: error\ndata: {}\n\n",
            json!({"type": "error", "error": {"type": kind}})
        );
        for worker in fleet.iter() {
            let event = event.clone();
            worker.script(move |call| call.open_stream().end(&event));
        }
        let router = Router::over(&fleet, "");
        assert_eq!(router.send(&post("/v1/messages", json!({"stream": true}))).text(), event);
        assert_eq!(fleet.counts().iter().sum::<usize>(), attempts);
    }
}

#[test]
fn a_role_chunk_ends_the_prefill_though_no_token_follows() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "");
    let client = router.open(&stream(&text(0, 1000)));
    fleet[0].next_call().open_stream().send(ROLE);
    let mut reply = client.reply();
    assert_eq!(reply.piece().unwrap(), ROLE);
    assert_eq!(router.each("pending_prefill_tokens"), [0]);
    assert_eq!(router.metrics().sum("ttft_seconds_count"), 1.0);
}

#[test]
fn absurd_usage_is_in_no_count() {
    let fleet = Fleet::of(1);
    let usage = json!({"usage": {"prompt_tokens": 4_000_000_000_u32, "completion_tokens": 3_000_000_000_u32}});
    fleet[0].script(move |call| call.reply(200, "", &usage.to_string()));
    let router = Router::over(&fleet, "");
    router.served_by(&chat("hi"));
    let metrics = router.metrics();
    assert_eq!(
        ["prompt_tokens_total", "output_tokens_total"].map(|name| metrics.sum(name)),
        [0.0; 2]
    );
}
