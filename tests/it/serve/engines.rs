//! Mock engines that are paused, put to sleep or drained, and that speak as SGLang.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::rig::*;
use crate::support::{Mocks, Scratch};

fn router_over(urls: &[String], flags: &str) -> Router {
    Router::start(Scratch::new(), &format!("serve --worker-urls {} {flags}", urls.join(" ")))
}

fn tell(mocks: &Mocks, worker: usize, path: &str) {
    Connection::to(&mocks.urls[worker]).send(&post(path, json!({}))).reply().ok();
}

fn completion(seed: u32, max_tokens: u32) -> Value {
    json!({"prompt": vec![seed; 1024], "max_tokens": max_tokens})
}

#[test]
fn a_paused_or_sleeping_worker_gets_no_traffic_and_its_cache_is_cleared_when_it_was() {
    for (stop, state, start, hit) in [
        ("/sleep?level=1", "asleep", "/wake_up", 0),
        ("/sleep?level=0", "asleep", "/wake_up", 1024),
        ("/pause?mode=abort", "paused", "/resume", 0),
        ("/pause?mode=keep", "paused", "/resume", 1024),
    ] {
        let mocks = Scratch::new().mocks(2, "--profile quick.toml");
        let router = router_over(&mocks.urls, &format!("--policy sticky {QUICK_PROBES}"));
        assert_eq!(router.served_by(&post(COMPLETIONS, completion(1, 1)).session("a")), 0);
        let endless = with(completion(2, 40_000), "stream", true);
        let _running = router.send(&post(COMPLETIONS, endless).session("a"));
        tell(&mocks, 0, stop);
        router.await_each("state", [state, "serving"]);
        assert_eq!(router.served_by(&post(COMPLETIONS, completion(3, 1)).session("a")), 1);
        tell(&mocks, 0, start);
        router.await_each("state", ["serving"; 2]);
        assert_eq!(router.hits(&completion(1, 1))[0], hit, "{stop}");
        assert_eq!(router.metrics().sum("ejections_total"), 0.0);
    }
}

#[test]
fn a_pause_between_probes_costs_no_request() {
    let mocks = Scratch::new().mocks(2, "--profile quick.toml");
    let router = router_over(&mocks.urls, &format!("--policy round_robin {NO_PROBES}"));
    tell(&mocks, 0, "/pause");
    assert!((0..10).all(|seed| router.served_by(&post(COMPLETIONS, completion(seed, 1))) == 1));
    router.await_each("state", ["paused", "serving"]);
}

#[test]
fn a_draining_worker_finishes_its_replies_and_costs_no_new_request() {
    let here = Scratch::new();
    let draining = here.mocks(1, "--profile quick.toml --shutdown-timeout-secs 100");
    let sound = here.mocks(1, "--profile quick.toml");
    let urls = [draining.urls[0].clone(), sound.urls[0].clone()];
    let router = router_over(&urls, "--policy round_robin --cb-timeout-duration-secs 1000");
    let asking =
        |tokens| post(CHAT, json!({"messages": "hi", "max_tokens": tokens, "stream": true}));
    let mut running = router.send(&asking(40_000));
    draining.signal(Signal::TERM);
    until("its ejection", || {
        assert!(router.send(&asking(1)).text().contains("\"length\""));
        router.each("state")[0] == "ejected"
    });
    assert!(running.worker() == 0 && running.piece().unwrap().contains("choices"));
    assert_eq!(router.each("in_flight_requests"), [1, 0]);
}

#[test]
fn sglang_is_told_by_itself_and_alone_gets_its_route_and_its_adapters() {
    let here = Scratch::new();
    let vllm = here.mocks(1, "--profile quick.toml");
    let sglang = here.mocks(1, "--profile quick.toml --engine sglang");
    // Its health check takes a second.
    let flags = format!("--policy round_robin --health-check-timeout-secs 0.5 {QUICK_PROBES}");
    let router = router_over(&[vllm.urls[0].clone(), sglang.urls[0].clone()], &flags);
    router.await_each("state", ["serving"; 2]);
    router.await_each("kv_tokens", [100_000; 2]);
    let generate = json!({"input_ids": vec![7; 1024], "sampling_params": {"max_new_tokens": 3}});
    for streamed in [false, true] {
        assert_eq!(
            router.served_by(&post("/generate", with(generate.clone(), "stream", streamed))),
            1
        );
        assert_eq!(
            router.served_by(&post(CHAT, with(chat_body("hi"), "model", "mock:adapter"))),
            1
        );
    }
    let metrics = router.metrics();
    assert!(metrics.sum("cached_tokens_total worker=1") > 1000.0);
    assert_eq!(metrics.sum("output_tokens_total worker=1"), 2.0 * (3.0 + 16.0));
    assert!(!router.log().contains("worker is down"));
}

#[test]
fn a_rollout_that_is_aborted_keeps_its_output() {
    let mocks = Scratch::new().mocks(2, "--profile quick.toml --engine sglang");
    let router = router_over(&mocks.urls, "--policy sticky");
    let body = json!({"input_ids": [1], "sampling_params": {"max_new_tokens": 40_000}});
    let client = router.open(&post("/generate", body));
    until("a token", || {
        let page = Connection::to(&mocks.urls[0]).send(&get("/metrics")).reply().text();
        Metrics::parse(&page)
            .0
            .iter()
            .any(|(name, &value)| name.contains("realtime") && value > 0.0)
    });
    tell(&mocks, 0, "/abort_request");
    assert_eq!(client.reply().json()["meta_info"]["finish_reason"]["type"], "abort");
    assert_eq!(router.metrics().sum("retries_total"), 0.0);
}
