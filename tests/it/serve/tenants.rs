//! Priorities, and clients' keys with names.

use serde_json::Value;

use crate::rig::*;
use crate::support::Scratch;

const TENANTS: &str = "[tenants.chat]\nkeys = ['sk-chat']\npriority = -1\nhighest_priority = -5\n\
    [tenants.batch]\nkeys = ['sk-batch']\npriority = 5\n";

fn router_with_tenants(worker: &Fake, flags: &str) -> Router {
    let here = Scratch::new();
    here.write("tenants.toml", TENANTS);
    Router::start(
        here,
        &format!("serve --worker-urls {} --tenants tenants.toml {flags}", worker.url),
    )
}

#[test]
fn nobody_raises_their_priority_past_their_tenants_and_the_worker_is_told_the_one_in_force() {
    let worker = Fake::new();
    let router = router_with_tenants(&worker, "--client-api-keys sk-plain --access-log access");
    let in_body = |priority: i32| post(CHAT, with(chat_body("hi"), "priority", priority));
    for (key, request, in_force) in [
        ("sk-chat", chat("hi"), "-1"),
        ("sk-chat", in_body(-3), "-3"),
        ("sk-chat", in_body(2).header("x-vllm-priority", -99), "-5"),
        ("sk-batch", in_body(-99), "5"),
        ("sk-plain", in_body(-99), "0"),
    ] {
        router.served_by(&request.bearer(key));
        assert_eq!(worker.last_call().header("x-vllm-priority"), Some(in_force));
    }
    router.send(&chat("hi").bearer("chat")).refused(401, "API key");
    router.await_metric("tenant_requests_total tenant=chat outcome=ok", 3.0);
    router.await_metric("tenant_requests_total tenant=default outcome=ok", 1.0);
    until("six lines", || router.here.text("access").lines().count() == 6);
    let log = router.here.text("access");
    let lines = Vec::from_iter(log.lines().map(|line| line.parse::<Value>().unwrap()));
    assert!(lines.iter().any(|line| line["tenant"] == "batch" && line["priority"] == 5), "{log}");
    assert!(!log.contains("sk-") && !router.log().contains("sk-"));
}

#[test]
fn the_urgent_go_first_under_the_request_limit_and_take_a_place_in_a_full_queue() {
    let fleet = Fleet::silent(1);
    let router = router_with_tenants(&fleet[0], "--max-concurrent-requests 1 --queue-size 2");
    let _running = router.open(&chat("running").bearer("sk-batch"));
    let running = fleet[0].next_call();
    let queue = |text: &str, key: &str, queued: f64| {
        let connection = router.open(&chat(text).bearer(key));
        router.await_metric("queued_requests", queued);
        connection
    };
    let _early = queue("early", "sk-batch", 1.0);
    let late = queue("late", "sk-batch", 2.0);
    let _urgent = queue("urgent", "sk-chat", 2.0);
    late.reply().refused(429, "--queue-size");
    running.succeed();
    for text in ["urgent", "early"] {
        let call = fleet[0].next_call();
        assert!(call.mentions(text));
        call.succeed();
    }
}

#[test]
fn a_reload_changes_the_tenants_and_a_faulty_file_changes_nothing() {
    let worker = Fake::new();
    let router = router_with_tenants(&worker, "");
    router.here.write("tenants.toml", "");
    router.admin(&post("/reload", "")).refused(400, "tenants.toml");
    router.served_by(&chat("hi").bearer("sk-chat"));
    router.here.write("tenants.toml", TENANTS.replace("sk-chat", "sk-new"));
    router.admin(&post("/reload", "")).ok();
    router.served_by(&chat("hi").bearer("sk-new"));
    router.send(&chat("hi").bearer("sk-chat")).refused(401, "API key");
}

#[test]
fn a_gateway_names_tenants_in_a_header_and_a_tenants_own_key_cannot() {
    let worker = Fake::new();
    let here = Scratch::new();
    here.write("tenants.toml", format!("[tenants.search]\npriority = -7\n{TENANTS}"));
    let serve = format!("serve --worker-urls {} --tenants tenants.toml", worker.url);
    here.fails(&serve, 2, "tenant `search`: `keys` must list one or more keys, unless");
    here.fails(&format!("{serve} --tenant-header x-team"), 2, "the gateway's key");
    here.fails("serve --worker-urls --tenant-header x-team", 2, "--tenants");
    let flags = "--tenant-header X-Team --client-api-keys sk-gateway";
    let router = Router::start(here, &format!("{serve} {flags}"));
    let as_team = |team: &str| chat("hi").header("x-team", team);
    for (key, request, priority) in [
        ("sk-gateway", as_team("search"), "-7"),
        ("sk-gateway", as_team("batch"), "5"),
        ("sk-gateway", as_team("nobody"), "0"),
        ("sk-gateway", chat("hi"), "0"),
        ("sk-gateway", as_team("search").header("x-team", "batch"), "0"),
        ("sk-batch", as_team("search"), "5"),
    ] {
        router.served_by(&request.bearer(key));
        assert_eq!(worker.last_call().header("x-vllm-priority"), Some(priority));
    }
    router.send(&as_team("search")).refused(401, "API key");
    router.await_metric("tenant_requests_total tenant=search", 1.0);
    router.await_metric("tenant_requests_total tenant=default", 3.0);
}
