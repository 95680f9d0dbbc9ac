use std::ops::Range;
use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::prefix::{Block as RoutersBlock, Prefix, PrefixBuilder};
use crate::wire::{Api, RequestView};

/// A mirror, and the changes that it has reported.
struct Rig(Mirror, Vec<BlockChange>);

/// These blocks of the prompt 0, 1, 2 and so on. A block's hash is its number.
fn run(blocks: Range<u32>, size: u32) -> Stored {
    Stored {
        hashes: blocks.clone().map(u64::from).collect(),
        parent: blocks.start.checked_sub(1).map(u64::from),
        token_ids: (blocks.start * size..blocks.end * size).collect(),
        block_tokens: size as usize,
        ..Stored::default()
    }
}

fn tagged(blocks: Range<u32>, tag: u64) -> Stored {
    Stored { tag: Some(Tag(tag)), ..run(blocks, 16) }
}

fn pages(hashes: impl IntoIterator<Item = u64>, group: u32) -> Pages {
    Pages { hashes: hashes.into_iter().collect(), group }
}

fn ids(mut body: Value) -> Prefix {
    body["prompt"] = (0..4096).collect();
    let body = body.to_string();
    let builder = PrefixBuilder::new(4.0);
    RequestView::of(Api::Completions, body.as_bytes(), 8, |_| builder).unwrap().prefix
}

/// A text of blocks that are each taken for 100 tokens.
fn text(hashes: impl IntoIterator<Item = u64>) -> Prefix {
    let ends = (100..).step_by(100);
    Prefix::from_blocks(
        hashes.into_iter().zip(ends).map(|(a, b)| RoutersBlock::exact(a, b)).collect(),
    )
}

impl Rig {
    fn new() -> Self {
        Self(Mirror::new(vec!["org/m".to_owned()], 10_000), Vec::new())
    }

    fn store(&mut self, stored: Stored) -> Result<bool, Overflow> {
        self.0.store(&stored, &mut self.1)
    }

    fn serve(&mut self, tag: u64, prefix: &Prefix, tokens: Option<u32>) {
        let prompt = TaggedPrompt { tag: Tag(tag), prefix: Arc::new(prefix.clone()), tokens };
        self.0.served(prompt, &mut self.1);
    }

    /// Ends the message, and gives the copies of a block that the changes so far add up to.
    fn copies(&mut self, stored: BlockChange, removed: BlockChange) -> usize {
        self.0.settle(&mut self.1);
        let count = |wanted| self.1.iter().filter(|&&change| change == wanted).count();
        let copies = count(stored) - count(removed);
        assert_eq!(self.0.contents().filter(|&change| change == stored).count(), copies);
        copies
    }

    fn hit(&mut self, prefix: &Prefix) -> u32 {
        let held = prefix.blocks().iter().take_while(|block| {
            self.copies(BlockChange::Stored(block.hash), BlockChange::Removed(block.hash)) > 0
        });
        held.last().map_or(0, |block| block.end)
    }

    fn checkpoints(&mut self, prefix: &Prefix) -> Vec<u32> {
        let kept = prefix.blocks().iter().filter(|&&RoutersBlock { hash, .. }| {
            self.copies(BlockChange::CheckpointStored(hash), BlockChange::CheckpointRemoved(hash))
                > 0
        });
        kept.map(|block| block.end).collect()
    }
}

#[test]
fn blocks_of_any_size_in_any_runs_are_those_of_a_request() {
    for (size, at_a_time) in [(16, 1), (16, 200), (48, 7), (1056, 1)] {
        let mut rig = Rig::new();
        for first in (0..3100_u32.div_ceil(size)).step_by(at_a_time) {
            assert_eq!(rig.store(run(first..first + at_a_time as u32, size)), Ok(true));
        }
        let bodies = [json!({}), json!({"model": "org/m"}), json!({"model": "other"})];
        assert_eq!(bodies.map(|body| rig.hit(&ids(body))), [3072, 3072, 0], "{size}");
    }
}

