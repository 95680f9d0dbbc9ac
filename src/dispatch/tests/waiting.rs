//! A request that waits is never lost, jumped or forgotten.

use super::*;

/// Its one worker is busy, so that every other request is held.
fn busy(change: impl FnOnce(&mut DispatchSettings)) -> (Rig, RequestId) {
    let mut rig = Rig::with(1, "idle", change);
    let (running, _) = rig.send(100);
    (rig, running)
}

#[test]
fn a_freed_worker_releases_only_the_best_ranked_request() {
    let (mut rig, running) = busy(|_| ());
    rig.hold(900);
    let short = rig.hold(200);
    rig.pass(seconds(3));
    rig.serve(running);
    let [(request, Answer::Send(dispatch))] = rig.pass(Duration::ZERO)[..] else { panic!() };
    assert_eq!((request, dispatch.waited.of(WaitReason::Room)), (short, seconds(3)));
    assert_eq!(rig.dispatcher.held(), 1);
}

#[test]
fn no_policy_can_hold_for_ever() {
    let (mut rig, _) = busy(|_| ());
    let held = rig.hold(500);
    assert_eq!(rig.pass(seconds(179)), []);
    let [(request, Answer::Send(dispatch))] = rig.pass(seconds(1))[..] else { panic!() };
    assert_eq!((request, dispatch.decision), (held, "hold_limit"));
    assert_eq!(rig.dispatcher.next_wake(), None);
}

#[test]
fn time_held_before_an_earlier_attempt_counts_towards_the_longest_hold() {
    let mut rig = Rig::new(2, "idle");
    (0..2).for_each(|_| _ = rig.send(100));
    let held = rig.hold(500);
    assert_eq!(rig.pass(seconds(180)).len(), 1);
    let Next::Retry(Answer::Send(second)) = rig.fail(held, status(503)) else { panic!() };
    assert_eq!((second.decision, second.waited.held()), ("hold_limit", seconds(180)));
}

#[test]
fn at_the_limit_on_held_requests_a_newcomer_is_denied_unless_it_has_the_better_claim() {
    let (mut rig, _) = busy(|settings| settings.queue.max_held = 3);
    let held = [500, 600, 700].map(|tokens| rig.hold(tokens));
    let newcomer = rig.arrival(100);
    assert_eq!(denial_of(rig.ask(&newcomer)), Some(Denial::HoldFull(3)));
    let other_tenant = Class { tenant: TenantId(1), ..Class::default() };
    for (class, displaced) in [(other_tenant, 2), (Class { priority: -1, ..Class::default() }, 1)] {
        let arrival = Arrival { class, ..rig.arrival(100) };
        assert_eq!(rig.ask(&arrival), Answer::Wait);
        let denied = Answer::Denied(Denial::HoldFull(3), Waited::default());
        assert_eq!(rig.pass(Duration::ZERO), [(held[displaced], denied)]);
    }
    assert_eq!((rig.dispatcher.held(), rig.dispatcher.in_flight()), (3, 1));
}

#[test]
fn a_withdrawn_request_is_never_sent() {
    let (mut rig, running) = busy(|_| ());
    let held = rig.hold(500);
    assert!(rig.dispatcher.withdraw(rig.now, held).is_some());
    rig.serve(running);
    assert_eq!((rig.released(), rig.dispatcher.in_flight()), (vec![], 0));
}

#[test]
fn a_new_policy_takes_over_the_held_requests_a_few_at_a_time() {
    let (mut rig, _) = busy(|_| ());
    (1..=500).for_each(|tokens| _ = rig.hold(tokens));
    rig.dispatcher.set_policy(rig.now, PolicySpec::preset("leastwork").unwrap().build());
    let at_once = rig.dispatcher.poll(rig.now).len();
    assert!(at_once <= 64 && at_once + rig.released().len() == 500, "{at_once}");
}

