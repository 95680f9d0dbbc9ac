//! leastdelay on fleets that are short of KV space, and among prompts of very different lengths.

use super::*;
use crate::formats::summary::Samples;
use crate::trace::{Shaping, SynthKind};

pub(super) const ONE_ROUTER: Replication = Replication { replicas: 1, delay_ms: None };

pub(super) fn h100() -> Profile {
    Profile::preset("qwen3-32b-2xh100").unwrap()
}

pub(super) fn agents(at_once: usize) -> Workload {
    let shaping = Shaping { concurrent_sessions: Some(at_once), ..Shaping::default() };
    let trace = SynthKind::Agents.make(Some(4 * at_once as u32), 1).unwrap();
    Workload::new(String::new(), shaping.apply(trace, 0).unwrap())
}

pub(super) fn mean_e2e(records: &[Record]) -> f64 {
    records.iter().map(Record::e2e_ms).collect::<Samples>().mean().unwrap()
}

fn hit_rate(records: &[Record]) -> f64 {
    let total = |tokens: fn(&Record) -> u32| records.iter().map(tokens).map(f64::from).sum::<f64>();
    total(|record| record.cached_tokens.unwrap()) / total(|record| record.input_length)
}

fn waited_for_room(record: &Record) -> bool {
    record.decision.as_deref() == Some("waited_for_room")
}

#[test]
fn agents_that_outgrow_the_pools_keep_their_hits_behind_one_router_or_several() {
    let workload = agents(16);
    let ungated = simulate_on(&h100(), "llmd", &workload, 2, ONE_ROUTER);
    assert!(hit_rate(&ungated) < 0.35);
    // Replicas spread the waiting less evenly, since each has a queue of its own.
    let three_routers = Replication { replicas: 3, delay_ms: Some(5.0) };
    for (replication, most_for_the_largest) in [(ONE_ROUTER, 0.45), (three_routers, 0.6)] {
        let records = simulate_on(&h100(), "leastdelay", &workload, 2, replication);
        let hits = hit_rate(&records);
        let e2e = mean_e2e(&records) / mean_e2e(&ungated);
        assert!(hits > 0.5 && e2e < 0.7, "{replication:?}: {hits} {e2e}");
        assert!(records.iter().all(|record| record.held_ms <= 180_000.0));

        let lengths: Samples = records.iter().map(|record| record.input_length.into()).collect();
        let is_large =
            |record: &&Record| f64::from(record.input_length) > lengths.percentile(75).unwrap();
        let held = |record: &Record| record.held_ms;
        let share = records.iter().filter(is_large).map(held).sum::<f64>()
            / records.iter().map(held).sum::<f64>();
        assert!(share < most_for_the_largest, "the largest quarter bear {share} of the waiting");
    }
}

fn ttft_p99(records: &[Record]) -> f64 {
    records.iter().filter_map(Record::ttft_ms).collect::<Samples>().percentile(99).unwrap()
}

/// A sparse model with sliding windows, whose prefill is cheap.
fn gpt_oss() -> Profile {
    Profile { kv_tokens: 1_000_000, ..Profile::preset("gpt-oss-120b-2xh200").unwrap() }
}

fn appending_agents(at_once: usize) -> Workload {
    let shaping =
        Shaping { concurrent_sessions: Some(at_once), assume_appends: true, ..Shaping::default() };
    let trace = SynthKind::Agents.make(Some(4 * at_once as u32), 1).unwrap();
    Workload::new(String::new(), shaping.apply(trace, 0).unwrap())
}

fn run_with(
    profile: Profile,
    policy: &str,
    workload: &Workload,
    change: impl FnOnce(&mut DispatchSettings),
    withheld: &[Withheld],
) -> Vec<Record> {
    let mut settings = DispatchSettings::for_experiment(false);
    change(&mut settings);
    let schedule = Schedule::new(&workload.trace, DispatchMode::Thinktime, 1.0, None);
    let routers = Routers::new(&PolicySpec::preset(policy).unwrap(), settings, ONE_ROUTER);
    Simulation::new(workload, schedule, routers, &[profile], &[0, 1])
        .withholding(&withheld.iter().copied().collect())
        .run(&CancellationToken::new())
}

