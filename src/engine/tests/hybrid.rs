//! Sliding windows and recurrent states.

use super::*;

fn windowed(usable_pages: u32) -> Profile {
    Profile {
        window_tokens: 2 * PAGE,
        checkpoint_tokens: 4 * PAGE,
        step_tokens: 4 * PAGE,
        ..with_pages(usable_pages)
    }
}

fn recurrent(usable_pages: u32) -> Profile {
    Profile { window_tokens: 0, ..windowed(usable_pages) }
}

/// The pages hit by prompts sent one after another. Each is its family, the pages that it has of
/// that family, and all its whole pages.
fn hits(profile: Profile, prompts: &[(u64, u32, u32)]) -> Vec<u32> {
    let request = |(index, &(family, shared, pages)): (u32, &(u64, u32, u32))| {
        let source = |end| if end <= shared * PAGE { family } else { !u64::from(index) };
        (f64::from(index) * 100.0, paged(pages * PAGE + 1, PAGE, source), 1)
    };
    let (served, _) = serve_prompts(profile, (0..).zip(prompts).map(request).collect());
    served.iter().map(|one| one.cached / PAGE).collect()
}

#[test]
fn a_turn_that_appends_hits_and_one_that_rewrites_its_tail_does_not() {
    let turns = [(1, 40, 40), (1, 50, 50), (2, 40, 40), (2, 39, 50)];
    assert_eq!(hits(with_pages(1000), &turns), [0, 40, 0, 39]);
    assert_eq!(hits(windowed(1000), &turns), [0, 40, 0, 0]);
    assert_eq!(hits(recurrent(1000), &turns), [0, 40, 0, 0]);
}

#[test]
fn a_shared_prefix_first_hits_for_the_third_prompt() {
    for profile in [windowed(1000), recurrent(1000)] {
        assert_eq!(hits(profile, &[(1, 21, 40); 3]), [0, 0, 21]);
    }
}

#[test]
fn evicting_a_little_of_a_prompt_loses_all_of_it_unless_the_cpu_tier_has_it() {
    let turns = [(1, 60, 60), (2, 45, 45), (1, 61, 61)];
    assert_eq!(hits(with_pages(100), &turns)[2], 54);
    for profile in [windowed(100), recurrent(100)] {
        assert_eq!(hits(profile.clone(), &turns)[2], 0);
        assert_eq!(hits(Profile { offload_tokens: 200 * PAGE, ..profile }, &turns)[2], 60);
    }
}

#[test]
fn a_state_that_is_two_turns_old_is_evicted_before_an_older_conversation() {
    let mut prompts = vec![(1, 20, 20)];
    prompts.extend((21..=40).map(|pages| (2, pages, pages)));
    prompts.push((1, 21, 21));
    assert_eq!(hits(recurrent(100), &prompts).last(), Some(&20));
}

#[test]
fn a_profile_with_only_state_tokens_still_hits_anywhere_and_publishes_its_whole_pool() {
    let saved = Profile { state_tokens: 4 * PAGE, ..with_pages(1000) };
    assert_eq!(saved.published_kv_tokens(), saved.kv_tokens);
    assert_eq!(hits(saved, &[(1, 40, 40), (1, 39, 50)]), [0, 39]);
}
