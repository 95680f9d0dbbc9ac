use super::*;

#[test]
fn knowing_nothing_it_spreads_short_requests_and_holds_none() {
    let mut rig = Rig::new("leastdelay", 4);
    for session in 0..40 {
        assert_eq!(rig.route(session, prompt(session, 200)).1, "short_prefill");
    }
    assert!((0..4).all(|worker| rig.worker(worker).requests() == 10));
}

#[test]
fn a_warm_turn_waits_behind_a_short_prefill_and_flees_a_long_one() {
    for (in_the_way, expected) in [(4000, 0), (80_000, 1)] {
        let mut rig = Rig::new("leastdelay", 2);
        rig.served(0, 1, prompt(1, 16_384));
        rig.prefilling(0, 2, prompt(2, in_the_way));
        assert_eq!(rig.route(1, prompt(1, 17_000)).0, expected);
    }
}

#[test]
fn a_long_prefill_avoids_the_session_that_is_likelier_to_return_in_any_size_of_fleet() {
    for workers in [2, 70] {
        let mut rig = Rig::new("leastdelay", workers);
        rig.served(0, 0, prompt(0, 30_000));
        rig.served(1, 1, prompt(1, 30_000));
        rig.now = Duration::from_secs(3000);
        for worker in 2..workers {
            rig.decoding(worker, worker, prompt(worker, 100));
        }
        rig.served(0, 0, prompt(0, 30_000));
        assert_eq!(rig.route(99, prompt(99, 60_000)), (1, "long_prefill"));
    }
}

#[test]
fn held_prefills_go_in_order_and_wait_for_the_last_ones_reply() {
    let mut rig = Rig::new("leastdelay", 1);
    let first = rig.prefilling(0, 1, prompt(1, 40_000));
    let held = [2, 3].map(|family| rig.hold(prompt(family, 30_000)));
    rig.now = Duration::from_secs(2);
    rig.apply(Fact::FirstToken { request: first });
    assert_eq!(rig.dispatcher.poll(rig.now), []);
    rig.end(first, Outcome::Cancelled);
    assert_eq!([rig.next_release().0, rig.next_release().0], held);
}

#[test]
fn a_worker_that_is_always_decoding_delays_a_long_prefill_by_a_bounded_time() {
    let mut rig = Rig::new("leastdelay", 1);
    for session in 0..30 {
        rig.decoding(0, session, prompt(session, 100));
    }
    rig.decoding(0, 500, prompt(500, 30_000));
    rig.hold(prompt(501, 40_000));
    let prefill = rig.worker(0).costs().prefill_seconds(40_000, 0);
    let (_, dispatch) = rig.next_release();
    assert!(
        dispatch.decision == "long_prefill" && dispatch.waited.held().as_secs_f64() < 5.0 * prefill
    );
}

#[test]
fn a_worker_that_has_not_been_tried_is_not_taken_to_be_faster_than_one_that_has() {
    let mut rig = Rig::new("leastdelay", 2);
    let request = rig.prefilling(0, 1, prompt(1, 256));
    rig.now += Duration::from_secs(1);
    rig.apply(Fact::FirstToken { request });
    rig.now += Duration::from_secs(1);
    let usage = Usage { output_tokens: Some(10), ..Usage::default() };
    rig.apply(Fact::Ended { request, outcome: Outcome::Completed, usage });
    rig.add_worker(2, WorkerInfo::with_kv_tokens(KV_TOKENS));
    assert_eq!(rig.route(1, prompt(1, 320)).0, 0);
}

impl Rig {
    /// Serves requests side by side: a first token after one step, and five tokens more.
    fn serve_in_steps(&mut self, requests: &[RequestId], step: Duration) {
        self.now += step;
        requests.iter().for_each(|&request| self.apply(Fact::FirstToken { request }));
        self.now += 5 * step;
        let usage = Usage { output_tokens: Some(6), ..Usage::default() };
        for &request in requests {
            self.apply(Fact::Ended { request, outcome: Outcome::Completed, usage });
        }
    }
}

#[test]
fn a_short_chat_stays_where_it_is_warm_though_another_worker_has_seemed_faster() {
    let mut rig = Rig::new("leastdelay", 2);
    for (worker, step_ms) in [(0, 40), (1, 20)] {
        let request = rig.prefilling(worker, worker, prompt(worker, 128));
        rig.serve_in_steps(&[request], Duration::from_millis(step_ms));
    }
    assert_eq!(rig.route(0, prompt(0, 160)).0, 0);
}

