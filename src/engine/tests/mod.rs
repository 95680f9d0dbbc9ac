mod against_vllm;
mod hybrid;

use proptest::prelude::*;

use super::*;
use crate::prefix::{
    Prefix, {Block, hash_pair},
};

const PAGE: u32 = 16;

/// The first `tokens` of an endless prompt, a page to a block. Different families share nothing.
fn prompt(family: u64, tokens: u32) -> Prefix {
    paged(tokens, PAGE, |_| family)
}

/// `source` tells apart the prompts that differ by a page's end.
fn paged(tokens: u32, page_tokens: u32, source: impl Fn(u32) -> u64) -> Prefix {
    let ends = (1..=tokens.div_ceil(page_tokens)).map(|page| (page * page_tokens).min(tokens));
    Prefix::from_blocks(
        ends.map(|end| Block::exact(hash_pair(source(end), end.into()), end)).collect(),
    )
}

fn h20() -> Profile {
    Profile::preset("h20").unwrap()
}

fn with_pages(usable_pages: u32) -> Profile {
    Profile { kv_tokens: (usable_pages + 1) * PAGE, ..h20() }
}

#[derive(Debug, Clone, Copy)]
struct Job {
    at: f64,
    family: u64,
    tokens: u32,
    output: u32,
}

fn job(at: f64, family: u64, tokens: u32, output: u32) -> Job {
    Job { at, family, tokens, output }
}

#[derive(Debug, Clone, Copy, Default)]
struct Served {
    first_token: f64,
    end: f64,
    cached: u32,
}

/// A request's arrival, prompt and output.
type Request = (f64, Prefix, u32);

fn requests(jobs: &[Job]) -> Vec<Request> {
    jobs.iter().map(|job| (job.at, prompt(job.family, job.tokens), job.output)).collect()
}

fn drive(
    profile: Profile,
    requests: Vec<Request>,
    wake: fn(&Engine) -> Option<Duration>,
) -> (Vec<Event>, Gauges) {
    let mut engine = Engine::new(profile);
    let mut events = Vec::new();
    for (request, (at, prefix, output)) in (0..).zip(requests) {
        let at = Duration::from_secs_f64(at);
        while let Some(time) = wake(&engine).filter(|&time| time < at) {
            engine.advance(time, &mut events);
        }
        engine.submit(at, Sequence::new(request, prefix, output));
    }
    while let Some(time) = wake(&engine) {
        let seen = events.len();
        engine.advance(time, &mut events);
        for Event::FirstToken { at, .. } | Event::Finished { at, .. } in &events[seen..] {
            assert_eq!(*at, time, "the engine asked to be woken too late");
        }
    }
    (events, engine.gauges())
}

fn serve(profile: Profile, jobs: &[Job]) -> (Vec<Served>, Gauges) {
    serve_prompts(profile, requests(jobs))
}

fn serve_prompts(profile: Profile, requests: Vec<Request>) -> (Vec<Served>, Gauges) {
    let mut served = vec![Served::default(); requests.len()];
    let (events, gauges) = drive(profile, requests, Engine::next_wake);
    for event in events {
        match event {
            Event::FirstToken { request, at, cached_tokens } => {
                served[request as usize].first_token = at.as_secs_f64();
                served[request as usize].cached = cached_tokens;
            }
            Event::Finished { request, at, .. } => served[request as usize].end = at.as_secs_f64(),
        }
    }
    (served, gauges)
}

#[test]
fn a_request_alone_takes_exactly_its_floor() {
    let (served, _) = serve(h20(), &[job(0.0, 1, 20_001, 1), job(100.0, 1, 30_000, 300)]);
    let floor = h20().alone(30_000, 20_001, 300);
    assert!((served[1].first_token - 100.0 - floor.ttft).abs() < 1e-6);
    assert!((served[1].end - 100.0 - floor.e2e).abs() < 1e-6);
}

