//! Workers that answer as SGLang's source says that it does.

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::Scratch;

const RANKS: &str = "--policy round_robin --intra-node-data-parallel-size 2";

/// With its default settings, which publish no metrics.
fn sglang(model: &str) -> Fake {
    let worker = Fake::new();
    let list = json!({"data": [{"id": model, "owned_by": "sglang"}]});
    worker.page("/v1/models", 200, &list.to_string());
    worker.page("/metrics", 404, "");
    worker.page("/ready", 200, "");
    worker.page("/server_info", 200, r#"{"enable_priority_scheduling": false}"#);
    worker
}

fn with_priorities(low_first: bool) -> Fake {
    let worker = sglang("m");
    let info = json!({"enable_priority_scheduling": true, "schedule_low_priority_values_first": low_first});
    worker.page("/server_info", 404, "");
    worker.page("/get_server_info", 200, &info.to_string());
    worker
}

fn body_of(call: &Call) -> Value {
    serde_json::from_slice(&call.body).unwrap()
}

fn prioritised(priority: impl Into<Value>) -> Request {
    post(CHAT, with(chat_body("hi"), "priority", priority))
}

#[test]
fn a_request_runs_on_the_chosen_rank_whatever_rank_its_client_named() {
    let fleet = [sglang("m")];
    let router = Router::over(&fleet, RANKS);
    let body = json!({"input_ids": [1, 2], "routed_dp_rank": 7});
    for route in ["/generate", "/generate", "/v1/responses", "/v1/embeddings"] {
        let rank = router.served_by(&post(route, &body).header("x-override-routed-dp-rank", 7));
        let call = fleet[0].last_call();
        assert_eq!(body_of(&call), with(body.clone(), "routed_dp_rank", rank));
        assert_eq!(call.header("x-override-routed-dp-rank"), Some(&*rank.to_string()));
    }
    let rank = router.served_by(&chat("hi"));
    assert_eq!(fleet[0].last_call().header("x-data-parallel-rank"), Some(&*rank.to_string()));
    assert_eq!(body_of(&fleet[0].last_call()), chat_body("hi"));
}

#[test]
fn a_prompt_that_has_left_the_pool_is_still_a_hit_in_the_cpu_tier() {
    let prompt = |seed: u32| json!({"model": "m", "prompt": vec![seed; 4096]});
    let hit = |tier: &str| {
        let fleet = [sglang("m")];
        fleet[0].page("/metrics", 200, &format!("sglang:max_total_num_tokens 10000\n{tier}"));
        let router = Router::over(&fleet, "--policy leastwork");
        (0..8).for_each(|seed| _ = router.served_by(&post(COMPLETIONS, prompt(seed))));
        router.hits(&prompt(0))[0]
    };
    assert_eq!([hit(""), hit("sglang:hicache_host_total_tokens 100000\n")], [0, 4096]);
}

#[test]
fn a_worker_that_is_not_ready_is_paused_unless_its_health_check_failed_first() {
    let fleet = [sglang("m"), sglang("m")];
    let router = Router::over(&fleet, &format!("--policy round_robin {QUICK_PROBES}"));
    fleet[0].page("/ready", 503, "");
    router.await_each("state", ["paused", "serving"]);
    fleet[0].page("/health", 503, "");
    (0..4).for_each(|_| fleet[0].await_probe());
    assert_eq!(router.each("state"), ["paused", "serving"]);
    assert_eq!([(); 2].map(|()| router.served_by(&chat("hi"))), [1, 1]);
    fleet[0].page("/health", 200, "");
    fleet[0].page("/ready", 200, "");
    router.await_each("state", ["serving"; 2]);

    fleet[1].page("/health", 503, "");
    fleet[1].await_probe();
    fleet[1].page("/ready", 503, "");
    router.await_each("state", ["serving", "down"]);
}

#[test]
fn the_mocks_pause_is_seen_although_it_holds_up_the_health_check() {
    let here = Scratch::new();
    let mocks = here.mocks(1, "--profile quick.toml --engine sglang");
    let flags = format!("--health-check-timeout-secs 0.5 {QUICK_PROBES}");
    let router = Router::start(here, &format!("serve --worker-urls {} {flags}", mocks.urls[0]));
    for (path, state) in [("/pause_generation", "paused"), ("/continue_generation", "serving")] {
        Connection::to(&mocks.urls[0]).send(&post(path, "{}")).reply().ok();
        router.await_each("state", [state]);
    }
}

#[test]
fn the_queue_takes_priorities_in_the_order_that_the_server_would() {
    for (low_first, expected) in
        [(false, json!([100, 1, -5, null])), (true, json!([-5, 1, 100, null]))]
    {
        let fleet = [with_priorities(low_first)];
        fleet[0].fall_silent();
        let router = Router::over(&fleet, "--max-concurrent-requests 1");
        let mut clients = vec![router.open(&chat("running"))];
        let mut call = fleet[0].next_call();
        for (priority, queued) in [None, Some(1), Some(100), Some(-5)].into_iter().zip(1..) {
            clients.push(router.open(&prioritised(priority)));
            router.await_metric("queued_requests", queued.into());
        }
        let order = [(); 4].map(|()| {
            call.succeed();
            call = fleet[0].next_call();
            body_of(&call)["priority"].clone()
        });
        assert_eq!(json!(order), expected);
    }
}

#[test]
fn a_tenants_cap_reaches_the_server_on_its_own_scale() {
    let tenants = "[tenants.a]\nkeys = ['a']\npriority = 2\nhighest_priority = -5";
    for (worker, expected) in [
        (with_priorities(false), json!([-2, 5, -99, 3])),
        (with_priorities(true), json!([2, 99, -5, -3])),
        // A server that doesn't schedule by priority may be set to refuse a request that has one.
        (sglang("m"), json!([null, 99, -99, null])),
    ] {
        let here = Scratch::new();
        here.write("tenants.toml", tenants);
        let arguments = format!("serve --worker-urls {} --tenants tenants.toml", worker.url);
        let router = Router::start(here, &arguments);
        let in_header = chat("hi").header("x-vllm-priority", -3);
        let sent = [chat("hi"), prioritised(99), prioritised(-99), in_header].map(|request| {
            router.served_by(&request.bearer("a"));
            body_of(&worker.last_call())["priority"].clone()
        });
        assert_eq!(json!(sent), expected);
    }
}

#[test]
fn a_cap_is_not_passed_by_an_override_header_or_by_a_body_that_the_router_cannot_read() {
    let worker = with_priorities(false);
    let here = Scratch::new();
    here.write("tenants.toml", "[tenants.a]\nkeys = ['a']");
    let flags = "--tenants tenants.toml --extra-route /other";
    let router = Router::start(here, &format!("serve --worker-urls {} {flags}", worker.url));
    for request in [chat("hi"), post("/other", "{}")] {
        router.served_by(&request.header("x-override-priority", 99).bearer("a"));
        assert_eq!(worker.last_call().header("x-override-priority"), Some("0"));
    }
    router.served_by(&post("/other", json!({"priority": 99})).bearer("a"));
    assert_eq!(body_of(&worker.last_call())["priority"], 0);
    router.send(&post(CHAT, "\u{feff}{\"priority\": 99}").bearer("a"));
    assert!(!worker.last_call().mentions("99"));
}

#[test]
fn beside_vllm_the_lower_priority_goes_first_and_sglang_gets_it_negated() {
    let fleet = [Fake::new(), with_priorities(false)];
    let router = Router::over(&fleet, "--policy round_robin");
    for (index, expected) in [(0, -7), (1, 7)] {
        assert_eq!(router.served_by(&prioritised(-7)), index);
        assert_eq!(body_of(&fleet[index].last_call())["priority"], expected);
    }
}

#[test]
fn default_is_a_name_of_sglangs_model_while_it_has_only_one() {
    let fleet = [Fake::new(), sglang("m")];
    let router = Router::over(&fleet, "--policy round_robin");
    let asking = |model: &str| with(chat_body(&text(1, 1000)), "model", model);
    for model in ["default", "default", "default:adapter"] {
        assert_eq!(router.served_by(&post(CHAT, asking(model))), 1);
    }
    assert!(router.hits(&asking("m"))[1] > 900);
    assert_eq!(router.send(&get("/v1/models/default")).json()["id"], "m");
    let other = sglang("other");
    router.admin(&post("/workers", json!({"url": other.url}))).ok();
    router.send(&post(CHAT, asking("default"))).refused(404, "`default`");
}

#[test]
fn slime_finds_its_servers_url_beside_each_rank_and_removes_them_all_by_the_first() {
    let fleet = [sglang("m")];
    let router = Router::over(&fleet, &format!("{RANKS} --public-worker-routes"));
    let listed = router.send(&get("/workers")).json()["workers"].take();
    for rank in [0, 1] {
        assert_eq!(json!([listed[rank]["url"], listed[rank]["rank"]]), json!([fleet[0].url, rank]));
    }
    let first = format!("/workers/{}", listed[0]["id"].as_str().unwrap());
    router.send(&Request::new("DELETE", &first, "")).ok();
    assert!(router.each("url").is_empty());
}

#[test]
fn the_mock_is_as_strict_as_sglang_about_ranks_and_about_its_health_after_a_pause() {
    let mocks = Scratch::new().mocks(1, "--profile quick.toml --engine sglang --speed 100");
    let status = |request: Request| Connection::to(&mocks.urls[0]).send(&request).reply().status;
    let on_rank_1 = |request: Request| status(request.header("x-data-parallel-rank", 1));
    assert_eq!(on_rank_1(chat("hi")), 400);
    assert_eq!(on_rank_1(post("/generate", r#"{"text": "hi"}"#)), 200);
    let twice = r#"{"text": "hi", "routed_dp_rank": 1, "routed_dp_rank": 0}"#;
    assert_eq!(status(post("/generate", twice)), 200);
    assert_eq!(status(post("/generate", r#"{"text": "hi", "routed_dp_rank": 1}"#)), 400);

    let steps = [post("/pause_generation", "{}"), get("/ready"), get("/health")];
    assert_eq!(steps.map(status), [200, 503, 503]);
    let steps = [post("/continue_generation", "{}"), get("/ready"), get("/health"), get("/ready")];
    assert_eq!(steps.map(status), [200, 503, 200, 200]);
}