#[test]
fn a_held_request_goes_to_a_worker_that_joins_if_that_has_its_model() {
    let mut rig = Rig::new(1, "leastdelay");
    rig.add(1, serving(&[1]));
    rig.send(90_000);
    let held = rig.hold(60_000);
    rig.add(2, serving(&[1]));
    rig.dispatcher.add_worker(rig.now, WorkerId(3), WorkerInfo::with_kv_tokens(KV_TOKENS));
    assert_eq!(rig.released(), []);
    rig.add(3, serving(&[0]));
    assert_eq!(rig.released(), [(held, 3)]);
}

#[test]
fn a_held_request_waits_while_its_last_worker_is_replaced() {
    let departures: [fn(&mut Rig); 3] = [
        |rig| rig.dispatcher.remove_worker(rig.now, WorkerId(0)),
        |rig| rig.dispatcher.set_draining(rig.now, WorkerId(0), true),
        |rig| (0..3).for_each(|_| rig.probe(0, ProbeResult::Refused(String::new()))),
    ];
    for depart in departures {
        let (mut rig, running) = busy(|_| ());
        rig.add(1, serving(&[1]));
        let held = rig.hold(500);
        depart(&mut rig);
        rig.end(running, AttemptEnd::Cancelled);
        assert_eq!(rig.pass(seconds(170)), []);
        assert_eq!(rig.dispatcher.waiting_for(WaitReason::Worker), 1);
        rig.add(2, serving(&[0]));
        assert_eq!(rig.released(), [(held, 2)]);
    }
}

#[test]
fn a_request_waits_for_a_worker_only_until_its_limit() {
    let (mut rig, _) = busy(|_| ());
    let held = rig.hold(500);
    rig.pass(seconds(100));
    rig.dispatcher.remove_worker(rig.now, WorkerId(0));
    let waited = Waited::default().and(WaitReason::Room, seconds(100));
    let waited = waited.and(WaitReason::Worker, seconds(80));
    assert_eq!(rig.pass(seconds(200)), [(held, Answer::Denied(Denial::NoWorker, waited))]);
}

#[test]
fn a_held_request_that_is_released_to_a_dead_worker_waits_for_its_restart() {
    let (mut rig, running) = busy(|settings| settings.failover.retries = 0);
    let held = rig.hold(500);
    rig.pass(seconds(1));
    rig.end(running, AttemptEnd::BrokeOff(broken()));
    assert_eq!(rig.released(), [(held, 0)]);
    assert_eq!(rig.fail(held, AttemptError::NotListening), Next::Retry(Answer::Wait));
    assert_eq!(rig.pass(seconds(60)), []);
    rig.probe(0, ProbeResult::Passed);
    assert_eq!(rig.released(), [(held, 0)]);
}

#[test]
fn a_held_request_that_its_last_worker_fails_waits_for_a_successor_unless_the_worker_is_well() {
    for is_shutting_down in [true, false] {
        let (mut rig, running) = busy(|_| ());
        let held = rig.hold(500);
        rig.pass(seconds(1));
        rig.serve(running);
        rig.released();
        assert_eq!(rig.fail(held, status(500)), Next::Retry(Answer::Wait));
        assert_eq!(rig.pass(seconds(30)), []);
        if is_shutting_down {
            rig.probe(0, ProbeResult::Refused(String::new()));
            assert_eq!(rig.pass(seconds(140)), []);
            rig.probe(0, ProbeResult::Passed);
            assert_eq!(rig.released(), [(held, 0)]);
        } else {
            rig.carry(|_| None);
            assert_eq!(denial_of(rig.pass(Duration::ZERO)[0].1), Some(Denial::NoWorker));
        }
    }
}

#[test]
fn a_newcomer_does_not_pass_a_request_that_waits_for_a_full_worker() {
    let (mut rig, running) = busy(|_| ());
    let held = rig.hold(500);
    rig.pass(seconds(1));
    rig.serve(running);
    rig.released();
    assert_eq!(rig.fail(held, AttemptError::Full), Next::Retry(Answer::Wait));
    rig.hold(900);
    assert_eq!(rig.pass(seconds(1))[0].0, held);
}

