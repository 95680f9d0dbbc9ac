//! Engines that a trainer has paused or put to sleep.

use tokio::time::sleep;

use super::*;

const PAUSE: Pause = Pause { is_sleep: false, lost_cache: false };
const SLEEP: Pause = Pause { is_sleep: true, lost_cache: true };

async fn begun_stream(rig: &Rig) -> Lease {
    let mut lease = rig.stream().await;
    lease.note_token();
    lease.note_output();
    lease.record().commit();
    lease
}

#[tokio::test(start_paused = true)]
async fn aborting_all_that_is_in_flight_ejects_nobody() {
    let rig = Rig::new(2, "round_robin");
    let mut leases = Vec::new();
    for _ in 0..20 {
        leases.push(begun_stream(&rig).await);
    }
    sleep(seconds(1)).await;
    for lease in &mut leases {
        lease.fail(AttemptError::Aborted { keeps_output: false }, Usage::default());
    }
    assert_eq!(rig.states(), ["serving"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_paused_worker_gets_not_even_a_retry_and_is_pardoned() {
    let rig = Rig::new(2, "sticky");
    for _ in 0..3 {
        rig.carry(|worker| (worker == 0).then(|| status(503))).await;
    }
    assert_eq!(rig.states()[0], "ejected");
    rig.set_pause(0, Some(PAUSE));
    assert_eq!(rig.carry(|_| Some(status(503))).await, [1]);
    rig.set_pause(0, None);
    assert_eq!(rig.states(), ["serving"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_met_a_sleeping_worker_moves_if_another_is_awake() {
    let rig = Rig::new(2, "sticky");
    let mut lease = rig.stream().await;
    (0..2).for_each(|worker| rig.set_pause(worker, Some(SLEEP)));
    let waiting = tokio::time::timeout(seconds(30), poll_fn(|context| lease.poll_timeout(context)));
    assert!(waiting.await.is_err());
    rig.set_pause(1, None);
    assert_eq!(poll_fn(|context| lease.poll_timeout(context)).await, AttemptError::Paused);
    assert!(rig.fleet.clock.now() <= seconds(32));
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_spans_a_pause_teaches_no_costs() {
    let step_after = async |is_paused: bool| {
        let rig = Rig::new(1, "leastdelay");
        let mut lease = begun_stream(&rig).await;
        sleep(seconds(60)).await;
        rig.set_pause(0, is_paused.then_some(PAUSE));
        rig.set_pause(0, None);
        lease.complete(Usage { output_tokens: Some(100), ..Usage::default() });
        rig.fleet
            .router
            .with(|router, _| router.workers().next().unwrap().costs().step_seconds(1, 100))
    };
    assert_eq!(step_after(true).await, crate::routing::CostModel::default().step_seconds(1, 100));
    assert!(step_after(false).await > 2.0 * step_after(true).await);
}
