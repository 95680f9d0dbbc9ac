//! Load that reaches the workers without passing through the router.

use super::streams::begin;
use crate::rig::*;

fn report(worker: &Fake, running: u32, waiting: u32) {
    let page = format!(
        "vllm:num_requests_running{{engine=\"0\"}} {running}.0\n\
         vllm:num_requests_waiting{{engine=\"0\"}} {waiting}.0\n"
    );
    worker.page("/metrics", 200, &page);
}

#[test]
fn requests_that_we_did_not_send_count_as_load_and_a_burst_still_spreads() {
    let fleet = Fleet::silent(2);
    report(&fleet[0], 3, 1);
    report(&fleet[1], 0, 0);
    let router = Router::over(&fleet, &format!("--policy least_requests {QUICK_PROBES}"));
    router.await_each("unseen_requests", [4, 0]);
    assert_eq!(router.metrics().values("unseen_requests"), [4.0, 0.0]);
    assert_eq!(router.each("in_flight_requests"), [0, 0]);

    let send = |n| begin(&router, &fleet, &stream(&text(n, 100)));
    let _first = [0, 1, 2, 3].map(send);
    assert_eq!(fleet.counts(), [0, 4]);
    let _rest = [4, 5].map(send);
    assert!(fleet[0].count() > 0);
}

#[test]
fn our_own_requests_are_subtracted_from_either_engines_count() {
    let fleet = Fleet::silent(1);
    let router = Router::over(&fleet, QUICK_PROBES);
    let _open = [0, 1].map(|n| begin(&router, &fleet, &stream(&text(n, 100))));
    fleet[0].page(
        "/metrics",
        200,
        "llamacpp:requests_processing 4\nllamacpp:requests_deferred 3\n",
    );
    router.await_each("unseen_requests", [5]);
    report(&fleet[0], 2, 0);
    router.await_each("unseen_requests", [0]);
}

#[test]
fn each_rank_has_only_its_own_unseen_requests() {
    let fleet = Fleet::of(1);
    let line = |(name, engine, value)| {
        format!("vllm:num_requests_{name}{{engine=\"{engine}\"}} {value}\n")
    };
    let lines = [("running", 0, 1), ("waiting", 0, 0), ("running", 1, 5), ("waiting", 1, 2)];
    fleet[0].page("/metrics", 200, &lines.map(line).concat());
    let router = Router::over(&fleet, &format!("--intra-node-data-parallel-size 2 {QUICK_PROBES}"));
    router.await_each("unseen_requests", [1, 7]);
}
