//! The number of workers that a pool wants.

use super::*;
use crate::dispatch::WorkersWanted;
use crate::routing::{ReplicaId, StateDelta};

/// Samples for some seconds, and gives each pool's figure.
fn follow(rig: &mut Rig, wanted: &mut WorkersWanted, time: u64) -> Vec<u32> {
    for _ in 0..time {
        rig.now += seconds(1);
        wanted.sample(rig.now, &rig.dispatcher);
    }
    wanted.of_each_pool().map(|(_, workers)| workers).collect()
}

/// One worker with a short request, for which 20 of a third of its pool each are held.
fn overload(rig: &mut Rig) -> Vec<RequestId> {
    rig.send(16);
    (0..20).map(|_| rig.hold(KV_TOKENS / 3)).collect()
}

#[test]
fn held_requests_raise_it_within_30_seconds_and_it_falls_over_minutes() {
    let rig = &mut Rig::new(1, "idle");
    let wanted = &mut WorkersWanted::default();
    rig.add(1, serving(&[1]));
    assert_eq!(follow(rig, wanted, 5), [1, 1]);
    let held = overload(rig);
    // They would fill 9.5 workers to the target.
    assert_eq!(follow(rig, wanted, 30), [9, 1]);
    assert_eq!(follow(rig, wanted, 60), [10, 1]);
    for request in held {
        rig.dispatcher.withdraw(rig.now, request);
    }
    assert_eq!(follow(rig, wanted, 10), [9, 1]);
    assert_eq!(follow(rig, wanted, 110), [5, 1]);
    assert_eq!(follow(rig, wanted, 300), [1, 1]);
}

#[test]
fn a_replica_counts_what_another_holds_until_that_falls_silent() {
    let [mut holder, mut other] = [1, 2].map(|id| {
        let mut rig = Rig::new(1, "idle");
        rig.dispatcher.share_as(ReplicaId(id));
        rig
    });
    overload(&mut holder);
    let wanted = &mut WorkersWanted::default();
    for _ in 0..30 {
        let bytes = holder.dispatcher.delta(other.now).unwrap().encode();
        other.dispatcher.hear(other.now, &StateDelta::decode(&bytes).unwrap(), true);
        follow(&mut other, wanted, 1);
    }
    assert_eq!(follow(&mut other, wanted, 0), [9]);
    other.dispatcher.catch_up(other.now + seconds(10));
    assert_eq!(follow(&mut other, wanted, 600), [1]);
}

#[test]
fn prefill_alone_raises_it_whatever_the_size_of_the_fleet() {
    for workers in [1, 8] {
        let rig = &mut Rig::new(workers, "round_robin");
        let wanted = &mut WorkersWanted::default();
        for _ in 0..100 {
            // Each is estimated at 0.216 s, and has gone by the time of the sample.
            for _ in 0..10 {
                let (request, _) = rig.send(4000);
                rig.end(request, AttemptEnd::Cancelled);
            }
            follow(rig, wanted, 1);
        }
        assert_eq!(follow(rig, wanted, 0), [5]);
    }
}

#[test]
fn prompts_that_are_refused_count_for_nothing_however_long() {
    let rig = &mut Rig::new(2, "round_robin");
    let wanted = &mut WorkersWanted::default();
    let refusal = || AttemptEnd::Failed(AttemptError::Status { code: 400, retry_after: None });
    for _ in 0..100 {
        let (request, _) = rig.send(KV_TOKENS / 2);
        rig.end(request, refusal());
    }
    let (oversized, _) = rig.send(50 * KV_TOKENS);
    assert_eq!(follow(rig, wanted, 5), [1]);
    rig.end(oversized, refusal());
    assert_eq!(follow(rig, wanted, 5), [1]);
}

#[test]
fn large_batches_raise_it_though_they_take_little_memory() {
    let rig = &mut Rig::new(4, "round_robin");
    let wanted = &mut WorkersWanted::default();
    // On each worker, they make a step three times as long.
    for _ in 0..400 {
        let (request, _) = rig.send(16);
        rig.dispatcher.first_token(rig.now, request);
    }
    assert_eq!(follow(rig, wanted, 60), [6]);
}

#[test]
fn a_pool_keeps_its_figure_for_an_hour_after_its_last_worker() {
    let rig = &mut Rig::new(0, "idle");
    let wanted = &mut WorkersWanted::default();
    rig.add(1, serving(&[1]));
    follow(rig, wanted, 1);
    rig.dispatcher.remove_worker(rig.now, WorkerId(1));
    assert_eq!(follow(rig, wanted, 3599), [1]);
    assert!(follow(rig, wanted, 1).is_empty());
}
