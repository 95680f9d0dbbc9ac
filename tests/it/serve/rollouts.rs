//! What RL frameworks and coding agents ask of a router.

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::Scratch;

const GENERATE: &str = "/inference/v1/generate";

fn rollout(tokens: u32) -> Value {
    json!({"model": "m", "token_ids": Vec::from_iter(1000..1000 + tokens), "sampling_params": {"max_tokens": 2}})
}

#[test]
fn token_ids_on_vllms_own_route_are_keyed_counted_and_recorded() {
    let here = Scratch::new();
    let mocks = here.mocks(2, "--profile quick.toml --model m");
    let router =
        Router::start(here, &format!("serve --worker-urls {} --record t", mocks.urls.join(" ")));
    let home = router.served_by(&post(GENERATE, rollout(1024)));
    assert_eq!(router.hits(&rollout(2048))[home], 1024);
    assert_eq!(router.served_by(&post(GENERATE, with(rollout(2048), "priority", -2))), home);
    router.await_metric("prompt_tokens_total", 3072.0);
    router.await_metric("recorded_requests_total outcome=written", 2.0);
    let second: Value = router.here.text("t").lines().nth(1).unwrap().parse().unwrap();
    let fields = ["turn", "input_length", "model", "priority"].map(|key| second[key].clone());
    assert_eq!(json!(fields), json!([2, 2048, "m", -2]));
}

#[test]
fn a_finished_session_is_forgotten_but_not_at_another_tenants_word() {
    let here = Scratch::new();
    let worker = Fake::new();
    here.write("tenants.toml", "[tenants.a]\nkeys = ['a']\n[tenants.b]\nkeys = ['b']");
    let router =
        Router::start(here, &format!("serve --worker-urls {} --tenants tenants.toml", worker.url));
    router.served_by(&post(GENERATE, rollout(300)).session("run 1/7").bearer("a"));
    let finish = post("/finish_session?session_id=run%201%2F7", "");
    router.send(&finish).refused(401, "API key");
    router.send(&post("/finish_session", "").bearer("a")).refused(400, "session_id");
    for (key, sessions_left) in [("b", 1.0), ("a", 0.0), ("a", 0.0)] {
        assert_eq!(router.send(&finish.clone().bearer(key)).json()["status"], "ok");
        assert_eq!(router.metrics().sum("sessions"), sessions_left);
    }
    assert_eq!(worker.count(), 1);
}

#[test]
fn a_finished_session_takes_its_sub_agents_with_it_whatever_model_they_use() {
    let fleet = Fleet::of(1);
    fleet[0].serve_models(&["m", "small"]);
    let router = Router::over(&fleet, "");
    let small = || post(CHAT, with(chat_body("hi"), "model", "small"));
    for request in [
        chat("hi").header("x-claude-code-session-id", "a"),
        small().header("x-claude-code-session-id", "a").header("x-claude-code-agent-id", 1),
        chat("hi").header("x-claude-code-session-id", "b").header("x-claude-code-agent-id", 1),
        chat("hi").header("thread-id", "child").header("session-id", "c"),
        small().header("thread-id", "grandchild").header("x-codex-parent-thread-id", "child"),
        post(CHAT, with(chat_body("hi"), "session_id", "in-body"))
            .header("x-parent-session-id", "c"),
        chat("hi")
            .header("x-session-id", "d")
            .header("x-claude-code-agent-id", 1)
            .header("x-parent-session-id", "c"),
    ] {
        router.served_by(&request);
    }
    for (name, sessions_left) in [("a", 5.0), ("c", 1.0), ("b", 0.0)] {
        router.send(&post(&format!("/finish_session?session_id={name}"), "")).ok();
        assert_eq!(router.metrics().sum("sessions"), sessions_left);
    }
}

#[test]
fn an_extra_route_is_routed_by_what_its_body_holds_and_cannot_be_a_control_route() {
    let fleet = Fleet::of(1);
    fleet[0].script(|call| call.reply(200, "", r#"{"tokens": [1]}"#));
    let router = Router::over(&fleet, "--extra-route /skyrl/v1/generate");
    router.served_by(&post("/skyrl/v1/generate", rollout(1024)));
    assert_eq!(fleet[0].last_call().path(), "/skyrl/v1/generate");
    assert_eq!(router.hits(&rollout(2048)), [1024]);
    router.send(&get("/skyrl/v1/generate")).refused(405, "method");
    router.send(&post("/skyrl/v1/generate/../../../sleep", "{}")).refused(404, "no such route");
    for (path, cause) in [
        ("/sleep", "control"),
        ("/v1/load_lora_adapter", "control"),
        ("/a/../b", "plain"),
        ("/{x}", "plain"),
    ] {
        router.here.fails(&format!("serve --worker-urls --extra-route {path}"), 2, cause);
    }
}

#[test]
fn the_version_is_a_workers_and_a_ping_is_answered() {
    let fleet = Fleet::of(1);
    fleet[0].page("/version", 200, r#"{"version":"0.32.0"}"#);
    let router = Router::over(&fleet, "");
    assert_eq!(router.send(&get("/version")).json()["version"], "0.32.0");
    [get("/ping"), post("/ping", "")].iter().for_each(|ping| drop(router.send(ping).ok()));
}

#[test]
fn a_websocket_handshake_is_told_to_use_http() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "");
    for path in ["/v1/responses", "/v1/realtime"] {
        let handshake = get(path).header("connection", "Upgrade").header("upgrade", "WebSocket");
        router.send(&handshake).refused(426, "HTTP");
    }
}

#[test]
fn slime_can_add_list_and_remove_workers_on_the_clients_port_if_that_is_asked_for() {
    let (worker, flags) = (Fake::new(), "serve --worker-urls --public-worker-routes");
    let router = Router::start(Scratch::new(), flags);
    router.send(&post("/workers", json!({"url": worker.url, "worker_type": "regular"}))).ok();
    router.served_by(&chat("hi"));
    let listed = router.send(&get("/workers")).json()["workers"][0].take();
    assert_eq!(listed["url"], worker.url);
    router.send(&post("/reload", "")).refused(404, "no such route");
    router
        .send(&Request::new("DELETE", &format!("/workers/{}", listed["id"].as_str().unwrap()), ""))
        .ok();
    assert!(router.each("url").is_empty());

    router.here.fails(&format!("{flags} --client-api-keys k"), 2, "--admin-token");
    let guarded = Router::start(Scratch::new(), &format!("{flags} --admin-token t"));
    guarded.send(&get("/workers")).refused(401, "--admin-token");
}

#[test]
fn new_weights_and_a_new_salt_cost_a_worker_nothing_but_its_cache() {
    let here = Scratch::new();
    let mocks = here.mocks(2, "--profile quick.toml --model m");
    let router = Router::start(here, &format!("serve --worker-urls {}", mocks.urls.join(" ")));
    for version in 0..6 {
        let salted = |tokens| with(rollout(tokens), "cache_salt", format!("weights-{version}"));
        assert_eq!(router.hits(&salted(1024)), [0, 0]);
        for tokens in [1024, 2048] {
            router.served_by(&post(GENERATE, salted(tokens)).session("rollout"));
        }
        for (url, path) in mocks.urls.iter().flat_map(|url| [(url, "/pause"), (url, "/resume")]) {
            Connection::to(url).send(&post(path, "")).reply().ok();
        }
    }
    let metrics = router.metrics();
    assert_eq!((metrics.sum("ejections_total"), metrics.sum("sessions")), (0.0, 1.0));
}
