//! KV events over real sockets: from `warmlane mock`, and from a scripted publisher whose ZeroMQ
//! is not ours.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use zeromq::{RouterSocket, Socket, SocketRecv, SocketSend, XPubSocket, ZmqMessage};

use crate::rig::*;
use crate::support::{Mocks, QUICK_PROFILE, Scratch};

/// A prompt of token ids that shares no start with that of another seed.
fn ids(seed: u32, tokens: u32) -> Value {
    json!({"prompt": Vec::from_iter(seed * 10_000..seed * 10_000 + tokens), "max_tokens": 1})
}

#[track_caller]
fn await_hits(router: &Router, body: &Value, hits: &[u64]) {
    until(&format!("hits of {hits:?}"), || router.hits(body) == hits);
}

/// One mock with room for four prompts of 2048 tokens and most of a fifth.
fn small_mock() -> Mocks {
    small_mock_with("")
}

fn small_mock_with(keys: &str) -> Mocks {
    let here = Scratch::new();
    let profile = QUICK_PROFILE.replace("100000", "10000").replace("50000", "5000");
    here.write("small.toml", profile + keys);
    here.mocks(1, "--profile small.toml --model m --kv-event-port 0")
}

fn router_over(mock: &Mocks, flags: &str) -> Router {
    Router::start(Scratch::new(), &format!("serve --worker-urls {} {flags}", mock.urls[0]))
}

fn bypass(mock: &Mocks, path: &str, body: &Value) {
    Connection::to(&mock.urls[0]).send(&post(path, body)).reply().ok();
}

#[test]
fn a_router_learns_what_was_cached_before_it_started_and_behind_its_back() {
    let mock = small_mock();
    let salted = with(ids(1, 2048), "cache_salt", "tenant");
    bypass(&mock, COMPLETIONS, &salted);
    let router = router_over(&mock, "--kv-events");
    let blind = router_over(&mock, "");
    await_hits(&router, &salted, &[2048]);
    assert_eq!((router.hits(&ids(1, 2048)), blind.hits(&salted)), (vec![0], vec![0]));
    assert!(blind.metrics().values("kv_events_connected").is_empty());

    bypass(&mock, COMPLETIONS, &ids(2, 2048));
    await_hits(&router, &with(ids(2, 4000), "model", "m"), &[2048]);
    assert_eq!(router.metrics().sum("kv_event_blocks_total change=stored"), 256.0);
}

#[test]
fn evictions_and_resets_that_the_router_did_not_cause_are_seen() {
    let mock = small_mock();
    let router = router_over(&mock, "--kv-events");
    router.await_metric("kv_events_connected", 1.0);
    router.send(&post(COMPLETIONS, ids(0, 2048))).ok();
    router.send(&chat(&text(0, 100))).ok();
    (1..=4).for_each(|seed| bypass(&mock, COMPLETIONS, &ids(seed, 2048)));
    await_hits(&router, &ids(0, 2048), &[1536]);
    assert_ne!(router.hits(&chat_body(&text(0, 100))), [0]);

    bypass(&mock, "/reset_prefix_cache", &json!({}));
    bypass(&mock, COMPLETIONS, &ids(5, 64));
    await_hits(&router, &ids(5, 64), &[64]);
    for body in [ids(4, 2048), chat_body(&text(0, 100))] {
        assert_eq!(router.hits(&body), [0]);
    }
}

/// A chat of messages of 1,000 tokens, one for each seed.
fn conversation(seeds: &[usize]) -> Value {
    let message = |&seed: &usize| json!({"role": "user", "content": text(seed, 1000)});
    json!({"messages": Vec::from_iter(seeds.iter().map(message)), "max_tokens": 40})
}

fn following_mock(keys: &str) -> (Mocks, Router) {
    let mock = small_mock_with(keys);
    let router = router_over(&mock, "--kv-events");
    router.await_metric("kv_events_connected", 1.0);
    (mock, router)
}

/// Waits until the prediction is about this many tokens, as the mock then bears out.
#[track_caller]
fn assert_hit(router: &Router, body: &Value, tokens: u64) {
    let is_near = |hit: u64| hit.abs_diff(tokens) < 300;
    until(&format!("a hit of about {tokens}"), || is_near(router.hits(body)[0]));
    let usage = &router.send(&post(CHAT, body)).json()["usage"];
    let found = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert!(is_near(found), "{found}");
}

#[test]
fn a_conversation_is_predicted_as_far_as_other_traffic_has_left_it() {
    let (mock, router) = following_mock("");
    for turn in [&[1][..], &[1, 2], &[1, 2, 3]] {
        router.send(&post(CHAT, conversation(turn)).session("the client's own")).ok();
    }
    (1..=4).for_each(|seed| bypass(&mock, COMPLETIONS, &ids(seed, 2048)));
    assert_hit(&router, &conversation(&[1, 2, 3, 4]), 1800);
}

