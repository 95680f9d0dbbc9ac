//! Requests that the policy holds back.

use crate::rig::*;

/// A router whose one worker is full with a long prefill, and that is holding a second.
fn holding_one(fleet: &Fleet) -> (Router, (Connection, Call), Connection) {
    let router = Router::over(fleet, "--policy leastdelay --kv-tokens 100000");
    let first = (router.open(&stream(&text(0, 90_000))), fleet[0].next_call());
    let second = router.open(&stream(&text(1, 90_000)));
    router.await_metric("held_requests", 1.0);
    (router, first, second)
}

#[test]
fn a_held_request_leaves_with_its_client_and_never_reaches_a_worker() {
    let fleet = Fleet::silent(1);
    let (router, (first, call), second) = holding_one(&fleet);
    drop(second);
    router.await_metric("held_requests", 0.0);
    call.succeed();
    first.reply().ok();
    router.await_idle();
    assert_eq!(fleet.counts(), [1]);
}

#[test]
fn a_held_request_goes_when_there_is_room_and_says_how_long_it_waited_and_for_what() {
    let fleet = Fleet::silent(1);
    let (router, (first, call), second) = holding_one(&fleet);
    assert_eq!(router.metrics().sum("waiting_requests reason=room"), 1.0);
    fleet[0].script(Call::succeed);
    call.succeed();
    first.reply().ok();
    assert!(second.reply().ok().header("x-warmlane-held-ms").is_some());
    let counts = ["hold_seconds_count", "wait_seconds_count reason=room", "waiting_requests"];
    assert_eq!(counts.map(|selector| router.metrics().sum(selector)), [1.0, 1.0, 0.0]);
}

#[test]
fn a_held_request_outlasts_its_last_worker_while_a_new_one_gets_503() {
    let fleet = Fleet::silent(1);
    let other = Fake::new();
    let successor = Fake::new();
    other.serve_models(&["other"]);
    let (router, _first, second) = holding_one(&fleet);
    router.admin(&post("/workers", serde_json::json!({"url": other.url}))).ok();
    router.admin(&Request::new("DELETE", "/workers/0", "")).ok();
    router.await_metric("waiting_requests reason=worker", 1.0);
    router.send(&chat("hi")).refused(503, "no worker");
    router.admin(&post("/workers", serde_json::json!({"url": successor.url}))).ok();
    second.reply().ok();
    assert_eq!((successor.count(), other.count()), (1, 0));
}

#[test]
fn past_the_limit_on_held_requests_a_newcomer_is_refused() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--kv-tokens 100000 --max-held-requests 1");
    let _running = (router.open(&stream(&text(0, 90_000))), fleet[0].next_call());
    let _held = router.open(&stream(&text(1, 90_000)));
    router.await_metric("held_requests", 1.0);
    router.send(&stream(&text(2, 90_000))).refused(429, "--max-held-requests");
    assert_eq!(router.metrics().sum("refusals_total cause=hold_full"), 1.0);
}

#[test]
fn a_held_request_does_not_go_to_a_newcomer_that_lacks_its_model() {
    let fleet = Fleet::silent(1);
    let newcomer = Fake::new();
    newcomer.serve_models(&["other"]);
    let (router, (_first, call), second) = holding_one(&fleet);
    router.admin(&post("/workers", serde_json::json!({"url": newcomer.url}))).ok();
    fleet[0].script(Call::succeed);
    call.succeed();
    assert_eq!((second.reply().ok().worker(), newcomer.count()), (0, 0));
}

#[test]
fn a_batch_of_embeddings_is_never_held() {
    let fleet = Fleet::silent(1);
    let (router, ..) = &holding_one(&fleet);
    fleet[0].script(Call::succeed);
    let batch = serde_json::json!({"input": Vec::from_iter((2..200).map(|n| text(n, 500)))});
    assert_eq!(router.send(&post("/v1/embeddings", batch)).ok().header("x-warmlane-held-ms"), None);
}

#[test]
fn held_requests_raise_the_workers_wanted_of_their_own_pool() {
    let fleet = Fleet::silent(1);
    let other = Fake::new();
    fleet[0].serve_models(&["m"]);
    other.serve_models(&["other"]);
    let (router, _first, _second) = holding_one(&fleet);
    let _more = Vec::from_iter((2..12).map(|seed| router.open(&stream(&text(seed, 90_000)))));
    router.admin(&post("/workers", serde_json::json!({"url": other.url}))).ok();
    until("more workers to be wanted", || {
        let metrics = router.metrics();
        metrics.sum("workers_wanted pool=m") > 2.0
            && metrics.values("workers_wanted pool=other") == [1.0]
    });
    until("the status to say so", || {
        router.admin(&get("/status")).json()["workers_wanted"]["m"].as_u64() > Some(2)
    });
}