#[test]
fn a_request_far_back_in_its_line_is_not_left_beside_an_idle_worker() {
    struct OnlyLong;
    impl Policy for OnlyLong {
        fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
            WaitForIdle.score(scene, candidate)
        }

        fn choose(&self, scene: &Scene<'_>) -> Choice {
            let for_ever = Choice::hold_for(HoldReason::Room, Duration::MAX, Duration::ZERO);
            if scene.tokens() < 900 { for_ever } else { WaitForIdle.choose(scene) }
        }
    }
    let (mut rig, running) = busy(|_| ());
    rig.dispatcher.set_policy(rig.now, Box::new(OnlyLong));
    (0..10).for_each(|_| _ = rig.hold(100));
    let long = rig.hold(900);
    rig.pass(seconds(5));
    rig.serve(running);
    assert_eq!(rig.pass(seconds(2))[0].0, long);
}

#[test]
fn a_long_prompt_waits_for_a_long_context_that_is_being_replaced() {
    let (mut rig, _) = busy(|_| ());
    rig.add(0, with_context(0, 64_000));
    rig.add(1, with_context(0, 8000));
    let mut long = rig.arrival(30_000);
    long.needs.context = 30_000;
    assert_eq!(rig.ask(&long), Answer::Wait);
    rig.dispatcher.remove_worker(rig.now, WorkerId(0));
    assert_eq!(rig.pass(seconds(60)), []);
    rig.add(2, with_context(0, 64_000));
    assert_eq!(rig.released(), [(long.request, 2)]);
}

#[test]
fn a_model_that_was_served_lately_is_unavailable_and_not_unknown() {
    let mut rig = Rig::new(1, "leastdelay");
    rig.add(1, serving(&[1]));
    rig.dispatcher.remove_worker(rig.now, WorkerId(0));
    let denial = |rig: &mut Rig, model| {
        let mut arrival = rig.arrival(100);
        arrival.needs.model = Some(ModelId(model));
        denial_of(rig.ask(&arrival))
    };
    assert_eq!(denial(&mut rig, 0), Some(Denial::NoWorker));
    assert_eq!(denial(&mut rig, 2), Some(Denial::UnknownModel));
    rig.add(1, serving(&[3]));
    assert_eq!(denial(&mut rig, 1), Some(Denial::NoWorker));
    rig.pass(seconds(3600));
    assert_eq!(denial(&mut rig, 0), Some(Denial::UnknownModel));
}

#[test]
fn at_shutdown_a_request_is_denied_if_it_can_still_have_a_status_and_else_is_sent() {
    let (mut rig, _) = busy(|settings| settings.queue.max_in_flight = 1);
    let [early, late] = [5, 50].map(|due| {
        let arrival = Arrival { status_due: seconds(due), ..rig.arrival(500) };
        assert_eq!(rig.ask(&arrival), Answer::Wait);
        arrival.request
    });
    rig.pass(seconds(10));
    rig.dispatcher.shut_down(rig.now);
    let answers = rig.pass(Duration::ZERO).into_iter().map(|(id, answer)| (id, denial_of(answer)));
    assert_eq!(Vec::from_iter(answers), [(early, None), (late, Some(Denial::ShuttingDown))]);
    let uploading = rig.arrival(100);
    assert_eq!(denial_of(rig.ask(&uploading)), Some(Denial::ShuttingDown));
}

#[test]
fn a_clients_retry_goes_on_with_its_wait_and_keeps_its_place() {
    let mut rig = Rig::with(1, "leastdelay", |settings| settings.queue.max_hold = seconds(10));
    rig.send(95_000);
    let mut ours = rig.arrival(60_000);
    for _ in 0..2 {
        assert_eq!(rig.ask(&ours), Answer::Wait);
        assert_eq!(rig.pass(seconds(4)), []);
        rig.dispatcher.withdraw(rig.now, ours.request);
        ours = rig.again(&ours);
    }
    rig.hold(60_000);
    assert_eq!(rig.ask(&ours), Answer::Wait);
    assert_eq!(rig.dispatcher.queue.first(|_| true), Some((Duration::ZERO, ours.request)));
    let [(request, Answer::Send(dispatch))] = rig.pass(seconds(2))[..] else { panic!() };
    assert!(request == ours.request && dispatch.waited.held() <= seconds(2));

    rig.serve(request);
    rig.pass(seconds(10));
    let repeated = rig.again(&ours);
    rig.ask(&repeated);
    assert!(rig.dispatcher.requests[&repeated.request].inherited.is_none());
}