#[test]
fn a_conversation_lasts_as_long_as_the_cpu_tier_has_it() {
    let (mock, router) = following_mock("offload_tokens = 20000");
    router.send(&post(CHAT, conversation(&[1, 2]))).ok();
    router.send(&post(CHAT, conversation(&[3, 4]))).ok();
    (1..=8).for_each(|seed| bypass(&mock, COMPLETIONS, &ids(seed, 2260)));
    await_hits(&router, &conversation(&[1, 2]), &[0]);
    await_hits(&router, &ids(1, 2048), &[2048]);
    assert_hit(&router, &conversation(&[3, 4, 5]), 2000);
}

#[test]
fn on_a_hybrid_model_a_hit_ends_only_at_a_checkpoint() {
    for keys in ["checkpoint_tokens = 64", "checkpoint_tokens = 64\nwindow_tokens = 64"] {
        let (_mock, router) = following_mock(keys);
        router.send(&post(CHAT, conversation(&[1]))).ok();
        assert_hit(&router, &conversation(&[1, 2, 3]), 1000);
        until("a changed tail loses its turn", || router.hits(&conversation(&[1, 2, 4]))[0] < 1300);
        assert_hit(&router, &conversation(&[1, 2, 3, 4]), 3000);
    }
}

#[test]
fn only_a_text_is_tagged_and_only_while_events_are_heard() {
    let (worker, mut engine, router) = following(false);
    let session_of = |request: Request| {
        router.send(&request.session("own")).ok();
        worker.last_call().header("x-session-id").unwrap().to_owned()
    };
    let tags = [session_of(chat("hi")), session_of(chat("hi"))];
    assert!(tags[0] != tags[1] && tags.iter().all(|tag| tag.starts_with("warmlane-")), "{tags:?}");
    assert_eq!(session_of(post(COMPLETIONS, ids(0, 64))), "own");
    engine.hang_up();
    router.await_metric("kv_events_connected", 0.0);
    assert_eq!(session_of(chat("hi")), "own");
}

#[test]
fn replies_correct_the_estimate_for_text() {
    let mock = small_mock();
    let router = router_over(&mock, "");
    let body = |seed| chat_body(&text(seed, 1500));
    let send = |seed| drop(router.send(&post(CHAT, body(seed))).ok());
    (0..3).for_each(send);
    bypass(&mock, "/reset_prefix_cache", &json!({}));
    assert_ne!(router.hits(&body(0)), [0]);
    (1..3).for_each(send);
    await_hits(&router, &body(0), &[0]);
    assert_ne!(router.hits(&body(1)), [0]);
}

/// An engine's two sockets. What it has published outlives its connections.
struct Engine {
    /// Unlike vLLM's, it shows when a subscription has taken effect.
    live: Option<XPubSocket>,
    endpoint: String,
    replay_endpoint: String,
    published: Arc<Mutex<Vec<ZmqMessage>>>,
    rank: u32,
    runtime: Runtime,
}

const ANY_PORT: &str = "tcp://127.0.0.1:0";

fn numbered(sequence: u64, payload: Vec<u8>) -> ZmqMessage {
    let frames = ["kv".into(), sequence.to_be_bytes().to_vec(), payload];
    Vec::from(frames.map(Bytes::from)).try_into().unwrap()
}

async fn answer_replays(mut socket: RouterSocket, published: Arc<Mutex<Vec<ZmqMessage>>>) {
    while let Ok(request) = socket.recv().await {
        let [client, delimiter, from] = &request.into_vec()[..] else { panic!("not a request") };
        let mut replies = published.lock().clone();
        replies.push(numbered(u64::MAX, Vec::new()));
        for mut reply in replies.into_iter().filter(|reply| reply.get(1) >= Some(from)) {
            reply.push_front(delimiter.clone());
            reply.push_front(client.clone());
            let _ = socket.send(reply).await;
        }
    }
}

impl Engine {
    fn new(rank: u32) -> Self {
        let runtime = Runtime::new().unwrap();
        let _inside = runtime.enter();
        let mut live = XPubSocket::new();
        let mut replay = RouterSocket::new();
        let endpoint = runtime.block_on(live.bind(ANY_PORT)).unwrap().to_string();
        let replay_endpoint = runtime.block_on(replay.bind(ANY_PORT)).unwrap().to_string();
        let published = Arc::default();
        runtime.spawn(answer_replays(replay, Arc::clone(&published)));
        Self { live: Some(live), endpoint, replay_endpoint, published, rank, runtime }
    }

