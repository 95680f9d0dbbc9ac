//! `/status` and its page. `.ci/checks/status_page.py` opens the page in a browser.

use serde_json::{Value, json};

use crate::rig::*;

#[track_caller]
fn status_where(router: &Router, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    wait_for(what, || Some(router.admin(&get("/status")).json()).filter(&holds))
}

#[test]
fn it_shows_what_waits_and_why_and_then_where_its_time_went() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--kv-tokens 100000");
    let first = router.open(&stream(&text(0, 90_000)));
    let call = fleet[0].next_call();
    let held = router.open(&stream(&text(1, 90_000)).header("x-request-id", "<b>held"));
    let status = status_where(&router, "a wait", |status| status["longest_waiting"][0].is_object());
    let worker = &status["workers"][0];
    let waiter = &status["longest_waiting"][0];
    assert_eq!([&waiter["request_id"], &waiter["waits_for"]], ["<b>held", "room"]);
    assert_eq!([&worker["in_flight_requests"], &worker["kv_tokens"]], [1, 100_000]);
    assert!((90_000..91_000).contains(&worker["working_set_tokens"].as_u64().unwrap()));
    assert_eq!(
        (&worker["state"], &worker["gpu_utilization_ratio"]),
        (&json!("serving"), &Value::Null)
    );

    fleet[0].script(Call::succeed);
    call.succeed();
    [first, held].into_iter().for_each(|client| drop(client.reply().ok()));
    let status = status_where(&router, "both to end", |status| status["slowest"][1].is_object());
    let slow =
        status["slowest"].as_array().unwrap().iter().find(|one| one["request_id"] == "<b>held");
    assert_eq!(slow.unwrap()["waited_for"], "room");
    assert_eq!(status["longest_waiting"], json!([]));
    assert_eq!(status["outcomes_last_minute"]["ok"], 2);
}

#[test]
fn it_gives_the_statuses_of_bad_ends_a_workers_silence_and_a_shutdown() {
    let fleet = Fleet::of(1);
    fleet[0].script(|call| call.fail(401));
    let router = Router::over(&fleet, "");
    for request in [chat("a"), chat("b"), get("/nowhere")] {
        router.send(&request).text();
    }
    let expected = json!([
        {"outcome": "client_error", "status": 401, "cause": null, "requests": 2},
        {"outcome": "refused", "status": 404, "cause": "unknown_route", "requests": 1},
    ]);
    let status = status_where(&router, "both", |status| status["problems_last_minute"] == expected);
    assert_eq!(
        (&status["shutting_down"], &status["workers"][0]["silent_s"]),
        (&json!(false), &json!(0))
    );
    fleet[0].fall_silent();
    let _running = (router.open(&stream("c")), fleet[0].next_call());
    router.signal(rustix::process::Signal::TERM);
    status_where(&router, "a silence in the shutdown", |status| {
        status["shutting_down"] == true && status["workers"][0]["silent_s"] != 0
    });
}

#[test]
fn an_idle_session_is_in_the_working_set_once_it_has_shown_that_it_returns() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "");
    let working_set = [(); 3].map(|()| {
        router.served_by(&chat(&text(0, 5000)).session("s"));
        router.metrics().sum("working_set_tokens")
    });
    assert_eq!(working_set, [0.0, 5004.0, 5004.0]);
}

#[test]
fn hit_rates_come_from_the_engines_counters_through_a_restart_where_replies_have_no_usage() {
    let fleet = Fleet::of(1);
    let report = |queried: u32, cached: u32| {
        let page = format!(
            "vllm:prefix_cache_queries_total {queried}\nvllm:prefix_cache_hits_total {cached}\n"
        );
        fleet[0].page("/metrics", 200, &page);
    };
    report(5000, 0);
    let router = Router::over(&fleet, QUICK_PROBES);
    report(5100, 90);
    router.await_metric("engine_queried_tokens_total", 100.0);
    report(100, 60);
    let status = status_where(&router, "the hit rate", |status| status["hit_rate"] == 0.75);
    assert_eq!(status["workers"][0]["hit_rate_source"], "engine");
    assert_eq!(router.metrics().sum("engine_cached_tokens_total"), 150.0);
}

#[test]
fn the_status_needs_the_token_and_the_page_which_has_no_data_does_not() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--admin-token SECRET");
    router.admin(&get("/status")).refused(401, "--admin-token");
    router.admin(&get("/status").bearer("SECRET")).ok();
    let page = router.admin(&get("/")).text();
    assert!(page.contains("data-needs-token=\"true\""));
    assert!(!page.contains("SECRET") && !page.contains(&fleet[0].url));
    router.send(&get("/status")).refused(404, "no such route");
}

#[test]
fn explain_gives_terms_that_add_up_to_the_score() {
    let fleet = Fleet::silent(2);
    let router = Router::over(&fleet, "");
    let _busy = (router.open(&stream(&text(0, 20_000))), fleet.next_call());
    let explained = router.admin(&post("/explain", chat_body(&text(1, 5000)))).json();
    for worker in explained["workers"].as_array().unwrap() {
        let terms = worker["terms"].as_object().unwrap();
        let sum: f64 = terms.values().map(|term| term.as_f64().unwrap()).sum();
        assert!((sum - worker["score"].as_f64().unwrap()).abs() < 1e-9, "{worker}");
        assert_eq!(terms["queue"].as_f64().unwrap() > 0.0, worker["requests"] == 1, "{worker}");
        assert_eq!(worker["has_room"], true);
    }
}