#[test]
fn the_gain_costs_little_in_the_tail_and_batch_work_gains_more() {
    let workload = agents(20);
    let [plain, ours, batch] = ["llmd", "leastdelay", "leastdelay_batch"]
        .map(|policy| simulate_on(&h100(), policy, &workload, 2, ONE_ROUTER));
    let means = [&plain, &ours, &batch].map(|records| mean_e2e(records));
    assert!(means[1] < 0.85 * means[0] && means[2] < means[1], "{means:?}");
    let tails = [&plain, &ours].map(|records| ttft_p99(records));
    assert!(tails[1] < 1.15 * tails[0] + 15_000.0, "{tails:?}");
}

#[test]
fn where_prefill_is_cheap_agents_that_just_fill_the_pools_lose_nothing_by_holds() {
    let workload = appending_agents(32);
    let [ours, plain] = ["leastdelay", "cache_aware"]
        .map(|policy| simulate_on(&gpt_oss(), policy, &workload, 2, ONE_ROUTER));
    assert!(mean_e2e(&ours) < 1.03 * mean_e2e(&plain));
    let tails = [&plain, &ours].map(|records| ttft_p99(records));
    assert!(tails[1] < 1.5 * tails[0] + 1000.0, "{tails:?}");
}

#[test]
fn a_hybrid_models_agents_keep_their_hits_with_or_without_usage() {
    let workload = appending_agents(44);
    let plain = mean_e2e(&simulate_on(&gpt_oss(), "cache_aware", &workload, 2, ONE_ROUTER));
    for withheld in [&[][..], &[Withheld::Usage]] {
        let ratio =
            mean_e2e(&run_with(gpt_oss(), "leastdelay", &workload, |_| (), withheld)) / plain;
        assert!(ratio < 0.85, "{withheld:?}: {ratio}");
    }
}

#[test]
fn with_holding_off_it_is_no_slower_than_a_router_that_never_holds() {
    let workload = agents(12);
    let never = |settings: &mut DispatchSettings| settings.queue.max_hold = Duration::ZERO;
    let [ours, plain] = ["leastdelay", "cache_aware"]
        .map(|policy| mean_e2e(&run_with(h100(), policy, &workload, never, &[])));
    assert!(ours < plain, "{ours} {plain}");
}

