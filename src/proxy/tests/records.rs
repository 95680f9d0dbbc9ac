//! Every request ends exactly once, whichever way it goes.

use tokio::time::{sleep, timeout};

use super::*;
use crate::proxy::request::Stage;
use crate::routing::WaitReason;

#[tokio::test(start_paused = true)]
async fn a_request_that_is_left_while_held_says_how_long_it_waited_and_for_what() {
    let rig = Rig::new(1, "leastdelay");
    let _filling = rig.lease(rig.request(90_000, true)).await;
    assert!(timeout(seconds(3), rig.request(90_000, true).lease()).await.is_err());
    assert_eq!(rig.outcomes(), [RequestOutcome::Abandoned]);
    let record = rig.ended.0.lock()[0].clone();
    assert_eq!((record.stage, record.attempts.len()), (Stage::Hold, 0));
    assert_eq!(
        (record.waited.total(), record.waited.of(WaitReason::Room)),
        (seconds(3), seconds(3))
    );
    assert!(record.conversation.is_some());
    assert_eq!(rig.fleet.dispatcher.with(|dispatcher, _| dispatcher.held()), 0);
}

#[tokio::test(start_paused = true)]
async fn a_retried_request_is_one_record_with_each_attempts_times() {
    let rig = Rig::new(2, "round_robin");
    let mut lease = rig.stream().await;
    sleep(seconds(2)).await;
    lease.fail(status(503), Usage::default());
    let mut lease = rig.lease(lease.into_request()).await;
    sleep(seconds(3)).await;
    lease.note_token();
    lease.record().commit();
    sleep(seconds(4)).await;
    lease.complete(Usage::default());
    drop(lease);
    assert_eq!(rig.outcomes(), [RequestOutcome::Ok]);
    let record = rig.ended.0.lock()[0].clone();
    let times =
        record.attempts.iter().map(|one| (one.dispatched, one.first_token(), one.ended.unwrap().0));
    assert_eq!(
        Vec::from_iter(times),
        [(seconds(0), None, seconds(2)), (seconds(2), Some(seconds(5)), seconds(9))]
    );
}

#[tokio::test(start_paused = true)]
async fn a_dropped_lease_frees_its_worker_and_counts_as_abandoned() {
    let rig = Rig::new(1, "leastdelay");
    let lease = rig.stream().await;
    let worker = lease.worker.clone();
    assert!(!rig.fleet.registry.is_idle(&worker));
    drop(lease);
    assert!(rig.fleet.registry.is_idle(&worker));
    assert_eq!(rig.outcomes(), [RequestOutcome::Abandoned]);
}
