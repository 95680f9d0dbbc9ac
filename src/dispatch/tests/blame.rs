//! Which failures take a worker out, and for how long.

use std::cell::Cell;

use super::*;

const TENTH: Duration = Duration::from_millis(100);

fn too_many(rest: u64) -> AttemptError {
    AttemptError::Status { code: 429, retry_after: Some(seconds(rest)) }
}

impl Rig {
    /// Carries requests 100 ms apart. Returns how many failed, and how many worker 0 was tried for.
    fn load(&mut self, count: usize, error_of: impl Fn(u64) -> Option<AttemptError>) -> [usize; 2] {
        let mut counts = [0; 2];
        for _ in 0..count {
            let arrival = self.arrival(100);
            let (tried, is_served) = self.carry_as(&arrival, &error_of);
            counts[0] += usize::from(!is_served);
            counts[1] += usize::from(tried.contains(&0));
            self.pass(TENTH);
        }
        counts
    }

    /// Sends a stream, which breaks after its first token on the workers that pass a test.
    fn stream(&mut self, arrival: &Arrival, breaks_on: impl Fn(u64) -> bool) {
        let breaks = breaks_on(worker_of(self.ask(arrival)));
        self.dispatcher.first_token(self.now, arrival.request);
        let error = AttemptEnd::BrokeOff(AttemptError::InReply { code: 500 });
        self.end(arrival.request, if breaks { error } else { AttemptEnd::Completed });
        self.pass(TENTH);
    }

    fn time_out(&mut self, request: RequestId) -> Next {
        self.pass(seconds(600));
        let error = self.dispatcher.check_silence(self.now, request, None, true).unwrap_err();
        self.fail(request, error)
    }
}

#[test]
fn errors_count_against_a_worker_only_if_another_serves_the_same_requests() {
    let mut rig = Rig::new(2, "round_robin");
    (0..12).for_each(|_| _ = rig.carry(|_| Some(status(500))));
    assert_eq!(rig.states(), "serving serving");
    (0..12).for_each(|_| _ = rig.carry(|worker| (worker == 0).then(|| status(500))));
    rig.pass(seconds(9));
    assert_eq!(rig.states(), "ejected serving");
    rig.pass(seconds(1));
    assert_eq!(rig.states(), "serving serving");
}

#[test]
fn our_own_lack_of_files_is_no_workers_fault() {
    let mut rig = Rig::new(2, "round_robin");
    rig.load(12, |worker| (worker == 0).then(|| AttemptError::OutOfFiles(String::new())));
    assert_eq!(rig.states(), "serving serving");
}

#[test]
fn one_that_fails_everything_costs_two_requests_whatever_it_says() {
    let aborted = AttemptError::Aborted { keeps_output: false };
    let statuses = [400, 401, 404, 422, 501].map(status);
    for error in statuses.into_iter().chain([AttemptError::Empty, aborted]) {
        for policy in ["leastdelay", "sticky"] {
            let mut rig = Rig::new(4, policy);
            let [failed, attempts] = rig.load(600, |worker| (worker == 0).then(|| error.clone()));
            // Five to be sure, and one after each ejection.
            assert!(failed <= 2 && attempts <= 7, "{error}, {policy}: {failed} {attempts}");
            assert!(rig.states().starts_with("ejected"));
        }
    }
}

#[test]
fn one_that_fails_every_other_request_is_taken_out_too() {
    let mut rig = Rig::new(4, "round_robin");
    let fails = Cell::new(true);
    rig.load(40, |worker| (worker == 0 && fails.replace(!fails.get())).then(|| status(500)));
    assert_eq!(rig.states(), "ejected serving serving serving");
}

#[test]
fn no_more_than_half_of_a_pool_is_taken_out() {
    let mut rig = Rig::new(4, "round_robin");
    (4..8).for_each(|worker| rig.add(worker, serving(&[1])));
    rig.load(40, |worker| (worker < 3).then(|| status(500)));
    assert_eq!(rig.states().matches("ejected").count(), 2);
}

#[test]
fn what_every_worker_refuses_ejects_nobody_and_is_seldom_asked_twice() {
    for policy in ["round_robin", "sticky"] {
        let mut rig = Rig::new(4, policy);
        rig.load(100, |_| None);
        let mut attempts = 0;
        for _ in 0..300 {
            attempts += rig.carry(|_| Some(status(400))).len();
            assert_eq!(rig.states(), "serving serving serving serving");
        }
        assert!(attempts < 350, "{policy}: {attempts}");
    }
}

