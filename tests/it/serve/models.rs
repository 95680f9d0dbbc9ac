//! Fleets whose workers serve different models, or are ranks behind one URL.

use serde_json::{Value, json};

use crate::rig::*;

fn asking_for(model: &str) -> Request {
    post(CHAT, with(chat_body("hi"), "model", model))
}

fn listed(router: &Router) -> Vec<Value> {
    let page = router.send(&get("/v1/models")).json();
    page["data"].as_array().unwrap().iter().map(|entry| entry["id"].clone()).collect()
}

#[test]
fn a_request_goes_only_to_workers_that_serve_its_model_or_adapter() {
    let fleet = Fleet::of(3);
    fleet[1].serve_models(&["m", "adapter"]);
    fleet[2].serve_models(&["whisper"]);
    let router = Router::over(&fleet, "--policy round_robin");
    assert_eq!(listed(&router), ["m", "adapter", "whisper"]);
    let form = b"--b\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n\xff\x00\r\n\
        --b\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nwhisper\r\n--b--\r\n";
    let audio = Request::new("POST", "/v1/audio/transcriptions", form)
        .header("content-type", "multipart/form-data; boundary=b");
    for _ in 0..4 {
        assert_ne!(router.served_by(&asking_for("m")), 2);
        assert_eq!(router.served_by(&asking_for("adapter")), 1);
        assert_eq!(router.served_by(&audio), 2);
    }
    assert_eq!(&*fleet[2].last_call().body, form);
    router.send(&asking_for("nope")).refused(404, "`nope`");
}

#[test]
fn a_retry_never_goes_to_a_worker_without_the_model() {
    let fleet = Fleet::of(2);
    fleet[0].script(|call| call.fail(500));
    fleet[1].serve_models(&["other"]);
    let router = Router::over(&fleet, "");
    router.send(&asking_for("m")).refused(500, "scripted");
    assert_eq!(fleet.counts(), [1, 0]);
}

#[test]
fn a_call_to_another_model_does_not_move_a_session() {
    let fleet = Fleet::of(3);
    fleet[2].serve_models(&["small"]);
    let router = Router::over(&fleet, "--policy sticky");
    router.served_by(&asking_for("m").session("s"));
    router.served_by(&asking_for("small").session("s"));
    let reply = router.send(&asking_for("m").session("s"));
    assert_eq!(reply.header("x-warmlane-decision"), Some("affinity"));
}

