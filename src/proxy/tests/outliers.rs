//! Workers that fail far more often than their peers.

use std::cell::Cell;

use tokio::time::sleep;

use super::*;

/// Carries requests 100 ms apart. Returns how many failed, and how many attempts worker 0 got.
async fn load(
    rig: &Rig,
    requests: usize,
    error_of: impl Fn(usize) -> Option<AttemptError>,
) -> (usize, usize) {
    let mut on_first = 0;
    for _ in 0..requests {
        on_first += usize::from(rig.carry(&error_of).await.contains(&0));
        sleep(Duration::from_millis(100)).await;
    }
    (rig.outcomes().iter().filter(|&&outcome| outcome != RequestOutcome::Ok).count(), on_first)
}

#[tokio::test(start_paused = true)]
async fn one_that_fails_everything_costs_two_requests_whatever_it_says() {
    let aborted = AttemptError::Aborted { keeps_output: false };
    let statuses = [400, 401, 404, 422, 501].map(status);
    for error in statuses.into_iter().chain([AttemptError::Empty, aborted]) {
        for policy in ["leastdelay", "sticky"] {
            let rig = Rig::new(4, policy);
            let (failed, attempts) =
                load(&rig, 600, |worker| (worker == 0).then(|| error.clone())).await;
            // Five to be sure, and one after each ejection.
            assert!(failed <= 2 && attempts <= 7, "{error}, {policy}: {failed} {attempts}");
            assert_eq!(rig.states()[0], "ejected");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn one_that_fails_every_other_request_is_taken_out_too() {
    let (rig, fails) = (Rig::new(4, "round_robin"), Cell::new(true));
    load(&rig, 40, |worker| (worker == 0 && fails.replace(!fails.get())).then(|| status(500)))
        .await;
    assert_eq!(rig.states(), ["ejected", "serving", "serving", "serving"]);
}

#[tokio::test(start_paused = true)]
async fn what_every_worker_refuses_ejects_nobody_and_is_seldom_asked_twice() {
    for policy in ["round_robin", "sticky"] {
        let rig = Rig::new(4, policy);
        load(&rig, 100, |_| None).await;
        let mut attempts = 0;
        for _ in 0..300 {
            attempts += rig.carry(|_| Some(status(400))).await.len();
            assert_eq!(rig.states(), ["serving"; 4]);
        }
        assert!(attempts < 350, "{policy}: {attempts}");
    }
}

#[tokio::test(start_paused = true)]
async fn with_retries_off_a_long_run_of_refusals_is_proof_enough() {
    let rig = Rig::with(4, "round_robin", Failover { retries: 0, ..Failover::DEFAULT });
    load(&rig, 140, |worker| (worker == 0).then(|| status(401))).await;
    assert_eq!(rig.states()[0], "ejected");
}

#[tokio::test(start_paused = true)]
async fn it_gets_nothing_more_while_a_second_opinion_is_awaited() {
    let rig = Rig::new(2, "sticky");
    let mut retries = Vec::new();
    for _ in 0..3 {
        let mut lease = rig.stream().await;
        assert_eq!(lease.worker.index, 0);
        lease.fail(status(500), Usage::default());
        retries.push(rig.lease(lease.into_request()).await);
    }
    assert_eq!(rig.states(), ["doubted", "serving"]);
}

#[tokio::test(start_paused = true)]
async fn it_comes_back_with_one_request_at_a_time_until_one_succeeds() {
    let rig = Rig::new(2, "least_requests");
    load(&rig, 8, |worker| (worker == 0).then(|| status(500))).await;
    sleep(seconds(10)).await;
    rig.fleet.registry.update_health(&rig.fleet.registry.all()[0], |_, _| ());
    let mut leases = Vec::new();
    for _ in 0..10 {
        leases.push(rig.stream().await);
    }
    leases.retain(|lease| lease.worker.index == 0);
    assert_eq!((leases.len(), rig.states()[0]), (1, "on_trial"));
    leases[0].complete(Usage::default());
    let _next = [rig.stream().await, rig.stream().await];
    assert_eq!(rig.states(), ["serving"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_429_with_no_time_is_backed_off_for_longer_and_longer() {
    let rig = Rig::new(2, "sticky");
    let mut tried_at = Vec::new();
    for half_second in 0..80 {
        if rig.carry(|worker| (worker == 0).then(|| status(429))).await.contains(&0) {
            tried_at.push(f64::from(half_second) / 2.0);
        }
        sleep(Duration::from_millis(500)).await;
    }
    assert_eq!(tried_at, [0.0, 0.5, 1.5, 3.5, 7.5, 15.5, 25.5, 35.5]);
    assert!(rig.outcomes().iter().all(|&outcome| outcome == RequestOutcome::Ok));
}