#[test]
fn a_tiny_request_every_second_costs_the_agents_next_to_nothing() {
    let mut text = Vec::new();
    let shaping = Shaping { start_spread: Some(30.0), ..Shaping::default() };
    let trace = shaping.apply(SynthKind::Agents.make(Some(20), 1).unwrap(), 0).unwrap();
    crate::trace::write(&trace, &mut text).unwrap();
    let agents = String::from_utf8(text).unwrap();
    let ping = |n: u32| {
        let ids =
            format!(r#""chat_id": {0}, "hash_ids": [{0}], "block_size": 512"#, 1_000_000_000 + n);
        format!(
            r#"{{{ids}, "parent_chat_id": -1, "session_id": "p{n}", "timestamp": {n}, "input_length": 20, "output_length": 1}}"#
        ) + "\n"
    };
    let [quiet, pinged] = [0, 2000].map(|pings| {
        let trace =
            crate::trace::parse(&(0..pings).map(ping).fold(agents.clone(), |all, row| all + &row));
        let mut records =
            simulate_on(&h100(), "leastdelay", &Workload::new(String::new(), trace), 2, ONE_ROUTER);
        records.retain(|record| record.input_length > 20);
        (hit_rate(&records), mean_e2e(&records))
    });
    assert!(pinged.0 > quiet.0 - 0.1 && pinged.1 < 1.15 * quiet.1, "{quiet:?} {pinged:?}");
}

#[test]
fn agents_that_a_cpu_tier_can_hold_never_wait_for_room_and_lose_nothing_to_a_rival() {
    let workload = agents(16);
    let profile = Profile { offload_tokens: 3_000_000, ..h100() };
    let records = simulate_on(&profile, "leastdelay", &workload, 2, ONE_ROUTER);
    assert!(hit_rate(&records) > 0.9 && !records.iter().any(waited_for_room));
    for rival in ["llmd", "llmd_gate", "cache_aware"] {
        let theirs = mean_e2e(&simulate_on(&profile, rival, &workload, 2, ONE_ROUTER));
        assert!(mean_e2e(&records) < 1.02 * theirs, "{rival}");
    }
}

#[test]
fn agents_that_fit_never_wait_for_room() {
    let records = simulate_on(&h100(), "leastdelay", &agents(4), 2, ONE_ROUTER);
    assert!(!records.iter().any(waited_for_room));
}

#[test]
fn rollouts_keep_their_hits_though_the_pool_is_not_the_size_stated_and_replies_have_no_usage() {
    let workload = Workload::new(String::new(), SynthKind::Rollouts.make(Some(64), 1).unwrap());
    let run = |policy: &str, stated_share: f64| {
        let profiles = [h100()];
        let policy = PolicySpec::preset(policy).unwrap();
        let schedule = Schedule::new(&workload.trace, DispatchMode::Thinktime, 1.0, None);
        let routers = Routers::new(&policy, DispatchSettings::for_experiment(false), ONE_ROUTER);
        let mut simulation = Simulation::new(&workload, schedule, routers, &profiles, &[0, 1])
            .withholding(&[Withheld::Usage, Withheld::Sessions].into());
        let kv_tokens = (stated_share * f64::from(profiles[0].kv_tokens)) as u32;
        for &worker in simulation.index_of.keys() {
            let dispatcher = &mut simulation.routers.replicas[0].dispatcher;
            dispatcher.add_worker(Duration::ZERO, worker, WorkerInfo::with_kv_tokens(kv_tokens));
        }
        mean_e2e(&simulation.run(&CancellationToken::new()))
    };
    let ungated = run("llmd", 1.0);
    // Until it has learned that a pool is smaller than stated, it doesn't see the overload.
    for (stated_share, most) in [(0.85, 0.7), (1.0, 0.7), (1.2, 0.9)] {
        let ratio = run("leastdelay", stated_share) / ungated;
        assert!(ratio < most, "{stated_share}: {ratio}");
    }
}

#[test]
fn a_long_prompt_among_short_chats_is_held_for_seconds() {
    let chats = (0..440).map(|chat| (f64::from(chat) / 8.0, 300, 200));
    let requests = Vec::from_iter(chats.chain([(3.0, 30_000, 5), (10.0, 70_000, 5)]));
    let records = simulate("leastdelay", &separate(&requests), 1);
    let long = records.iter().find(|record| record.input_length == 70_000).unwrap();
    assert!(long.held_ms <= 17_000.0, "{long:?}");
}

#[test]
fn documents_among_chats_do_not_starve_and_the_chats_do_not_pay_for_that() {
    let mut in_all = [0.0; 2];
    for seed in 1..=2 {
        let trace = SynthKind::Mixed.make(Some(6000), seed).unwrap();
        let workload = Workload::new(String::new(), trace);
        let [ours, rival] =
            ["leastdelay", "unified_ab"].map(|policy| simulate(policy, &workload, 8));
        assert!(ours.iter().all(|record| record.held_ms < 120_000.0 && !waited_for_room(record)));
        in_all = [in_all[0] + mean_e2e(&ours), in_all[1] + mean_e2e(&rival)];
    }
    assert!(in_all[0] < 0.95 * in_all[1], "{in_all:?}");
}
