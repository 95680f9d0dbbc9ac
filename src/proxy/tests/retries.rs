//! How many attempts a request gets, and where.

use super::*;

#[tokio::test(start_paused = true)]
async fn each_retry_goes_to_another_worker_up_to_the_limit() {
    for (workers, retries, attempts) in [(8, 3, 4), (2, 3, 2), (8, 0, 1)] {
        let rig = Rig::with(workers, "sticky", Failover { retries, ..Failover::DEFAULT });
        let mut tried = rig.carry(|_| Some(status(503))).await;
        assert_eq!(tried.len(), attempts);
        tried.sort_unstable();
        tried.dedup();
        assert_eq!(tried.len(), attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_that_any_worker_would_give_is_not_retried() {
    let rig = Rig::new(4, "round_robin");
    assert_eq!(rig.carry(|_| Some(status(400))).await.len(), 1);
    assert_eq!(rig.outcomes(), [RequestOutcome::ClientError]);
}

#[tokio::test(start_paused = true)]
async fn workers_that_are_not_there_use_up_no_retries() {
    let rig = Rig::new(7, "round_robin");
    assert_eq!(rig.carry(|_| Some(AttemptError::NotListening)).await.len(), 7);
}

#[tokio::test(start_paused = true)]
async fn retries_after_error_replies_run_out_and_come_back() {
    let rig = Rig::new(4, "round_robin");
    let mut attempts = 0;
    for _ in 0..500 {
        attempts += rig.carry(|_| Some(status(503))).await.len();
    }
    // A fifth of the requests, and 10 for each second of the budget's 10.
    assert_eq!(attempts, 500 + 100 + 100);
    let broken = AttemptError::Broken("reset".to_owned());
    assert_eq!(rig.carry(|_| Some(broken.clone())).await.len(), 4);
    tokio::time::sleep(seconds(25)).await;
    assert_eq!(rig.carry(|_| Some(status(503))).await.len(), 4);
}
