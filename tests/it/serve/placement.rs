//! Where requests go: by load, by prefix and by session.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::routes::ROUTES;
use crate::rig::*;
use crate::support::Scratch;

#[test]
fn a_burst_is_spread_evenly_on_every_route() {
    let fleet = Fleet::silent(4);
    let router = Router::over(&fleet, "--policy least_requests --threads 4");
    for route in ROUTES {
        let clients: Vec<_> = (0..40).map(|_| router.open(&post(route, chat_body("x")))).collect();
        let mut counts = [0; 4];
        for _ in 0..40 {
            let (worker, _) = fleet.next_call();
            counts[worker] += 1;
        }
        assert_eq!(counts, [10; 4], "{route}");
        drop(clients);
        router.await_idle();
        fleet.iter().for_each(Fake::forget_calls);
    }
}

#[test]
fn prompts_that_share_nine_tenths_use_every_worker() {
    let request = |n: usize| stream(&(text(0, 4608) + &text(n + 1, 512)));
    for (policy, is_warm) in [("leastwork", false), ("leastdelay", false), ("leastdelay", true)] {
        for concurrency in [8, 256] {
            let fleet = Fleet::silent(4);
            let router = Router::over(&fleet, &format!("--policy {policy}"));
            if is_warm {
                // Cancelled, so that what the router learns doesn't depend on this machine's speed.
                drop((router.open(&request(1000)), fleet.next_call()));
                router.await_idle();
            }
            let clients: Vec<_> = (0..concurrency).map(|n| router.open(&request(n))).collect();
            let used: BTreeSet<usize> = clients.iter().map(|_| fleet.next_call().0).collect();
            assert_eq!(used.len(), 4, "{policy} at concurrency {concurrency}, warm: {is_warm}");
        }
    }
}

fn conversation(path: &str, number: usize, turns: usize) -> Request {
    let system = text(0, 2000);
    let said = |turn: usize| {
        let role = ["user", "assistant"][turn % 2];
        json!({"role": role, "content": text(1 + number * 10 + turn, 300)})
    };
    let mut messages: Vec<Value> = (0..turns * 2 - 1).map(said).collect();
    let body = match path {
        "/v1/messages" => json!({"system": system, "messages": messages}),
        "/v1/responses" => json!({"instructions": system, "input": messages}),
        _ => {
            messages.insert(0, json!({"role": "system", "content": system}));
            json!({"messages": messages})
        }
    };
    post(path, with(with(body, "stream", true), "temperature", turns))
}

#[test]
fn twenty_chats_with_one_system_prompt_and_no_session_id_each_return_to_their_worker() {
    for (policy, path) in [
        ("leastdelay", CHAT),
        ("leastdelay", "/v1/messages"),
        ("leastdelay", "/v1/responses"),
        ("leastwork", CHAT),
        ("sticky", CHAT),
        ("unified_def", CHAT),
    ] {
        let fleet = Fleet::silent(4);
        let router = Router::over(&fleet, &format!("--policy {policy}"));
        // The first turns overlap, so that load spreads them.
        let opened: Vec<_> =
            (0..20).map(|n| (router.open(&conversation(path, n, 1)), fleet.next_call())).collect();
        let finish = |(client, (worker, call)): (Connection, (usize, Call))| {
            call.succeed();
            client.reply().ok();
            worker
        };
        let homes: Vec<usize> = opened.into_iter().map(finish).collect();
        assert_eq!(BTreeSet::from_iter(&homes).len(), 4, "{policy} on {path}");

        fleet.iter().for_each(|worker| worker.script(Call::succeed));
        for turn in [2, 3] {
            let served: Vec<_> =
                (0..20).map(|n| router.served_by(&conversation(path, n, turn))).collect();
            assert_eq!(served, homes, "{policy} on {path}");
        }
    }
}

