use super::*;

fn busy_rig(settings: RouterSettings) -> (Rig, RequestId) {
    let mut rig = Rig::with(Box::new(WaitForIdle), settings, 1);
    let running = rig.decoding(0, 0, prompt(0, 100));
    (rig, running)
}

fn hold(rig: &mut Rig, tokens: u32) -> RequestId {
    let arrival = rig.arrival(prompt(tokens.into(), tokens));
    let request = arrival.request;
    assert_eq!(rig.router.arrive(rig.now, arrival), Answer::Held);
    request
}

#[test]
fn a_freed_worker_releases_only_the_best_ranked_request() {
    let (mut rig, running) = busy_rig(RouterSettings::default());
    hold(&mut rig, 900);
    let short = hold(&mut rig, 200);
    rig.now = Duration::from_secs(3);
    rig.end(running, Outcome::Completed);
    assert_eq!(rig.router.next_wake(), Some(rig.now));
    let [(request, Answer::Send(dispatch))] = rig.router.poll(rig.now)[..] else { panic!() };
    assert_eq!((request, dispatch.held_for), (short, rig.now));
    assert_eq!(rig.router.held(), 1);
}

#[test]
fn no_policy_can_hold_for_ever_or_without_bound() {
    let settings = RouterSettings { max_held: 1, ..RouterSettings::default() };
    let max_hold = settings.max_hold;
    let (mut rig, _) = busy_rig(settings);
    let held = hold(&mut rig, 500);
    assert_eq!(rig.route(2, prompt(2, 10)), (0, "hold_limit"));
    assert_eq!(rig.router.next_wake(), Some(max_hold));
    assert!(
        matches!(rig.router.poll(max_hold)[..], [(request, Answer::Send(_))] if request == held)
    );
    assert_eq!(rig.router.next_wake(), None);
}

#[test]
fn a_withdrawn_request_is_never_sent() {
    let (mut rig, running) = busy_rig(RouterSettings::default());
    let held = hold(&mut rig, 500);
    assert!(rig.router.withdraw(held));
    rig.end(running, Outcome::Completed);
    assert_eq!(rig.router.poll(rig.now), []);
    assert_eq!(rig.load(0), (0, 0, 0));
}

#[test]
fn a_held_request_whose_workers_have_left_is_refused() {
    let (mut rig, _) = busy_rig(RouterSettings::default());
    let held = hold(&mut rig, 500);
    rig.apply(Fact::WorkerRemoved { worker: WorkerId(0) });
    assert_eq!(rig.router.poll(rig.now), [(held, Answer::NoWorker)]);
}

#[test]
fn a_new_policy_takes_over_the_held_requests() {
    let (mut rig, _) = busy_rig(RouterSettings::default());
    for tokens in 1..=40 {
        hold(&mut rig, tokens);
    }
    rig.router.set_policy(rig.now, PolicySpec::preset("leastwork").unwrap().build());
    assert_eq!(rig.router.poll(rig.now).len(), 40);
}
