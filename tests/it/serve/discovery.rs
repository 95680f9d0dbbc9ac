//! Workers that are found by a DNS name or in a file, and that come and go.

use serde_json::json;

use super::streams::begin;
use crate::rig::*;
use crate::support::Scratch;

const OFTEN: &str = "--discovery-interval-secs 0.02";

fn listing(workers: &[Fake]) -> String {
    format!("worker_urls = {:?}", Vec::from_iter(workers.iter().map(|worker| &worker.url)))
}

fn watching(workers: &[Fake], flags: &str) -> Router {
    let here = Scratch::new();
    here.write("workers.toml", listing(workers));
    Router::start(here, &format!("serve --worker-file workers.toml {OFTEN} {flags}"))
}

/// Returns once a whole look-up has begun and ended with this outcome.
pub fn await_lookup(router: &Router, outcome: &str) {
    let count = || router.metrics().sum(&format!("discovery_lookups_total outcome={outcome}"));
    let before = count();
    until("a look-up", || count() >= before + 3.0);
}

fn list(router: &Router, workers: &[Fake]) {
    router.here.write("workers.toml", listing(workers));
    await_lookup(router, "ok");
}

fn by_name(worker: &Fake) -> String {
    worker.url.replace("127.0.0.1", "localhost")
}

#[test]
fn each_address_of_a_name_is_a_worker_for_each_rank_and_counts_once() {
    let fleet = Fleet::of(2);
    let flags = format!(
        "--worker-dns {} {} --intra-node-data-parallel-size 2 --policy round_robin",
        by_name(&fleet[0]),
        by_name(&fleet[1])
    );
    let router = Router::over(&fleet[..1], &flags);
    let urls = fleet.iter().flat_map(|worker| [&*worker.url; 2]);
    assert_eq!(router.each("url"), urls.collect::<Vec<_>>());
    assert_eq!([(); 4].map(|()| router.served_by(&chat("hi"))), [0, 1, 2, 3]);
    assert_eq!(fleet[1].last_call().header("x-data-parallel-rank"), Some("1"));
}

#[test]
fn a_worker_that_disappears_finishes_its_stream_and_is_then_removed() {
    let fleet = Fleet::silent(2);
    let router = watching(&fleet, "--policy sticky");
    let (call, mut reply) = begin(&router, &fleet, &stream("hi").session("s"));
    list(&router, &fleet[1..]);
    assert_eq!(router.each("state"), ["leaving", "serving"]);
    fleet[1].script(Call::succeed);
    router.admin(&post("/workers/0/resume", "")).ok();
    assert_eq!(router.served_by(&chat("hi").session("s")), 1);

    call.end(DONE);
    assert_eq!(reply.text(), DONE);
    router.await_each("url", [&*fleet[1].url]);
}

#[test]
fn a_worker_that_comes_back_while_leaving_keeps_its_cache_and_is_not_eased_in() {
    let fleet = Fleet::silent(1);
    let router = watching(&fleet, "");
    let _open = begin(&router, &fleet, &stream(&text(0, 1000)));
    list(&router, &[]);
    router.send(&get("/readiness")).refused(503, "no worker");
    list(&router, &fleet);
    assert_eq!(router.hits(&chat_body(&text(0, 1000))), [1004]);
    assert!(!router.log().contains("eased"));
}

#[test]
fn a_new_worker_gets_nothing_until_it_passes_a_probe_and_then_only_its_share() {
    for (ease_in, expected) in [(100_000, [7, 1]), (0, [4, 4])] {
        let fleet = Fleet::silent(2);
        let flags = format!("--policy least_requests --ease-in-secs {ease_in} {QUICK_PROBES}");
        let router = watching(&fleet[..1], &flags);
        fleet[1].page("/health", 503, "");
        list(&router, &fleet);
        router.await_each("state", ["serving", "down"]);
        let send = |n| begin(&router, &fleet, &stream(&text(n, 100)));
        let _first = [0, 1].map(send);
        assert_eq!(fleet.counts(), [2, 0]);

        fleet[1].page("/health", 200, "");
        router.await_each("state", ["serving"; 2]);
        let _rest = [2, 3, 4, 5, 6, 7].map(send);
        assert_eq!(fleet.counts(), expected);
    }
}

