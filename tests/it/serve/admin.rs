//! The routes by which an operator looks and steers.

use serde_json::json;

use super::streams::begin;
use crate::rig::*;

fn adding(url: &str) -> Request {
    post("/workers", json!({"url": url}))
}

#[test]
fn a_router_started_with_no_workers_serves_those_that_are_added() {
    let worker = Fake::new();
    let router = Router::over(&[], "");
    router.send(&chat("hi")).refused(503, "no worker");
    let list = router.admin(&adding(&worker.url)).json();
    let added = &list["workers"][0];
    assert_eq!([&added["url"], &added["state"]], [&*worker.url, "serving"]);
    assert_eq!(added["models"], json!(["m"]));
    assert_eq!(router.served_by(&chat("hi")), 0);
    router.admin(&adding(&format!("{}/v1", worker.url))).refused(409, "already");
}

#[test]
fn a_drained_worker_finishes_its_streams_and_gets_no_more_until_it_is_resumed() {
    let fleet = Fleet::silent(2);
    let router = Router::over(&fleet, "--policy sticky");
    let (call, mut reply) = begin(&router, &fleet, &stream("hi").session("s"));
    fleet.iter().for_each(|worker| worker.script(Call::succeed));
    router.admin(&post("/workers/0/drain", "")).ok();
    assert_eq!(router.served_by(&chat("hi").session("s")), 1);
    assert_eq!(router.each("in_flight_requests"), [1, 0]);

    router.admin(&post("/workers/1/drain", "")).ok();
    router.send(&chat("hi")).refused(503, "no worker");
    router.send(&get("/readiness")).refused(503, "no worker");
    call.end(DONE);
    assert_eq!(reply.text(), DONE);
    router.admin(&post("/workers/0/resume", "")).ok();
    assert_eq!(router.served_by(&chat("hi")), 0);
}

#[test]
fn a_removed_workers_stream_goes_on_and_is_not_counted_out_of_its_successor() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--policy leastwork");
    let (call, mut reply) = begin(&router, &fleet, &stream("old"));
    let by_url = format!("/workers/{}", fleet[0].url.replace('/', "%2F"));
    assert_eq!(router.admin(&Request::new("DELETE", &by_url, "")).json()["workers"], json!([]));
    router.admin(&adding(&fleet[0].url)).ok();
    let _new = begin(&router, &fleet, &stream("new"));
    call.end(DONE);
    assert_eq!(reply.text(), DONE);
    assert_eq!(router.each("in_flight_requests"), [1]);
}

#[test]
fn an_explanation_gives_each_workers_score_and_books_nothing() {
    let fleet = Fleet::of(2);
    let router = Router::over(&fleet, "--policy leastwork");
    let body = chat_body(&text(0, 1000));
    let warm = router.served_by(&post(CHAT, &body));
    let explained = router.admin(&post(&format!("/explain?route={CHAT}"), &body)).json();
    assert_eq!(explained["worker"], warm);
    let scores = [warm, 1 - warm].map(|index| explained["workers"][index]["score"].as_f64());
    assert_eq!(scores, [Some(0.0), Some(1004.0)]);

    let unsent = chat_body(&text(1, 1000));
    assert_eq!([router.hits(&unsent), router.hits(&unsent)], [[0, 0]; 2]);
    assert_eq!(router.each("in_flight_requests"), [0, 0]);
}

#[test]
fn a_wrong_call_is_told_what_is_wrong() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "");
    for (request, status, cause) in [
        (adding("127.0.0.1:8000"), 400, "expected a URL"),
        (post("/workers", "url"), 400, "expected {\"url\""),
        (post("/workers", json!({"url": fleet[0].url, "weight": 2})), 400, "`weight`"),
        (post("/workers/7/drain", ""), 404, "GET /workers"),
        (post("/explain", "[]"), 400, "not a JSON object"),
        (post("/explain?route=/x", "{}"), 400, "`route`"),
        (post("/explain", json!({"model": "x"})), 400, "`x`"),
        (get("/reload"), 405, "method"),
        (chat("hi"), 404, "no such route"),
        (post("/workers/0/drain", "").header("origin", "http://page.test"), 403, "--admin-token"),
    ] {
        router.admin(&request).refused(status, cause);
    }
    assert_eq!(router.each("state"), ["serving"]);
}