    /// A router that has subscribed.
    fn router(&mut self, worker: &Fake, replays: bool) -> Router {
        let mut flags =
            format!("{QUICK_PROBES} --kv-event-source {}={}", worker.url, self.endpoint);
        if replays {
            flags += &format!(" --kv-event-replay-source {}={}", worker.url, self.replay_endpoint);
        }
        let router = Router::over(std::slice::from_ref(worker), &flags);
        self.await_subscriber();
        router.await_metric("kv_events_connected", 1.0);
        router
    }

    fn await_subscriber(&mut self) {
        let subscription = self.live.as_mut().unwrap().recv();
        let waited = async { tokio::time::timeout(TIMEOUT, subscription).await };
        self.runtime.block_on(waited).unwrap().unwrap();
    }

    fn hang_up(&mut self) {
        assert!(self.runtime.block_on(self.live.take().unwrap().close()).is_empty());
    }

    fn reopen(&mut self, connects: bool) {
        let _inside = self.runtime.enter();
        let live = self.live.insert(XPubSocket::new());
        if connects {
            self.runtime.block_on(live.connect(&self.endpoint)).unwrap()
        } else {
            drop(self.runtime.block_on(live.bind(&self.endpoint)).unwrap())
        }
        self.await_subscriber();
    }

    /// Publishes a message that only a replay will show.
    fn lose(&self, event: Value) -> ZmqMessage {
        let mut published = self.published.lock();
        let payload = rmp_serde::to_vec(&(0.0, [event], self.rank)).unwrap();
        let message = numbered(published.len() as u64, payload);
        published.push(message.clone());
        message
    }

    fn publish(&mut self, event: Value) {
        let message = self.lose(event);
        self.runtime.block_on(self.live.as_mut().unwrap().send(message)).unwrap();
    }
}

fn stored(seed: u32) -> Value {
    json!(["BlockStored", [seed], null, ids(seed, 64)["prompt"], 64])
}

fn removed(seed: u32) -> Value {
    json!(["BlockRemoved", [seed]])
}

/// Waits until these, of the prompts 0 to 3, are the ones predicted.
#[track_caller]
fn await_predicted(router: &Router, seeds: &[u32]) {
    let predicted = || (0..4).filter(|&seed| router.hits(&ids(seed, 64)) == [64]);
    until(&format!("prompts {seeds:?}"), || predicted().eq(seeds.iter().copied()));
}

/// The router has sent prompt 0, and has been told of prompt 1.
fn following(replays: bool) -> (Fake, Engine, Router) {
    let worker = Fake::new();
    let mut engine = Engine::new(0);
    let router = engine.router(&worker, replays);
    router.send(&post(COMPLETIONS, ids(0, 64))).ok();
    engine.publish(stored(1));
    await_predicted(&router, &[0, 1]);
    (worker, engine, router)
}

#[test]
fn a_gap_is_filled_by_replay_or_else_voids_what_came_before() {
    for (replays, predicted, gaps) in [(true, &[0, 1, 2, 3][..], 0.0), (false, &[0, 3], 1.0)] {
        let (_worker, mut engine, router) = following(replays);
        engine.lose(stored(2));
        engine.publish(stored(3));
        await_predicted(&router, predicted);
        assert_eq!(router.metrics().sum("kv_event_resets_total cause=gap"), gaps);
    }
}

#[test]
fn a_quiet_engine_is_asked_whether_anything_was_lost() {
    let (_worker, engine, router) = following(true);
    engine.lose(removed(1));
    await_predicted(&router, &[0]);
}

#[test]
fn a_lost_stream_leaves_the_estimate_and_is_taken_up_where_it_broke() {
    let (_worker, mut engine, router) = following(true);
    engine.publish(stored(2));
    await_predicted(&router, &[0, 1, 2]);
    engine.hang_up();
    await_predicted(&router, &[0]);
    router.await_metric("kv_events_connected", 0.0);
    router.await_log("closed the connection");
    router.send(&post(COMPLETIONS, ids(0, 64))).ok();

    engine.published.lock()[0] = numbered(0, b"no longer needed".to_vec());
    engine.lose(removed(2));
    engine.lose(stored(3));
    engine.reopen(false);
    await_predicted(&router, &[0, 1, 3]);
}

#[test]
fn a_restarted_engine_is_cold_even_if_it_has_counted_past_the_old_one() {
    for (replays, missed) in [(true, 0), (true, 5), (false, 0)] {
        let (_worker, mut engine, router) = following(replays);
        engine.hang_up();
        engine.published.lock().clear();
        (0..missed).for_each(|_| drop(engine.lose(removed(9))));
        engine.reopen(false);
        engine.publish(stored(2));
        await_predicted(&router, &[2]);
        assert_eq!(router.metrics().sum("kv_event_resets_total cause=restart"), 1.0);
    }
}

