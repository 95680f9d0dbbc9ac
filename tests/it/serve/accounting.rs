//! Load is counted in once and counted out once, however a request ends.

use serde_json::json;

use crate::rig::*;

#[test]
fn a_client_that_leaves_at_any_stage_frees_its_load_and_its_worker() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--policy leastwork --retry-window-secs 1000");
    for stage in ["before headers", "after headers", "mid-body", "not streamed"] {
        let prompt = stage.repeat(100);
        let request = if stage == "not streamed" { chat(&prompt) } else { stream(&prompt) };
        let client = router.open(&request);
        let call = fleet[0].next_call();
        assert_eq!(router.each("in_flight_requests"), [1], "{stage}");
        match stage {
            "after headers" => drop((call.open_stream(), client)),
            "mid-body" => {
                call.open_stream().send(TOKEN);
                assert_eq!(client.reply().piece().unwrap(), TOKEN);
            }
            _ => drop(client),
        }
        call.sees_close();
        router.await_idle();
    }
    assert_eq!(router.metrics().sum("requests_total outcome=cancelled"), 4.0);
    assert_eq!(router.each("state"), ["serving"]);
}

#[test]
fn a_client_that_leaves_mid_upload_frees_its_bytes() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "");
    let client = Connection::to(&router.address).write(&chat(&text(0, 1000)).bytes()[..2000]);
    until("the upload to begin", || router.metrics().sum("buffered_bytes") > 0.0);
    drop(client);
    router.await_idle();
    assert_eq!(fleet.counts(), [0]);
}

#[test]
fn a_retry_and_a_change_of_health_leave_other_requests_counted() {
    let fleet = Fleet::of(2);
    fleet[0].fall_silent();
    let router = Router::over(&fleet, &format!("--policy sticky {QUICK_PROBES}"));
    let client = router.open(&stream("open").session("s"));
    let open = fleet[0].next_call();
    open.open_stream().send(TOKEN);
    let mut reply = client.reply();

    fleet[0].script(|call| call.fail(500));
    assert_eq!(router.served_by(&chat("moved").session("s")), 1);
    assert_eq!(fleet.counts(), [2, 1]);
    assert_eq!(router.each("in_flight_requests"), [1, 0]);

    for (status, state) in [(500, "down"), (200, "serving")] {
        fleet[0].page("/health", status, "");
        router.await_each("state", [state, "serving"]);
        assert_eq!(router.each("in_flight_requests"), [1, 0]);
    }
    open.end(DONE);
    assert_eq!(reply.text(), [TOKEN, DONE].concat());
    router.await_idle();
}

#[test]
fn each_apis_prefill_is_booked_until_the_engine_answers_and_not_until_the_first_event() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--policy leastwork --retry-window-secs 0");
    let user = |seed| json!([{"role": "user", "content": text(seed, 1000)}]);
    for (path, body, opening, answer) in [
        (
            CHAT,
            json!({"messages": user(0)}),
            json!({"choices": []}),
            json!({"choices": [{"delta": {"reasoning": "Hm"}}]}),
        ),
        (
            "/v1/messages",
            json!({"messages": user(1)}),
            json!({"type": "ping"}),
            json!({"type": "message_start", "message": {}}),
        ),
        (
            "/v1/responses",
            json!({"input": user(2)}),
            json!({"type": "response.created", "response": {"id": "resp_1"}}),
            json!({"type": "response.output_text.delta", "delta": "a"}),
        ),
    ] {
        let load =
            || [router.each("pending_prefill_tokens"), router.each("decoding_tokens")].concat();
        let client = router.open(&post(path, with(body, "stream", true)));
        let call = fleet[0].next_call();
        call.open_stream().send(&format!("data: {opening}\n\n"));
        let mut reply = client.reply();
        reply.piece().unwrap();
        assert_eq!(load(), [1004, 0], "{path}");
        call.send(&format!("data: {answer}\n\n"));
        reply.piece().unwrap();
        assert_eq!(load(), [0, 1004], "{path}");
        drop(reply);
        router.await_idle();
    }
    assert_eq!(router.metrics().sum("ttft_seconds_count"), 3.0);
}

#[test]
fn a_reply_that_is_not_streamed_is_taken_to_leave_its_prefill() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--policy leastwork");
    let _client = router.open(&chat(&text(0, 1000)));
    router.await_each("decoding_tokens", [1004]);
    assert_eq!(router.each("pending_prefill_tokens"), [0]);
}

#[test]
fn an_image_is_not_booked_by_its_encoded_length() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, "--policy leastwork");
    let image = json!([{"type": "image_url", "image_url": {"url": "A".repeat(1 << 20)}}]);
    let body = json!({"stream": true, "messages": [{"role": "user", "content": image}]});
    let _client = router.open(&post(CHAT, body));
    fleet[0].next_call();
    assert_eq!(router.each("pending_prefill_tokens"), [1004]);
}

#[test]
fn a_request_that_its_worker_refuses_leaves_the_picture_of_the_cache_as_it_was() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--kv-tokens 10000");
    let warm = text(0, 6000);
    router.served_by(&chat(&warm));
    let before = router.hits(&chat_body(&warm));
    fleet[0].script(|call| call.fail(400));
    let many_messages = serde_json::json!({"messages": vec![serde_json::json!({}); 50_000]});
    for refused in [chat_body(&text(1, 9000)), chat_body(&text(2, 50_000)), many_messages] {
        router.send(&post(CHAT, &refused)).refused(400, "scripted");
        assert_eq!(
            [router.hits(&chat_body(&warm)), router.hits(&refused)],
            [before.clone(), vec![0]]
        );
    }
    assert!(before[0] >= 6000);
}
