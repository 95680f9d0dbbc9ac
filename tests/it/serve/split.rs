//! Prefill and decode on separate workers.

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::{Mocks, Scratch};

const KEY: &str = "kv_transfer_params";
const PARAMETERS: &str = r#"{"do_remote_prefill": true, "of_a_later_release": 1.50}"#;
const PREFILL_WORKER: &str = "x-warmlane-prefill-worker";

/// The first worker only prefills.
fn split_over(urls: &[&str], flags: &str) -> Router {
    let (prefill, decode) = (urls[0], urls[1..].join(" "));
    let workers = format!("--vllm-pd-disaggregation --prefill {prefill} none --decode {decode}");
    Router::start(Scratch::new(), &format!("serve {workers} --policy round_robin {flags}"))
}

fn scripted(workers: usize, flags: &str) -> (Fleet, Router) {
    let fleet = Fleet::of(workers);
    fleet[0].script(hand_over);
    let router = split_over(&Vec::from_iter(fleet.iter().map(|one| &*one.url)), flags);
    (fleet, router)
}

fn hand_over(call: &Call) {
    let usage = json!({"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 32}});
    call.reply(200, "", &format!(r#"{{"choices":[],"usage":{usage},"{KEY}":{PARAMETERS}}}"#));
}

fn mocked(flags: &str) -> (Scratch, Mocks) {
    let here = Scratch::new();
    let mocks = here.mocks(2, &format!("--profile quick.toml --model m {flags}"));
    (here, mocks)
}

fn ask(url: &str, request: &Request) -> Reply {
    Connection::to(url).send(request).reply()
}

#[test]
fn every_route_is_split_streamed_or_not_and_gives_the_reply_of_a_whole_request() {
    let (_here, mocks) = mocked("");
    let router = split_over(&[&mocks.urls[0], &mocks.urls[1]], "");
    let limits = json!({"max_tokens": 3, "min_tokens": 3});
    for (seed, streamed) in [false, true].into_iter().enumerate() {
        let prompt = text(seed, 100);
        let messages = json!([{"role": "user", "content": prompt}]);
        for (route, body) in [
            (COMPLETIONS, with(limits.clone(), "prompt", prompt.clone())),
            (CHAT, json!({"messages": messages, "max_completion_tokens": 3, "min_tokens": 3})),
            ("/v1/responses", json!({"input": prompt, "max_output_tokens": 3})),
            ("/v1/messages", json!({"messages": messages, "max_tokens": 3})),
            (
                "/inference/v1/generate",
                json!({"token_ids": vec![seed; 99], "sampling_params": limits}),
            ),
        ] {
            let mut body = with(body, "stream", streamed);
            if streamed && route == CHAT {
                body["stream_options"] = json!({"include_usage": true});
            }
            let request = post(route, body);
            let mut split = router.send(&request);
            assert_eq!((split.header(PREFILL_WORKER), split.worker()), (Some("0"), 1), "{route}");
            let tokens =
                |text: String| text.matches(" tok").count() + text.matches("1000]").count();
            let whole = tokens(ask(&mocks.urls[0], &request).text());
            assert!(whole > 0 && tokens(split.text()) == whole, "{route}");
        }
    }
    router.await_metric("prefill_legs_total outcome=handed_over", 10.0);
    router.await_idle();
}

#[test]
fn the_decode_leg_is_the_clients_bytes_with_the_parameters_and_reports_the_prefill_workers_hit() {
    let (fleet, router) = scripted(2, "--access-log access.jsonl");
    let usage = json!({"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 100}});
    fleet[1].script(move |call| call.reply(200, "", &json!({"usage": usage}).to_string()));
    let members = r#"{ "prompt" : "caf\u00e9", "seed": 1e400, "model": "m" "#;
    router.send(&post(COMPLETIONS, format!("{members}}}"))).ok();
    assert!(fleet[0].last_call().body.starts_with(members.as_bytes()));
    assert_eq!(
        &*fleet[1].last_call().body,
        format!(r#"{members},"{KEY}":{PARAMETERS}}}"#).as_bytes()
    );

    let line: Value = wait_for("the log", || router.here.text("access.jsonl").parse().ok());
    let fields = ["prefill_worker", "worker", "cached_tokens", "attempts"];
    assert_eq!(fields.map(|field| line[field].clone()), [0, 1, 32, 1]);
    assert_eq!(router.metrics().values("cached_tokens_total"), [32.0, 0.0]);
    assert_eq!(router.each("role"), ["prefill", "decode"]);
    let explained = router.admin(&post("/explain", chat_body("Hi"))).json();
    assert_eq!([&explained["prefill_worker"], &explained["worker"]], [0, 1]);
    for role in ["prefill", "decode"] {
        let wanted = || router.metrics().values(&format!("workers_wanted pool=m role={role}"));
        until("each role's gauge", || wanted() == [1.0]);
    }
}

#[test]
fn a_request_that_a_split_would_change_goes_whole_to_a_decode_worker() {
    let (fleet, router) = scripted(2, "");
    let bodies = [
        json!({"n": 2}),
        json!({"n": "2"}),
        json!({"prompt": ["a", "b"]}),
        json!({"use_beam_search": true}),
        json!({"echo": true}),
        json!({"prompt_logprobs": 0}),
        json!({"truncate_prompt_tokens": -1}),
    ];
    for mut body in bodies {
        body.as_object_mut().unwrap().entry("prompt").or_insert("Hi".into());
        router.send(&post(COMPLETIONS, &body)).ok();
        assert_eq!(&*fleet[1].last_call().body, body.to_string().as_bytes());
    }
    router.send(&post("/v1/responses", json!({"input": "Hi", "background": true}))).ok();
    router.send(&post("/v1/embeddings", json!({"input": "Hi"}))).ok();
    assert_eq!(fleet.counts(), [0, 9]);
    router.send(&post(COMPLETIONS, json!({"prompt": "Hi", "n": 1, "echo": false}))).ok();
    assert_eq!(fleet.counts(), [1, 10]);
}

#[test]
fn whatever_a_prefill_worker_does_wrong_the_decode_worker_gets_the_plain_body() {
    let faults: [fn(&Call); 5] = [
        |call| call.fail(500),
        |call| call.fail(400),
        Call::cut,
        Call::succeed,
        |call| call.reply(200, "", "<html>"),
    ];
    for fault in faults {
        let (fleet, router) = scripted(2, "--disable-retries");
        fleet[0].script(fault);
        let reply = router.send(&chat("Hi")).ok();
        assert_eq!((reply.header(PREFILL_WORKER), fleet.counts()), (None, vec![1, 1]));
        assert_eq!(&*fleet[1].last_call().body, chat_body("Hi").to_string().as_bytes());
        router.await_idle();
    }
}

#[test]
fn a_prefill_worker_with_no_connector_is_ejected_and_says_why() {
    let (fleet, router) = scripted(2, "");
    fleet[0].script(Call::succeed);
    (0..6).for_each(|seed| _ = router.send(&chat(&text(seed, 10))).ok());
    assert_eq!(fleet.counts(), [3, 6]);
    assert!(router.each("trouble")[0].as_str().unwrap().contains("NixlConnector"));
}

#[test]
fn a_transfer_that_fails_is_made_again_plain_and_blames_no_one() {
    const ROLE: &str =
        "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";
    let faults: [fn(&Call); 3] = [
        |call| call.fail(500),
        |call| call.open_stream().end(&format!("{ROLE}data: {{\"error\":{{\"code\":500}}}}\n\n")),
        |call| call.open_stream().cut(),
    ];
    for fault in faults {
        let (fleet, router) = scripted(3, "--disable-retries --access-log access.jsonl");
        for decode in &fleet[1..] {
            decode
                .script(move |call| if call.mentions(KEY) { fault(call) } else { call.succeed() });
        }
        for seed in 0..8 {
            assert_eq!(router.send(&stream(&text(seed, 10))).text(), format!("{TOKEN}{DONE}"));
        }
        let calls = fleet[1..].iter().flat_map(Fake::calls);
        assert_eq!((fleet[0].count(), calls.filter(|call| call.mentions(KEY)).count()), (3, 3));
        assert_eq!(router.each("state"), ["resting", "serving", "serving"]);
        router.await_metric("prefill_legs_total outcome=fell_back", 3.0);
        until("the log", || router.here.text("access.jsonl").contains("was not handed over"));
        assert_eq!(router.metrics().sum("requests_total outcome=worker_error"), 0.0);
    }
}

#[test]
fn blocks_that_their_decode_worker_never_asks_for_are_released_through_another() {
    let (fleet, router) = scripted(3, NO_PROBES);
    fleet[0].fall_silent();
    let client = router.open(&chat("Hi"));
    let prefill = fleet[0].next_call();
    let chosen = 1 + usize::from(router.each("in_flight_requests")[2] == 1);
    fleet[chosen].stop();
    hand_over(&prefill);
    assert_eq!(client.reply().ok().worker(), 3 - chosen);
    let is_the_release = |call: &Call| call.mentions(PARAMETERS) && !call.mentions("Hi");
    until("the release", || fleet[3 - chosen].calls().iter().any(is_the_release));
    assert_eq!(fleet[3 - chosen].count(), 2);
}

#[test]
fn a_client_that_leaves_hangs_up_on_its_prefill_worker() {
    let (fleet, router) = scripted(2, "");
    fleet[0].fall_silent();
    let client = router.open(&stream("Hi"));
    let prefill = fleet[0].next_call();
    drop(client);
    prefill.sees_close();
    router.await_idle();
    assert_eq!((fleet[1].count(), router.hits(&chat_body("Hi"))[0]), (0, 0));
}

#[test]
fn a_clients_own_transfer_parameters_are_refused_however_they_are_written() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "");
    let given = json!({"remote_host": "elsewhere"});
    let body = with(chat_body("Hi"), KEY, given.clone()).to_string();
    for body in [
        body.clone(),
        body.replace("kv_", "kv\\u005f"),
        format!("\u{feff}{body}"),
        with(chat_body("Hi"), "ec_transfer_params", given.clone()).to_string(),
        with(chat_body("Hi"), "vllm_xargs", json!({KEY: given})).to_string(),
        json!({"sampling_params": {"extra_args": {KEY: given}}}).to_string(),
    ] {
        router.send(&post(CHAT, body)).refused(400, "--allow-kv-transfer-params");
    }
    let disguised = Request::new("POST", CHAT, body.clone()).header("content-type", "multipart/x");
    router.send(&disguised).refused(400, "--allow-kv-transfer-params");
    let wide = Vec::from_iter(body.encode_utf16().flat_map(u16::to_le_bytes));
    router.send(&Request::new("POST", CHAT, wide)).refused(400, "UTF-8");
    router.send(&post(CHAT, with(chat_body("Hi"), KEY, Value::Null))).ok();
    assert_eq!(fleet[0].count(), 1);

    let (fleet, router) = scripted(2, "--allow-kv-transfer-params");
    router.send(&post(CHAT, &body)).ok();
    assert_eq!((fleet[0].count(), &*fleet[1].last_call().body), (0, body.as_bytes()));
}

#[test]
fn other_connectors_and_sglangs_split_are_refused_by_name() {
    let here = Scratch::new();
    let split = "serve --vllm-pd-disaggregation --decode http://a:1 --prefill http://b:1";
    for (rest, cause) in [
        ("8998", "MooncakeConnector"),
        ("--kv-connector mooncake", "'mooncake'"),
        ("--pd-disaggregation", "SGLang's split"),
        ("http://a:1", "listed twice"),
    ] {
        here.fails(&format!("{split} {rest}"), 2, cause);
    }
    here.fails("serve --decode http://a:1", 2, "--vllm-pd-disaggregation");
}

#[test]
fn the_mock_spoils_and_caches_a_reply_from_blocks_that_are_not_its_prompts() {
    let (_here, mocks) = mocked("--speed 20");
    let body = |seed| json!({"prompt": text(seed, 100), "max_tokens": 1});
    let prefill = |seed| {
        let leg = with(body(seed), KEY, json!({"do_remote_decode": true}));
        ask(&mocks.urls[0], &post(COMPLETIONS, leg)).json()[KEY].clone()
    };
    let decode = |body: Value| ask(&mocks.urls[1], &post(COMPLETIONS, body));
    let said = |body: Value| decode(body).json()["choices"][0]["text"].clone();
    let gauge = |name: &str| {
        let page = Metrics::parse(&ask(&mocks.urls[0], &get("/metrics")).text());
        page.0.into_iter().find(|(series, _)| series.starts_with(name)).unwrap().1
    };
    let is_unpinned = || gauge("vllm:kv_cache_usage_perc") == 0.0;

    let late = prefill(0);
    until("the lease to end", || gauge("vllm:nixl_num_kv_expired") == 1.0 && is_unpinned());
    assert_eq!([said(with(body(0), KEY, late)), said(body(0))], [" ???"; 2]);
    assert_eq!([said(with(body(2), KEY, prefill(1))), said(body(3))], [" ???", " tok"]);

    let dead = with(prefill(4), "remote_engine_id", "restarted");
    assert_eq!(decode(with(body(4), KEY, dead.clone())).status, 500);
    let events =
        ask(&mocks.urls[1], &post(CHAT, with(with(chat_body("Hi"), KEY, dead), "stream", true)))
            .text();
    assert!(events.find("assistant") < events.find("Internal server error"), "{events}");
}

#[test]
fn the_mock_pins_a_prompts_blocks_until_a_decode_worker_takes_or_refuses_them() {
    let (_here, mocks) = mocked("");
    let is_pinned = || {
        !ask(&mocks.urls[0], &get("/metrics"))
            .text()
            .lines()
            .any(|line| line.starts_with("vllm:kv_cache_usage_perc") && line.ends_with(" 0.0"))
    };
    for (model, status) in [("m", 200), ("another", 404)] {
        let body = json!({"prompt": text(0, 100), "max_tokens": 1});
        let leg = with(body.clone(), KEY, json!({"do_remote_decode": true}));
        let parameters = ask(&mocks.urls[0], &post(COMPLETIONS, leg)).json()[KEY].clone();
        assert!(is_pinned());
        let leg = with(with(body, KEY, parameters), "model", model);
        assert_eq!(ask(&mocks.urls[1], &post(COMPLETIONS, leg)).status, status);
        until("the blocks to be freed", || !is_pinned());
    }
    let page = ask(&mocks.urls[0], &get("/metrics")).text();
    assert!(page.lines().any(|line| line.starts_with("vllm:nixl") && line.ends_with(" 0.0")));
}
