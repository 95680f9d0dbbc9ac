//! The clients' keys, the workers' key and the admin token.

use crate::rig::*;

#[test]
fn a_client_needs_one_of_the_keys_and_no_worker_sees_it() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--client-api-keys first,second");
    for request in [chat("hi"), get("/v1/models"), get("/v1/responses/resp_1")] {
        router.send(&request).refused(401, "API key");
        for wrong in ["", "firs", "firstt", "first,second"] {
            router.send(&request.clone().bearer(wrong)).refused(401, "API key");
        }
    }
    assert_eq!(fleet.counts(), [0]);
    for request in [chat("hi").bearer("first"), chat("hi").header("x-api-key", "second")] {
        router.served_by(&request);
        let call = fleet[0].last_call();
        assert_eq!([call.header("authorization"), call.header("x-api-key")], [None; 2]);
    }
    router.send(&get("/health")).ok();
    router.send(&get("/readiness")).ok();
}

#[test]
fn a_worker_that_wants_a_key_on_every_path_is_probed_scraped_and_served() {
    let fleet = Fleet::of(1);
    fleet[0].want_key("workers");
    let router = Router::over(&fleet, "--api-key workers");
    assert_eq!(router.each("state"), ["serving"]);
    assert_eq!(router.each("models")[0][0], "m");
    assert_eq!(router.each("engine_kv_usage_ratio")[0], 0.0);
    router.served_by(&chat("hi").bearer("the client's own"));
}

#[test]
fn with_no_keys_of_ours_the_clients_key_opens_the_worker_and_its_model_list() {
    let fleet = Fleet::of(1);
    fleet[0].want_key("workers");
    let router = Router::over(&fleet, "");
    router.await_log("--api-key");
    router.served_by(&chat("hi").bearer("workers"));
    router.send(&chat("hi")).refused(401, "scripted");
    assert_eq!(router.send(&get("/v1/models").bearer("workers")).json()["data"][0]["id"], "m");
}

#[test]
fn the_admin_token_guards_every_admin_route_but_not_the_metrics() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "--admin-token admin --client-api-keys client");
    for request in [
        get("/workers"),
        post("/workers", "{}"),
        post("/workers/0/drain", ""),
        post("/workers/0/resume", ""),
        Request::new("DELETE", "/workers/0", ""),
        post("/explain", "{}"),
        post("/reload", ""),
    ] {
        router.admin(&request).refused(401, "--admin-token");
        router.admin(&request.clone().bearer("client")).refused(401, "--admin-token");
    }
    router.admin(&get("/workers").bearer("admin")).ok();
    router.admin(&get("/metrics")).ok();
    router.send(&chat("hi").bearer("admin")).refused(401, "API key");
}
