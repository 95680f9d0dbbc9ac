use super::*;
use crate::prefix::Block;

#[test]
fn load_moves_from_prefill_to_decode_and_is_released_once() {
    let mut rig = Rig::new("leastwork", 1);
    rig.served(0, 1, prompt(1, 4096));
    let request = rig.prefilling(0, 1, prompt(1, 5000));
    assert_eq!(rig.load(0), (1, 904, 0));
    rig.apply(Fact::FirstToken { request });
    rig.apply(Fact::FirstToken { request });
    assert_eq!(rig.load(0), (1, 0, 5000));
    rig.decoding(0, 2, prompt(2, 100));
    rig.end(request, Outcome::Completed);
    rig.end(request, Outcome::Cancelled);
    assert_eq!(rig.load(0), (1, 0, 100));
}

#[test]
fn an_unstreamed_prefill_is_booked_only_for_as_long_as_it_should_take() {
    let mut rig = Rig::new("leastwork", 1);
    let arrival = Arrival { streamed: false, ..rig.arrival(prompt(1, 20_000)) };
    rig.send(arrival);
    let expected = Duration::from_secs_f64(rig.worker(0).costs().prefill_seconds(20_000, 0));
    rig.dispatcher.catch_up(expected / 2);
    assert_eq!(rig.load(0), (1, 20_000, 0));
    rig.dispatcher.catch_up(expected * 2);
    assert_eq!(rig.load(0), (1, 0, 20_000));
}

#[test]
fn a_prefix_is_booked_where_it_was_served_not_where_it_failed() {
    let mut rig = Rig::new("leastwork", 2);
    let failed = rig.prefilling(0, 1, prompt(1, 4096));
    rig.end(failed, Outcome::Failed);
    rig.served(1, 1, prompt(1, 4096));
    assert_eq!(rig.hits(prompt(1, 4096)), [0, 4096]);
}

#[test]
fn a_restarted_worker_is_cold_and_keeps_its_counts() {
    let mut rig = Rig::new("leastwork", 1);
    let request = rig.decoding(0, 1, prompt(1, 4096));
    rig.apply(Fact::CacheCleared { worker: WorkerId(0) });
    assert_eq!(rig.load(0), (1, 0, 4096));
    rig.end(request, Outcome::Failed);
    assert_eq!(rig.hits(prompt(1, 4096)), [0]);
}

#[test]
fn a_worker_that_comes_back_is_not_charged_for_its_old_requests() {
    let mut rig = Rig::new("leastwork", 1);
    let old = rig.decoding(0, 1, prompt(1, 4096));
    rig.dispatcher.remove_worker(rig.now, WorkerId(0));
    rig.add_worker(0, WorkerInfo::with_kv_tokens(KV_TOKENS));
    rig.decoding(0, 2, prompt(2, 100));
    rig.end(old, Outcome::Completed);
    assert_eq!(rig.load(0), (1, 0, 100));
}

#[test]
fn explaining_changes_nothing_and_agrees_with_the_decision() {
    let mut rig = Rig::new("leastwork", 4);
    for family in 0..10 {
        let arrival = rig.arrival(prompt(family, 1000));
        let explained = rig.dispatcher.explain(rig.now, arrival.clone()).unwrap().choice;
        assert_eq!(rig.dispatcher.explain(rig.now, arrival.clone()).unwrap().choice, explained);
        let (_, Dispatch { worker, decision, .. }) = rig.send(arrival);
        assert_eq!(explained, Choice::Send { worker, decision, prefill: PrefillPlace::Local });
    }
}

#[test]
fn a_refused_prompt_gives_back_the_room_that_it_took_unless_the_cache_was_lost_meanwhile() {
    for (is_cleared, hit) in [(false, 40_960), (true, 0)] {
        let mut rig = Rig::new("leastwork", 1);
        (1..=2).for_each(|session| rig.served(0, session, prompt(session, 40_960)));
        let refused = rig.prefilling(0, 3, prompt(3, 150_000));
        assert_eq!(rig.hits(prompt(1, 40_960)), [0]);
        if is_cleared {
            rig.apply(Fact::CacheCleared { worker: WorkerId(0) });
        }
        rig.end(refused, Outcome::Failed);
        assert_eq!([1, 2].map(|session| rig.hits(prompt(session, 40_960))[0]), [hit; 2]);
    }
}

