//! How many attempts a request gets, and where.

use super::*;

#[test]
fn each_retry_goes_to_another_worker_up_to_the_limit() {
    for (workers, retries, attempts) in [(8, 3, 4), (2, 3, 2), (8, 0, 1)] {
        let mut rig = Rig::with(workers, "sticky", |settings| settings.failover.retries = retries);
        assert_eq!(rig.carry(|_| Some(status(503))), Vec::from_iter(0..attempts));
    }
}

#[test]
fn an_error_that_any_worker_would_give_is_not_retried() {
    let mut rig = Rig::new(4, "round_robin");
    let (request, _) = rig.send(100);
    assert_eq!(rig.fail(request, status(400)), Next::Done);
}

#[test]
fn workers_that_are_not_there_use_up_no_retries() {
    assert_eq!(Rig::new(7, "round_robin").carry(|_| Some(AttemptError::NotListening)).len(), 7);
}

#[test]
fn workers_that_are_down_are_a_last_resort_and_draining_ones_are_none() {
    let mut rig = Rig::new(2, "round_robin");
    (0..3).for_each(|_| rig.probe(0, ProbeResult::Failed(String::new())));
    assert_eq!([rig.send(10).1, rig.send(10).1], [1, 1]);
    rig.dispatcher.set_draining(rig.now, WorkerId(1), true);
    assert_eq!(rig.carry(|_| Some(status(503))), [0]);
}

#[test]
fn retries_after_error_replies_run_out_and_come_back() {
    let mut rig = Rig::new(4, "round_robin");
    let attempts: usize = (0..500).map(|_| rig.carry(|_| Some(status(503))).len()).sum();
    // A fifth of the requests, and 10 for each second of the budget's 10.
    assert_eq!(attempts, 500 + 100 + 100);
    assert_eq!(rig.carry(|_| Some(AttemptError::Empty)).len(), 4);
    rig.pass(seconds(10));
    assert_eq!(rig.carry(|_| Some(status(503))).len(), 4);
}

#[test]
fn a_request_under_which_two_workers_have_died_goes_to_no_third_however_often_it_is_sent() {
    for (error, tokens) in [(broken(), 100), (AttemptError::EngineDied, 0)] {
        let mut rig = Rig::new(6, "round_robin");
        // One with no prompt, such as an audio file, is known by its body.
        let poison = Arrival { body_digest: Some(7), ..rig.arrival(tokens) };
        let (killed, _) = rig.carry_as(&poison, |_| Some(error.clone()));
        assert_eq!(killed.len(), 2);
        let at_once = rig.again(&poison);
        assert_eq!(denial_of(rig.ask(&at_once)), Some(Denial::KillsWorkers));
        assert_eq!(
            rig.dispatcher.due_probes(rig.now),
            Vec::from_iter(killed.iter().map(|&n| WorkerId(n)))
        );
        killed.iter().for_each(|&worker| rig.probe(worker, ProbeResult::Refused(String::new())));
        let retry = rig.again(&poison);
        assert_eq!(denial_of(rig.ask(&retry)), Some(Denial::KillsWorkers));
        rig.pass(seconds(60));
        assert!(rig.carry_as(&retry, |_| None).1);
    }
}

#[test]
fn deaths_in_mid_reply_count_across_a_clients_retries_but_breaks_with_no_death_do_not() {
    for (probe, third) in [
        (ProbeResult::Refused(String::new()), Some(Denial::KillsWorkers)),
        (ProbeResult::Passed, None),
    ] {
        let mut rig = Rig::new(6, "sticky");
        let mut arrival = rig.arrival(100);
        for _ in 0..2 {
            let worker = worker_of(rig.ask(&arrival));
            rig.dispatcher.first_token(rig.now, arrival.request);
            rig.end(arrival.request, AttemptEnd::BrokeOff(broken()));
            rig.pass(seconds(1));
            rig.probe(worker, probe.clone());
            arrival = rig.again(&arrival);
        }
        assert_eq!(denial_of(rig.ask(&arrival)), third);
    }
}

#[test]
fn a_request_that_has_hung_two_workers_goes_to_no_third_though_they_pass_their_probes() {
    let mut rig = Rig::new(6, "round_robin");
    let poison = rig.arrival(100);
    let timeout = Timeouts::DEFAULT.to_begin(true);
    let (hung, _) = rig.carry_as(&poison, |_| Some(AttemptError::Silent(timeout)));
    rig.pass(seconds(1));
    hung.iter().for_each(|&worker| rig.probe(worker, ProbeResult::Passed));
    let retry = rig.again(&poison);
    assert_eq!((hung.len(), denial_of(rig.ask(&retry))), (2, Some(Denial::KillsWorkers)));
}

#[test]
fn a_route_that_every_worker_denies_to_one_request_is_held_against_none() {
    let mut rig = Rig::new(4, "round_robin");
    rig.carry(|_| Some(AttemptError::NoRoute { code: 404 }));
    assert_eq!([(); 4].map(|()| rig.carry(|_| None)[0]), [0, 1, 2, 3]);
}

#[test]
fn a_request_with_no_model_finds_the_one_worker_that_has_its_route() {
    let mut rig = Rig::with(0, "round_robin", |settings| settings.failover.retries = 0);
    (0..30).for_each(|worker| rig.add(worker, with_context(0, 8000)));
    rig.add(30, with_context(1, 512));
    let no_route = |worker| (worker < 30).then_some(AttemptError::NoRoute { code: 404 });
    let attempts = Vec::from_iter((0..40).map(|_| {
        let needs = Needs { route: RouteId(1), context: 600, ..Needs::default() };
        let rerank = Arrival { needs, ..rig.arrival(100) };
        let (tried, is_served) = rig.carry_as(&rerank, no_route);
        assert!(is_served && tried.len() <= 2);
        tried.len()
    }));
    assert_eq!(attempts[30..], [1; 10]);
    assert!(rig.states().split(' ').all(|state| state == "serving"));
    assert!(rig.send(100).1 < 30, "the others still have their own routes");
}

#[test]
fn a_prompt_that_is_too_long_goes_only_to_a_longer_context() {
    let mut rig = Rig::new(0, "sticky");
    for (worker, context) in [(0, 8000), (1, 8000), (2, 32_000)] {
        rig.add(worker, with_context(0, context));
    }
    assert_eq!(rig.carry(|_| Some(AttemptError::TooLong { code: 400 })), [0, 2]);
}