#[test]
fn with_retries_off_it_takes_a_run_of_errors_that_no_other_worker_has() {
    for (error, requests) in [(status(401), 140), (status(500), 60)] {
        let mut rig = Rig::with(4, "round_robin", |settings| settings.failover.retries = 0);
        rig.load(40, |_| None);
        rig.load(100, |_| Some(error.clone()));
        assert_eq!(rig.ejections(), 0, "{error}");
        rig.load(100, |_| None);
        rig.load(requests, |worker| (worker == 0).then(|| error.clone()));
        assert!(rig.states().starts_with("ejected"), "{error}");
    }
}

#[test]
fn a_client_that_breaks_its_own_streams_ejects_nobody() {
    for policy in ["leastdelay", "sticky", "cache_aware"] {
        let prompts: [fn(u32) -> crate::Prefix; 3] = [
            |_| prompt(0, 2000),
            |turn| prompt(0, 2000 + 600 * turn),
            |turn| branch(0, 2048, 1000 + u64::from(turn), 2200),
        ];
        for (kind, others_between) in (0..3).flat_map(|kind| [(kind, 0), (kind, 2)]) {
            let mut rig = Rig::new(4, policy);
            rig.load(40, |_| None);
            for turn in 0..30 {
                let bad = Arrival { prefix: Arc::new(prompts[kind](turn)), ..rig.arrival(0) };
                rig.pass(seconds(2));
                rig.stream(&bad, |_| true);
                rig.load(others_between, |_| None);
            }
            assert_eq!(rig.ejections(), 0, "{policy} {kind} {others_between}");
        }
    }
}

#[test]
fn one_session_ejects_nobody_however_its_bad_prompts_differ() {
    for (policy, mends_each) in [("sticky", false), ("sticky", true), ("leastdelay", true)] {
        let mut rig = Rig::new(4, policy);
        rig.load(40, |_| None);
        for _ in 0..30 {
            let bad = Arrival { session: Some(crate::routing::SessionId(7)), ..rig.arrival(300) };
            rig.stream(&bad, |_| true);
            if mends_each {
                let request = rig.arrival(0).request;
                rig.stream(&Arrival { request, body_digest: Some(1), ..bad }, |_| false);
            }
        }
        assert_eq!(rig.ejections(), 0, "{policy} {mends_each}");
    }
}

#[test]
fn a_worker_that_alone_breaks_its_streams_is_taken_out() {
    for shared_tokens in [0, 2048] {
        let mut rig = Rig::new(4, "sticky");
        for turn in 0..60 {
            let prefix = Arc::new(branch(0, shared_tokens, 1000 + turn, 9000));
            let arrival = Arrival { prefix, ..rig.arrival(0) };
            rig.stream(&arrival, |worker| worker == 0);
            rig.pass(seconds(1));
        }
        assert!(rig.dispatcher.ejections_of(WorkerId(0)) > 0, "{shared_tokens}");
    }
}

#[test]
fn workers_that_break_streams_are_taken_out_though_there_are_two_or_it_is_every_other_one() {
    for (faulty, every) in [(2, 1), (1, 2)] {
        let mut rig = Rig::new(4, "round_robin");
        let streams = Cell::new(0);
        for _ in 0..80 {
            let arrival = rig.arrival(100);
            rig.stream(&arrival, |worker| {
                worker < faulty && streams.replace(streams.get() + 1) % every == 0
            });
        }
        assert_eq!(rig.states().matches("ejected").count() as u64, faulty);
    }
}

#[test]
fn a_burst_of_broken_streams_makes_no_more_than_half_of_a_pool_suspect() {
    let mut rig = Rig::new(4, "sticky");
    for _ in 0..16 {
        let (request, _) = rig.send(100);
        rig.dispatcher.first_token(rig.now, request);
        rig.end(request, AttemptEnd::BrokeOff(broken()));
        assert!(rig.states().matches("serving").count() >= 2, "{}", rig.states());
    }
}

#[test]
fn a_client_that_mends_its_request_convicts_nobody() {
    let mut rig = Rig::with(2, "sticky", |settings| settings.failover.eject_after = Some(1));
    let arrival = Arrival { body_digest: Some(1), ..rig.arrival(100) };
    rig.stream(&arrival, |_| true);
    let mended = Arrival { body_digest: Some(2), ..rig.again(&arrival) };
    rig.stream(&mended, |_| false);
    assert_eq!(rig.ejections(), 0);
}

#[test]
fn a_clients_retry_of_a_broken_stream_is_the_second_opinion() {
    let mut rig = Rig::with(2, "sticky", |settings| settings.failover.eject_after = Some(1));
    let arrival = rig.arrival(100);
    rig.stream(&arrival, |worker| worker == 0);
    assert_eq!(rig.states(), "serving serving");
    let retry = rig.again(&arrival);
    rig.stream(&retry, |worker| worker == 0);
    assert_eq!(rig.states(), "ejected serving");
}

