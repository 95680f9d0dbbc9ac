//! What engines say about their caches, in events and in replies, corrects the estimate.

use super::*;

fn report(rig: &mut Rig, changes: impl IntoIterator<Item = BlockChange>) {
    let report = CacheReport(changes.into_iter().collect());
    rig.apply(Fact::CacheReported { worker: WorkerId(0), report });
}

/// The blocks of a prompt that end after `from` tokens.
fn blocks(prefix: &Prefix, from: u32) -> impl Iterator<Item = u64> {
    prefix.blocks().iter().filter(move |block| block.end > from).map(|block| block.hash)
}

fn store(rig: &mut Rig, prefix: &Prefix) {
    report(rig, blocks(prefix, 0).map(BlockChange::Stored));
}

fn remove(rig: &mut Rig, prefix: &Prefix, from: u32) {
    report(rig, blocks(prefix, from).map(BlockChange::Removed));
}

#[test]
fn a_block_is_predicted_until_its_last_copy_is_removed() {
    let mut rig = Rig::new("leastwork", 2);
    let sent = prompt(1, 4096);
    rig.served(0, 1, sent.clone());
    rig.served(1, 1, sent.clone());
    store(&mut rig, &sent);
    store(&mut rig, &sent);
    remove(&mut rig, &sent, 1024);
    assert_eq!(rig.hits(sent.clone()), [4096, 4096]);
    remove(&mut rig, &sent, 2048);
    assert_eq!(rig.hits(sent), [2048, 4096]);
}

#[test]
fn confirmed_blocks_outlast_the_estimate_and_take_none_of_its_room() {
    let mut rig = Rig::new("leastwork", 1);
    rig.served(0, 1, prompt(1, 4096));
    store(&mut rig, &prompt(1, 4096));
    rig.served(0, 2, prompt(2, KV_TOKENS));
    store(&mut rig, &prompt(3, 50_000));
    assert_eq!(rig.hits(prompt(1, 4096)), [4096]);
    assert_eq!(rig.hits(prompt(2, KV_TOKENS)), [KV_TOKENS]);
    rig.apply(Fact::CacheCleared { worker: WorkerId(0) });
    assert_eq!(rig.hits(prompt(1, 4096)), [0]);
}

#[test]
fn losing_the_reports_leaves_the_estimate() {
    let mut rig = Rig::new("leastwork", 1);
    rig.served(0, 1, prompt(1, 2048));
    store(&mut rig, &prompt(1, 4096));
    assert_eq!(rig.hits(prompt(1, 4096)), [4096]);
    report(&mut rig, [BlockChange::Unconfirmed]);
    assert_eq!(rig.hits(prompt(1, 4096)), [2048]);
}

#[test]
fn a_prefill_counts_while_in_flight_and_once_cancelled_only_as_far_as_it_got() {
    let mut rig = Rig::new("leastwork", 1);
    let request = rig.prefilling(0, 1, prompt(1, 4096));
    store(&mut rig, &prompt(1, 1024));
    assert_eq!(rig.hits(prompt(1, 4096)), [4096]);
    rig.end(request, Outcome::Cancelled);
    assert_eq!(rig.hits(prompt(1, 4096)), [1024]);
}

#[test]
fn a_cancelled_text_prompt_is_still_predicted_since_no_report_speaks_of_it() {
    let mut rig = Rig::new("leastwork", 1);
    let mut builder = crate::prefix::PrefixBuilder::new(4.0);
    builder.text(&[b'x'; 16_384]);
    let text = builder.finish();
    let request = rig.prefilling(0, 1, text.clone());
    store(&mut rig, &prompt(1, 1024));
    rig.end(request, Outcome::Cancelled);
    assert_eq!(rig.hits(text), [4096]);
}

#[test]
fn an_engine_can_confirm_only_so_much() {
    let mut rig = Rig::new("leastwork", 1);
    report(&mut rig, (0..u64::from(KV_TOKENS)).map(BlockChange::Stored));
    store(&mut rig, &prompt(1, 4096));
    assert_eq!(rig.hits(prompt(1, 4096)), [0]);
}

/// Serves prompts 0 to 5, and then each of `again` with that many of its 4096 tokens found.
/// Returns the prompts that are no longer predicted.
fn forgotten_after(again: &[(u64, u32)]) -> Vec<u64> {
    let mut rig = Rig::new("leastwork", 1);
    (0..6).for_each(|family| rig.served(0, family, prompt(family, 4096)));
    for &(family, found) in again {
        let request = rig.decoding(0, family, prompt(family, 4096));
        complete(&mut rig, request, found);
    }
    (0..6).filter(|&family| rig.hits(prompt(family, 4096)) == [0]).collect()
}

fn complete(rig: &mut Rig, request: RequestId, found: u32) {
    // Twice our count, as the tokens of a text may be.
    let prompt_tokens = Some(2 * 4096);
    let cached_tokens = Some(2 * found);
    let usage = Usage { prompt_tokens, cached_tokens, output_tokens: None };
    rig.apply(Fact::Ended { request, outcome: Outcome::Completed, usage });
}

#[test]
fn two_clear_misses_evict_what_is_older_than_both() {
    assert_eq!(forgotten_after(&[(4, 0), (2, 1500)]), [0, 1]);
    assert_eq!(forgotten_after(&[(2, 0), (5, 4080), (4, 0)]), [0, 1]);
}

#[test]
fn a_lone_partial_or_refuted_miss_evicts_nothing() {
    for again in [&[(4, 0)][..], &[(4, 0), (2, 2500)], &[(4, 0), (3, 4080), (2, 0)]] {
        assert_eq!(forgotten_after(again), [0; 0], "{again:?}");
    }
}

#[test]
fn missing_a_prompt_that_was_still_in_flight_evicts_nothing() {
    let mut rig = Rig::new("leastwork", 1);
    rig.served(0, 0, prompt(0, 4096));
    for request in [1, 2, 3].map(|session| rig.prefilling(0, session, prompt(1, 4096))) {
        complete(&mut rig, request, 0);
    }
    assert_eq!(rig.hits(prompt(0, 4096)), [4096]);
}