#[test]
fn a_repeated_prompt_recomputes_at_most_one_page() {
    for (tokens, cached) in [(32_768, 32_752), (65, 64), (70, 64), (10, 0)] {
        let (served, _) = serve(h20(), &[job(0.0, 1, tokens, 1), job(100.0, 1, tokens, 1)]);
        assert_eq!((served[0].cached, served[1].cached), (0, cached));
    }
}

#[test]
fn requests_in_one_step_share_their_prefix() {
    let (served, _) = serve(h20(), &[job(0.0, 1, 1000, 1), job(0.0, 1, 1000, 1)]);
    assert_eq!((served[1].cached, served[1].first_token), (992, served[0].first_token));
}

#[test]
fn a_prompt_that_cannot_fit_waits_and_blocks_those_behind_it() {
    let jobs = [job(0.0, 1, 68 * PAGE, 32), job(0.1, 2, 60 * PAGE, 1), job(0.11, 3, PAGE, 1)];
    let (served, gauges) = serve(with_pages(100), &jobs);
    assert!(served[1].first_token > served[0].end && served[2].first_token > served[0].end);
    assert_eq!(gauges.preemptions, 0);
}

#[test]
fn new_tokens_cost_more_on_a_long_context() {
    let jobs = [job(0.0, 1, 100_000, 1), job(100.0, 1, 101_000, 1), job(200.0, 2, 1000, 1)];
    let (served, _) = serve(h20(), &jobs);
    assert!(served[1].end - 100.0 > 5.0 * (served[2].end - 200.0));
}

#[test]
fn a_long_prefill_slows_a_decode_without_stopping_it() {
    let (served, _) = serve(h20(), &[job(0.0, 1, 100, 35), job(0.01, 2, 131_072, 1)]);
    assert!(served[0].end > 5.0 && served[0].end < served[1].first_token);
}

#[test]
fn out_of_pages_the_newest_request_is_preempted_and_still_finishes() {
    let (served, gauges) = serve(with_pages(10), &[job(0.0, 1, 48, 100), job(0.001, 2, 48, 100)]);
    assert_eq!(gauges.preemptions, 1);
    assert!(served[1].first_token < served[0].end && served[1].end > served[0].end + 0.3);
    assert_eq!(served[1].cached, 0);
}

#[test]
fn eviction_takes_the_tail_of_the_least_recently_used_prompt() {
    let pages = |at, family, count| job(at, family, count * PAGE, 1);
    let jobs = [pages(0.0, 1, 40), pages(1.0, 2, 40), pages(2.0, 3, 30), pages(3.0, 1, 40)];
    assert_eq!(serve(with_pages(100), &jobs).0[3].cached, 30 * PAGE);
}

#[test]
fn an_aborted_request_frees_its_pages() {
    let mut engine = Engine::new(h20());
    engine.submit(Duration::ZERO, Sequence::new(1, prompt(1, 50_000), 100));
    engine.advance(Duration::from_secs(1), &mut Vec::new());
    assert!(engine.gauges().kv_usage > 0.0 && !engine.reset_cache());
    engine.abort(1);
    assert_eq!((engine.gauges().running, engine.gauges().kv_usage), (0, 0.0));
}

