//! Retries, and who is blamed for a failure.

use crate::rig::*;
use crate::support::Scratch;

/// `sticky` gives a new session on an idle fleet to the first worker that is serving.
const FIRST_SERVING: &str = "--policy sticky --cb-timeout-duration-secs 1000";

#[test]
fn a_hundred_400s_pass_through_with_one_second_opinion_and_the_worker_stays_in() {
    let fleet = Fleet::of(2);
    fleet.iter().for_each(|worker| worker.script(|call| call.fail(400)));
    let router = Router::over(&fleet, FIRST_SERVING);
    for session in 0..100 {
        router.send(&chat("bad").session(session)).refused(400, "scripted");
    }
    assert_eq!(fleet.counts(), [100, 1]);
    assert_eq!(router.each("state"), ["serving"; 2]);
}

#[test]
fn a_request_that_every_worker_fails_takes_none_of_them_out() {
    let fleet = Fleet::of(3);
    for worker in fleet.iter() {
        worker.script(|call| if call.mentions("poison") { call.fail(500) } else { call.succeed() });
    }
    let router = Router::over(&fleet, FIRST_SERVING);
    for session in 0..10 {
        router.send(&chat("poison").session(session)).refused(500, "scripted");
    }
    assert_eq!(fleet.counts(), [10; 3]);
    assert_eq!(router.each("state"), ["serving"; 3]);
    assert_eq!(router.metrics().sum("failures_total"), 10.0);
}

#[test]
fn a_worker_that_alone_fails_before_the_first_byte_costs_no_request_and_is_taken_out() {
    type Fault = fn(&Call);
    let faults: [(&str, Fault); 5] = [
        ("500", |call| call.fail(500)),
        ("hangs up", Call::cut),
        ("is not HTTP", |call| drop(call.write("nonsense\r\n\r\n"))),
        ("dies in the prefill", |call| call.open_stream().cut()),
        ("opens with an error", |call| {
            call.open_stream().end("data: {\"error\": {\"code\": 500}}\n\ndata: [DONE]\n\n");
        }),
    ];
    for (name, fault) in faults {
        let fleet = Fleet::of(2);
        fleet[0].script(fault);
        let router = Router::over(&fleet, FIRST_SERVING);
        for session in 0..6 {
            let mut reply = router.send(&stream("hi").session(session));
            assert_eq!((reply.worker(), reply.text()), (1, [TOKEN, DONE].concat()), "{name}");
        }
        assert_eq!(fleet.counts(), [3, 6], "{name}");
        assert_eq!(router.each("state"), ["ejected", "serving"], "{name}");
        router.await_idle();
    }
}

#[test]
fn a_worker_that_hangs_while_its_probes_pass_is_taken_out() {
    for (request, flag) in [(stream("hi"), "first-token"), (chat("hi"), "request")] {
        let fleet = Fleet::of(2);
        fleet[0].script(|call| {
            if call.mentions("stream") {
                call.open_stream();
            }
        });
        let flags = format!("{FIRST_SERVING} --{flag}-timeout-secs 2 --cb-failure-threshold 1");
        let router = Router::over(&fleet, &flags);
        assert_eq!(router.served_by(&request), 1);
        assert_eq!(router.each("state"), ["ejected", "serving"]);
        fleet[0].last_call().sees_close();
    }
}

