//! Works out the router's blocks from token ids, since the engine's hashes are opaque.

use super::block::{Block, Blocks, Chains, lineage};
use crate::prefix::{block_tokens, hash_token_ids};
use crate::wire::kv::Stored;
use crate::wire::{opening_hash, spelling_of};

/// The place in a prompt where the next block goes.
pub(super) struct Cursor {
    /// Where the last of the router's blocks ended, and the tokens since.
    boundary: u32,
    open: Vec<u32>,
    chains: Chains,
}

impl Cursor {
    /// The start of a prompt, hashed as a request's view does under each of the model's `names`.
    pub fn start(stored: &Stored, names: &[String]) -> Self {
        let salt = spelling_of(stored.salt.as_deref().unwrap_or_default());
        let chain = |model: &String| opening_hash(&spelling_of(model), &salt, b"");
        let names = stored.adapter.as_ref().map_or(names, std::slice::from_ref);
        Self { boundary: 0, open: Vec::new(), chains: names.iter().map(chain).collect() }
    }

    pub fn after(blocks: &Blocks, hash: u64) -> Option<Self> {
        let last = blocks.get(&hash)?;
        let open_tokens = (last.end - last.boundary) as usize;
        let backwards = lineage(blocks, hash).flat_map(|(_, block)| block.token_ids.iter().rev());
        let mut open: Vec<u32> = backwards.take(open_tokens).copied().collect();
        open.reverse();
        (open.len() == open_tokens).then(|| Self {
            boundary: last.boundary,
            open,
            chains: last.chains.clone(),
        })
    }

    /// From here on the prompt is more than its token ids, so no request for those can hit it.
    pub fn stop_hashing(&mut self) {
        self.chains = Chains::default();
    }

    /// Moves past these tokens, and returns them as a block with no copies.
    pub fn advance(&mut self, parent: Option<u64>, token_ids: &[u32]) -> Block {
        self.open.extend(token_ids);
        let mut completed = Vec::new();
        let mut taken = 0;
        while let Some(ids) = self.open[taken..].get(..block_tokens(self.boundary) as usize) {
            self.chains = self.chains.iter().map(|&chain| hash_token_ids(chain, ids)).collect();
            completed.extend_from_slice(&self.chains);
            self.boundary = self.boundary.saturating_add(ids.len() as u32);
            taken += ids.len();
        }
        self.open.drain(..taken);
        Block {
            parent,
            token_ids: token_ids.into(),
            end: self.boundary.saturating_add(self.open.len() as u32),
            boundary: self.boundary,
            chains: self.chains.clone(),
            completes: completed.into(),
            ..Block::default()
        }
    }
}