#[test]
fn a_failed_lookup_keeps_the_last_good_list_and_says_why_once() {
    let fleet = Fleet::of(2);
    let router = watching(&fleet, "");
    let whole = listing(&fleet);
    let cases = [
        (Some(&whole[..whole.find(',').unwrap()]), "unclosed array"),
        (Some("worker_urls = ['a:1']"), "entry 1 of `worker_urls`"),
        (Some(&" ".repeat(5 << 20)), "limit of 4 MiB"),
        (Some(""), "missing field `worker_urls`"),
        (None, "No such file"),
    ];
    for (contents, cause) in cases {
        let draft = router.here.path("draft");
        let path = router.here.path("workers.toml");
        contents.inspect(|contents| router.here.write("draft", contents));
        std::fs::rename(draft, &path).or_else(|_| std::fs::remove_file(&path)).unwrap();
        router.await_log(cause);
        await_lookup(&router, "error");
        assert_eq!(router.log().matches(cause).count(), 1);
        assert_eq!(router.each("state"), ["serving"; 2]);
    }
    list(&router, &fleet[..1]);
    assert_eq!(router.each("url"), [&*fleet[0].url]);
}

#[test]
fn a_file_behind_a_swapped_link_is_followed_even_if_it_was_missing_at_the_start() {
    let fleet = Fleet::of(2);
    let here = Scratch::new();
    std::os::unix::fs::symlink("data/workers.toml", here.path("workers.toml")).unwrap();
    let router = Router::start(here, &format!("serve --worker-file workers.toml {OFTEN}"));
    router.send(&get("/readiness")).refused(503, "no worker");
    for (version, workers) in [("v1", &fleet[..1]), ("v2", &fleet[1..])] {
        router.here.write(&format!("{version}/workers.toml"), listing(workers));
        std::os::unix::fs::symlink(version, router.here.path("next")).unwrap();
        std::fs::rename(router.here.path("next"), router.here.path("data")).unwrap();
        router.await_each("url", [&*workers[0].url]);
    }
}

#[test]
fn what_an_operator_says_of_a_discovered_worker_outlasts_lookups() {
    let fleet = Fleet::of(3);
    let router = watching(&fleet, "");
    router.admin(&Request::new("DELETE", "/workers/0", "")).refused(409, "would come back");
    router.admin(&post("/workers/0/drain", "")).ok();
    router.admin(&post("/workers", json!({"url": fleet[1].url}))).ok();
    list(&router, &fleet[..1]);
    assert_eq!(router.each("state"), ["draining", "serving"]);
    router.admin(&Request::new("DELETE", "/workers/1", "")).ok();
    await_lookup(&router, "ok");
    assert_eq!(router.each("url"), [&*fleet[0].url]);
}

#[test]
fn a_reload_moves_a_worker_between_sources_with_its_cache_and_refuses_a_source_that_fails() {
    let fleet = Fleet::of(1);
    let here = Scratch::new();
    here.write("w.toml", listing(&fleet));
    here.write("workers.toml", listing(&fleet));
    let router = Router::start(here, &format!("serve --config w.toml {OFTEN}"));
    let body = chat_body(&text(0, 1000));
    router.served_by(&post(CHAT, &body));
    let reload = |settings: &str| {
        router.here.write("w.toml", settings);
        router.admin(&post("/reload", ""))
    };
    let by_dns = format!("worker_dns = ['{}']", by_name(&fleet[0]));
    for settings in [&by_dns, &by_dns, "worker_file = 'workers.toml'"] {
        reload(settings).ok();
        reload("worker_file = 'absent.toml'").refused(400, "cannot look up absent.toml");
        await_lookup(&router, "ok");
        assert_eq!(router.hits(&body), [1004]);
    }
    reload("worker_urls = []").ok();
    until("the worker to go", || router.each("url").is_empty());
}

#[test]
fn a_list_of_more_workers_than_the_limit_is_refused_wherever_it_is() {
    let fleet = Fleet::of(10);
    let ranks = "--intra-node-data-parallel-size 1024";
    let router = watching(&fleet, ranks);
    router.await_log("10240 workers, and the limit is 10000");
    router.here.fails(&format!("serve --config workers.toml {ranks}"), 2, "the limit is 10000");
}
