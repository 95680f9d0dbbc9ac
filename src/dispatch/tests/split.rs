//! Requests with two legs.

use super::*;

const PREFILL: u64 = 9;

fn split_fleet(decode_workers: u64, policy: &str) -> Rig {
    let mut rig = Rig::new(decode_workers, policy);
    rig.add(PREFILL, WorkerInfo { role: Role::Prefill, ..serving(&[0]) });
    rig
}

impl Rig {
    /// Whether it is split.
    #[track_caller]
    fn splits(&mut self, arrival: &Arrival) -> bool {
        let Answer::Send(dispatch) = self.ask(arrival) else { panic!("not sent") };
        assert_ne!(dispatch.worker.0, PREFILL);
        dispatch.prefill.is_some()
    }

    fn handed_over(&mut self) -> (RequestId, u64) {
        let (request, worker) = self.send(1000);
        self.dispatcher.prefill_ended(self.now, request, Ok(Usage::default()));
        (request, worker)
    }

    fn loads(&self) -> Vec<(u32, u64)> {
        self.dispatcher.workers().map(|one| (one.requests(), one.pending_prefill())).collect()
    }

    fn silence_of(&mut self, request: RequestId) -> Option<AttemptError> {
        self.dispatcher.check_silence(self.now, request, None, true).err()
    }
}

#[test]
fn both_legs_are_booked_at_once_and_the_prompt_follows_whoever_computes_it() {
    let mut rig = split_fleet(1, "leastwork");
    let (first, _) = rig.send(1000);
    assert_eq!((rig.loads(), rig.dispatcher.in_flight()), (vec![(1, 0), (1, 1000)], 1));
    rig.dispatcher.prefill_ended(rig.now, first, Ok(Usage::default()));
    assert_eq!(rig.loads(), [(1, 0), (0, 0)]);
    let (second, _) = rig.send(500);
    rig.dispatcher.prefill_ended(rig.now, second, Err(status(500)));
    assert_eq!(rig.loads(), [(2, 500), (0, 0)]);
    let (third, _) = rig.send(200);
    rig.dispatcher.withdraw(rig.now, third);
    [first, second].into_iter().for_each(|request| rig.serve(request));
    assert_eq!(rig.loads(), [(0, 0); 2]);
}

#[test]
fn a_prefill_worker_that_is_down_or_of_another_model_is_not_used_and_none_serves_alone() {
    let mut rig = split_fleet(1, "leastwork");
    rig.add(PREFILL - 1, WorkerInfo { role: Role::Prefill, ..serving(&[1]) });
    (0..3).for_each(|_| rig.probe(PREFILL, ProbeResult::Failed("no".to_owned())));
    let arrival = rig.arrival(1000);
    assert!(!rig.splits(&arrival));
    rig.dispatcher.remove_worker(rig.now, WorkerId(0));
    let arrival = rig.arrival(1000);
    assert_eq!(denial_of(rig.ask(&arrival)), Some(Denial::NoWorker));
}

#[test]
fn a_stream_whose_prefill_worker_has_died_goes_plain() {
    let mut rig = split_fleet(1, "leastwork");
    let (request, _) = rig.handed_over();
    rig.pass(seconds(2));
    assert_eq!(rig.silence_of(request), None);
    rig.probe(PREFILL, ProbeResult::Failed("no answer".to_owned()));
    let error = rig.silence_of(request).unwrap();
    let Next::Retry(Answer::Send(again)) = rig.fail(request, error) else { panic!() };
    assert_eq!((again.worker.0, again.prefill), (0, None));
}

#[test]
fn a_decode_worker_may_miss_a_probe_but_not_stand_still_however_long_a_request_has_queued() {
    let mut rig = split_fleet(1, "leastwork");
    let (request, _) = rig.handed_over();
    for passes in [false, true].repeat(4) {
        rig.pass(seconds(5));
        assert_eq!(rig.silence_of(request), None);
        rig.probe(0, if passes { ProbeResult::Passed } else { ProbeResult::Failed(String::new()) });
    }
    rig.pass(seconds(14));
    assert_eq!(rig.silence_of(request), Some(AttemptError::Transfer { broke: false }));
}

