use super::*;

fn from_toml(text: &str, workers: u64) -> Rig {
    Rig::with(
        PolicySpec::from_toml("p", text).unwrap().build(),
        DispatchSettings::default(),
        workers,
    )
}

#[test]
fn cache_aware_follows_a_good_match_until_the_load_is_out_of_balance() {
    for (tokens, others, expected) in [
        (9000, 64, (0, "prefix_match")),
        (9000, 65, (1, "rebalance")),
        (30_000, 1, (1, "least_loaded")),
    ] {
        let mut rig = Rig::new("cache_aware", 2);
        rig.served(0, 1, prompt(1, 8192));
        for other in 10..10 + others {
            rig.decoding(0, other, prompt(other, 100));
        }
        assert_eq!(rig.route(1, prompt(1, tokens)), expected);
    }
}

#[test]
fn dynamo_weighs_a_hit_against_the_tokens_that_are_live() {
    for (scale, live, expected) in [(1, 8000, 0), (1, 8400, 1), (8, 60_000, 0)] {
        let mut rig = from_toml(&format!("rule = 'dynamo'\nscale = {scale}"), 2);
        rig.served(0, 1, prompt(1, 8192));
        rig.decoding(0, 2, prompt(2, live));
        assert_eq!(rig.route(1, prompt(1, 9000)).0, expected, "{scale} {live}");
    }
}

#[test]
fn dynamo_counts_a_block_in_use_once_and_so_keeps_samples_of_a_prompt_together() {
    for policy in ["dynamo", "dynamo_queue"] {
        let mut rig = Rig::new(policy, 4);
        rig.decoding(2, 0, branch(0, 8192, 1, 8256));
        for sample in 2..9 {
            let (request, answer) = rig.ask(sample, branch(0, 8192, sample, 8256));
            assert!(
                matches!(answer, Answer::Send(Dispatch { worker: WorkerId(2), .. })),
                "{policy}"
            );
            rig.apply(Fact::FirstToken { request });
        }
    }
}

#[test]
fn llmd_affinity_sends_a_partial_hit_where_it_has_the_least_to_compute() {
    let mut rig = Rig::new("llmd_affinity", 4);
    for family in 0..12 {
        rig.served(family % 3, family, prompt(family, 6144));
        let (request, answer) = rig.ask(family, prompt(family, 10_240));
        assert!(matches!(answer, Answer::Send(sent) if sent.worker.0 == family % 3), "{answer:?}");
        rig.end(request, Outcome::Completed);
    }
}

#[test]
fn llmd_leaves_the_longest_queue_unless_over_half_the_prompt_matches_there() {
    for (tokens, expected) in [(15_000, 0), (17_000, 1)] {
        let mut rig = Rig::new("llmd", 2);
        rig.served(0, 1, prompt(1, 8192));
        rig.prefilling(0, 2, prompt(2, 100));
        assert_eq!(rig.route(1, prompt(1, tokens)).0, expected);
    }
}

#[test]
fn consistent_hash_moves_only_the_sessions_of_a_worker_that_leaves() {
    let mut rig = Rig::new("consistent_hash", 4);
    let homes =
        |rig: &mut Rig| -> Vec<u64> { (0..200).map(|s| rig.route(s, prompt(s, 10)).0).collect() };
    let before = homes(&mut rig);
    rig.dispatcher.remove_worker(rig.now, WorkerId(2));
    assert!((0..4).all(|worker| before.iter().filter(|&&home| home == worker).count() > 30));
    assert!(before.iter().zip(homes(&mut rig)).all(|(&old, new)| (old == 2) != (old == new)));
}

#[test]
fn power_of_two_never_takes_the_one_busiest_worker_and_random_does() {
    for (policy, expected) in [("power_of_two", vec![1, 2]), ("random", vec![0, 1, 2])] {
        let mut rig = Rig::new(policy, 3);
        for other in 100..200 {
            rig.decoding(0, other, prompt(other, 10));
        }
        let used: std::collections::BTreeSet<_> =
            (0..50).map(|s| rig.route(s, prompt(s, 10)).0).collect();
        assert_eq!(Vec::from_iter(used), expected, "{policy}");
    }
}

#[test]
fn a_formula_decides_as_the_rule_that_it_spells_out() {
    let formula = "score = '(pending_prefill + uncached) * (requests + own)'\ntie_breaks = ['index']\nown = 1";
    let choices = |mut rig: Rig| -> Vec<u64> {
        (1..60).map(|n| rig.route(n, prompt(n % 7, 700 * n as u32 % 9000)).0).collect()
    };
    assert_eq!(choices(from_toml(formula, 4)), choices(Rig::new("lmetric_paper", 4)));
    assert_ne!(choices(from_toml(formula, 4)), choices(Rig::new("lmetric", 4)));
}

#[test]
fn llmd_affinity_keeps_a_warm_prompt_until_its_worker_is_eighteen_seconds_behind() {
    for (tokens, pending, expected) in [
        (10_000, 3, (0, "affinity")),
        (10_000, 4, (1, "rebalance")),
        (10_500, 1, (1, "least_loaded")),
    ] {
        let mut rig = Rig::new("llmd_affinity", 2);
        rig.add_worker(0, WorkerInfo::with_kv_tokens(1_000_000));
        rig.served(0, 1, prompt(1, 8192));
        for other in 10..10 + pending {
            rig.prefilling(0, other, prompt(other, 95_000));
        }
        assert_eq!(rig.route(1, prompt(1, tokens)), expected);
    }
}

#[test]
fn sticky_least_loaded_counts_idle_sessions_until_they_time_out() {
    let mut rig = Rig::new("sticky_least_loaded", 2);
    (1..=3).for_each(|session| rig.served(0, session, prompt(session, 100)));
    rig.pass(7000.0);
    rig.decoding(1, 4, prompt(4, 100));
    assert_eq!(rig.route(5, prompt(5, 100)), (1, "new_session"));
    assert_eq!(rig.route(1, prompt(1, 200)), (0, "affinity"));
    rig.pass(201.0);
    assert_eq!(rig.route(2, prompt(2, 200)), (0, "new_session"));
}

#[test]
fn dynamo_queue_holds_while_every_worker_is_busy_and_releases_in_the_order_set() {
    for (order, first) in [("wspt", 1), ("fcfs", 0)] {
        let mut rig =
            from_toml(&format!("rule = 'dynamo_queue'\nqueue_threshold = 1\norder = '{order}'"), 2);
        let running = rig.prefilling(0, 1, prompt(1, 9000));
        rig.prefilling(1, 2, prompt(2, 8192));
        assert_eq!(rig.route(3, prompt(3, 100)).0, 1);
        let held = [30_000, 20_000].map(|tokens| {
            rig.pass(1.0);
            rig.hold(prompt(tokens.into(), tokens))
        });
        rig.apply(Fact::FirstToken { request: running });
        assert!(
            matches!(rig.dispatcher.poll(rig.now)[..], [(request, _)] if request == held[first])
        );
    }
}