proptest! {
    #![proptest_config(crate::seeded_cases(300))]

    #[test]
    fn skipping_ahead_equals_stepping_one_by_one_and_every_page_comes_back(
        gaps_and_shapes in proptest::collection::vec((0.0..0.4, 0..4_u64, 1..900_u32, 1..300_u32), 1..25),
        pages in 76..300_u32,
        step_tokens in 3..600_u32,
        max_sequences in 1..12_u32,
        offload_pages in proptest::option::of(1..900_u32),
        async_scheduling: bool,
        layout in proptest::sample::select(&[(0, 0, 0), (0, 0, 48), (40, 0, 30), (64, 8, 128)]),
        long_prefill_token_threshold in proptest::sample::select(&[0, 0, 7, 100]),
        draft_tokens in proptest::sample::select(&[0, 0, 0, 3]),
    ) {
        let mut at = 0.0;
        let jobs: Vec<Job> = gaps_and_shapes.into_iter().map(|(gap, family, tokens, output)| {
            at += gap;
            job(at, family, tokens, output)
        }).collect();
        let offload_tokens = offload_pages.unwrap_or(0) * PAGE;
        let (window_tokens, window_page_tokens, checkpoint_tokens) = layout;
        let mut profile = Profile {
            step_tokens, max_sequences, offload_tokens, async_scheduling, window_tokens, checkpoint_tokens,
            window_page_tokens, long_prefill_token_threshold, draft_tokens, accepted_tokens: 1.7, ..with_pages(pages)
        };
        while jobs.iter().any(|job| job.tokens + job.output > profile.longest_request()) {
            profile.kv_tokens += PAGE;
        }
        let (events, gauges) = drive(profile.clone(), requests(&jobs), Engine::next_wake);
        prop_assert_eq!(events.len(), 2 * jobs.len());
        prop_assert_eq!((gauges.running, gauges.waiting, gauges.kv_usage), (0, 0, 0.0));
        prop_assert_eq!((events, gauges), drive(profile, requests(&jobs), Engine::next_step));
    }
}

/// The order in which requests end, each given as its arrival, prompt, output and priority.
fn finishing_order(profile: Profile, requests: &[(u64, u32, u32, i32)]) -> Vec<u64> {
    let mut engine = Engine::new(profile);
    let mut events = Vec::new();
    for (id, &(millis, tokens, output, priority)) in (0..).zip(requests) {
        let sequence = Sequence::new(id, prompt(id, tokens), output).with_priority(priority);
        engine.submit(Duration::from_millis(millis), sequence);
    }
    engine.advance(Duration::from_secs(10_000), &mut events);
    let finished =
        |event| if let Event::Finished { request, .. } = event { Some(request) } else { None };
    events.into_iter().filter_map(finished).collect()
}

#[test]
fn only_under_priority_scheduling_do_urgent_requests_start_first_and_get_preempted_last() {
    use SchedulingPolicy::{Fcfs, Priority};
    let worker = |scheduling_policy, max_sequences| Profile {
        step: 0.01,
        scheduling_policy,
        ..Profile::untimed(2048, 2048, 2048, max_sequences)
    };
    let queued = [(0, 100, 50, 0), (10, 100, 50, 0), (20, 100, 50, -1)];
    assert_eq!(finishing_order(worker(Fcfs, 1), &queued), [0, 1, 2]);
    assert_eq!(finishing_order(worker(Priority, 1), &queued), [0, 2, 1]);
    let outgrowing = [(0, 900, 500, 0), (10, 900, 500, -1)];
    assert_eq!(finishing_order(worker(Fcfs, 2), &outgrowing), [0, 1]);
    assert_eq!(finishing_order(worker(Priority, 2), &outgrowing), [1, 0]);
}

#[test]
fn an_evicted_prompt_is_loaded_from_the_cpu_tier_until_that_evicts_it_too() {
    let tokens = 80 * PAGE;
    let again = |others: u64, offload_tokens| {
        let profile = Profile { offload_tokens, offload_per_token: 1e-5, ..with_pages(100) };
        let families = (0..=others).chain([0]);
        let jobs = Vec::from_iter(
            (0..).zip(families).map(|(at, family)| job(f64::from(at), family, tokens, 1)),
        );
        let last = serve(profile, &jobs).0[jobs.len() - 1];
        (last.cached, last.first_token - jobs[jobs.len() - 1].at)
    };
    let ((on_gpu, quickest), (loaded, slower)) = (again(0, 4 * tokens), again(2, 4 * tokens));
    assert_eq!((on_gpu, loaded), (tokens - PAGE, tokens - PAGE));
    let load = 1e-5 * f64::from(tokens);
    assert!((load - 0.001..load + 0.003).contains(&(slower - quickest)), "{slower} {quickest}");
    assert_eq!((again(2, 0).0, again(4, 4 * tokens).0), (0, 0));
}

