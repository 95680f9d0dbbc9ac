//! What a web page can't do through the router, and what is never echoed.

use serde_json::json;

use crate::rig::*;
use crate::support::Scratch;

const REBOUND: &str = "rebound.example:30000";

/// A browser sends no `Sec-Fetch-*` to a plain HTTP name, and a page can turn `Referer` off and
/// give the language that Node does.
fn from_a_rebound_page(path: &str) -> Request {
    get(path).host(REBOUND).header("accept-language", "*")
}

#[test]
fn a_web_page_cannot_spend_the_workers_key_but_programs_and_proxies_can() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--api-key workers");
    for request in [
        chat("hi").header("origin", "https://other.example"),
        chat("hi").header("origin", "null"),
        chat("hi").host(REBOUND).header("origin", format!("http://{REBOUND}")),
        post("/finish_session?session_id=a", "").header("origin", "https://other.example"),
        get("/version").header("sec-fetch-site", "cross-site"),
        from_a_rebound_page("/v1/responses/resp_1"),
        get("/v1/models").host(REBOUND).header("accept-language", "en"),
        from_a_rebound_page("/v1/models"),
        from_a_rebound_page("/v1/models/m"),
    ] {
        router.send(&request).refused(403, "--client-api-keys");
    }
    assert_eq!(fleet[0].count(), 0);
    for request in [
        chat("hi").host("llm.example.com").header("accept-language", "en"),
        chat("hi").header("origin", "vscode-file://vscode-app"),
        get("/v1/models")
            .host("llm.example.com")
            .header("accept-language", "*")
            .header("sec-fetch-mode", "cors"),
        get("/v1/models").host("localhost").header("sec-fetch-site", "none"),
        from_a_rebound_page("/health"),
    ] {
        router.send(&request).ok();
    }
}

#[test]
fn a_web_page_is_served_if_it_has_a_key_or_the_router_has_none_to_spend() {
    let fleet = Fleet::of(1);
    for flags in ["", "--api-key workers --client-api-keys page"] {
        let request = chat("hi").header("origin", "https://app.example").bearer("page");
        Router::over(&fleet, flags).served_by(&request);
    }
}

#[test]
fn a_rebound_name_cannot_read_the_admin_routes_without_the_token() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--public-worker-routes");
    for path in ["/status", "/workers"] {
        let forged = from_a_rebound_page(path).header("x-forwarded-for", "10.0.0.1");
        for request in [get(path).host(REBOUND), get(path).host("localhost.a.example"), forged] {
            router.admin(&request).refused(403, "--admin-token");
        }
        for host in ["localhost:1", "127.0.0.1:1", "[::1]:1", "router.localhost", "upstream"] {
            router.admin(&get(path).host(host).header("sec-fetch-site", "same-origin")).ok();
        }
        router.admin(&get(path).host("ops.example").header("x-forwarded-for", "10.0.0.1")).ok();
    }
    router.admin(&get("/metrics").host("router.example:29000")).ok();
    router.send(&from_a_rebound_page("/workers")).refused(403, "--admin-token");
    router.send(&get("/workers").host("node1.cluster.local:30000")).ok();

    let arguments = format!("serve --worker-urls {} --admin-token t", fleet[0].url);
    let guarded = Router::start(Scratch::new(), &arguments);
    guarded.admin(&from_a_rebound_page("/status").bearer("t")).ok();
}

#[test]
fn a_refused_urls_password_is_not_echoed() {
    let here = Scratch::new();
    let url = "http://me:hunter2@127.0.0.1:1";
    here.write("config.toml", "worker_urls = ['http://me:hunter2,x@127.0.0.1:1']");
    for (arguments, cause) in [
        (format!("serve --worker-urls {url}"), "--api-key"),
        (format!("--worker-urls=http://127.0.0.1:2,{url}"), "--api-key"),
        (format!("serve --worker-dns {url}"), "--api-key"),
        (format!("serve {url}"), "unexpected argument"),
        (format!("compare --worker-urls {url}"), "--api-key"),
        (format!("bench --url {url}"), "--api-key"),
        (url.to_owned(), "subcommand"),
        ("serve --worker-urls http://127.0.0.1:1?key=hunter2".to_owned(), "--api-key"),
        ("serve --worker-urls http://me:hunter2,x@127.0.0.1:1".to_owned(), "--worker-urls"),
        ("serve --config config.toml".to_owned(), "`worker_urls`"),
    ] {
        let said = here.fails(&arguments, 2, cause).stderr;
        assert!(!said.contains("hunter2"), "{said}");
    }
    let router = Router::start(here, "serve --worker-urls");
    for body in [json!({"url": url}), json!(url), json!({url: 1})] {
        let mut reply = router.admin(&post("/workers", body));
        assert!(reply.status == 400 && !reply.text().contains("hunter2"));
    }
}