#[test]
fn only_what_reaches_the_prompt_makes_a_hit() {
    let fleet = Fleet::of(1);
    fleet[0].serve_models(&["m", "other", "adapter"]);
    let router = Router::over(&fleet, "--policy leastwork");
    let tools = json!([{"type": "function", "function": {"description": text(0, 3000)}}]);
    let first = with(chat_body("one question"), "tools", tools.clone());
    router.served_by(&post(CHAT, &first));
    assert!(router.hits(&with(chat_body("another"), "tools", tools))[0] >= 3000);
    assert!(router.hits(&with(first.clone(), "max_tokens", 5))[0] >= 3000);
    for (key, value) in [("model", "other"), ("model", "adapter"), ("cache_salt", "s")] {
        assert_eq!(router.hits(&with(first.clone(), key, value)), [0], "{key}");
    }

    router.served_by(&post(COMPLETIONS, json!({"prompt": [1234]})));
    assert_eq!(router.hits(&json!({"prompt": [1234]})), [1]);
    assert_eq!(router.hits(&json!({"prompt": [12345]})), [0]);
}

#[test]
fn a_session_is_the_same_whichever_header_or_field_names_it() {
    let fleet = Fleet::of(4);
    let router = Router::over(&fleet, "--policy consistent_hash");
    let headers = "x-claude-code-session-id thread-id session-id session_id x-session-affinity \
        x-dynamo-session-id x-smg-routing-key x-routing-key x-litellm-session-id x-user-id";
    for name in (0..8).map(|n| format!("session {n}")) {
        let home = router.served_by(&chat("first").session(&name));
        for header in headers.split(' ') {
            assert_eq!(router.served_by(&chat(header).header(header, &name)), home, "{header}");
        }
        for field in ["session_id", "prompt_cache_key"] {
            let request = post(CHAT, with(chat_body(field), field, &*name));
            assert_eq!(router.served_by(&request), home, "{field}");
        }
    }
}

#[test]
fn routers_given_the_workers_in_different_orders_agree_on_a_session() {
    let fleet = Fleet::of(4);
    let forwards = Router::over(&fleet, "--policy consistent_hash");
    let urls: Vec<&str> = fleet.iter().rev().map(|worker| &*worker.url).collect();
    let flags = format!("serve --policy consistent_hash --worker-urls {}", urls.join(" "));
    let backwards = Router::start(Scratch::new(), &flags);
    for session in 0..40 {
        let request = chat("hi").session(session);
        assert_eq!(forwards.served_by(&request), 3 - backwards.served_by(&request));
    }
    assert!(!fleet.counts().contains(&80));
}

#[test]
fn a_restarted_worker_is_taken_as_cold() {
    let fleet = Fleet::of(1);
    let started_at = |time: u32| {
        fleet[0].page("/metrics", 200, &format!("process_start_time_seconds {time}\n"));
    };
    started_at(1000);
    let router = Router::over(&fleet, &format!("--policy leastwork {QUICK_PROBES}"));
    let body = chat_body(&text(0, 1000));
    let warm_up = || {
        router.served_by(&post(CHAT, &body));
        fleet[0].await_probe();
        assert_eq!(router.hits(&body), [1004]);
    };

    warm_up();
    started_at(2000);
    until("a restart between probes to be seen", || router.hits(&body) == [0]);

    warm_up();
    fleet[0].stop();
    until("a closed port to be seen", || router.hits(&body) == [0]);
}

#[test]
fn prefixes_are_forgotten_at_the_pool_size_that_the_worker_publishes() {
    let fleet = Fleet::of(1);
    let pool = "vllm:cache_config_info{block_size=\"16\",num_gpu_blocks=\"625\"} 1.0\n";
    fleet[0].page("/metrics", 200, pool);
    let router = Router::over(&fleet, "--policy leastwork");
    assert_eq!(router.each("kv_tokens"), [10_000]);
    let body = |seed| chat_body(&text(seed, 2000));
    for seed in 0..50 {
        router.served_by(&post(CHAT, body(seed)));
    }
    assert_eq!([router.hits(&body(0)), router.hits(&body(49))], [[0], [2004]]);
}

#[test]
fn a_hundred_times_the_capacity_in_prompts_and_sessions_leaves_the_tables_bounded() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--policy sticky --kv-tokens 2000 --max-sessions 10");
    let mut connection = Connection::to(&router.address);
    for seed in 0..1000 {
        let request = chat(&text(seed, 400));
        let request = if seed % 2 == 0 { request.session(seed) } else { request };
        connection = connection.send(&request).reply().ok().reuse();
    }
    let metrics = router.metrics();
    assert_eq!(metrics.sum("sessions"), 10.0);
    assert!((1000.0..=2000.0).contains(&metrics.sum("indexed_tokens")));
}
