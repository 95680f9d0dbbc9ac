use proptest::prelude::*;

use super::*;
use crate::prefix::{MessageKind, PrefixBuilder, hash_bytes};

fn replica(id: u64, policy: Box<dyn Policy>, workers: u64) -> Rig {
    let mut rig = Rig::with(policy, DispatchSettings::default(), workers);
    rig.dispatcher.share_as(ReplicaId(id));
    rig
}

fn leastwork(id: u64) -> Rig {
    replica(id, PolicySpec::preset("leastwork").unwrap().build(), 2)
}

impl Rig {
    fn delta(&mut self) -> StateDelta {
        StateDelta::decode(&self.dispatcher.delta(self.now).unwrap().encode()).unwrap()
    }

    fn hear(&mut self, other: &mut Rig) {
        self.dispatcher.hear(self.now, &other.delta(), true);
    }
}

#[test]
fn a_replica_knows_anothers_load_prefixes_and_sessions_though_their_requests_share_numbers() {
    let mut a = leastwork(1);
    let mut b = leastwork(2);
    let theirs = a.prefilling(1, 7, prompt(7, 4096));
    let ours = b.prefilling(0, 8, prompt(8, 100));
    assert_eq!(theirs, ours);
    b.hear(&mut a);
    assert_eq!([b.load(0), b.load(1)], [(1, 100, 0), (1, 4096, 0)]);
    a.end(theirs, Outcome::Completed);
    b.hear(&mut a);
    assert_eq!([b.load(0), b.load(1)], [(1, 100, 0), (0, 0, 0)]);
    assert_eq!(b.hits(prompt(7, 4096)), [0, 4096]);
    b.dispatcher.set_policy(b.now, PolicySpec::preset("sticky").unwrap().build());
    assert_eq!(b.route(7, prompt(9, 10)).0, 1);
    assert_eq!(b.delta().facts.len(), 2, "what it heard is not passed on");
}

#[test]
fn a_session_ends_with_a_sub_agent_that_only_another_replica_has_served() {
    let mut a = leastwork(1);
    let mut b = leastwork(2);
    a.apply(Fact::SubAgentSeen { session: SessionId(8), parent: SessionId(7) });
    let request = a.prefilling(0, 8, prompt(8, 100));
    a.end(request, Outcome::Completed);
    b.hear(&mut a);
    assert!(b.dispatcher.router().knows_session(SessionId(7)));
    b.apply(Fact::SessionEnded { session: SessionId(7) });
    a.hear(&mut b);
    assert_eq!([a, b].map(|rig| rig.dispatcher.router().conversations()), [0, 0]);
}

#[test]
fn a_silent_replicas_load_goes_and_comes_back_with_its_next_snapshot() {
    let mut a = leastwork(1);
    let mut b = leastwork(2);
    a.decoding(0, 1, prompt(1, 1024));
    b.hear(&mut a);
    b.pass(7.0);
    assert_eq!((b.load(0), b.dispatcher.router().live_peers()), ((0, 0, 0), 0));
    assert_eq!(b.hits(prompt(1, 1024)), [1024, 0]);
    a.pass(7.0);
    b.hear(&mut a);
    assert_eq!((b.load(0), b.dispatcher.router().live_peers()), ((1, 0, 1024), 1));
}

#[test]
fn a_snapshot_mends_what_a_lost_delta_left() {
    let mut a = leastwork(1);
    let mut b = leastwork(2);
    let ended = a.prefilling(0, 1, prompt(1, 100));
    let decoding = a.prefilling(1, 2, prompt(2, 50));
    b.hear(&mut a);
    a.end(ended, Outcome::Completed);
    a.apply(Fact::FirstToken { request: decoding });
    a.delta();
    a.pass(2.0);
    b.hear(&mut a);
    assert_eq!([b.load(0), b.load(1)], [(0, 0, 0), (1, 0, 50)]);
}

#[test]
fn history_gives_caches_but_no_load_until_its_sender_proves_alive() {
    let mut a = leastwork(1);
    let mut b = leastwork(2);
    a.served(0, 1, prompt(1, 1024));
    a.decoding(1, 2, prompt(2, 2048));
    let failed = a.prefilling(1, 3, prompt(3, 512));
    a.end(failed, Outcome::Failed);
    b.dispatcher.hear(b.now, &a.delta(), false);
    let hits = [(1, 1024), (2, 2048), (3, 512)].map(|(n, tokens)| b.hits(prompt(n, tokens)));
    assert_eq!(hits, [[1024, 0], [0, 2048], [0, 0]]);
    assert_eq!([b.load(0), b.load(1)], [(0, 0, 0); 2]);
    a.pass(2.0);
    b.hear(&mut a);
    assert_eq!(b.load(1), (1, 0, 2048));
}

#[test]
fn facts_that_could_not_be_sent_are_bounded_and_teach_no_timing() {
    let mut a = leastwork(1);
    let mut b = leastwork(2);
    let slow = a.prefilling(0, 1, prompt(1, 1024));
    b.hear(&mut a);
    (0..4000).for_each(|n| a.served(1, n, prompt(n, 64)));
    a.apply(Fact::FirstToken { request: slow });
    a.end(slow, Outcome::Completed);
    a.pass(5.0);
    b.pass(5.0);
    let delta = a.delta();
    assert_eq!((delta.facts.len(), delta.is_late), (10_000, true));
    b.dispatcher.hear(b.now, &delta, true);
    assert_eq!((b.load(0), b.worker(0).slowdown.is_measured()), ((0, 0, 0), false));
    assert_eq!(b.hits(prompt(3999, 64)), [0, 64]);
}

