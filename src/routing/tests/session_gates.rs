//! The published rules that make whole sessions wait for room.

use super::*;

#[test]
fn llmd_gate_gives_a_new_session_the_most_room_and_never_holds_an_admitted_one() {
    let mut rig = Rig::new("llmd_gate", 2);
    rig.served(0, 1, prompt(1, 60_000));
    rig.served(1, 2, prompt(2, 50_000));
    assert_eq!(rig.route(3, prompt(3, 45_000)), (1, "new_session"));
    assert_eq!(rig.route(2, prompt(2, 90_000)), (1, "affinity"));
}

#[test]
fn llmd_gate_pauses_a_session_that_has_idled_and_resumes_it_only_on_its_own_worker() {
    let mut rig = Rig::new("llmd_gate", 1);
    rig.served(0, 1, prompt(1, 60_000));
    assert_eq!(rig.ask(2, prompt(2, 60_000)).1, Answer::Wait);
    let (second, dispatch) = rig.next_release();
    assert_eq!((dispatch.decision, dispatch.waited.held().as_secs()), ("new_session", 30));

    rig.add_worker(1, WorkerInfo::with_kv_tokens(KV_TOKENS));
    assert_eq!(rig.ask(1, prompt(1, 61_000)).1, Answer::Wait);
    rig.end(second, Outcome::Completed);
    let (_, dispatch) = rig.next_release();
    assert_eq!(
        (dispatch.worker.0, dispatch.decision, dispatch.waited.held().as_secs()),
        (0, "resumed", 30)
    );
}

#[test]
fn llmd_gate_lets_the_smallest_in_first_and_forces_the_rest_after_five_minutes() {
    let mut settings = DispatchSettings::default();
    settings.queue.max_hold = Duration::from_secs(600);
    let mut rig = Rig::with(PolicySpec::preset("llmd_gate").unwrap().build(), settings, 1);
    rig.decoding(0, 1, prompt(1, 50_000));
    rig.served(0, 2, prompt(2, 40_000));
    let [large, small] =
        [45_000, 20_000].map(|tokens| rig.ask(tokens.into(), prompt(tokens.into(), tokens)).0);
    assert_eq!(rig.next_release().0, small);
    let (request, dispatch) = rig.next_release();
    assert_eq!(
        (request, dispatch.decision, dispatch.waited.held().as_secs()),
        (large, "forced", 300)
    );
}

#[test]
fn thunderagent_pauses_the_smallest_idle_sessions_and_resumes_them_where_there_is_most_room() {
    let mut rig = Rig::new("thunderagent", 2);
    rig.decoding(1, 9, prompt(9, 10_000));
    rig.decoding(0, 1, prompt(1, 46_000));
    rig.served(0, 2, prompt(2, 30_000));
    rig.served(0, 3, prompt(3, 20_000));
    rig.pass(5.0);
    assert_eq!(rig.route(2, prompt(2, 31_000)), (0, "affinity"));
    let (paused, _) = rig.ask(3, prompt(3, 21_000));
    assert_eq!(rig.ask(4, prompt(4, 100)).1, Answer::Wait, "a new one queues behind it");
    let (request, dispatch) = rig.next_release();
    assert_eq!((request, dispatch.worker.0, dispatch.decision), (paused, 1, "resumed"));
    assert_eq!(rig.now.as_secs(), 10);
}

#[test]
fn thunderagent_pauses_a_running_session_only_after_its_reply() {
    let mut rig = Rig::new("thunderagent", 1);
    let first = rig.decoding(0, 1, prompt(1, 49_000));
    rig.decoding(0, 2, prompt(2, 49_000));
    rig.pass(5.0);
    rig.end(first, Outcome::Completed);
    assert_eq!(rig.ask(1, prompt(1, 50_000)).1, Answer::Wait);
    assert_eq!(rig.next_release().1.decision, "hold_limit");
}

#[test]
fn thunderagent_resumes_into_the_room_of_a_session_that_has_idled() {
    let mut rig = Rig::new("thunderagent", 1);
    rig.served(0, 1, prompt(1, 70_000));
    assert_eq!(rig.ask(2, prompt(2, 70_000)).1, Answer::Wait);
    assert_eq!(rig.next_release().1.waited.held().as_secs(), 5);
}