#[test]
fn an_outlier_gets_nothing_more_while_a_second_opinion_is_awaited() {
    let mut rig = Rig::new(2, "sticky");
    for _ in 0..3 {
        let (request, worker) = rig.send(100);
        assert_eq!(worker, 0);
        rig.fail(request, status(500));
    }
    assert_eq!(rig.states(), "suspect serving");
}

#[test]
fn an_ejected_worker_comes_back_with_one_request_at_a_time_until_one_succeeds() {
    let mut rig = Rig::new(2, "least_requests");
    rig.load(8, |worker| (worker == 0).then(|| status(500)));
    rig.pass(seconds(10));
    let mut sent = Vec::from_iter((0..10).map(|_| rig.send(100)));
    sent.retain(|&(_, worker)| worker == 0);
    assert_eq!((sent.len(), &*rig.states()), (1, "on_trial serving"));
    rig.serve(sent[0].0);
    assert_eq!([rig.send(100).1, rig.send(100).1], [0, 0]);
}

#[test]
fn a_worker_that_asks_for_a_rest_gets_just_that() {
    let mut rig = Rig::new(2, "sticky");
    rig.carry(|worker| (worker == 0).then(|| too_many(40)));
    rig.pass(seconds(39));
    assert_eq!(rig.carry(|_| Some(status(503))), [1]);
    assert_eq!(rig.states(), "resting serving");
    rig.pass(seconds(1));
    assert_eq!(rig.states(), "serving serving");
}

#[test]
fn a_429_with_no_time_is_backed_off_for_longer_and_longer() {
    let mut rig = Rig::new(2, "sticky");
    let mut tried_at = Vec::new();
    for half_second in 0..80 {
        if rig.carry(|worker| (worker == 0).then(|| status(429))).contains(&0) {
            tried_at.push(f64::from(half_second) / 2.0);
        }
        rig.pass(5 * TENTH);
    }
    assert_eq!(tried_at, [0.0, 0.5, 1.5, 3.5, 7.5, 15.5, 25.5, 35.5]);
}

#[test]
fn one_keys_429_rests_no_worker_and_keeps_only_that_key_away() {
    let mut rig = Rig::new(5, "sticky");
    let with_key = |rig: &mut Rig, key| Arrival { key: Some(ClientKey(key)), ..rig.arrival(100) };
    for arrival in [with_key(&mut rig, 1), rig.arrival(100)] {
        assert_eq!(rig.carry_as(&arrival, |_| Some(too_many(120))), (vec![0, 1, 2, 3], false));
    }
    let tried = [2, 2, 3].map(|key| {
        let arrival = with_key(&mut rig, key);
        rig.carry_as(&arrival, |worker| (worker == 0 && key == 2).then(|| too_many(120))).0
    });
    assert_eq!(tried, [vec![0, 1], vec![1], vec![0]]);
    assert!(rig.states().split(' ').all(|state| state == "serving"));
}

#[test]
fn a_full_queue_is_no_fault_and_its_worker_is_used_again_as_soon_as_it_has_room() {
    let mut rig = Rig::new(2, "least_requests");
    let on_it = rig.send(100);
    (0..9).for_each(|_| _ = rig.send(100));
    for _ in 0..10 {
        rig.pass(seconds(10));
        while rig.carry(|worker| (worker == 0).then_some(AttemptError::Full)) != [0, 1] {}
    }
    assert_eq!((on_it.1, &*rig.states(), rig.ejections()), (0, "resting serving", 0));
    rig.serve(on_it.0);
    assert_eq!(rig.send(100).1, 0);
}

#[test]
fn a_timeout_is_blamed_at_once_only_on_the_first_worker_and_only_if_that_is_silent_to_all() {
    let mut rig = Rig::with(4, "sticky", |settings| settings.failover.eject_after = Some(1));
    let (request, _) = rig.send(100);
    rig.time_out(request);
    assert_eq!(rig.states(), "ejected serving serving serving");
    assert_eq!((rig.time_out(request), rig.ejections()), (Next::GiveUp, 1));

    let mut rig = Rig::with(2, "sticky", |settings| settings.failover.eject_after = Some(1));
    let (request, _) = rig.send(100);
    let reading = EngineReading { is_generating: true, ..EngineReading::default() };
    rig.dispatcher.engine_read(seconds(5), WorkerId(0), reading);
    rig.time_out(request);
    assert_eq!(rig.ejections(), 0);
}

#[test]
fn a_hung_worker_is_taken_out_though_every_client_leaves_before_the_timeout() {
    let mut rig = Rig::new(2, "sticky");
    let mut clients = 0;
    while rig.ejections() == 0 && clients < 100 {
        let (request, _) = rig.send(100);
        rig.pass(seconds(100));
        rig.dispatcher.withdraw(rig.now, request);
        clients += 1;
    }
    // The sixth brings the wait to the timeout's 600 s, and is the first of three failures.
    assert_eq!(clients, 8);
}