#[test]
fn an_adapter_and_a_salt_must_both_match() {
    let mut rig = Rig::new();
    let salt = "s\"é";
    let adapter = Some("a".to_owned());
    let salted = Some(salt.to_owned());
    rig.store(Stored { adapter, salt: salted, ..run(0..4, 16) }).unwrap();
    rig.store(run(4..8, 16)).unwrap();
    let bodies = [
        json!({"model": "a", "cache_salt": salt}),
        json!({"model": "a"}),
        json!({"cache_salt": salt}),
    ];
    assert_eq!(bodies.map(|body| rig.hit(&ids(body))), [128, 0, 0]);
}

#[test]
fn only_the_last_copy_in_the_followed_group_takes_a_block_with_it() {
    let mut rig = Rig::new();
    for stored in [run(0..4, 32), run(3..4, 32), Stored { group: 1, ..run(0..4, 32) }] {
        rig.store(stored).unwrap();
    }
    let hits = [1, 0, 0].map(|group| {
        rig.0.remove(&pages([3], group), Medium::Gpu);
        rig.hit(&ids(json!({})))
    });
    assert_eq!((hits, rig.0.tokens), ([128, 128, 64], 96));
}

#[test]
fn blocks_with_an_unknown_past_or_beyond_the_pool_are_refused() {
    let mut rig = Rig::new();
    assert_eq!(rig.store(run(1..9, 16)), Ok(false));
    rig.store(run(0..3, 16)).unwrap();
    rig.0.remove(&pages([1], 0), Medium::Gpu);
    rig.0.settle(&mut rig.1);
    assert_eq!(rig.store(run(3..9, 16)), Ok(false));
    assert_eq!(rig.store(run(1..625, 16)), Err(Overflow));
    assert_eq!(rig.1, []);
    let layout = GroupLayout { page_tokens: 16, window_tokens: 0 };
    assert_eq!(rig.0.store_checkpoint(&pages(0..625, 1), layout), Err(Overflow));
}

#[test]
fn a_text_is_laid_along_the_engines_count_whether_its_reply_or_its_events_come_first() {
    for reply_is_first in [true, false] {
        let mut rig = Rig::new();
        let prompt = text(1..=4);
        if reply_is_first {
            rig.serve(7, &prompt, Some(640));
        }
        // Each of its blocks is ten of the engine's, and two more hold its output.
        for blocks in [0..24, 24..40, 40..41, 41..42] {
            rig.store(tagged(blocks, 7)).unwrap();
        }
        if !reply_is_first {
            rig.serve(7, &prompt, Some(640));
        }
        let hits = [35..42, 34..35, 4..34].map(|evicted| {
            rig.0.remove(&pages(evicted, 0), Medium::Gpu);
            rig.hit(&prompt)
        });
        assert_eq!(hits, [400, 300, 0]);
    }
}

#[test]
fn with_no_usage_a_texts_length_is_kept_within_what_its_events_allow() {
    for (prefilled, holds_last_middle) in [(40, 34), (10, 9)] {
        let mut rig = Rig::new();
        let prompt = text(1..=4);
        rig.store(tagged(0..prefilled, 7)).unwrap();
        rig.serve(7, &prompt, None);
        let hits = [holds_last_middle + 1..40, holds_last_middle..40].map(|evicted| {
            rig.0.remove(&pages(evicted, 0), Medium::Gpu);
            rig.hit(&prompt)
        });
        assert_eq!(hits, [400, 300]);
    }
}

#[test]
fn a_turn_leads_back_through_blocks_that_others_stored_and_through_an_image() {
    let mut rig = Rig::new();
    rig.store(Stored { first_multimodal: Some(5), ..run(0..20, 16) }).unwrap();
    rig.store(tagged(20..25, 7)).unwrap();
    rig.serve(7, &text(1..=4), Some(400));
    rig.serve(8, &text(11..=14), Some(400));
    let prompts = [text(1..=4), text(11..=14), ids(json!({}))];
    assert_eq!(prompts.map(|prompt| rig.hit(&prompt)), [400, 0, 64]);
}

