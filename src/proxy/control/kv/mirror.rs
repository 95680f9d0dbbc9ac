//! A copy of one engine's block table, which turns its events into changes to the router's blocks.
//!
//! The engine's hashes are opaque, so the router's are worked out from the token ids. One of the
//! router's blocks is there for as long as the engine's block that holds its last token: an
//! engine never evicts a block before its children.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;

use crate::prefix::{block_tokens, hash_token_ids};
use crate::routing::BlockChange;
use crate::wire::kv::Stored;
use crate::wire::{opening_hash, spelling_of};

/// The router's hashes for one prompt, one for each way of naming its model.
type Chains = Arc<[u64]>;

#[derive(Debug)]
struct Block {
    copies: u32,
    parent: Option<u64>,
    token_ids: Box<[u32]>,
    /// Where the last of the router's blocks so far ended, and the tokens since.
    boundary: u32,
    open_tokens: usize,
    chains: Chains,
    /// The router's blocks that end in this one.
    completes: Box<[u64]>,
}

/// The place in a prompt where the next block goes.
struct Cursor {
    boundary: u32,
    open: Vec<u32>,
    chains: Chains,
}

impl Cursor {
    /// Moves past these tokens, and returns the router's blocks that they complete.
    fn advance(&mut self, token_ids: &[u32]) -> Box<[u64]> {
        self.open.extend(token_ids);
        let (mut completed, mut taken) = (Vec::new(), 0);
        while let Some(ids) = self.open[taken..].get(..block_tokens(self.boundary) as usize) {
            self.chains = self.chains.iter().map(|&chain| hash_token_ids(chain, ids)).collect();
            completed.extend_from_slice(&self.chains);
            self.boundary = self.boundary.saturating_add(ids.len() as u32);
            taken += ids.len();
        }
        self.open.drain(..taken);
        completed.into()
    }
}

/// The engine has stored more than it can hold, so some removals never came.
#[derive(Debug, PartialEq)]
pub(super) struct Overflow;

#[derive(Debug)]
pub(super) struct Mirror {
    /// What a request may call the base model.
    names: Vec<String>,
    /// Every group of layers repeats the same blocks, so only the first that is seen is followed.
    group: Option<u32>,
    blocks: HashMap<u64, Block>,
    tokens: usize,
    max_tokens: usize,
}

impl Mirror {
    pub fn new(mut names: Vec<String>, max_tokens: usize) -> Self {
        // A request that names no model gets the base model.
        names.push(String::new());
        Self { names, group: None, blocks: HashMap::default(), tokens: 0, max_tokens }
    }

    pub fn clear(&mut self) {
        (self.group, self.blocks, self.tokens) = (None, HashMap::default(), 0);
    }

    /// Every one of the router's blocks that the engine holds.
    pub fn contents(&self) -> impl Iterator<Item = BlockChange> {
        self.blocks.values().flat_map(|block| &block.completes).copied().map(BlockChange::Stored)
    }

    /// False if the blocks continue one that was stored before our time, so can't be placed.
    pub fn store(
        &mut self,
        stored: &Stored,
        changes: &mut Vec<BlockChange>,
    ) -> Result<bool, Overflow> {
        if *self.group.get_or_insert(stored.group) != stored.group {
            return Ok(true);
        }
        let cursor =
            stored.parent.map_or_else(|| Some(self.start(stored)), |hash| self.after(hash));
        let Some(mut cursor) = cursor else { return Ok(false) };
        if self.tokens + stored.token_ids.len() > self.max_tokens {
            return Err(Overflow);
        }
        let mut parent = stored.parent;
        for (&hash, ids) in stored.hashes.iter().zip(stored.token_ids.chunks(stored.block_tokens)) {
            let completes = cursor.advance(ids);
            let block = self.blocks.entry(hash).or_insert_with(|| {
                changes.extend(completes.iter().copied().map(BlockChange::Stored));
                Block {
                    copies: 0,
                    parent,
                    token_ids: ids.into(),
                    boundary: cursor.boundary,
                    open_tokens: cursor.open.len(),
                    chains: cursor.chains.clone(),
                    completes,
                }
            });
            block.copies = block.copies.saturating_add(1);
            self.tokens += block.token_ids.len();
            parent = Some(hash);
        }
        Ok(true)
    }

    pub fn remove(&mut self, hash: u64, group: u32, changes: &mut Vec<BlockChange>) {
        if self.group == Some(group)
            && let Entry::Occupied(mut entry) = self.blocks.entry(hash)
        {
            self.tokens -= entry.get().token_ids.len();
            entry.get_mut().copies -= 1;
            if entry.get().copies == 0 {
                changes.extend(entry.remove().completes.into_iter().map(BlockChange::Removed));
            }
        }
    }