#[test]
fn a_split_fleet_is_probed_well_within_a_lease() {
    let mut rig = split_fleet(1, "leastwork");
    rig.dispatcher.settings.probes.interval = Some(seconds(60));
    rig.probe(0, ProbeResult::Passed);
    assert!(rig.dispatcher.due_probes(rig.now + seconds(5)).contains(&WorkerId(0)));
}

#[test]
fn a_prefill_worker_whose_kv_cannot_be_had_is_seldom_tried() {
    let retried: fn(&mut Rig) = |rig| {
        let (request, _) = rig.handed_over();
        assert!(matches!(rig.fail(request, status(500)), Next::Retry(_)));
        rig.serve(request);
    };
    let too_late_to_retry: fn(&mut Rig) = |rig| {
        let (request, _) = rig.handed_over();
        rig.end(request, AttemptEnd::BrokeOff(status(500)));
    };
    let refused: fn(&mut Rig) = |rig| {
        let (request, _) = rig.send(1000);
        rig.dispatcher.prefill_ended(rig.now, request, Err(status(400)));
        rig.serve(request);
    };
    for fail in [retried, too_late_to_retry, refused] {
        let mut rig = split_fleet(1, "leastwork");
        (0..3).for_each(|_| fail(&mut rig));
        let arrival = rig.arrival(1000);
        assert!(!rig.splits(&arrival));
        rig.pass(seconds(31));
        let arrival = rig.arrival(1000);
        assert!(rig.splits(&arrival));
    }
}

#[test]
fn a_hung_prefill_worker_has_only_the_time_of_a_first_token() {
    let mut rig = split_fleet(1, "leastwork");
    let arrival = Arrival { streamed: false, ..rig.arrival(1000) };
    assert!(rig.splits(&arrival));
    let limit = rig.dispatcher.settings.timeouts.to_begin(true);
    rig.pass(limit.limit);
    assert_eq!(rig.silence_of(arrival.request), Some(AttemptError::Silent(limit)));
}

#[test]
fn a_request_that_kills_its_workers_reaches_only_two_though_it_is_split() {
    let mut rig = split_fleet(4, "round_robin");
    let (request, _) = rig.handed_over();
    assert!(matches!(rig.fail(request, broken()), Next::Retry(_)));
    assert_eq!(rig.fail(request, broken()), Next::GiveUp);

    let (request, _) = rig.send(1000);
    rig.dispatcher.prefill_ended(rig.now, request, Err(broken()));
    assert_eq!(rig.fail(request, broken()), Next::GiveUp);
}

#[test]
fn conditional_policies_split_a_cold_prompt_and_keep_a_warm_turn_where_it_is() {
    for (policy, splits_a_warm_turn) in
        [("leastdelay", false), ("dynamo_conditional", false), ("dynamo", true)]
    {
        let mut rig = split_fleet(1, policy);
        for _ in 0..4 {
            let decoding = Arrival { may_split: false, ..rig.arrival(100) };
            rig.ask(&decoding);
            rig.dispatcher.first_token(rig.now, decoding.request);
        }
        let cold = rig.arrival(20_000);
        assert!(rig.splits(&cold), "{policy}");
        rig.dispatcher.prefill_ended(rig.now, cold.request, Ok(Usage::default()));
        rig.serve(cold.request);
        let prefix = Arc::new(prompt(cold.request.0, 20_100));
        let warm = Arrival { prefix, ..rig.again(&cold) };
        assert_eq!(rig.splits(&warm), splits_a_warm_turn, "{policy}");
    }
}

#[test]
fn a_prefill_policy_of_its_own_chooses_among_prefill_workers() {
    let mut rig = split_fleet(1, "cache_aware");
    rig.add(PREFILL - 1, WorkerInfo { role: Role::Prefill, ..serving(&[0]) });
    let arrival = rig.arrival(5000);
    let used_by = |rig: &mut Rig| {
        let used = (0..4).map(|_| {
            let again = rig.again(&arrival);
            let Answer::Send(dispatch) = rig.ask(&again) else { panic!() };
            rig.dispatcher.prefill_ended(rig.now, again.request, Ok(Usage::default()));
            rig.serve(again.request);
            dispatch.prefill.unwrap().worker
        });
        std::collections::BTreeSet::from_iter(used).len()
    };
    assert_eq!(used_by(&mut rig), 1);
    rig.dispatcher.set_prefill_policy(Some(PolicySpec::preset("round_robin").unwrap().build()));
    assert_eq!(used_by(&mut rig), 2);
}
