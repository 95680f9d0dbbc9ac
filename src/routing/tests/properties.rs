use proptest::prelude::*;

use super::*;

const WORKERS: u64 = 4;

#[derive(Debug, Clone)]
enum Step {
    Arrive { family: u64, tokens: u32, session: Option<u64>, streamed: bool, avoid: u64 },
    FirstToken(u64),
    End(u64, Outcome, Usage),
    Withdraw(u64),
    Fleet(Fact),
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
    let outcome =
        proptest::sample::select(&[Outcome::Completed, Outcome::Cancelled, Outcome::Failed][..]);
    let standing =
        proptest::sample::select(&[Standing::Serving, Standing::Suspect, Standing::Draining][..]);
    prop_oneof![
        8 => (0..12_u64, 0..60_000_u32, proptest::option::of(0..20_u64), any::<bool>(), 0..8_u64).prop_map(
            |(family, tokens, session, streamed, avoid)| Step::Arrive { family, tokens, session, streamed, avoid }
        ),
        4 => request().prop_map(Step::FirstToken),
        5 => (request(), outcome, usage).prop_map(|(request, outcome, usage)| Step::End(request, outcome, usage)),
        1 => request().prop_map(Step::Withdraw),
        3 => (0..20_000_u64).prop_map(Step::Wait),
        2 => prop_oneof![
            (worker(), 0..KV_TOKENS).prop_map(|(worker, kv_tokens)| Fact::WorkerAdded { worker, kv_tokens }),
            (worker(), standing).prop_map(|(worker, standing)| Fact::WorkerStanding { worker, standing }),
            (worker(), 0..2_u64).prop_map(|(worker, pool)| Fact::WorkerPool { worker, pool: PoolId(pool) }),
            worker().prop_map(|worker| Fact::CacheCleared { worker }),
            worker().prop_map(|worker| Fact::WorkerRemoved { worker }),
        ].prop_map(Step::Fleet),
    ]
}

fn take(rig: &mut Rig, step: Step) {
    match step {
        Step::Arrive { family, tokens, session, streamed, avoid } => {
            let arrival = rig.arrival(branch(0, 1024, family, tokens));
            let mut arrival = Arrival { session: session.map(SessionId), streamed, ..arrival };
            arrival.allowed.except.push(WorkerId(avoid));
            if let Answer::Send(dispatch) = rig.router.arrive(rig.now, arrival) {
                assert_ne!(dispatch.worker.0, avoid);
                assert_ne!(rig.worker(dispatch.worker.0).standing, Standing::Draining);
            }
        }
        Step::FirstToken(request) => rig.apply(Fact::FirstToken { request: RequestId(request) }),
        Step::End(request, outcome, usage) => {
            rig.apply(Fact::Ended { request: RequestId(request), outcome, usage })
        }
        Step::Withdraw(request) => drop(rig.router.withdraw(RequestId(request))),
        Step::Fleet(fact) => rig.apply(fact),
        Step::Wait(millis) => rig.now += Duration::from_millis(millis),
    }
    while rig.router.next_wake().is_some_and(|wake| wake <= rig.now) {
        rig.router.poll(rig.now);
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
        let settings = RouterSettings { max_sessions: 8, max_held: 5, ..RouterSettings::default() };
        let mut rig = Rig::with(policy, settings, WORKERS);
        for step in steps {
            take(&mut rig, step);
            prop_assert!(rig.router.sessions() <= 8 && rig.router.held() <= 5);
            for worker in rig.router.workers() {
                let index = &rig.router.fleet.index;
                let (occupancy, capacity) = (index.occupancy(worker.slot), index.capacity(worker.slot));
                prop_assert!(occupancy.idle <= u64::from(capacity).saturating_sub(occupancy.in_use));
                prop_assert!(capacity <= 4 * worker.kv_tokens());
                prop_assert!(worker.costs().prefill_seconds(1000, 0).is_finite());
            }
        }
        while let Some(wake) = rig.router.next_wake() {
            rig.now = rig.now.max(wake);
            rig.router.poll(rig.now);
        }
        for request in 0..=rig.next_request {
            rig.end(RequestId(request), Outcome::Cancelled);
        }
        prop_assert_eq!(rig.router.held(), 0);
        for worker in rig.router.workers() {
            let tokens = [worker.pending_prefill(), worker.decoding_tokens(), worker.live_tokens()];
            prop_assert_eq!((worker.requests(), worker.prefilling(), tokens), (0, 0, [0; 3]));
            prop_assert_eq!(rig.router.fleet.index.occupancy(worker.slot).in_use, 0);
            prop_assert_eq!(worker.backlog_seconds(rig.now), 0.0);
        }
    }
}
