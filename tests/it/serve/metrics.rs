//! The metrics page, and what is read from workers' own.

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::{QUICK_PROFILE, Scratch};

#[test]
fn tokens_and_latencies_follow_the_replies() {
    let here = Scratch::new();
    let mocks = here.mocks(1, "--profile quick.toml --model m");
    let router = Router::start(here, &format!("serve --worker-urls {}", mocks.urls[0]));
    let body = json!({"prompt": (0..1024).collect::<Vec<_>>(), "max_tokens": 5});
    let streamed = with(body.clone(), "stream", true);
    let with_usage = with(streamed.clone(), "stream_options", json!({"include_usage": true}));
    for body in [body, with_usage, streamed] {
        router.served_by(&post(COMPLETIONS, body));
    }
    let metrics = router.metrics();
    for (selector, value) in [
        ("requests_total worker=0 outcome=ok", 3.0),
        ("decisions_total", 3.0),
        ("prompt_tokens_total", 2048.0),
        ("output_tokens_total", 15.0),
        ("predicted_cached_tokens_total", 1024.0),
        ("kv_tokens", 100_000.0),
        ("e2e_seconds_bucket le=+Inf", 3.0),
        ("decision_seconds_bucket le=+Inf", 3.0),
        ("ttft_seconds_bucket le=+Inf", 2.0),
        ("tpot_seconds_bucket le=+Inf", 2.0),
    ] {
        assert_eq!(metrics.sum(selector), value, "{selector}");
    }
    assert!((900.0..1024.0).contains(&metrics.sum("cached_tokens_total")));
}

#[test]
fn a_prompt_that_only_the_workers_cpu_tier_still_has_is_expected_and_found() {
    let hits_on_return = |offload_tokens: u32| {
        let here = Scratch::new();
        let small = QUICK_PROFILE.replace("kv_tokens = 100000", "kv_tokens = 2048");
        here.write("tier.toml", format!("{small}offload_tokens = {offload_tokens}\n"));
        let mocks = here.mocks(1, "--profile tier.toml");
        let router = Router::start(here, &format!("serve --worker-urls {}", mocks.urls[0]));
        router.await_metric("kv_tokens", 2048.0);
        for token in [1, 2, 3, 4, 1] {
            let body = json!({"prompt": vec![token; 1025], "max_tokens": 1});
            router.served_by(&post(COMPLETIONS, body));
        }
        ["predicted_cached_tokens_total", "cached_tokens_total"].map(|n| router.metrics().sum(n))
    };
    assert_eq!(hits_on_return(0), [0.0, 0.0]);
    assert!(hits_on_return(20_000).iter().all(|&tokens| tokens >= 1024.0));
}

#[test]
fn a_session_that_changes_worker_counts_as_a_move() {
    let fleet = Fleet::of(2);
    let router = Router::over(&fleet, "--policy round_robin");
    let workers = ["a", "a", "b", "a"].map(|name| router.served_by(&chat("hi").session(name)));
    assert_eq!((workers, router.metrics().sum("session_moves_total")), ([0, 1, 0, 1], 1.0));
}

#[test]
fn a_thousand_models_paths_and_sessions_add_no_series() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--policy round_robin");
    router.served_by(&chat("hi"));
    let series = || router.metrics().0.into_keys().collect::<Vec<_>>();
    let before = series();
    let mut connection = Connection::to(&router.address);
    for n in 0..1000 {
        let model = post(CHAT, json!({"model": format!("model-{n}")}));
        for (request, status) in
            [(model, 404), (get(&format!("/{n}")), 404), (chat("hi").session(n), 200)]
        {
            let reply = connection.send(&request).reply();
            assert_eq!(reply.status, status);
            connection = reply.reuse();
        }
    }
    assert_eq!(series(), before);
}

#[test]
fn a_removed_workers_series_vanish() {
    let fleet = Fleet::of(2);
    let router = Router::over(&fleet, "--policy round_robin");
    assert_eq!([(); 2].map(|()| router.served_by(&stream("hi"))), [0, 1]);
    router.admin(&Request::new("DELETE", "/workers/0", "")).ok();
    let series = router.metrics().0;
    let mentioned = |worker: &Fake| series.keys().any(|s| s.contains(&format!("{}\"", worker.url)));
    assert_eq!([mentioned(&fleet[0]), mentioned(&fleet[1])], [false, true]);
}

#[test]
fn a_renamed_engine_gauge_is_read_under_either_name_and_is_unknown_under_neither() {
    let fleet = Fleet::of(3);
    for (worker, name) in fleet.iter().zip(["gpu_cache_usage_perc", "kv_cache_usage_perc", "new"]) {
        worker.page("/metrics", 200, &format!("vllm:{name}{{engine=\"0\"}} 0.25\n"));
    }
    let router = Router::over(&fleet, QUICK_PROBES);
    fleet[2].await_probe();
    let usage = router.each("engine_kv_usage_ratio");
    assert_eq!(usage, [json!(0.25), json!(0.25), Value::Null]);
    assert_eq!(router.metrics().values("engine_kv_usage_ratio"), [0.25, 0.25]);
    assert_eq!(router.log().matches("no KV usage").count(), 1);
}

#[test]
fn the_manual_lists_every_metric_and_no_other() {
    let manual = include_str!("../../../docs/metrics.md");
    let rows = manual.lines().filter_map(|line| line.strip_prefix("| `warmlane_"));
    let listed = rows.map(|row| format!("warmlane_{}", row.split('`').next().unwrap()));
    let router = super::deploy::exporting_everything();
    let page = router.0.admin(&get("/metrics")).text();
    let exported = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    // That one needs a real Redis.
    let exported = exported.chain(["warmlane_sharing_delay_seconds"]);
    assert_eq!(
        listed.collect::<std::collections::BTreeSet<_>>(),
        exported.map(str::to_owned).collect()
    );
}
