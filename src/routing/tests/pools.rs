//! Workers that serve different models share no costs, statistics or queue.

use super::*;

/// Workers 0 and 1, each in a pool of its own.
fn two_pools(policy: Box<dyn Policy>) -> Rig {
    let mut rig = Rig::with(policy, DispatchSettings::default(), 2);
    rig.add_worker(1, WorkerInfo { pool: PoolId(1), ..WorkerInfo::with_kv_tokens(KV_TOKENS) });
    rig
}

fn leastdelay() -> Rig {
    two_pools(PolicySpec::preset("leastdelay").unwrap().build())
}

impl Rig {
    fn arrival_for(&mut self, worker: u64, prefix: Prefix) -> Arrival {
        Arrival {
            needs: Needs { only: Some(WorkerId(worker)), ..Needs::default() },
            ..self.arrival(prefix)
        }
    }
}

#[test]
fn one_pools_replies_teach_nothing_of_another() {
    let score_in_second = |rig: &mut Rig| {
        rig.served(1, 99, prompt(99, 40_000));
        let arrival = rig.arrival_for(1, prompt(98, 80_000));
        rig.dispatcher.explain(rig.now, arrival).unwrap().appraisals[0].1.score
    };
    let mut rig = leastdelay();
    rig.run_agents_on(0);
    let request = rig.decoding(0, 1, prompt(1, 30_000));
    rig.pass(500.0);
    let usage = Usage { output_tokens: Some(5000), ..Usage::default() };
    rig.apply(Fact::Ended { request, outcome: Outcome::Completed, usage });
    assert_eq!(score_in_second(&mut rig), score_in_second(&mut leastdelay()));

    let step = |rig: &Rig, worker| rig.worker(worker).costs().step_seconds(1, 0);
    rig.add_worker(2, WorkerInfo::with_kv_tokens(KV_TOKENS));
    assert!(step(&rig, 2) > 2.0 * step(&rig, 1));
    rig.add_worker(2, WorkerInfo { pool: PoolId(1), ..WorkerInfo::with_kv_tokens(KV_TOKENS) });
    assert_eq!(step(&rig, 2), step(&rig, 1));
}

#[test]
fn one_pools_backlog_does_not_hide_anothers_request() {
    let mut rig = two_pools(Box::new(WaitForIdle));
    rig.decoding(0, 0, prompt(0, 100));
    let running = rig.decoding(1, 1, prompt(1, 100));
    for (worker, tokens) in (1..=50).map(|tokens| (0, tokens)).chain([(1, 900)]) {
        let arrival = rig.arrival_for(worker, prompt(tokens.into(), tokens));
        assert_eq!(rig.dispatcher.arrive(rig.now, arrival), Answer::Wait);
    }
    rig.end(running, Outcome::Completed);
    assert!(
        matches!(rig.dispatcher.poll(rig.now)[..], [(_, Answer::Send(sent))] if sent.worker.0 == 1)
    );
}

#[test]
fn what_was_learned_of_a_pool_outlives_its_last_worker_but_not_many_other_pools() {
    let step_after = |other_pools: u64| {
        let mut rig = Rig::new("leastdelay", 1);
        let request = rig.decoding(0, 1, prompt(1, 30_000));
        rig.pass(500.0);
        let usage = Usage { output_tokens: Some(5000), ..Usage::default() };
        rig.apply(Fact::Ended { request, outcome: Outcome::Completed, usage });
        for pool in (1..=other_pools).chain([0]).map(PoolId) {
            rig.dispatcher.remove_worker(rig.now, WorkerId(0));
            rig.add_worker(0, WorkerInfo { pool, ..WorkerInfo::with_kv_tokens(KV_TOKENS) });
        }
        rig.worker(0).costs().step_seconds(1, 0) / CostModel::default().step_seconds(1, 0)
    };
    assert!(step_after(0) > 2.0 && step_after(15) > 2.0);
    assert_eq!(step_after(16), 1.0);
}