fn with_steps_of_a_second() -> Profile {
    Profile { step: 1.0, ..Profile::untimed(10_000, 10_000, 10_000, 8) }
}

#[test]
fn under_async_scheduling_a_request_misses_the_step_that_is_already_planned() {
    let first_tokens = |async_scheduling| {
        let profile = Profile { async_scheduling, ..with_steps_of_a_second() };
        let (served, _) = serve(profile, &[job(0.0, 1, 100, 10), job(2.5, 2, 100, 1)]);
        [served[0].first_token, served[1].first_token]
    };
    assert_eq!((first_tokens(false), first_tokens(true)), ([1.0, 4.0], [1.0, 5.0]));
}

#[test]
fn a_decodes_context_costs_more_only_in_a_step_with_a_prefill() {
    let profile = Profile { mixed_per_context_token: 1e-3, ..with_steps_of_a_second() };
    let (served, _) = serve(profile, &[job(0.0, 1, 498, 10), job(1.5, 2, 100, 1)]);
    assert!((served[0].end - 10.5).abs() < 0.002, "{served:?}");
}

#[test]
fn a_long_prefill_hides_the_reading_of_weights_and_a_short_one_does_not() {
    let extra = |tokens: u32| {
        let plain = Profile { prefill_per_token: 0.01, ..with_steps_of_a_second() };
        let first_token = |profile| serve(profile, &[job(0.0, 1, tokens, 1)]).0[0].first_token;
        first_token(Profile { weight_read: 1.0, ..plain.clone() }) - first_token(plain)
    };
    assert!(extra(1) > 0.98 && extra(5000) < 0.02);
}

#[test]
fn a_chunk_limit_lets_a_short_prompt_pass_a_long_one_but_is_waived_for_one_alone() {
    let first_tokens = |long_prefill_token_threshold, jobs: &[Job]| {
        let profile =
            Profile { step_tokens: 1000, long_prefill_token_threshold, ..with_steps_of_a_second() };
        Vec::from_iter(serve(profile, jobs).0.iter().map(|one| one.first_token))
    };
    let jobs = [job(0.0, 1, 4000, 1), job(0.0, 2, 100, 1)];
    assert_eq!(first_tokens(0, &jobs), [4.0, 5.0]);
    assert_eq!(first_tokens(500, &jobs), [5.0, 1.0]);
    assert_eq!(first_tokens(500, &jobs[..1]), [4.0]);
}

#[test]
fn speculation_takes_fewer_and_longer_steps_and_a_request_alone_takes_its_floor() {
    let profile = Profile {
        draft_tokens: 3,
        accepted_tokens: 1.5,
        draft_step: 0.1,
        verify_per_token: 0.01,
        ..with_steps_of_a_second()
    };
    let (served, _) = serve(profile.clone(), &[job(0.0, 1, 100, 102)]);
    assert!((served[0].end - (1.0 + 41.0 * 1.33)).abs() < 1e-6, "{served:?}");
    assert!((served[0].end - profile.alone(100, 0, 102).e2e).abs() < 1e-6);
}

#[test]
fn draft_tokens_take_of_the_budget_and_each_has_a_recurrent_state() {
    let drafting = Profile { draft_tokens: 3, step_tokens: 104, ..with_steps_of_a_second() };
    let (served, _) = serve(drafting.clone(), &[job(0.0, 1, 10, 50), job(0.5, 2, 1001, 1)]);
    assert_eq!(served[1].first_token, 12.0);

    let usage = |draft_tokens| {
        let mut engine =
            Engine::new(Profile { draft_tokens, checkpoint_tokens: 800, ..drafting.clone() });
        engine.submit(Duration::ZERO, Sequence::new(1, prompt(1, 1), 10));
        engine.advance(Duration::from_secs(3), &mut Vec::new());
        (engine.gauges().kv_usage * f64::from(drafting.usable_kv_tokens())).round() as u32
    };
    assert_eq!([usage(0), usage(3)], [PAGE + 800, PAGE + 4 * 800]);
}