    /// The start of a prompt, hashed as a request's view does.
    fn start(&self, stored: &Stored) -> Cursor {
        let salt = spelling_of(stored.salt.as_deref().unwrap_or_default());
        let chain = |model: &String| opening_hash(&spelling_of(model), &salt, b"");
        let names = stored.adapter.as_ref().map_or(&self.names[..], std::slice::from_ref);
        Cursor { boundary: 0, open: Vec::new(), chains: names.iter().map(chain).collect() }
    }

    fn after(&self, hash: u64) -> Option<Cursor> {
        let last = self.blocks.get(&hash)?;
        let lineage = std::iter::successors(Some(last), |block| self.blocks.get(&block.parent?));
        let backwards = lineage.flat_map(|block| block.token_ids.iter().rev().copied());
        let mut open: Vec<u32> = backwards.take(last.open_tokens).collect();
        open.reverse();
        (open.len() == last.open_tokens).then(|| Cursor {
            boundary: last.boundary,
            open,
            chains: last.chains.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use serde_json::{Value, json};

    use super::*;
    use crate::prefix::PrefixBuilder;
    use crate::wire::{Api, RequestView};

    fn mirror() -> Mirror {
        Mirror::new(vec!["org/m".to_owned()], 10_000)
    }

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

    /// How much of a request for 4096 tokens of that prompt the mirror holds.
    fn hit(mirror: &Mirror, mut body: Value) -> u32 {
        body["prompt"] = (0..4096).collect();
        let (body, builder) = (body.to_string(), PrefixBuilder::new(4.0));
        let view = RequestView::of(Api::Completions, body.as_bytes(), 8, |_| builder).unwrap();
        let is_held = |hash| mirror.contents().any(|held| held == BlockChange::Stored(hash));
        let held = view.prefix.blocks().iter().take_while(|block| is_held(block.hash));
        held.last().map_or(0, |block| block.end)
    }

    #[test]
    fn blocks_of_any_size_in_any_runs_are_those_of_a_request() {
        for (size, at_a_time) in [(16, 1), (16, 200), (48, 7), (1056, 1)] {
            let mut mirror = mirror();
            for first in (0..3100_u32.div_ceil(size)).step_by(at_a_time) {
                let stored = run(first..first + at_a_time as u32, size);
                assert_eq!(mirror.store(&stored, &mut Vec::new()), Ok(true));
            }
            let bodies = [json!({}), json!({"model": "org/m"}), json!({"model": "other"})];
            assert_eq!(bodies.map(|body| hit(&mirror, body)), [3072, 3072, 0], "{size}");
        }
    }

    #[test]
    fn an_adapter_and_a_salt_must_both_match() {
        let (mut mirror, salt) = (mirror(), "s\"é");
        let scoped =
            Stored { adapter: Some("a".to_owned()), salt: Some(salt.to_owned()), ..run(0..4, 16) };
        for stored in [scoped, run(4..8, 16)] {
            mirror.store(&stored, &mut Vec::new()).unwrap();
        }
        let bodies = [
            json!({"model": "a", "cache_salt": salt}),
            json!({"model": "a"}),
            json!({"cache_salt": salt}),
        ];
        assert_eq!(bodies.map(|body| hit(&mirror, body)), [128, 0, 0]);
    }

    #[test]
    fn only_the_last_copy_in_the_followed_group_takes_a_block_with_it() {
        let (mut mirror, mut changes) = (mirror(), Vec::new());
        for stored in [run(0..4, 32), run(3..4, 32), Stored { group: 1, ..run(0..4, 32) }] {
            mirror.store(&stored, &mut changes).unwrap();
        }
        let hits = [1, 0, 0].map(|group| {
            mirror.remove(3, group, &mut changes);
            hit(&mirror, json!({}))
        });
        assert_eq!(hits, [128, 128, 64]);
        let [_, _, BlockChange::Stored(a), BlockChange::Stored(b), ref removed @ ..] = changes[..]
        else {
            panic!("{changes:?}")
        };
        assert_eq!(removed, [a, b].map(BlockChange::Removed));
    }

    #[test]
    fn blocks_with_an_unknown_past_or_beyond_the_pool_are_refused() {
        let (mut mirror, changes) = (mirror(), &mut Vec::new());
        assert_eq!(mirror.store(&run(1..9, 16), changes), Ok(false));
        mirror.store(&run(0..3, 16), changes).unwrap();
        mirror.remove(1, 0, changes);
        assert_eq!(mirror.store(&run(3..9, 16), changes), Ok(false));
        assert_eq!(mirror.store(&run(1..625, 16), changes), Err(Overflow));
        assert_eq!(*changes, []);
    }
}
