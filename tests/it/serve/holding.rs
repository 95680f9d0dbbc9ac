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
fn a_held_request_is_refused_when_its_last_worker_is_removed() {
    let fleet = Fleet::silent(1);
    let (router, _first, second) = holding_one(&fleet);
    router.admin(&Request::new("DELETE", "/workers/0", "")).ok();
    second.reply().refused(503, "no worker");
}

#[test]
fn a_held_request_does_not_go_to_a_newcomer_that_lacks_its_model() {
    let (fleet, newcomer) = (Fleet::silent(1), Fake::new());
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