#[test]
fn events_overrule_a_probe_that_suspects_a_restart() {
    let worker = Fake::new();
    let mut engine = Engine::new(0);
    worker.page("/metrics", 200, "process_start_time_seconds 10\n");
    let router = engine.router(&worker, true);
    router.send(&post(COMPLETIONS, ids(0, 64))).ok();
    engine.publish(stored(1));
    await_predicted(&router, &[0, 1]);
    worker.page("/metrics", 200, "process_start_time_seconds 20\n");
    await_predicted(&router, &[1]);
}

#[test]
fn the_router_listens_for_an_engine_that_connects() {
    for is_listed in [true, false] {
        let worker = Fake::new();
        let mut engine = Engine::new(0);
        engine.hang_up();
        let page = json!({"0": {"endpoint": engine.endpoint, "replay_endpoint": null}});
        worker.page("/kv_event_sources", 200, &page.to_string());
        let listed = format!("--kv-event-source {}=listen:{}", worker.url, engine.endpoint);
        let flags = if is_listed { &listed } else { "--kv-events" };
        let router = Router::over(std::slice::from_ref(&worker), flags);
        for (seed, predicted) in [(1, &[1][..]), (2, &[1, 2])] {
            engine.reopen(true);
            engine.publish(stored(seed));
            await_predicted(&router, predicted);
            engine.hang_up();
            await_predicted(&router, &[]);
        }
    }
}

#[test]
fn an_endpoint_that_is_something_else_is_named_and_requests_are_still_served() {
    let worker = Fake::new();
    let engine = Engine::new(0);
    let boaster = TcpListener::bind("127.0.0.1:0").unwrap();
    let boasting = format!("tcp://{}", boaster.local_addr().unwrap());
    let connection = std::thread::spawn(move || {
        let (mut socket, _) = boaster.accept().unwrap();
        let mut greeting = [0; 64];
        socket.read_exact(&mut greeting).unwrap();
        let petabyte_frame = [2, 0, 4, 0, 0, 0, 0, 0, 0];
        socket.write_all(&[&greeting[..], &petabyte_frame].concat()).unwrap();
        socket
    });
    for (endpoint, cause) in
        [(boasting, "over the limit of 32 MiB"), (engine.replay_endpoint, "and a PUB is needed")]
    {
        let flags = format!("--kv-event-source {}={endpoint}", worker.url);
        let router = Router::over(std::slice::from_ref(&worker), &flags);
        router.await_log(cause);
        assert_eq!(router.served_by(&chat("hi")), 0);
    }
    connection.join().unwrap();
}

#[test]
fn each_data_parallel_rank_has_its_own_stream() {
    let worker = Fake::new();
    let mut engines = [0, 1].map(Engine::new);
    let page =
        json!({"0": {"endpoint": engines[0].endpoint}, "1": {"endpoint": engines[1].endpoint}});
    worker.page("/kv_event_sources", 200, &page.to_string());
    let workers = [worker];
    Router::over(&workers, "--kv-events").await_log("set --intra-node-data-parallel-size 2");

    let router = Router::over(&workers, "--kv-events --intra-node-data-parallel-size 2");
    for (engine, seed) in engines.iter_mut().zip(0..) {
        engine.await_subscriber();
        engine.publish(stored(seed));
    }
    await_hits(&router, &ids(0, 64), &[64, 0]);
    await_hits(&router, &ids(1, 64), &[0, 64]);
}

#[test]
fn a_worker_with_no_events_is_served_and_named() {
    let mock = Scratch::new().mocks(1, "--model m --speed 100");
    let router = router_over(&mock, "--kv-events");
    router.await_log("start vLLM with --kv-events-config");
    assert_eq!(router.served_by(&chat("hi")), 0);
    assert_eq!(router.metrics().sum("kv_events_connected"), 0.0);
}

#[test]
fn wrong_sources_are_refused_by_name() {
    let (here, url) = (Scratch::new(), "http://127.0.0.1:1");
    let given = format!("{url}=tcp://127.0.0.1:2");
    for (flags, cause) in [
        (format!("--kv-event-source {url}"), "a worker and its endpoint"),
        (format!("--kv-event-source {url}=ipc://kv"), "not a TCP endpoint"),
        (format!("--kv-event-source {url}=tcp://*:2"), "in place of `*`"),
        (format!("--kv-event-source {given},tcp://127.0.0.1:3"), "one endpoint a rank"),
        (format!("--kv-event-source {given} --kv-event-source {given}"), "given twice"),
        (format!("--kv-event-replay-source {given}"), "has no --kv-event-source"),
    ] {
        here.fails(&format!("serve --worker-urls --port 0 --prometheus-port 0 {flags}"), 2, cause);
    }
}
