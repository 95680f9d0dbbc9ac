//! Which failures take a worker out, and for how long.

use tokio::time::sleep;

use super::*;

async fn carry_many(rig: &Rig, error_of: impl Fn(usize) -> Option<AttemptError>) {
    for _ in 0..12 {
        rig.carry(&error_of).await;
    }
}

#[tokio::test(start_paused = true)]
async fn errors_count_against_a_worker_only_if_another_serves_the_same_requests() {
    let rig = Rig::new(2, "round_robin");
    carry_many(&rig, |_| Some(status(500))).await;
    assert_eq!(rig.states(), ["serving", "serving"]);
    carry_many(&rig, |worker| (worker == 0).then(|| status(500))).await;
    sleep(seconds(9)).await;
    assert_eq!(rig.states(), ["ejected", "serving"]);
    sleep(seconds(1)).await;
    assert_eq!(rig.states(), ["serving", "serving"]);
}

#[tokio::test(start_paused = true)]
async fn our_own_lack_of_files_is_no_workers_fault() {
    let rig = Rig::new(2, "round_robin");
    carry_many(&rig, |worker| (worker == 0).then(|| AttemptError::OutOfFiles(String::new()))).await;
    assert_eq!(rig.states(), ["serving", "serving"]);
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_asks_for_a_rest_gets_just_that() {
    let rig = Rig::new(2, "round_robin");
    let busy = AttemptError::Status { code: 429, retry_after: Some(seconds(40)) };
    carry_many(&rig, |worker| (worker == 0).then(|| busy.clone())).await;
    sleep(seconds(39)).await;
    assert_eq!(rig.carry(|_| Some(status(503))).await, [1]);
    assert_eq!(rig.states(), ["resting", "serving"]);
    sleep(seconds(1)).await;
    assert_eq!(rig.states(), ["serving", "serving"]);
}

#[tokio::test(start_paused = true)]
async fn only_the_first_worker_that_a_request_times_out_on_is_blamed() {
    let rig = Rig::with(2, "round_robin", Failover { eject_after: Some(1), ..Failover::DEFAULT });
    let mut first = rig.stream().await;
    let hung = first.worker.index;
    rig.wait_out(&mut first).await;
    assert_eq!(rig.states()[hung], "ejected");
    rig.wait_out(&mut rig.lease(first.into_request()).await).await;
    assert_eq!(rig.states()[1 - hung], "serving");
}

#[tokio::test(start_paused = true)]
async fn a_hung_worker_is_taken_out_though_every_client_leaves_before_the_timeout() {
    let rig = Rig::new(1, "round_robin");
    let mut clients = 0;
    while rig.states() == ["serving"] {
        let _lease = rig.stream().await;
        sleep(seconds(100)).await;
        clients += 1;
    }
    // The sixth brings the wait to the timeout's 600 s, and is the first of three failures.
    assert_eq!(clients, 8);
}
