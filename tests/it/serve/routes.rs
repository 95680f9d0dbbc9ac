//! Which requests reach a worker, and that they reach it as the client wrote them.

use serde_json::json;

use crate::rig::*;

pub const ROUTES: [&str; 26] = [
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/embeddings",
    "/v2/embed",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/pooling",
    "/classify",
    "/v1/classify",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/tokenize",
    "/detokenize",
    "/inference/v1/generate",
    "/v1/chat/completions/batch",
    "/v1/chat/completions/render",
    "/v1/completions/render",
    "/cohere/v2/chat",
    "/generative_scoring",
    "/invocations",
];

#[test]
fn every_route_passes_both_bodies_byte_for_byte() {
    const ODD: &str = "{ \"z\":1.10,\n\t\"messages\" : [{\"role\":\"critic\",\"x\":{\"y\":[]},\"content\":\"\\u00e9\\/\"}],\"model\":\"m\" } ";
    let fleet = Fleet::of(1);
    fleet[0].script(|call| call.reply(200, "", ODD));
    let router = Router::over(&fleet, "");
    for route in ROUTES {
        let path = format!("{route}?beta=true");
        for request in [post(&path, ODD), post(&path, ODD).chunked()] {
            assert_eq!(router.send(&request).text(), ODD, "{route}");
            let call = fleet[0].last_call();
            assert_eq!((call.path(), &*call.body), (&*path, ODD.as_bytes()));
        }
    }
    assert_eq!(fleet.counts(), [2 * ROUTES.len()]);
}

#[test]
fn a_body_that_makes_no_sense_is_left_for_the_worker_to_judge() {
    let fleet = Fleet::of(1);
    fleet[0].script(|call| call.fail(400));
    let router = Router::over(&fleet, "");
    let bodies: [&[u8]; 8] = [
        b"",
        b"{\"messages\": [",
        b"\xff\xfe\x00",
        b"[1, 2]",
        b"null",
        br#"{"model": 5, "messages": 7, "tools": "x", "input": {}, "prompt": [[], [-1], {}]}"#,
        br#"{"messages": [null, 1, "a", [], {"role": {}, "content": [[{"text": []}]]}]}"#,
        br#"{"session_id": "\ud800", "prompt": "\ud800\u12", "system": "\\"}"#,
    ];
    for route in &ROUTES[..6] {
        for body in bodies {
            router.send(&Request::new("POST", route, body)).refused(400, "scripted");
            assert_eq!(&*fleet[0].last_call().body, body);
        }
    }
    router.await_idle();
}

#[test]
fn a_workers_control_routes_and_our_admin_routes_are_not_on_the_public_port() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "");
    for path in [
        "/reset_prefix_cache",
        "/sleep",
        "/collective_rpc",
        "/v1/load_lora_adapter",
        "/metrics",
        "/workers",
        "/reload",
        "/v1/completions/../../sleep",
        "/v1/responses/..%2F..%2Fsleep/cancel",
        "/v1/responses/%ff/cancel",
        "//v1/completions",
    ] {
        router.send(&post(path, "{}")).refused(404, "no such route");
    }
    router.send(&get("/v1/responses/..%2F..%2Fserver_info")).refused(404, "no such route");
    let wrong_method = router.send(&get(CHAT)).refused(405, "method");
    assert_eq!(wrong_method.header("allow"), Some("POST"));
    assert_eq!(fleet.counts(), [0]);
}

#[test]
fn end_to_end_headers_pass_both_ways_and_hop_by_hop_ones_do_not() {
    let fleet = Fleet::of(1);
    let headers =
        "x-engine: 1\r\nconnection: x-private\r\nx-private: 1\r\nkeep-alive: timeout=5\r\n";
    fleet[0].script(move |call| call.reply(200, headers, "{}"));
    let router = Router::over(&fleet, "--policy round_robin");
    let passed = ["traceparent", "anthropic-version", "x-vllm-priority", "authorization"];
    let dropped = ["x-private", "te", "proxy-authorization", "keep-alive", "upgrade"];
    let request = passed.iter().chain(&dropped).fold(chat("hi"), |r, name| r.header(name, "1"));
    let reply = router.send(&request.header("connection", "x-private")).ok();

    let call = fleet[0].last_call();
    assert_eq!(passed.map(|name| call.header(name)), [Some("1"); 4]);
    assert_eq!(dropped.map(|name| call.header(name)), [None; 5]);
    assert_eq!(call.header("host"), fleet[0].url.strip_prefix("http://"));
    let returned = ["x-engine", "x-private", "keep-alive"].map(|name| reply.header(name));
    assert_eq!(returned, [Some("1"), None, None]);
    assert!(reply.header("x-warmlane-decision").is_some());
}

#[test]
fn every_request_has_an_id_that_the_client_and_the_worker_both_see() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--request-id-headers x-trace-id");
    let id = |request: Request| router.send(&request).header("x-request-id").unwrap().to_owned();
    let seen_by_both = |request| {
        let id = id(request);
        assert_eq!(fleet[0].last_call().header("x-request-id"), Some(&*id));
        id
    };
    assert_ne!(seen_by_both(chat("a")), seen_by_both(chat("a")));
    assert_eq!(seen_by_both(chat("a").header("x-request-id", "mine")), "mine");
    assert_eq!(seen_by_both(chat("a").header("x-trace-id", "traced")), "traced");
    assert_eq!(seen_by_both(chat("a").header("x-request-id", "x".repeat(300))).len(), 32);
    for answered_by_us in [get("/nowhere"), get("/v1/models"), post(CHAT, json!({"model": "x"}))] {
        assert_eq!(id(answered_by_us.header("x-request-id", "mine")), "mine");
    }
}

#[test]
fn a_stored_response_is_continued_fetched_and_cancelled_on_the_worker_that_holds_it() {
    let fleet = Fleet::of(3);
    for worker in fleet.iter() {
        worker.script(|call| {
            let response = json!({"id": format!("resp_{}", call.header("x-request-id").unwrap())});
            let event = json!({"type": "response.completed", "response": response});
            if call.mentions("stream") {
                call.open_stream().end(&format!("data: {event}\n\n"))
            } else {
                call.reply(200, "", &response.to_string())
            }
        });
    }
    let router = Router::over(&fleet, "--policy round_robin");
    for (name, first) in
        [("a", json!({"input": "1"})), ("b", json!({"input": "1", "stream": true}))]
    {
        let holder = router.served_by(&post("/v1/responses", first).header("x-request-id", name));
        let next = json!({"input": "2", "previous_response_id": format!("resp_{name}")});
        for request in [
            post("/v1/responses", &next),
            post("/v1/responses", &next),
            get(&format!("/v1/responses/resp_{name}")),
            post(&format!("/v1/responses/resp_{name}/cancel"), ""),
        ] {
            assert_eq!(router.served_by(&request), holder);
        }
    }
}
