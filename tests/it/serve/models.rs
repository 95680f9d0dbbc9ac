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
    router.send(&asking_for("adapter")).refused(404, "`adapter`");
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
    assert_eq!(router.each("url")[1], json!(format!("{}@1", fleet[0].url)));
    for rank in [0, 1, 0, 1] {
        assert_eq!(router.served_by(&chat("hi").header("x-data-parallel-rank", 7)), rank);
        assert_eq!(fleet[0].last_call().header("x-data-parallel-rank"), Some(&*rank.to_string()));
    }
}
