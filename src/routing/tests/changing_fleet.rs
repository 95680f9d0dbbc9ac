use super::*;

impl Rig {
    fn report(&mut self, worker: u64, requests: u32) -> u32 {
        self.now += Duration::from_secs(5);
        self.apply(Fact::LoadReported { worker: WorkerId(worker), requests });
        self.worker(worker).unseen_requests()
    }
}

#[test]
fn load_that_bypasses_the_router_counts_from_its_second_reading_until_readings_stop() {
    let mut rig = Rig::new("leastdelay", 2);
    rig.decoding(0, 1, prompt(1, 100));
    assert_eq!([9, 1, 9, 7].map(|requests| rig.report(0, requests)), [0, 0, 0, 6]);
    assert_eq!((rig.worker(0).requests(), rig.worker(0).booked_requests()), (7, 1));
    rig.dispatcher.catch_up(rig.now + Duration::from_secs(31));
    assert_eq!(rig.worker(0).requests(), 1);
}

#[test]
fn readings_a_minute_apart_count_too() {
    let mut rig = Rig::new("leastdelay", 1);
    for expected in [0, 4, 4] {
        assert_eq!(rig.report(0, 4), expected);
        rig.now += Duration::from_secs(55);
        rig.dispatcher.catch_up(rig.now);
        assert_eq!(rig.worker(0).unseen_requests(), expected);
    }
}

#[test]
fn our_own_requests_are_not_taken_for_others_when_a_reading_outlives_them() {
    let mut rig = Rig::new("leastdelay", 1);
    for round in 0..3 {
        let burst: Vec<_> = (0..5).map(|n| rig.decoding(0, n, prompt(round, 100))).collect();
        burst.into_iter().for_each(|request| rig.end(request, Outcome::Completed));
        assert_eq!(rig.report(0, 5), 0);
    }
}

#[test]
fn a_burst_between_readings_does_not_herd_onto_the_worker_that_read_as_idle() {
    for policy in ["leastdelay", "least_requests", "lmetric"] {
        let mut rig = Rig::new(policy, 2);
        rig.report(0, 10);
        rig.report(0, 10);
        let sent: Vec<_> = (0..40).map(|n| rig.route(n, prompt(n, 200)).0).collect();
        assert_eq!(sent[..3], [1; 3], "{policy}");
        assert!(rig.worker(0).booked_requests() >= 10, "{policy}");
    }
}

#[test]
fn a_new_workers_share_of_the_load_grows_with_time() {
    let mut rig = Rig::new("least_requests", 3);
    for session in 0..40 {
        rig.decoding(session % 2, session, prompt(session, 100));
    }
    rig.apply(Fact::SlowStart { worker: WorkerId(2), over: Duration::from_secs(60) });
    let loads = [0, 30, 60].map(|seconds| {
        rig.now = Duration::from_secs(seconds);
        (0..15).for_each(|n| _ = rig.route(100 * (seconds + 1) + n, prompt(n, 100)));
        rig.worker(2).requests()
    });
    assert!(matches!(loads, [1, 14, 28 | 29]), "{loads:?}");
}

#[test]
fn workers_that_are_all_new_take_whatever_comes() {
    let mut rig = Rig::new("least_requests", 1);
    rig.apply(Fact::SlowStart { worker: WorkerId(0), over: Duration::from_secs(60) });
    (0..5).for_each(|n| _ = rig.route(n, prompt(n, 100)));
    assert_eq!(rig.worker(0).requests(), 5);
}