#[test]
fn refused_prompts_leave_the_cache_as_it_was_whatever_passed_meanwhile() {
    let tiny_blocks = (1..5000).map(|n| Block::exact(n.into(), 4 * n));
    let tiny_blocks = Prefix::from_blocks(tiny_blocks.collect());
    for policy in ["leastwork", "leastdelay"] {
        for bad in [prompt(9, 60_000), prompt(9, 900_000), tiny_blocks.clone()] {
            let mut rig = Rig::new(policy, 1);
            (1..=2).for_each(|session| rig.served(0, session, prompt(session, 30_720)));
            let refused = [7, 8].map(|session| rig.prefilling(0, session, bad.clone()));
            rig.served(0, 3, prompt(3, 30_720));
            refused.into_iter().for_each(|request| rig.end(request, Outcome::Failed));
            let hits = [1, 2, 3].map(|session| rig.hits(prompt(session, 30_720))[0]);
            assert_eq!((hits, rig.hits(bad.clone())), ([30_720; 3], vec![0]), "{policy}");
        }
    }
}

#[test]
fn the_working_set_is_what_is_in_flight_and_what_has_returned_and_is_lately_idle() {
    let mut rig = Rig::new("leastwork", 2);
    let working_sets = |rig: &Rig| {
        [0, 1].map(|n| rig.dispatcher.router().working_set_tokens(rig.now, rig.worker(n)))
    };
    let context = |session, tokens| branch(0, 2048, session, tokens);
    (1..=3).for_each(|session| rig.served(0, session, context(session, 50_000)));
    assert_eq!(working_sets(&rig), [0, 0], "none has returned");
    (1..=3).for_each(|session| rig.served(0, session, context(session, 60_000)));
    assert_eq!(working_sets(&rig), [3 * 60_000 - 2 * 2048, 0]);
    rig.pass(30.0);
    rig.decoding(1, 1, context(1, 70_000));
    assert_eq!(working_sets(&rig), [2 * (60_000 - 2048), 70_000]);
    rig.pass(45.0);
    assert_eq!(working_sets(&rig), [0, 70_000]);
}

#[test]
fn a_policys_terms_add_up_to_its_score() {
    for policy in ["leastdelay", "leastwork_kappa", "dynamo", "dynamo_queue", "llmd"] {
        let mut rig = Rig::new(policy, 2);
        rig.decoding(0, 1, prompt(1, 40_000));
        rig.prefilling(0, 2, prompt(2, 40_000));
        let arrival = rig.arrival(prompt(1, 70_000));
        let explanation = rig.dispatcher.explain(rig.now, arrival).unwrap();
        for (_, Appraisal { score, terms, .. }) in explanation.appraisals {
            let sum: f64 = terms.iter().map(|(_, value)| value).sum();
            assert!(terms.len() > 1 && (sum / score.keys()[0] - 1.0).abs() < 1e-9, "{policy}");
        }
    }
}

#[test]
fn a_request_with_no_prompt_leaves_its_session_where_it_was() {
    let mut rig = Rig::new("sticky", 2);
    rig.served(0, 1, prompt(1, 4096));
    rig.served(1, 1, Prefix::default());
    assert_eq!(rig.route(1, prompt(1, 5000)), (0, "affinity"));
}

#[test]
fn the_time_that_a_cancelled_prefill_had_is_not_credited_to_the_next() {
    let mut rig = Rig::new("leastwork", 1);
    let [first, _, last] = [1, 2, 3].map(|n| rig.prefilling(0, n, prompt(n, 30_000)));
    let each = rig.worker(0).costs().prefill_seconds(30_000, 0);
    rig.now = Duration::from_secs_f64(each / 2.0);
    for (cancelled, prefills_left) in [(last, 1.5), (first, 1.0)] {
        rig.end(cancelled, Outcome::Cancelled);
        assert!((rig.worker(0).backlog_seconds(rig.now) / each - prefills_left).abs() < 1e-6);
    }
}

#[test]
fn an_impossible_count_of_output_tokens_is_ignored() {
    let mut rig = Rig::new("leastwork", 1);
    rig.served(0, 1, prompt(1, 4096));
    let request = rig.decoding(0, 2, prompt(2, 100));
    let usage = Usage { output_tokens: Some(u32::MAX), ..Usage::default() };
    rig.apply(Fact::Ended { request, outcome: Outcome::Completed, usage });
    assert_eq!(rig.hits(prompt(1, 4096)), [4096]);
}
