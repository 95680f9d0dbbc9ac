//! The engine's blocks of full attention, each linked to the one before it in its prompt.

use std::sync::Arc;

use foldhash::HashMap;

use crate::wire::kv::Medium;

/// The router's hashes for one prompt of token ids, one for each way of naming its model.
pub(super) type Chains = Arc<[u64]>;

/// The engine keeps a second copy of whatever it computes twice, and removes each on its own.
#[derive(Debug, Default)]
pub(super) struct Copies {
    gpu: u32,
    cpu: u32,
}

impl Copies {
    pub fn on(&self, medium: Medium) -> u32 {
        match medium {
            Medium::Gpu => self.gpu,
            Medium::Cpu => self.cpu,
        }
    }

    pub fn add(&mut self, medium: Medium, change: i32) {
        let count = match medium {
            Medium::Gpu => &mut self.gpu,
            Medium::Cpu => &mut self.cpu,
        };
        *count = count.saturating_add_signed(change);
    }

    pub fn any(&self) -> bool {
        self.gpu > 0 || self.cpu > 0
    }
}

#[derive(Debug, Default)]
pub(super) struct Block {
    pub copies: Copies,
    pub was_offloaded: bool,
    pub parent: Option<u64>,
    pub children: u32,
    pub token_ids: Box<[u32]>,
    /// Tokens from the start of its prompt to its end.
    pub end: u32,
    /// The end and the hashes of the last of the router's blocks of token ids so far.
    pub boundary: u32,
    pub chains: Chains,
    /// The router's blocks of token ids that end in this one.
    pub completes: Box<[u64]>,
    /// The router's blocks of text that last as long as this one.
    pub text: Vec<u64>,
    /// The last of the router's blocks of text so far.
    pub text_end: Option<u64>,
}

impl Block {
    pub fn routers_blocks(&self) -> impl Iterator<Item = u64> {
        self.completes.iter().chain(&self.text).copied()
    }

    /// The router's blocks at which a hit ends, if the engine's ends with this one.
    pub fn hit_ends(&self) -> impl Iterator<Item = u64> {
        self.chains.iter().copied().filter(|_| self.boundary > 0).chain(self.text_end)
    }

    pub fn start(&self) -> u32 {
        self.end - self.token_ids.len() as u32
    }
}

/// By the engine's hash.
pub(super) type Blocks = HashMap<u64, Block>;

/// A block and then its ancestors, as far as they are known.
pub(super) fn lineage(blocks: &Blocks, hash: u64) -> impl Iterator<Item = (u64, &Block)> {
    std::iter::successors(blocks.get(&hash).map(|block| (hash, block)), |(_, child)| {
        let hash = child.parent?;
        // Positions must fall, so that no events can make the walk go round in a ring.
        blocks.get(&hash).filter(|parent| parent.end == child.start()).map(|parent| (hash, parent))
    })
}
