//! SIGTERM.

use rustix::process::Signal;

use super::streams::begin;
use crate::rig::*;

fn terminate(router: &Router) {
    router.signal(Signal::TERM);
    until("readiness to fail", || router.send(&get("/readiness")).status == 503);
}

#[test]
fn open_streams_finish_and_queued_requests_are_sent_away_at_once_and_the_exit_is_clean() {
    let fleet = Fleet::silent(2);
    let mut router = Router::over(&fleet, "--policy leastwork --max-concurrent-requests 10");
    let streams: Vec<_> = (0..10).map(|_| begin(&router, &fleet, &stream("hi"))).collect();
    let queued = router.open(&chat("queued"));
    router.await_metric("queued_requests", 1.0);
    let _idle = router.send(&get("/health")).reuse();

    terminate(&router);
    router.send(&get("/health")).ok();
    let refused = router.send(&chat("late")).refused(503, "shutting down");
    assert_eq!(refused.header("connection"), Some("close"));
    queued.reply().refused(503, "shutting down");
    for (call, mut reply) in streams {
        call.end(DONE);
        assert_eq!(reply.text(), DONE);
    }
    assert_eq!(router.exit_status(), Some(0));
}

#[test]
fn a_held_stream_that_has_had_its_status_is_sent_on() {
    let fleet = Fleet::silent(1);
    let mut router = Router::over(&fleet, "--kv-tokens 100000 --retry-window-secs 0.05");
    let (first, mut first_reply) = begin(&router, &fleet, &stream(&text(0, 90_000)));
    let mut held = router.send(&stream(&text(1, 90_000)));
    fleet[0].script(Call::succeed);
    terminate(&router);
    assert!(held.text().ends_with(DONE));
    first.end(DONE);
    first_reply.text();
    assert_eq!(router.exit_status(), Some(0));
}

#[test]
fn the_deadline_or_a_second_signal_ends_the_wait_with_a_failure() {
    for (flags, second_signal) in [("--shutdown-timeout-secs 0.1", false), ("", true)] {
        let fleet = Fleet::silent(1);
        let mut router = Router::over(&fleet, flags);
        let (call, _reply) = begin(&router, &fleet, &stream("hi"));
        if second_signal {
            terminate(&router);
        }
        router.signal(Signal::TERM);
        assert_eq!(router.exit_status(), Some(1));
        assert!(router.log().contains("--shutdown-timeout-secs"));
        call.sees_close();
    }
}
