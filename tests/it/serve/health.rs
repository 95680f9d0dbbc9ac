//! Probes and readiness.

use serde_json::Value;

use crate::rig::*;

#[test]
fn one_missed_probe_changes_nothing() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, QUICK_PROBES);
    let body = chat_body(&text(0, 1000));
    router.served_by(&post(CHAT, &body));
    fleet[0].miss_one_probe();
    fleet[0].await_probe();
    fleet[0].await_probe();
    assert!(!router.log().contains("worker is down"));
    assert_eq!(router.hits(&body), [1004]);
}

#[test]
fn a_worker_that_fails_its_probes_is_avoided_and_the_operator_is_told_why() {
    let fleet = Fleet::of(2);
    fleet.iter().for_each(|worker| worker.page("/ping", 200, ""));
    let flags = format!("--policy round_robin --health-check-endpoint /ping {QUICK_PROBES}");
    let router = Router::over(&fleet, &flags);
    fleet[0].page("/ping", 503, "");
    router.await_log("/ping: it answered 503");
    assert_eq!(router.each("state"), ["down", "serving"]);
    assert_eq!(router.each("trouble")[1], Value::Null);
    assert!(router.each("trouble")[0].as_str().unwrap().contains("503"));
    assert_eq!([(); 4].map(|()| router.served_by(&chat("hi"))), [1; 4]);
    assert_eq!(router.metrics().values("worker_serving"), [0.0, 1.0]);
}

#[test]
fn if_every_probe_fails_while_inference_works_traffic_is_still_served() {
    let fleet = Fleet::of(2);
    fleet.iter().for_each(|worker| worker.page("/health", 500, ""));
    let router = Router::over(&fleet, "--policy round_robin");
    assert_eq!(router.each("state"), ["down"; 2]);
    assert_eq!([(); 4].map(|()| router.served_by(&chat("hi"))), [0, 1, 0, 1]);
    router.send(&get("/readiness")).ok();
}

#[test]
fn with_every_worker_down_the_router_is_live_not_ready_and_serves_as_soon_as_one_is_up() {
    let fleet = Fleet::of(2);
    fleet.iter().for_each(Fake::stop);
    let router = Router::over(&fleet, "");
    router.send(&get("/health")).ok();
    for request in [get("/readiness"), get("/v1/models"), chat("hi"), stream("hi")] {
        assert_eq!(router.send(&request).refused(503, "worker").header("retry-after"), Some("1"));
    }
    fleet[1].start();
    assert_eq!(router.served_by(&chat("hi")), 1);
    router.send(&get("/readiness")).ok();
    router.await_each("state", ["down", "serving"]);
}