#[test]
fn the_size_of_a_token_is_learned_for_each_model_apart() {
    let fleet = Fleet::of(2);
    fleet[1].serve_models(&["fine"]);
    fleet[1].script(|call| call.reply(200, "", r#"{"usage":{"prompt_tokens":2000}}"#));
    let router = Router::over(&fleet, "");
    let body = |model: &str| with(chat_body(&text(0, 1000)), "model", model);
    (0..60).for_each(|_| _ = router.served_by(&post(CHAT, body("fine"))));
    let tokens = ["m", "fine"].map(|model| {
        router.admin(&post("/explain", body(model))).json()["prompt_tokens"].as_u64().unwrap() / 100
    });
    assert_eq!(tokens, [10, 20]);
}

#[test]
fn an_adapter_is_followed_as_it_is_loaded_and_unloaded() {
    let fleet = Fleet::of(2);
    let router = Router::over(&fleet, QUICK_PROBES);
    fleet[1].serve_models(&["m", "adapter"]);
    until("the adapter to be listed", || listed(&router) == ["m", "adapter"]);
    assert_eq!(router.served_by(&asking_for("adapter")), 1);
    fleet[1].serve_models(&["m"]);
    until("the adapter to go", || listed(&router) == ["m"]);
    router.send(&asking_for("adapter")).refused(503, "no worker");
}

#[test]
fn ranks_behind_one_url_are_separate_workers() {
    let fleet = Fleet::of(1);
    let pool = |rank, tokens| {
        format!("vllm:cache_config_info{{engine=\"{rank}\",kv_cache_size_tokens=\"{tokens}\"}} 1\n")
    };
    fleet[0].page("/metrics", 200, &(pool(0, 1000) + &pool(1, 2000)));
    let router = Router::over(&fleet, "--policy round_robin --intra-node-data-parallel-size 2");
    assert_eq!(router.each("kv_tokens"), [1000, 2000]);
    assert_eq!(router.each("url"), [&*fleet[0].url; 2]);
    assert_eq!(router.each("rank"), [0, 1]);
    for rank in [0, 1, 0, 1] {
        assert_eq!(router.served_by(&chat("hi").header("x-data-parallel-rank", 7)), rank);
        assert_eq!(fleet[0].last_call().header("x-data-parallel-rank"), Some(&*rank.to_string()));
    }
}

#[test]
fn one_model_is_described_by_its_id_or_an_alias() {
    let fleet = Fleet::of(1);
    list_entries(&fleet[0], json!([{"id": "org/m", "aliases": ["short"], "max_model_len": 99}]));
    let router = Router::over(&fleet, &format!("--client-api-keys k {NO_PROBES}"));
    let describe = |id: &str| router.send(&get(&format!("/v1/models/{id}")).bearer("k"));
    for id in ["org/m", "org%2Fm", "short"] {
        assert_eq!(describe(id).json()["max_model_len"], 99, "{id}");
    }
    router.send(&get("/v1/models/org/m")).refused(401, "API key");
    for id in ["new", "default", "../../sleep"] {
        describe(id).refused(404, "does not exist");
    }
    fleet[0].serve_models(&["new"]);
    until("the lists to be read again", || describe("new").status == 200);
    assert_eq!(fleet[0].count(), 0);
}

#[test]
fn a_worker_that_keeps_its_list_from_the_router_is_asked_for_one_model_with_the_clients_key() {
    let fleet = Fleet::of(1);
    fleet[0].page("/v1/models", 401, "");
    let router = Router::over(&fleet, "");
    router.served_by(&get("/v1/models/org/m").bearer("own"));
    assert_eq!(fleet[0].last_call().header("authorization"), Some("Bearer own"));
    router.send(&get("/v1/models/../../sleep")).refused(404, "does not exist");
    assert_eq!(fleet[0].count(), 1);
}

fn list_entries(worker: &Fake, entries: Value) {
    worker.page("/v1/models", 200, &json!({"data": entries}).to_string());
}

fn short_and_long_contexts() -> (Fleet, Router) {
    let fleet = Fleet::of(2);
    for (worker, tokens) in fleet.iter().zip([8192, 32_768]) {
        list_entries(
            worker,
            json!([{"id": "m", "max_model_len": tokens}, {"id": "lora", "parent": "m"}]),
        );
    }
    let router = Router::over(&fleet, "--policy round_robin");
    (fleet, router)
}

#[test]
fn a_prompt_goes_where_it_fits_with_its_output() {
    let (_fleet, router) = short_and_long_contexts();
    assert_eq!(router.send(&get("/v1/models")).json()["data"][0]["max_model_len"], 32_768);
    for (body, may_use_short) in [
        (json!({"prompt": vec![1; 8000], "max_tokens": 100}), true),
        (json!({"prompt": vec![1; 8000], "max_tokens": 300}), false),
        (json!({"prompt": vec![vec![1; 5000]; 4], "max_tokens": 100}), true),
        (json!({"prompt": text(0, 7500), "max_tokens": 1}), false),
        (json!({"prompt": vec![1; 20_000], "model": "lora"}), false),
        (json!({"prompt": vec![1; 50_000]}), false),
    ] {
        let workers = [(); 4].map(|()| router.served_by(&post(COMPLETIONS, &body)));
        assert_eq!(workers.contains(&0), may_use_short);
    }
}

#[test]
fn a_prompt_that_proves_too_long_is_tried_on_a_longer_context_with_no_blame() {
    let (fleet, router) = short_and_long_contexts();
    fleet[0].script(|call| call.reply(400, "", &crate::support::captured("err-too-long.json")));
    assert!((0..20).all(|_| router.served_by(&chat("hi")) == 1));
    assert_eq!(router.each("state"), ["serving"; 2]);
}

#[test]
fn a_prompt_that_fits_nowhere_is_never_held() {
    let fleet = Fleet::silent(1);
    list_entries(&fleet[0], json!([{"id": "m", "max_model_len": 95_000}]));
    let router = Router::over(&fleet, "--kv-tokens 100000");
    let asking =
        |id: u32, tokens| post(COMPLETIONS, json!({"prompt": vec![id; tokens], "stream": true}));
    let _filling = (router.open(&asking(1, 90_000)), fleet[0].next_call());
    let client = router.open(&asking(2, 96_000));
    fleet[0].next_call().fail(400);
    assert_eq!(client.reply().header("x-warmlane-held-ms"), None);
}

#[test]
fn an_adapter_works_as_soon_as_it_is_loaded() {
    let fleet = Fleet::of(2);
    let router = Router::over(&fleet, NO_PROBES);
    for step in 0..10 {
        let adapter = format!("step-{step}");
        fleet[1].serve_models(&["m", &adapter]);
        assert_eq!(router.served_by(&asking_for(&adapter)), 1);
    }
}

#[test]
fn an_unknown_model_is_passed_on_when_that_is_asked_for() {
    let fleet = Fleet::of(2);
    fleet[0].script(|call| call.fail(503));
    let router = Router::over(&fleet, "--forward-unknown-models --policy sticky");
    assert_eq!(router.served_by(&asking_for("on-demand")), 1);
}

#[test]
fn names_of_one_model_share_a_cache_and_an_adapter_does_not() {
    let fleet = Fleet::of(1);
    let lora = json!({"id": "lora", "root": "weights", "parent": "m"});
    list_entries(
        &fleet[0],
        json!([{"id": "m", "root": "weights"}, {"id": "alias", "root": "weights"}, lora]),
    );
    let router = Router::over(&fleet, "");
    let body = |model: &str| with(chat_body(&text(0, 1000)), "model", model);
    router.served_by(&post(CHAT, body("m")));
    assert_eq!(["alias", "lora"].map(|model| router.hits(&body(model))), [[1004], [0]]);
}
