//! Workers that are found among Pods, with a fake for the API server.

use serde_json::{Value, json};

use super::discovery::await_lookup;
use super::streams::begin;
use crate::rig::*;
use crate::support::Scratch;

fn pod(uid: &str) -> Value {
    json!({"metadata": {"uid": uid}, "status": {"phase": "Running", "podIP": "127.0.0.1",
        "conditions": [{"type": "Ready", "status": "True"}]}})
}

fn terminating(uid: &str) -> Value {
    let mut pod = pod(uid);
    pod["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
    pod
}

fn event(kind: &str, object: Value) -> String {
    format!("{}\n", json!({"type": kind, "object": object}))
}

fn is_watch(call: &Call) -> bool {
    call.path().contains("&watch=1")
}

/// The watch that follows this many earlier ones.
fn watch(api: &Fake, earlier: usize) -> Call {
    wait_for("a watch", || api.calls().into_iter().filter(is_watch).nth(earlier))
}

/// They are on a second page, after an empty one. Watches are left for the test to answer.
fn list(api: &Fake, pods: &[Value]) {
    let last = json!({"metadata": {"resourceVersion": "7"}, "items": pods}).to_string();
    api.script(move |call| {
        let first = r#"{"metadata": {"continue": "a+b"}, "items": []}"#;
        let page = if call.path().ends_with("&continue=a%2Bb") { &last } else { first };
        if !is_watch(call) {
            call.reply(200, "", page);
        }
    });
}

fn discovering(worker: &Fake) -> (Router, Fake) {
    discovering_every(0.02, worker)
}

/// No look-up comes of the interval while a test runs.
fn watching(worker: &Fake) -> (Router, Fake) {
    discovering_every(3600.0, worker)
}

fn discovering_every(seconds: f64, worker: &Fake) -> (Router, Fake) {
    let here = Scratch::new();
    let api = Fake::new();
    here.write("token", "first\n");
    list(&api, &[pod("a")]);
    let flags = format!(
        "serve --service-discovery --selector app=vllm tier=gpu --service-discovery-namespace llm \
         --service-discovery-port {} --kubernetes-url {} --kubernetes-token-file token \
         --discovery-interval-secs {seconds}",
        worker.url.rsplit_once(':').unwrap().1,
        api.url
    );
    (Router::start(here, &flags), api)
}

#[test]
fn pods_are_listed_by_their_labels_with_the_token_as_it_now_is() {
    let worker = Fake::new();
    let (router, api) = discovering(&worker);
    assert_eq!(router.served_by(&chat("hi")), 0);
    let first = &api.calls()[0];
    let path = "/api/v1/namespaces/llm/pods?labelSelector=app%3Dvllm%2Ctier%3Dgpu&limit=250";
    assert_eq!((first.path(), first.header("authorization")), (path, Some("Bearer first")));
    router.here.write("token", "second");
    await_lookup(&router, "ok");
    assert_eq!(api.last_call().header("authorization"), Some("Bearer second"));
}

#[test]
fn a_terminating_pod_finishes_its_stream_and_is_then_removed() {
    let fleet = Fleet::silent(1);
    let (router, api) = discovering(&fleet[0]);
    let (call, mut reply) = begin(&router, &fleet, &stream("hi"));
    list(&api, &[terminating("a")]);
    router.await_each("state", ["leaving"]);
    call.end(DONE);
    assert_eq!(reply.text(), DONE);
    router.await_each::<&str>("url", []);
}

#[test]
fn a_pod_drains_and_joins_as_soon_as_the_watch_tells_of_it() {
    let fleet = Fleet::silent(1);
    let (router, api) = watching(&fleet[0]);
    let (call, mut reply) = begin(&router, &fleet, &stream("hi"));
    let first = watch(&api, 0);
    assert!(first.path().ends_with("tier%3Dgpu&watch=1&resourceVersion=7"), "{}", first.path());
    assert_eq!(first.header("authorization"), Some("Bearer first"));
    list(&api, &[terminating("a")]);
    let told = event("MODIFIED", terminating("a"));
    let (start, rest) = told.split_at(20);
    first.open_stream().send(start).send(rest);
    router.await_each("state", ["leaving"]);
    call.end(DONE);
    assert_eq!(reply.text(), DONE);

    list(&api, &[pod("b")]);
    watch(&api, 1).open_stream().send(&event("ADDED", pod("b")));
    router.await_each("state", ["serving"]);
    // A forced deletion's last event still says that the Pod is ready.
    list(&api, &[]);
    watch(&api, 2).open_stream().send(&event("DELETED", pod("b")));
    until("it to stop serving", || router.each("state") != ["serving"]);
}

#[test]
fn a_watch_that_fails_or_tells_of_nothing_new_starts_no_look_up() {
    let idle = event("MODIFIED", pod("a")) + &event("DELETED", terminating("z"));
    let expired = event("ERROR", json!({"code": 410, "message": "too old resource version"}));
    for (status, events, warning) in [
        (403, String::new(), "a Role that may watch pods"),
        (200, idle.clone() + &expired, "too old resource version"),
        (200, idle, "ended the watch"),
        (200, "<html>\n".to_owned(), "no event"),
    ] {
        let worker = Fake::new();
        let (router, api) = watching(&worker);
        watch(&api, 0).reply(status, "", &events);
        router.await_log(warning);
        assert_eq!(router.served_by(&chat("hi")), 0);
        assert_eq!(router.metrics().sum("discovery_lookups_total"), 1.0);
    }
}

#[test]
fn a_new_pod_on_an_old_address_is_not_taken_to_have_its_cache() {
    let worker = Fake::new();
    let (router, api) = discovering(&worker);
    let prompt = text(0, 1000);
    router.served_by(&chat(&prompt));
    await_lookup(&router, "ok");
    assert!(router.hits(&chat_body(&prompt))[0] > 0);
    list(&api, &[pod("b")]);
    await_lookup(&router, "ok");
    router.await_each("state", ["serving"]);
    assert_eq!(router.hits(&chat_body(&prompt)), [0]);
}

#[test]
fn an_api_server_that_fails_or_hangs_leaves_the_last_list() {
    let worker = Fake::new();
    let (router, api) = discovering(&worker);
    api.script(|call| call.fail(403));
    router.await_log("a Role that may list pods");
    api.script(|call| call.reply(200, "", "{}"));
    router.await_log("gave no list of Pods");
    api.fall_silent();
    router.await_log("no answer within");
    assert_eq!(router.each("state"), ["serving"]);
    assert_eq!(router.served_by(&chat("hi")), 0);
}

#[test]
fn flags_that_could_find_the_wrong_pods_are_refused() {
    let here = Scratch::new();
    let api = Fake::new();
    for (flags, cause) in [
        ("--service-discovery", "need each other"),
        ("--selector app=vllm", "need each other"),
        ("--service-discovery --selector ''", "app=vllm"),
        ("--service-discovery --selector a=b --service-discovery-namespace ../x", "lower-case"),
    ] {
        here.fails(&format!("serve --kubernetes-url {} {flags}", api.url), 2, cause);
    }
}
