use super::*;

#[test]
fn leastwork_leaves_a_warm_worker_only_when_its_queue_outweighs_the_hit() {
    for (queued, expected) in [(8000, 0), (8400, 1)] {
        let mut rig = Rig::new("leastwork", 2);
        rig.served(0, 1, prompt(1, 8192));
        rig.prefilling(0, 2, prompt(2, queued));
        assert_eq!(rig.route(1, prompt(1, 9000)).0, expected);
    }
}

#[test]
fn leastwork_breaks_ties_by_requests_and_then_in_rotation() {
    let mut rig = Rig::new("leastwork", 3);
    rig.decoding(0, 1, prompt(1, 100));
    let chosen = [2, 3, 4, 5].map(|family| {
        let arrival = rig.arrival(prompt(family, 100));
        let (request, dispatch) = rig.send(arrival);
        rig.end(request, Outcome::Completed);
        dispatch.worker.0
    });
    assert_eq!(chosen, [1, 2, 1, 2]);
}

#[test]
fn leastwork_kappa_avoids_a_worker_that_decodes_long_contexts() {
    for (policy, expected) in [("leastwork", 0), ("leastwork_kappa", 1)] {
        let mut rig = Rig::new(policy, 2);
        rig.decoding(0, 1, prompt(1, 80_000));
        rig.prefilling(1, 2, prompt(2, 1000));
        assert_eq!(rig.route(3, prompt(3, 10_000)).0, expected, "{policy}");
    }
}

#[test]
fn lmetric_ignores_an_idle_workers_cache_and_the_papers_version_does_not() {
    for (policy, expected) in [("lmetric", 0), ("lmetric_paper", 2)] {
        let mut rig = Rig::new(policy, 3);
        rig.served(2, 1, prompt(1, 8192));
        assert_eq!(rig.route(1, prompt(1, 9000)).0, expected, "{policy}");
    }
}

#[test]
fn sticky_never_moves_a_session_while_its_worker_can_be_used() {
    let mut rig = Rig::new("sticky", 2);
    rig.decoding(0, 9, prompt(9, 100));
    assert_eq!(rig.route(1, prompt(1, 100)), (1, "new_session"));
    for family in 2..6 {
        assert_eq!(rig.route(1, prompt(family, 100)), (1, "affinity"));
    }
    rig.dispatcher.set_draining(rig.now, WorkerId(1), true);
    assert_eq!(rig.route(1, prompt(1, 100)), (0, "new_session"));
}

#[test]
fn unified_stays_only_while_warm_and_within_its_overload_factor() {
    for (policy, tokens, others, expected) in [
        ("unified_def", 9000, 2, "affinity"),
        ("unified_def", 9000, 3, "lmetric_fallback"),
        ("unified_ab", 9000, 1, "affinity"),
        ("unified_ab", 9000, 2, "lmetric_fallback"),
        ("unified_def", 16_384, 0, "lmetric_fallback"),
    ] {
        let mut rig = Rig::new(policy, 4);
        rig.served(3, 1, prompt(1, 8192));
        for other in 0..others {
            rig.decoding(3, 10 + other, prompt(10 + other, 100));
        }
        assert_eq!(rig.route(1, prompt(1, tokens)).1, expected, "{policy} {tokens} {others}");
    }
}

#[test]
fn round_robin_stays_fair_when_two_models_alternate() {
    let mut rig = Rig::new("round_robin", 4);
    for worker in 0..4 {
        let models = Some([(ModelId(worker / 2), None)].into_iter().collect());
        rig.add_worker(worker, WorkerInfo { models, ..WorkerInfo::with_kv_tokens(KV_TOKENS) });
    }
    let chosen = [0, 1, 0, 1, 0, 1].map(|model| {
        let mut arrival = rig.arrival(prompt(1, 10));
        arrival.needs.model = Some(ModelId(model));
        rig.send(arrival).1.worker.0
    });
    assert_eq!(chosen, [0, 2, 1, 3, 0, 2]);
}

#[test]
fn a_score_that_is_not_a_number_loses() {
    assert!(Score::new(1e300) < Score::new(f64::NAN));
}
