//! The order in which requests get slots under the limit on those in flight.

use super::*;

/// One slot, which is taken, and requests named by letters.
struct Slots {
    rig: Rig,
    running: RequestId,
    names: foldhash::HashMap<RequestId, char>,
}

impl Slots {
    fn new(max_queued: usize) -> Self {
        let mut rig = Rig::with(1, "round_robin", |settings| {
            settings.queue = QueueLimits { max_in_flight: 1, max_queued, ..settings.queue };
        });
        Self { running: rig.send(100).0, rig, names: Default::default() }
    }

    /// Returns the names that were turned away.
    fn queue(&mut self, names: &str, priority: i32, tenant: u64, weight: f32) -> String {
        let class = Class { priority, tenant: TenantId(tenant), weight };
        let is_denied = |&name: &char| {
            let arrival = Arrival { class, ..self.rig.arrival(100) };
            self.names.insert(arrival.request, name);
            let foreseen = self.rig.dispatcher.check_queue(class).err();
            assert_eq!(denial_of(self.rig.ask(&arrival)), foreseen);
            foreseen.is_some()
        };
        names.chars().filter(is_denied).collect()
    }

    fn serve(&mut self, requests: usize) -> String {
        let next = |_| {
            self.rig.serve(self.running);
            let mut answers = self.rig.pass(Duration::ZERO).into_iter();
            self.running = answers.find(|&(_, answer)| denial_of(answer).is_none())?.0;
            Some(self.names[&self.running])
        };
        (0..requests).map_while(next).collect()
    }
}

#[test]
fn one_class_is_a_plain_queue_that_a_request_can_leave() {
    let mut slots = Slots::new(4);
    assert_eq!(slots.queue("abcde", 0, 0, 1.0), "e");
    slots.rig.dispatcher.withdraw(Duration::ZERO, RequestId(3));
    assert_eq!(slots.serve(9), "acd");
    assert!(slots.rig.dispatcher.requests.is_empty());
}

#[test]
fn urgent_requests_go_first_until_the_others_have_aged() {
    let mut slots = Slots::new(99);
    slots.queue("xyz", 5, 0, 1.0);
    slots.queue("abcdefghijk", 0, 0, 1.0);
    assert_eq!(slots.serve(4), "abcd");
    slots.rig.pass(seconds(30));
    assert_eq!(slots.serve(10), "efgxhijykz");
}

#[test]
fn tenants_share_by_weight_however_much_each_has_queued_or_had_before() {
    let mut slots = Slots::new(99);
    slots.queue(&"a".repeat(60), 0, 1, 1.0);
    slots.serve(20);
    slots.queue(&"b".repeat(20), 0, 2, 2.0);
    assert_eq!(slots.serve(15).matches('b').count(), 10);
}

#[test]
fn a_full_queue_makes_way_for_the_urgent_and_for_a_tenant_below_its_share() {
    let mut slots = Slots::new(4);
    slots.queue("abcd", 0, 1, 1.0);
    assert_eq!(slots.queue("z", 1, 2, 1.0), "z");
    assert_eq!(slots.queue("pqr", 0, 2, 1.0), "r");
    assert_eq!(slots.queue("u", -1, 3, 1.0), "");
    assert_eq!(slots.serve(9), "uapb");
}

#[test]
fn a_newcomer_does_not_take_the_slot_that_a_queued_request_is_owed() {
    let mut slots = Slots::new(1);
    slots.queue("a", 0, 0, 1.0);
    slots.rig.serve(slots.running);
    assert_eq!(slots.queue("b", 0, 0, 1.0), "");
    assert_eq!(slots.serve(9), "ab");
}

#[test]
fn a_request_is_queued_only_so_long_and_a_retry_of_one_that_left_keeps_its_place() {
    let Slots { mut rig, running, .. } = Slots::new(9);
    let first = rig.arrival(100);
    rig.ask(&first);
    let second = rig.hold(100);
    rig.pass(seconds(10));
    rig.dispatcher.withdraw(rig.now, first.request);
    let retry = rig.again(&first);
    rig.ask(&retry);
    rig.serve(running);
    assert_eq!(rig.released(), [(retry.request, 0)]);
    let [(request, answer)] = rig.pass(seconds(50))[..] else { panic!() };
    assert_eq!((request, denial_of(answer)), (second, Some(Denial::QueueTimeout(seconds(60)))));
}

#[test]
fn held_requests_take_no_slots() {
    let mut rig = Rig::with(1, "leastdelay", |settings| settings.queue.max_in_flight = 2);
    rig.send(90_000);
    (0..4).for_each(|_| _ = rig.hold(60_000));
    rig.send(200);
    assert_eq!((rig.dispatcher.in_flight(), rig.dispatcher.held()), (2, 4));
}

#[test]
fn queued_requests_go_to_the_worker_that_has_replaced_theirs() {
    let Slots { mut rig, running, .. } = Slots::new(9);
    rig.add(1, serving(&[1]));
    let queued = rig.hold(100);
    rig.add(2, serving(&[0]));
    rig.dispatcher.set_draining(rig.now, WorkerId(0), true);
    rig.serve(running);
    assert_eq!(rig.released(), [(queued, 2)]);
}
