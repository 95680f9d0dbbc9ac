use super::*;
use crate::routing::tests::{branch, prompt};

fn index_of_two(capacity: u32) -> PrefixIndex {
    let mut index = PrefixIndex::default();
    index.set_capacity(0, capacity);
    index.set_capacity(1, capacity);
    index
}

#[test]
fn evicts_the_least_recently_used_prompt_from_its_tail() {
    let mut index = index_of_two(10_240);
    index.store(0, &prompt(1, 4096));
    index.store(0, &prompt(2, 4096));
    index.store(0, &prompt(1, 4096));
    index.store(0, &prompt(3, 3072));
    assert_eq!(index.hits(&prompt(1, 4096)), [4096, 0]);
    assert_eq!(index.hits(&prompt(2, 4096)), [3072, 0]);
}

#[test]
fn after_ten_times_its_capacity_the_oldest_prompts_are_not_predicted() {
    let mut index = index_of_two(8192);
    for family in 0..40 {
        index.store(1, &prompt(family, 2048));
    }
    assert_eq!(index.hits(&prompt(0, 2048)), [0, 0]);
    assert_eq!(index.hits(&prompt(39, 2048)), [0, 2048]);
    assert_eq!(index.holders.len(), 4 * prompt(0, 2048).blocks().len());
}

#[test]
fn a_prompt_larger_than_the_pool_keeps_its_head() {
    let mut index = index_of_two(4096);
    index.store(0, &prompt(1, 100_000));
    assert_eq!(index.hits(&prompt(1, 100_000)), [4096, 0]);
}

#[test]
fn retracting_leaves_what_others_use() {
    let mut index = index_of_two(100_000);
    index.acquire(0, &prompt(1, 4096));
    index.acquire(0, &prompt(1, 1024));
    index.retract(0, &prompt(1, 4096));
    assert_eq!(index.hits(&prompt(1, 4096)), [1024, 0]);
    assert_eq!(index.occupancy(0).in_use, 1024);
}

#[test]
fn a_prompt_in_flight_outlasts_newer_idle_ones_only_if_it_is_pinned() {
    for (pins_blocks_in_use, expected) in [(true, [4096, 2048]), (false, [2048, 4096])] {
        let mut index = PrefixIndex { pins_blocks_in_use, ..index_of_two(10_240) };
        index.acquire(0, &prompt(1, 4096));
        index.store(0, &prompt(2, 4096));
        index.acquire(0, &prompt(3, 4096));
        assert_eq!([1, 2].map(|family| index.hits(&prompt(family, 4096))[0]), expected);
        index.release(0, &prompt(1, 4096), true);
        assert_eq!(index.occupancy(0), Occupancy { in_use: 4096, idle: 6144 });
    }
}

#[test]
fn a_shared_prefix_counts_once_and_falls_idle_with_its_last_user() {
    let mut index = index_of_two(100_000);
    let [first, second] = [1, 2].map(|twig| branch(0, 2048, twig, 4096));
    index.acquire(0, &first);
    index.acquire(0, &second);
    assert_eq!(index.occupancy(0).in_use, 6144);
    assert_eq!(
        [index.release(0, &first, true).tokens, index.release(0, &second, true).tokens],
        [2048, 4096]
    );
    let reused = index.acquire(0, &first);
    assert_eq!(Vec::from_iter(reused.iter().map(|run| run.tokens)), [2048, 2048]);
}