#[test]
fn retries_teach_the_policy_nothing_of_when_sessions_return() {
    // The harm of evicting a session rests on the chance that it will be back.
    let harm_after = |tries: usize| {
        let mut rig = Rig::new(1, "leastdelay");
        for _ in 0..40 {
            let arrival = rig.arrival(1000);
            for is_last in (1..=tries).map(|number| number == tries) {
                let arrival = rig.again(&arrival);
                worker_of(rig.ask(&arrival));
                rig.end(
                    arrival.request,
                    if is_last { AttemptEnd::Completed } else { AttemptEnd::Cancelled },
                );
                rig.pass(seconds(if is_last { 100 - tries as u64 } else { 1 }));
            }
        }
        let (resting, _) = rig.send(80_000);
        rig.end(resting, AttemptEnd::Completed);
        let newcomer = rig.arrival(80_000);
        let explanation = rig.dispatcher.explain(rig.now, newcomer).unwrap();
        explanation.appraisals[0].1.terms.iter().find(|(name, _)| *name == "evicted").unwrap().1
    };
    let once = harm_after(1);
    let retried = harm_after(3);
    assert!(once > 0.0 && (retried / once - 1.0).abs() < 0.05, "{once} {retried}");
}

#[test]
fn an_urgent_request_blocks_only_the_workers_that_it_can_use() {
    let mut rig = Rig::new(2, "leastdelay");
    rig.add(0, serving(&[0, 1]));
    let answers = [90_000, 60_000].map(|tokens| {
        let mut urgent = rig.arrival(tokens);
        (urgent.class.priority, urgent.needs.model) = (-1, Some(ModelId(1)));
        rig.ask(&urgent) == Answer::Wait
    });
    assert_eq!(answers, [false, true]);
    assert_eq!(rig.send(3000).1, 1);
    rig.dispatcher.set_draining(rig.now, WorkerId(1), true);
    rig.hold(3000);
}

#[test]
fn one_adapters_backlog_does_not_hide_a_request_that_has_other_workers() {
    let mut rig = Rig::new(2, "idle");
    rig.add(0, serving(&[0, 1]));
    let running = [rig.send(100), rig.send(100)];
    for tokens in 1..50 {
        let mut arrival = rig.arrival(tokens);
        arrival.needs.model = Some(ModelId(1));
        rig.ask(&arrival);
    }
    let held = rig.hold(900);
    rig.serve(running.iter().find(|(_, worker)| *worker == 1).unwrap().0);
    assert_eq!(rig.released(), [(held, 1)]);
}

#[test]
fn a_change_offers_a_few_requests_however_many_tenants_wait() {
    struct Counting(Arc<parking_lot::Mutex<usize>>);
    impl Policy for Counting {
        fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
            WaitForIdle.score(scene, candidate)
        }

        fn choose(&self, scene: &Scene<'_>) -> Choice {
            *self.0.lock() += 1;
            WaitForIdle.choose(scene)
        }
    }
    let ((mut rig, running), offers) = (busy(|_| ()), Arc::default());
    rig.dispatcher.set_policy(rig.now, Box::new(Counting(Arc::clone(&offers))));
    for tenant in (0..5000).map(|request| TenantId(request % 1000)) {
        let arrival = Arrival { class: Class { tenant, ..Class::default() }, ..rig.arrival(100) };
        rig.ask(&arrival);
    }
    *offers.lock() = 0;
    rig.dispatcher.first_token(rig.now, running);
    assert_eq!((rig.released(), *offers.lock()), (vec![], 16));
}

#[test]
fn a_prompt_that_is_estimated_to_fit_no_worker_is_not_held() {
    let mut rig = Rig::new(0, "idle");
    rig.add(0, with_context(0, 10_000));
    rig.send(100);
    rig.hold(9_900);
    rig.send(10_500);
}
