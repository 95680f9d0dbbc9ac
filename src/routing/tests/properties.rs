use proptest::prelude::*;

use super::*;

const WORKERS: u64 = 4;

#[derive(Debug, Clone)]
enum Step {
    Arrive { family: u64, tokens: u32, session: Option<u64>, streamed: bool },
    FirstToken(u64),
    End(u64, AttemptEnd, Usage),
    Withdraw(u64),
    Describe(u64, WorkerInfo),
    Probe(WorkerId, ProbeResult),
    Remove(WorkerId),
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let request = || 0..40_u64;
    let worker = || (0..WORKERS).prop_map(WorkerId);
    let count = || proptest::option::of(prop_oneof![0..50_000_u32, Just(u32::MAX)]);
    let usage =
        (count(), count(), count()).prop_map(|(prompt_tokens, cached_tokens, output_tokens)| {
            Usage { prompt_tokens, cached_tokens, output_tokens }
        });
    let outcome = proptest::sample::select(vec![
        AttemptEnd::Completed,
        AttemptEnd::Cancelled,
        AttemptEnd::Failed(AttemptError::Empty),
    ]);
    prop_oneof![
        8 => (0..12_u64, 0..60_000_u32, proptest::option::of(0..20_u64), any::<bool>()).prop_map(
            |(family, tokens, session, streamed)| Step::Arrive { family, tokens, session, streamed }
        ),
        4 => request().prop_map(Step::FirstToken),
        5 => (request(), outcome, usage).prop_map(|(request, outcome, usage)| Step::End(request, outcome, usage)),
        1 => request().prop_map(Step::Withdraw),
        3 => (0..20_000_u64).prop_map(Step::Wait),
        2 => prop_oneof![
            (0..WORKERS, 0..KV_TOKENS, 0..2_u64).prop_map(|(worker, kv_tokens, pool)| {
                Step::Describe(worker, WorkerInfo { pool: PoolId(pool), ..WorkerInfo::with_kv_tokens(kv_tokens) })
            }),
            worker().prop_map(|worker| Step::Probe(worker, ProbeResult::Refused(String::new()))),
            worker().prop_map(Step::Remove),
        ],
    ]
}

fn take(rig: &mut Rig, step: Step) {
    match step {
        Step::Arrive { family, tokens, session, streamed } => {
            let arrival = rig.arrival(branch(0, 1024, family, tokens));
            let arrival = Arrival { session: session.map(SessionId), streamed, ..arrival };
            rig.dispatcher.arrive(rig.now, arrival);
        }
        Step::FirstToken(request) => rig.dispatcher.first_token(rig.now, RequestId(request)),
        Step::End(request, end, usage) => {
            rig.dispatcher.attempt_ended(rig.now, RequestId(request), end, usage);
        }
        Step::Withdraw(request) => _ = rig.dispatcher.withdraw(rig.now, RequestId(request)),
        Step::Describe(worker, info) => rig.add_worker(worker, info),
        Step::Probe(worker, result) => rig.dispatcher.probed(rig.now, worker, result),
        Step::Remove(worker) => rig.dispatcher.remove_worker(rig.now, worker),
        Step::Wait(millis) => rig.now += Duration::from_millis(millis),
    }
    while rig.dispatcher.next_wake().is_some_and(|wake| wake <= rig.now) {
        rig.dispatcher.poll(rig.now);
    }
}

proptest! {
    #![proptest_config(crate::seeded_cases(400))]

    #[test]
    fn after_any_events_every_count_returns_to_zero_and_no_bound_was_exceeded(
        policy in proptest::option::weighted(0.8, proptest::sample::select(PolicySpec::preset_names().collect::<Vec<_>>())),
        steps in proptest::collection::vec(step(), 0..120),
    ) {
        let policy = policy.map_or_else(|| Box::new(WaitForIdle) as _, |name| PolicySpec::preset(name).unwrap().build());
        let settings = DispatchSettings { max_sessions: 8, ..DispatchSettings::default() };
        let mut rig = Rig::with(policy, settings, WORKERS);
        for step in steps {
            take(&mut rig, step);
            prop_assert!(rig.dispatcher.router().conversations() <= 8);
            for worker in rig.dispatcher.workers() {
                let index = &rig.dispatcher.router().view.picture.index;
                let occupancy = index.occupancy(worker.slot);
                let capacity = index.capacity(worker.slot);
                prop_assert!(occupancy.idle <= u64::from(capacity).saturating_sub(occupancy.in_use));
                prop_assert!(capacity <= 4 * worker.kv_tokens());
                prop_assert!(worker.costs().prefill_seconds(1000, 0).is_finite());
            }
        }
        while let Some(wake) = rig.dispatcher.next_wake() {
            rig.now = rig.now.max(wake);
            rig.dispatcher.poll(rig.now);
        }
        for request in 0..=rig.next_request {
            rig.dispatcher.withdraw(rig.now, RequestId(request));
        }
        prop_assert_eq!(rig.dispatcher.held(), 0);
        for worker in rig.dispatcher.workers() {
            let tokens = [worker.pending_prefill(), worker.decoding_tokens(), worker.live_tokens()];
            prop_assert_eq!((worker.requests(), worker.prefilling(), tokens), (0, 0, [0; 3]));
            prop_assert_eq!(rig.dispatcher.router().view.picture.index.occupancy(worker.slot).in_use, 0);
            prop_assert_eq!(worker.backlog_seconds(rig.now), 0.0);
        }
    }
}
