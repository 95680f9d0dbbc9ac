//! The settings file, at the start and read again.

use std::io::Write;

use rustix::process::Signal;

use super::streams::begin;
use crate::rig::*;
use crate::support::Scratch;

fn file(worker: &Fake, rest: &str) -> String {
    format!("worker_urls = [\"{}\"]\n{rest}", worker.url)
}

fn start(settings: &str, flags: &str) -> Router {
    let here = Scratch::new();
    here.write("w.toml", settings);
    Router::start(here, &format!("serve --config w.toml {flags}"))
}

fn reload(router: &Router, settings: &str) -> Reply {
    router.here.write("w.toml", settings);
    router.admin(&post("/reload", ""))
}

fn policy(router: &Router) -> String {
    router.admin(&get("/workers")).json()["policy"].as_str().unwrap().to_owned()
}

#[test]
fn sighup_changes_workers_policy_and_keys_without_dropping_a_stream() {
    let old = Fleet::silent(1);
    let new = Fake::new();
    let router = start(&file(&old[0], "policy = \"sticky\""), "");
    let (call, mut reply) = begin(&router, &old, &stream("hi"));
    router.here.write("w.toml", file(&new, "policy = \"lmetric\"\nclient_api_keys = [\"k\"]"));
    router.signal(Signal::HUP);
    router.await_log("settings reloaded");

    assert_eq!(policy(&router), "lmetric");
    assert_eq!(router.each("url"), [&*new.url]);
    router.send(&chat("hi")).refused(401, "API key");
    router.served_by(&chat("hi").bearer("k"));
    assert_eq!([old[0].count(), new.count()], [1, 1]);
    call.end(DONE);
    assert_eq!(reply.text(), DONE);
    router.await_idle();
}

#[test]
fn a_worker_that_stays_keeps_its_load_and_its_cache() {
    let fleet = Fleet::silent(1);
    let router = start(&file(&fleet[0], "policy = \"sticky\""), "");
    let _open = begin(&router, &fleet, &stream(&text(0, 1000)));
    reload(&router, &file(&fleet[0], "policy = \"leastwork\"")).ok();
    assert_eq!(router.each("in_flight_requests"), [1]);
    assert_eq!(router.hits(&chat_body(&text(0, 1000))), [1004]);
}

#[test]
fn a_reload_looks_sources_up_again_and_takes_their_new_interval_at_once() {
    let worker = Fake::new();
    let later = Fake::new();
    let here = Scratch::new();
    let watching =
        |seconds| format!("worker_file = 'list.toml'\ndiscovery_interval_secs = {seconds}");
    here.write("list.toml", "worker_urls = []");
    here.write("w.toml", file(&worker, &watching(1000.0)));
    let router = Router::start(here, "serve --config w.toml");
    router.served_by(&chat(&text(0, 1000)));
    router.here.write("list.toml", file(&worker, ""));
    reload(&router, &watching(0.02)).ok();
    assert_eq!(router.hits(&chat_body(&text(0, 1000))), [1004]);
    router.here.write("list.toml", file(&later, ""));
    router.await_each("url", [&*later.url]);
}

#[test]
fn a_bad_file_stops_a_start_and_leaves_a_running_router_as_it_was() {
    let worker = Fake::new();
    let other = Fake::new();
    let router = start(&file(&worker, "policy = \"sticky\""), "");
    let cases = [
        (file(&other, "policy = "), "line 2"),
        (file(&other, "polcy = \"sticky\""), "`polcy`"),
        (file(&other, "policy = \"best\""), "leastwork"),
        (file(&other, "idle_timeout_secs = -1"), "--idle-timeout-secs"),
        (file(&other, "api_key = \"\""), "--api-key"),
        (file(&other, "client_api_keys = []"), "would let anyone in"),
        ("worker_urls = ['http://me:hunter2@a']".to_owned(), "`worker_urls`"),
        (file(&other, "ca_cert = \"gone.pem\""), "gone.pem"),
        (file(&other, "gpus = [0, 1]"), "--gpus has 2"),
        (format!("worker_urls = [\"{0}\", \"{0}/\"]", other.url), "twice"),
        (String::new(), "holds no settings"),
        ("port = 1".to_owned(), "--worker-urls"),
    ];
    for (settings, cause) in &cases {
        reload(&router, settings).refused(400, cause);
        router.here.fails("serve --config w.toml --port 0 --prometheus-port 0", 2, cause);
    }
    std::fs::remove_file(router.here.path("w.toml")).unwrap();
    router.signal(Signal::HUP);
    router.await_metric("reloads_total outcome=error", cases.len() as f64 + 1.0);

    assert!(!router.log().contains("hunter2"));
    assert_eq!(policy(&router), "sticky");
    router.served_by(&chat("hi"));
    assert_eq!([worker.count(), other.count()], [1, 0]);
}

#[test]
fn flags_win_over_the_file_at_every_reading() {
    let worker = Fake::new();
    let router = start(&file(&worker, "policy = \"sticky\""), "--policy random");
    assert_eq!(policy(&router), "random");
    reload(&router, &file(&worker, "policy = \"lmetric\"")).ok();
    assert_eq!(policy(&router), "random");
}

#[test]
fn a_change_that_needs_a_restart_is_named() {
    let worker = Fake::new();
    let router = start(&file(&worker, ""), "");
    reload(&router, &file(&worker, "idle_timeout_secs = 9")).ok();
    assert!(!router.log().contains("next start"));
    let changed = "max_payload_size = 1\nmax_sessions = 1\nlog_level = \"debug\"";
    reload(&router, &file(&worker, changed)).ok();
    for flag in ["--max-payload-size", "--max-sessions", "--log-level"] {
        assert!(router.log().contains(&format!("{flag} has changed")), "{flag}");
    }
    router.served_by(&chat("hi"));
}

#[test]
fn a_port_that_is_taken_is_named_with_its_flag() {
    let taken = Fake::new();
    let port = taken.url.rsplit(':').next().unwrap();
    for (flag, other) in [("--port", "--prometheus-port"), ("--prometheus-port", "--port")] {
        let flags = format!("serve --worker-urls {flag} {port} {other} 0");
        assert!(Scratch::new().fails(&flags, 2, port).stderr.contains(flag));
    }
}

#[test]
fn a_reload_whose_caller_hangs_up_is_carried_through_and_delays_no_request() {
    let (old, new, here) = (Fake::new(), Fake::new(), Scratch::new());
    let settings = |worker: &Fake| {
        format!(
            "worker_file = \"list.toml\"\ndiscovery_interval_secs = 1000\nworker_dns = [\"{}\"]",
            worker.url
        )
    };
    here.write("list.toml", "worker_urls = []");
    here.write("w.toml", settings(&old));
    let router = Router::start(here, "serve --config w.toml");
    let list = router.here.path("list.toml");
    std::fs::remove_file(&list).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(&list).status().unwrap().success());
    router.here.write("w.toml", settings(&new));
    let caller = router.open_admin(&post("/reload", ""));
    // This returns once the reload has the pipe open, and is waiting to read it.
    let mut pipe = std::fs::File::options().write(true).open(&list).unwrap();
    drop(caller);
    router.served_by(&chat("meanwhile"));
    pipe.write_all(b"worker_urls = []").unwrap();
    drop(pipe);
    router.await_metric("reloads_total outcome=ok", 1.0);
    router.await_each("state", ["leaving", "serving"]);
    router.served_by(&chat("after"));
    assert_eq!([old.count(), new.count()], [1, 1]);
}
