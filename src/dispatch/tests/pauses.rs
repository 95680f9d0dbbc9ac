//! Engines that a trainer has paused or put to sleep.

use super::*;

const SLEEP: Pause = Pause { is_sleep: true, lost_cache: true };

#[test]
fn held_and_new_requests_wait_through_a_pause() {
    let mut rig = Rig::new(1, "leastdelay");
    let (running, _) = rig.send(90_000);
    let held = rig.hold(60_000);
    rig.set_pause(0, Some(PAUSE));
    rig.serve(running);
    let newcomer = rig.hold(100);
    assert_eq!(rig.pass(seconds(170)), []);
    rig.set_pause(0, None);
    assert_eq!(rig.released(), [(held, 0), (newcomer, 0)]);
}

#[test]
fn a_request_waits_through_a_pause_that_only_its_attempts_can_see() {
    let mut rig = Rig::new(2, "round_robin");
    let (request, _) = rig.send(100);
    let mut attempts = 1;
    while rig.now < seconds(120) {
        let mut next = rig.fail(request, AttemptError::Paused);
        while next == Next::Retry(Answer::Wait) {
            next = rig.pass(seconds(1)).pop().map_or(next, |(_, answer)| Next::Retry(answer));
        }
        assert!(matches!(next, Next::Retry(Answer::Send(_))), "{next:?} at {:?}", rig.now);
        attempts += 1;
    }
    assert!(attempts < 40 && rig.ejections() == 0, "{attempts}");
}

#[test]
fn aborting_all_that_is_in_flight_ejects_nobody() {
    let mut rig = Rig::new(2, "round_robin");
    (0..10).for_each(|_| _ = rig.carry(|_| None));
    let streams = Vec::from_iter((0..40).map(|_| rig.send(100)));
    streams.iter().for_each(|&(request, _)| rig.dispatcher.first_token(rig.now, request));
    rig.pass(seconds(1));
    for &(request, _) in streams.iter().filter(|(_, worker)| *worker == 0) {
        rig.end(request, AttemptEnd::BrokeOff(AttemptError::Aborted { keeps_output: false }));
    }
    assert_eq!(rig.ejections(), 0);
}

#[test]
fn a_paused_worker_gets_not_even_a_retry_and_is_pardoned() {
    let mut rig = Rig::new(2, "sticky");
    (0..3).for_each(|_| _ = rig.carry(|worker| (worker == 0).then(|| status(503))));
    assert_eq!(rig.states(), "ejected serving");
    rig.set_pause(0, Some(PAUSE));
    assert_eq!(rig.carry(|_| Some(status(503))), [1]);
    rig.set_pause(0, None);
    assert_eq!(rig.states(), "serving serving");
}

#[test]
fn a_request_that_met_a_sleeping_worker_moves_if_another_is_awake() {
    let mut rig = Rig::new(2, "sticky");
    let (request, _) = rig.send(100);
    (0..2).for_each(|worker| rig.set_pause(worker, Some(SLEEP)));
    assert_eq!(rig.dispatcher.check_silence(seconds(30), request, None, true), Ok(seconds(32)));
    rig.pass(seconds(32));
    rig.set_pause(1, None);
    let checked = rig.dispatcher.check_silence(rig.now, request, None, true);
    assert_eq!(checked, Err(AttemptError::Paused));
}

#[test]
fn a_reply_that_spans_a_pause_teaches_no_costs() {
    let step_after = |pause: Option<Pause>| {
        let mut rig = Rig::new(1, "leastdelay");
        let (request, _) = rig.send(100);
        rig.dispatcher.first_token(rig.now, request);
        rig.pass(seconds(60));
        rig.set_pause(0, pause);
        rig.set_pause(0, None);
        let usage = Usage { output_tokens: Some(100), ..Usage::default() };
        rig.dispatcher.attempt_ended(rig.now, request, AttemptEnd::Completed, usage);
        rig.dispatcher.workers().next().unwrap().costs().step_seconds(1, 100)
    };
    assert_eq!(step_after(Some(PAUSE)), CostModel::default().step_seconds(1, 100));
    assert!(step_after(None) > 2.0 * step_after(Some(PAUSE)));
}