#[test]
fn a_history_that_the_template_rewrote_outlasts_its_first_rendering() {
    let mut rig = Rig::new();
    let first = text(1..=4);
    let second = text(1..=6);
    rig.store(tagged(0..25, 7)).unwrap();
    rig.serve(7, &first, Some(400));
    rig.store(Stored { hashes: (110..138).collect(), ..tagged(10..38, 8) }).unwrap();
    rig.serve(8, &second, Some(608));
    rig.0.remove(&pages(10..25, 0), Medium::Gpu);
    assert_eq!(rig.hit(&second), 600);
}

#[test]
fn a_shared_block_takes_text_from_one_prompt_only() {
    let mut rig = Rig::new();
    rig.store(run(0..12, 16)).unwrap();
    for tag in 0..50 {
        rig.store(tagged(11..12, tag)).unwrap();
        rig.serve(tag, &text([1, 100 + tag]), Some(200));
    }
    assert!(rig.0.blocks.values().all(|block| block.text.len() <= 1));
    assert!(rig.0.blocks.values().map(|block| block.text.len()).sum::<usize>() <= 4);
}

#[test]
fn a_block_lasts_until_neither_the_gpu_nor_the_tier_has_it() {
    let mut rig = Rig::new();
    let prompt = ids(json!({}));
    rig.store(run(0..4, 64)).unwrap();
    rig.0.remove(&pages(1..4, 0), Medium::Gpu);
    rig.0.offload(&pages(0..3, 0)).unwrap();
    assert_eq!(rig.hit(&prompt), 192);
    rig.0.remove(&pages(0..2, 0), Medium::Cpu);
    assert_eq!(rig.hit(&prompt), 64);
}

#[test]
fn a_tier_with_long_chunks_keeps_the_blocks_before_each_that_it_names() {
    let mut rig = Rig::new();
    let prompt = ids(json!({}));
    rig.store(run(0..7, 64)).unwrap();
    rig.0.offload(&pages([2, 5], 0)).unwrap();
    rig.0.remove(&pages(0..7, 0), Medium::Gpu);
    assert_eq!(rig.hit(&prompt), 384);
    rig.0.remove(&pages([5], 0), Medium::Cpu);
    assert_eq!(rig.hit(&prompt), 192);
}

#[test]
fn a_checkpoint_needs_its_whole_window_in_every_group_on_either_medium() {
    let mut rig = Rig::new();
    let prompt = ids(json!({}));
    let layout = GroupLayout { page_tokens: 64, window_tokens: 128 };
    rig.0.store_checkpoint(&pages([1, 2, 5, 6, 7], 1), layout).unwrap();
    rig.0.store_checkpoint(&pages([2, 5, 6, 7], 2), layout).unwrap();
    rig.store(run(0..8, 64)).unwrap();
    assert_eq!(rig.checkpoints(&prompt), [448, 512]);
    rig.0.offload(&pages([6], 2)).unwrap();
    rig.0.remove(&pages([5, 6], 2), Medium::Gpu);
    assert_eq!(rig.checkpoints(&prompt), [512]);
    rig.0.remove(&pages([7], 0), Medium::Gpu);
    assert_eq!(rig.checkpoints(&prompt), [0; 0]);
}

#[test]
fn events_that_make_a_block_its_own_ancestor_end_no_walk_in_a_ring() {
    let mut rig = Rig::new();
    rig.store(run(0..8, 64)).unwrap();
    rig.0.remove(&pages([0], 0), Medium::Gpu);
    rig.0.settle(&mut rig.1);
    rig.store(Stored { hashes: vec![0], tag: Some(Tag(7)), ..run(8..9, 64) }).unwrap();
    assert_eq!(block::lineage(&rig.0.blocks, 0).count(), 8);
}