#[test]
fn slow_steps_are_not_taken_for_long_prefills_once_many_have_passed_together() {
    let mut rig = Rig::new("leastdelay", 1);
    let crowd: Vec<_> = (0..200).map(|n| rig.prefilling(0, n, prompt(n, 400))).collect();
    rig.serve_in_steps(&crowd, Duration::from_millis(100));
    assert!(200.0 * rig.worker(0).costs().compute_seconds(400, 0) < 0.7);
}

#[test]
fn abandoned_replies_do_not_make_a_modest_prefill_look_long() {
    let mut rig = Rig::new("leastdelay", 1);
    for session in 0..20 {
        let request = rig.decoding(0, session, prompt(session, 100));
        let usage = Usage { output_tokens: Some(1), ..Usage::default() };
        rig.apply(Fact::Ended { request, outcome: Outcome::Cancelled, usage });
    }
    assert_eq!(rig.route(99, prompt(99, 8000)).1, "short_prefill");
}

#[test]
fn one_hit_that_was_not_foreseen_barely_moves_the_learned_cost_of_prefill() {
    let mut rig = Rig::new("leastdelay", 1);
    let mut serve = |session, millis| {
        let request = rig.prefilling(0, session, prompt(session, 50_000));
        rig.now += Duration::from_millis(millis);
        rig.apply(Fact::FirstToken { request });
        rig.end(request, Outcome::Completed);
        rig.worker(0).costs().prefill_seconds(50_000, 0)
    };
    let learned = (0..80).map(|session| serve(session, 2000)).last().unwrap();
    assert!(serve(99, 20) > 0.8 * learned);
}

#[test]
fn neither_a_refused_prompt_nor_an_empty_one_changes_who_is_thought_to_live_on_a_worker() {
    let score_after = |event: fn(&mut Rig)| {
        let mut rig = Rig::new("leastdelay", 1);
        rig.served(0, 1, prompt(1, 30_000));
        event(&mut rig);
        let arrival = rig.arrival(prompt(9, 60_000));
        rig.dispatcher.explain(rig.now, arrival.clone()).unwrap().appraisals[0].1.score
    };
    let refusal = |rig: &mut Rig| {
        let request = rig.prefilling(0, 2, prompt(2, 60_000));
        rig.end(request, Outcome::Failed);
    };
    assert_eq!(score_after(refusal), score_after(|_| {}));
    assert_eq!(score_after(|rig| rig.served(0, 1, Prefix::default())), score_after(|_| {}));
}

#[test]
fn warm_turns_stay_on_an_idle_fleet_whatever_their_first_turns_taught() {
    for stride in [1, 5, 7, 11] {
        let mut rig = Rig::new("leastdelay", 4);
        let turn = |rig: &mut Rig, session: u64, tokens| {
            let arrival = Arrival { streamed: false, ..rig.arrival(prompt(session, tokens)) };
            let (request, dispatch) = rig.send(arrival);
            (request, dispatch.worker)
        };
        let end = |rig: &mut Rig, request| {
            let usage = Usage { output_tokens: Some(2), ..Usage::default() };
            rig.dispatcher.attempt_ended(rig.now, request, AttemptEnd::Completed, usage);
        };
        let first = turn(&mut rig, 99, 10).0;
        rig.pass(0.002);
        end(&mut rig, first);
        let firsts = Vec::from_iter((0..12).map(|session| turn(&mut rig, session, 4000)));
        rig.pass(0.45);
        firsts.iter().for_each(|&(request, _)| end(&mut rig, request));
        for session in (0..12).map(|n| n * stride % 12) {
            let (request, worker) = turn(&mut rig, session, 4400);
            assert_eq!(worker, firsts[session as usize].1, "{stride} {session}");
            rig.pass(0.002);
            end(&mut rig, request);
        }
    }
}

#[test]
fn costs_are_learned_while_prompts_that_share_a_prefix_add_up_to_more_than_the_pool() {
    let mut rig = Rig::new("leastdelay", 1);
    (0..3).for_each(|twig| _ = rig.decoding(0, twig, branch(0, 40_000, twig + 1, 41_000)));
    let before = rig.worker(0).costs().prefill_seconds(50_000, 39_936);
    for twig in 10..40 {
        let request = rig.prefilling(0, twig, branch(0, 40_000, twig, 50_000));
        rig.pass(4.0 * before);
        rig.apply(Fact::FirstToken { request });
        rig.end(request, Outcome::Completed);
    }
    assert!(rig.worker(0).costs().prefill_seconds(50_000, 39_936) > 3.0 * before);
}
