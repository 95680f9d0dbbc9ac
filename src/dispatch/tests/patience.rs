//! Holds shorten for clients that are seen to time out.

use super::*;

/// A rig whose only worker is busy for good.
fn busy() -> Rig {
    let mut rig = Rig::new(1, "idle");
    rig.send(100);
    rig
}

fn give_up_after(rig: &mut Rig, requests: usize, age: u64) {
    let held = Vec::from_iter((0..requests).map(|_| rig.hold(100)));
    assert_eq!(rig.pass(seconds(age)), []);
    held.into_iter().for_each(|request| _ = rig.dispatcher.withdraw(rig.now, request));
}

fn longest_hold(rig: &mut Rig, tenant: TenantId) -> u64 {
    let mut arrival = rig.arrival(100);
    arrival.class.tenant = tenant;
    assert_eq!(rig.ask(&arrival), Answer::Wait);
    let [(_, Answer::Send(dispatch))] = rig.pass(seconds(1000))[..] else { panic!("not sent") };
    dispatch.waited.held().as_secs()
}

#[test]
fn three_timeouts_shorten_that_tenants_holds_for_some_hours() {
    let mut rig = busy();
    (0..3).for_each(|_| give_up_after(&mut rig, 1, 120));
    assert_eq!(longest_hold(&mut rig, TenantId::default()), 72);
    assert_eq!(longest_hold(&mut rig, TenantId::named("other")), 180);
    rig.pass(seconds(6 * 3600));
    assert_eq!(longest_hold(&mut rig, TenantId::default()), 180);
}

#[test]
fn people_who_leave_and_a_job_that_is_cancelled_show_no_timeout() {
    let mut rig = busy();
    [0, 5, 0, 40, 0, 17, 9, 61, 23].into_iter().for_each(|age| give_up_after(&mut rig, 1, age));
    give_up_after(&mut rig, 50, 3);
    assert_eq!(longest_hold(&mut rig, TenantId::default()), 180);
}

#[test]
fn a_timeout_also_shows_after_a_held_request_has_been_sent() {
    let mut rig = busy();
    for _ in 0..3 {
        let request = rig.hold(100);
        assert_eq!(rig.pass(seconds(200)).len(), 1);
        rig.end(request, AttemptEnd::Cancelled);
    }
    assert_eq!(longest_hold(&mut rig, TenantId::default()), 120);
}
