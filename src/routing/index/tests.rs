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
    index.release(0, &first, true);
    index.release(0, &second, true);
    assert_eq!(idle_contexts(&index), [2048, 4096]);
    index.acquire(0, &first);
    assert_eq!(idle_contexts(&index), [0, 2048]);
}

fn idle_contexts(index: &PrefixIndex) -> Vec<u32> {
    index.idle_contexts(0).iter().map(|context| context.tokens).collect()
}

#[test]
fn idle_contexts_stay_few_and_add_up_to_the_idle_tokens() {
    let mut index = index_of_two(100_000);
    for n in 0..3000 {
        index.store(0, &prompt(n % 700, if n % 100 == 0 { 20_000 } else { 64 }));
        let contexts = idle_contexts(&index);
        assert!(contexts.len() < 40, "{contexts:?}");
        assert_eq!(u64::from(contexts.iter().sum::<u32>()), index.occupancy(0).idle);
    }
}

#[test]
fn where_hits_need_checkpoints_only_a_whole_earlier_prompt_hits() {
    let mut index = index_of_two(10_240);
    index.set_needs_checkpoints(0, true);
    (0..2).for_each(|slot| index.store(slot, &prompt(1, 8192)));
    assert_eq!(index.hits(&prompt(1, 9000)), [8192, 8192]);
    assert_eq!(index.hits(&branch(1, 7168, 2, 9000)), [0, 7168], "its tail has changed");
    (0..2).for_each(|slot| index.store(slot, &prompt(3, 3072)));
    assert_eq!(index.hits(&prompt(1, 9000)), [0, 7168], "its tail has been evicted");
}