#[test]
fn only_requests_that_were_heard_of_promptly_teach_their_timing() {
    for (stall_ms, teaches) in [(0, true), (900, false)] {
        let mut a = leastwork(1);
        let mut b = leastwork(2);
        b.hear(&mut a);
        let request = a.prefilling(0, 1, prompt(1, 8000));
        b.now += Duration::from_millis(stall_ms);
        b.hear(&mut a);
        assert_eq!(b.load(0), (1, 8000, 0));
        [a.now, b.now] = [Duration::from_secs(1); 2];
        a.apply(Fact::FirstToken { request });
        a.end(request, Outcome::Completed);
        b.hear(&mut a);
        assert_eq!(b.worker(0).slowdown.is_measured(), teaches);
    }
}

/// Each replica holds one request for the only worker, which then comes free. Deltas take 3 ms.
fn released_by(ranks_ms: [u64; 4]) -> Vec<usize> {
    let mut rigs = [0, 1, 2, 3].map(|id| replica(id, Box::new(WaitForIdle), 1));
    let running = rigs[3].decoding(0, 0, prompt(0, 100));
    let mut released = Vec::new();
    let mut on_the_way = Vec::<StateDelta>::new();
    for tick in 0..50 {
        let arrived = std::mem::take(&mut on_the_way);
        for (number, rig) in rigs.iter_mut().enumerate() {
            rig.now = Duration::from_millis(3 * tick);
            arrived.iter().for_each(|delta| rig.dispatcher.hear(rig.now, delta, true));
            if tick == 2 {
                let arrival = rig.arrival(prompt(1 + number as u64, ranks_ms[number] as u32));
                assert_eq!(rig.dispatcher.arrive(rig.now, arrival), Answer::Wait);
            } else if tick == 5 && number == 3 {
                rig.end(running, Outcome::Completed);
            }
            released.extend(rig.dispatcher.poll(rig.now).iter().map(|_| number));
            on_the_way.push(rig.delta());
        }
    }
    released
}

#[test]
fn a_freed_worker_gets_one_held_request_from_all_replicas_together() {
    assert_eq!(released_by([9000, 7000, 200, 8000]), [2]);
    assert_eq!(released_by([500; 4]), [0]);
    assert_eq!(released_by([500, 300, 100, 2000]).len(), 1, "each is close to the next");
}

/// One with every kind of fact, and nothing in its request left at its default.
fn full_delta() -> StateDelta {
    let mut builder = PrefixBuilder::new(3.0).opening_with(77);
    for message in [b"a", b"b"] {
        builder.text(&message.repeat(3000));
        builder.end_message(MessageKind::Other);
        builder.end_prompt();
    }
    builder.text(b"a ragged end");
    let mut rig = replica(1, Box::new(WaitForIdle), 1);
    let class = Class { priority: -2, tenant: TenantId(7), weight: 0.5 };
    let arrival = rig.arrival(builder.finish());
    let (request, _) =
        rig.send(Arrival { session: Some(SessionId(3)), class, sequences: 4, ..arrival });
    rig.apply(Fact::FirstToken { request });
    rig.end(request, Outcome::Completed);
    rig.apply(Fact::SessionEnded { session: SessionId(3) });
    rig.route(4, prompt(4, 100));
    rig.hold(prompt(5, 100));
    rig.dispatcher.delta(rig.now).unwrap()
}

#[test]
fn a_delta_reads_back_whole_and_keeps_its_format() {
    let delta = full_delta();
    let bytes = full_delta().encode();
    let Fact::Dispatched { shape, .. } = &delta.facts[0] else { panic!() };
    assert_eq!((shape.prefix.messages(), shape.prefix.cache_scope()), (2, 77));
    assert_eq!(StateDelta::decode(&bytes), Some(delta));
    let format = (StateDelta::FORMAT, hash_bytes(0, &bytes));
    assert_eq!(format, ("v5", 356_761_269_270_695_842), "a new layout needs a new name");
}

#[test]
fn a_replica_tells_conversations_apart_as_the_one_that_served_them_does() {
    let mut a = leastwork(1);
    let mut b = leastwork(2);
    a.conversations(None, ["sa", "sab"].map(super::conversations::chat));
    b.hear(&mut a);
    // It is longer and shares more than half, but has no more messages, so it is another question.
    let mut builder = PrefixBuilder::new(4.0);
    for message in [&b"s".repeat(4000), &b"a".repeat(4000), &b"c".repeat(9000)] {
        builder.text(message);
        builder.end_message(MessageKind::Other);
    }
    let question = builder.finish();
    for rig in [&mut a, &mut b] {
        rig.conversations(None, [question.clone()]);
        assert_eq!(rig.dispatcher.router().conversations(), 2);
    }
}

proptest! {
    #![proptest_config(crate::seeded_cases(2000))]

    #[test]
    fn a_damaged_delta_is_refused_or_harmless(at: prop::sample::Index, byte: u8) {
        let mut bytes = full_delta().encode();
        *at.get_mut(&mut bytes) = byte;
        let mut rig = Rig::new("leastdelay", 1);
        rig.dispatcher.share_as(ReplicaId(2));
        StateDelta::decode(&bytes).inspect(|delta| rig.dispatcher.hear(rig.now, delta, true));
        rig.pass(60.0);
        prop_assert_eq!(rig.worker(0).requests(), 0);
    }
}
