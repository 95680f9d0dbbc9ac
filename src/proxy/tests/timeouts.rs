//! How long a worker may be silent.

use futures_util::FutureExt;
use tokio::time::sleep;

use super::*;

fn has_timed_out(lease: &mut Lease) -> bool {
    poll_fn(|context| lease.poll_timeout(context)).now_or_never().is_some()
}

#[tokio::test(start_paused = true)]
async fn a_stream_and_a_plain_reply_each_have_their_own_time_to_begin() {
    let rig = Rig::new(2, "round_robin");
    let first_token = rig.wait_out(&mut rig.stream().await).await;
    assert_eq!(first_token, (seconds(600), "--first-token-timeout-secs"));
    let whole = rig.wait_out(&mut rig.lease(rig.request(100, false)).await).await;
    assert_eq!(whole, (seconds(1800), "--request-timeout-secs"));
}

#[tokio::test(start_paused = true)]
async fn a_steady_stream_outlasts_every_limit_and_a_stalled_one_is_cut() {
    let rig = Rig::new(1, "round_robin");
    let mut lease = rig.stream().await;
    for _ in 0..100 {
        lease.note_output();
        assert!(!has_timed_out(&mut lease));
        sleep(seconds(119)).await;
        assert!(!has_timed_out(&mut lease));
    }
    assert_eq!(rig.wait_out(&mut lease).await, (seconds(1), "--idle-timeout-secs"));
}

#[tokio::test(start_paused = true)]
async fn a_silent_stream_is_kept_while_its_engine_generates_but_not_for_ever() {
    for (generating_for, expected) in [
        (500, (seconds(620), "--idle-timeout-secs")),
        (5000, (seconds(1800), "--request-timeout-secs")),
    ] {
        let rig = Rig::new(1, "round_robin");
        let mut lease = rig.stream().await;
        lease.note_output();
        let worker = lease.worker.id;
        let fleet = rig.fleet.clone();
        let reading = EngineReading { is_generating: true, ..EngineReading::default() };
        tokio::spawn(async move {
            for _ in 0..generating_for / 5 {
                sleep(seconds(5)).await;
                fleet.dispatcher.with(|all, now| all.engine_read(now, worker, reading));
            }
        });
        assert_eq!(rig.wait_out(&mut lease).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_is_slow_to_read_is_not_taken_for_a_silent_worker() {
    let rig = Rig::new(1, "round_robin");
    let mut lease = rig.stream().await;
    lease.note_output();
    sleep(seconds(5000)).await;
    assert_eq!(rig.wait_out(&mut lease).await.0, seconds(120));
}

#[tokio::test(start_paused = true)]
async fn a_hold_takes_nothing_from_the_workers_time() {
    let rig = Rig::new(1, "leastdelay");
    let _filling = rig.lease(rig.request(90_000, true)).await;
    let mut held = rig.lease(rig.request(90_000, true)).await;
    assert!(held.record().waited.held() > seconds(10));
    assert_eq!(rig.wait_out(&mut held).await.0, seconds(600));
}