#[test]
fn an_engines_full_queue_is_back_pressure() {
    let as_vllm: fn(&Call) = |call| {
        call.reply(503, "", r#"{"error": {"message": "The engine is currently busy."}}"#);
    };
    let as_sglang: fn(&Call) = |call| {
        let reason =
            r#"{"type": "abort", "status_code": 503, "message": "The request queue is full."}"#;
        call.open_stream()
            .end(&format!("data: {{\"meta_info\": {{\"finish_reason\": {reason}}}}}\n\n"));
    };
    for full in [as_vllm, as_sglang] {
        let fleet = Fleet::of(2);
        fleet[0].script(full);
        let router = Router::over(&fleet, &format!("{FIRST_SERVING} --cb-failure-threshold 1"));
        assert_eq!(router.served_by(&stream("hi").session("a")), 1);
        assert_eq!(router.metrics().sum("ejections_total"), 0.0);
        fleet[0].script(Call::succeed);
        let mut sessions = 0..;
        until("its return", || {
            router.served_by(&chat("hi").session(sessions.next().unwrap())) == 0
        });
    }
}

#[test]
fn a_429_for_one_clients_key_keeps_no_other_client_from_the_worker() {
    let fleet = Fleet::of(2);
    fleet[0].script(|call| match call.header("authorization") {
        Some("Bearer spent") => call.reply(429, "retry-after: 120\r\n", "{}"),
        _ => call.succeed(),
    });
    let router = Router::over(&fleet, FIRST_SERVING);
    let served = [("spent", 1), ("spent", 2), ("fine", 3)]
        .map(|(key, session)| router.served_by(&chat("hi").bearer(key).session(session)));
    assert_eq!((served, fleet.counts()), ([1, 1, 0], vec![2, 2]));
}

#[test]
fn a_request_with_no_model_finds_the_worker_that_has_its_route() {
    let fleet = Fleet::of(3);
    fleet[2].serve_models(&["ranker"]);
    fleet[2].script(|call| call.reply(200, "", r#"{"results": []}"#));
    for worker in &fleet[..2] {
        worker.script(|call| call.reply(404, "", r#"{"detail": "Not Found"}"#));
    }
    let router = Router::over(&fleet, "");
    for number in 0..20 {
        let body = serde_json::json!({"query": text(number, 10), "documents": ["a"]});
        assert_eq!(router.served_by(&post("/v1/rerank", body)), 2);
    }
    assert!(fleet.counts()[..2].iter().all(|&tries| tries <= 1));
    assert_eq!(router.each("state"), ["serving"; 3]);
}

#[test]
fn an_ejected_worker_is_tried_again_and_stays_in_once_it_works() {
    let fleet = Fleet::of(2);
    fleet[0].script(|call| call.fail(500));
    let flags = "--policy sticky --cb-failure-threshold 1 --cb-timeout-duration-secs 0.2";
    let router = Router::over(&fleet, flags);
    assert_eq!(router.served_by(&chat("hi").session("a")), 1);
    fleet[0].script(Call::succeed);
    router.await_log("worker is ejected");
    let mut sessions = 0..;
    until("its return", || router.served_by(&chat("hi").session(sessions.next().unwrap())) == 0);
    assert_eq!(router.each("state"), ["serving"; 2]);
}

#[test]
fn when_the_warm_worker_fails_the_prefix_is_booked_where_it_was_served() {
    let faults: [fn(&Fake); 2] = [Fake::stop, |worker| worker.script(|call| call.fail(503))];
    for fault in faults {
        let fleet = Fleet::of(2);
        let router = Router::over(&fleet, &format!("--policy leastwork {NO_PROBES}"));
        let warm = router.served_by(&chat(&text(0, 1024)));
        fault(&fleet[warm]);
        let longer = chat_body(&text(0, 4096));
        assert_eq!(router.served_by(&post(CHAT, &longer)), 1 - warm);
        let hits = router.hits(&longer);
        assert!(hits[1 - warm] == 4100 && hits[warm] < 1100, "{hits:?}");
        assert_eq!(router.metrics().sum("retries_total"), 1.0);
    }
}

#[test]
fn a_reused_connection_that_the_worker_closes_is_retried_once_with_no_penalty() {
    let fleet = Fleet::of(1);
    fleet[0].script(|call| if call.reused { call.cut() } else { call.succeed() });
    let router = Router::over(&fleet, "--threads 1 --disable-retries --cb-failure-threshold 1");
    for _ in 0..10 {
        router.served_by(&chat("hi"));
    }
    let raced = fleet[0].calls().iter().filter(|call| call.reused).count();
    assert!(raced > 0);
    assert_eq!(fleet.counts(), [10 + raced]);
    assert_eq!(router.each("state"), ["serving"]);
    assert_eq!(router.metrics().sum("requests_total"), 10.0);
}

#[test]
fn a_request_is_not_sent_again_to_a_worker_that_began_to_answer_it() {
    for beginning in ["HTTP/1.1 200", "HTTP/1.1 100 Continue\r\n\r\n", "HTTP/1.1 101 X\r\n\r\n"] {
        let fleet = Fleet::of(1);
        let router = Router::over(&fleet, "--threads 1 --disable-retries");
        router.served_by(&chat("hi"));
        fleet[0].script(move |call| {
            let _ = call.write(beginning);
            call.cut();
        });
        router.send(&chat("hi")).refused(502, "the worker failed");
        assert_eq!(fleet.counts(), [2]);
    }
}

#[test]
fn a_request_that_kills_its_workers_reaches_two_of_them_however_often_it_is_sent() {
    let fleet = Fleet::of(4);
    let flags = format!("--threads 1 --policy round_robin {NO_PROBES}");
    let router = Router::over(&fleet, &flags);
    fleet.iter().for_each(|_| _ = router.served_by(&chat("hi")));
    fleet.iter().for_each(Fake::fall_silent);
    let client = router.open(&chat("poison"));
    (0..2).for_each(|_| fleet[fleet.next_call().0].stop());
    client.reply().refused(502, "the connection broke");
    until("both to be probed", || {
        router.each("trouble").iter().filter(|it| it.is_string()).count() == 2
    });
    router.send(&chat("poison")).refused(502, "two workers have just died");
    assert_eq!(fleet.counts().iter().sum::<usize>(), 4 + 2);
}

#[test]
fn a_plain_reply_that_breaks_at_once_is_retried_or_else_shows_its_status() {
    let broken = |status: u16| {
        move |call: &Call| {
            let head = format!("HTTP/1.1 {status} X\r\ntransfer-encoding: chunked\r\n\r\n");
            let _ = call.write(head + "2\r\n{}\r\nnonsense");
        }
    };
    let fleet = Fleet::of(2);
    let router = Router::over(&fleet, FIRST_SERVING);
    fleet[0].script(broken(200));
    assert_eq!(router.served_by(&chat("hi").session("a")), 1);
    fleet[0].script(broken(413));
    assert_eq!(router.send(&chat("hi").session("b")).status, 413);
}

#[test]
fn a_handshake_that_is_never_answered_ends_at_the_connect_timeout() {
    let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", mute.local_addr().unwrap());
    let flags = format!("serve --worker-urls {url} --connect-timeout-secs 0.1");
    Router::start(Scratch::new(), &flags).send(&chat("hi")).refused(503, "no answer within 100ms");
}

#[cfg(target_os = "linux")]
#[test]
fn the_routers_own_lack_of_files_is_not_held_against_a_worker() {
    let fleet = Fleet::of(1);
    fleet[0].script(|call| call.reply(200, "connection: close\r\n", r#"{"choices":[]}"#));
    let router = Router::over(&fleet, &format!("--health-failure-threshold 1 {NO_PROBES}"));
    let connection = router.send(&chat("hi")).ok().reuse();
    let reply = router.without_spare_files(|| connection.send(&chat("hi")).reply());
    reply.refused(503, "ulimit -n");
    assert_eq!(router.each("state"), ["serving"]);
}

#[test]
fn a_worker_that_says_retry_after_is_left_alone_even_by_retries() {
    let fleet = Fleet::of(2);
    fleet[0].script(|call| call.reply(429, "retry-after: 200\r\n", "{}"));
    let router = Router::over(&fleet, FIRST_SERVING);
    for session in 0..5 {
        assert_eq!(router.served_by(&chat("hi").session(session)), 1);
    }
    assert_eq!(router.each("state"), ["resting", "serving"]);

    fleet[1].script(|call| call.reply(503, "retry-after: 7\r\n", "{}"));
    let reply = router.send(&chat("hi"));
    assert_eq!((reply.status, reply.header("retry-after")), (503, Some("7")));
    assert_eq!(fleet.counts(), [1, 6]);
}

#[test]
fn a_workers_own_error_is_not_hidden_by_another_being_down() {
    let fleet = Fleet::of(2);
    fleet[0].script(|call| call.fail(500));
    fleet[1].stop();
    let router = Router::over(&fleet, "");
    router.send(&chat("hi")).refused(500, "scripted");
}

#[test]
fn retries_are_bounded_for_each_request_and_for_all_together() {
    let fleet = Fleet::of(6);
    fleet.iter().for_each(|worker| worker.script(|call| call.fail(503)));
    let attempts = || fleet.counts().iter().sum::<usize>();
    for (flags, expected) in [("--disable-retries", 1), ("--retry-max-retries 1", 2), ("", 4)] {
        let before = attempts();
        Router::over(&fleet, flags).send(&chat("hi")).refused(503, "scripted");
        assert_eq!(attempts() - before, expected, "{flags}");
    }

    let router = Router::over(&fleet, "");
    until("the budget to run out", || {
        (0..20).any(|_| {
            let before = attempts();
            router.send(&chat("hi")).refused(503, "scripted");
            attempts() - before == 1
        })
    });
}

#[test]
fn inside_compare_a_failing_worker_is_neither_retried_nor_taken_out() {
    let fleet = Fleet::of(2);
    for worker in fleet.iter() {
        worker.script(|call| match call.header("x-session-id") {
            Some(_) => call.reply(503, "retry-after: 200\r\n", "{}"),
            // What `compare` asks before the run.
            None => call.succeed(),
        });
    }
    let here = Scratch::new();
    here.write("trace.jsonl", super::gpus::trace(20, 0.0));
    let urls = format!("{} {}", fleet[0].url, fleet[1].url);
    let flags = "--trace trace.jsonl --policy round_robin --dispatch-mode tracets --out out";
    here.fails(&format!("compare --worker-urls {urls} {flags}"), 1, "");
    assert_eq!(here.json("out/tracets.json")["round_robin"]["n_total"], 20);
    for worker in fleet.iter() {
        let calls = worker.calls();
        assert_eq!(calls.iter().filter(|call| call.header("x-session-id").is_some()).count(), 10);
    }
}
