//! How one worker's KV pool is taken up, and whose the idle part is.

use std::time::Duration;

use super::cache::{Block, LastUse};
use crate::routing::{Class, ConversationId, RequestId};

/// Neighbours that together have under one in this many of the idle tokens are joined, which bounds
/// the cost of a decision.
const SMALL_CONTEXTS_PER_POOL: u64 = 12;

/// How a worker's KV pool is taken up, in tokens. A block that prompts share counts once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// By the prompts in flight. More than the pool means that some wait in the engine.
    pub in_use: u64,
    /// By what earlier requests left, which the engine may evict.
    pub idle: u64,
}

/// What one request left cached, or several small ones in a row did, less what has since been used
/// or evicted.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct IdleContext {
    /// Its size, which may have fallen to 0.
    pub tokens: u32,
    /// `None` if no conversation will use it again. Several are represented by the largest.
    pub owner: Option<Owner>,
    is_joined: bool,
    /// It has the idle blocks that were last used up to then, and after those of the one before.
    last_use: LastUse,
}

/// A conversation between two of its turns.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Owner {
    /// Its id.
    pub conversation: ConversationId,
    /// That of its last request.
    pub class: Class,
    /// The turns that it has had.
    pub turns: u32,
    /// The length of its last prompt.
    pub prompt_tokens: u32,
    /// How much of that it left idle, which leaves out a prefix that others were using.
    pub left_tokens: u32,
    /// When its last reply ended.
    pub idle_since: Duration,
    /// Its next request, if that has come and been held.
    pub(in crate::routing) next_turn: Option<RequestId>,
}

#[derive(Debug, Default)]
pub(super) struct Contents {
    pub occupancy: Occupancy,
    /// Least recently used first.
    pub contexts: Vec<IdleContext>,
    /// How many there were when they were last tidied.
    tidied_to: usize,
    /// The context that was found last, since blocks come and go a whole context at a time.
    last_found: (LastUse, usize),
}

impl Contents {
    pub fn add(&mut self, block: &Block) {
        if block.users > 0 {
            self.occupancy.in_use += u64::from(block.tokens);
            return;
        }
        self.occupancy.idle += u64::from(block.tokens);
        let position = self.position_of(block.used);
        if position == self.contexts.len() {
            let last_use = block.used;
            self.contexts.push(IdleContext { tokens: 0, owner: None, is_joined: false, last_use });
        }
        self.contexts[position].tokens += block.tokens;
    }

    pub fn remove(&mut self, block: &Block) {
        if block.users > 0 {
            self.occupancy.in_use -= u64::from(block.tokens);
            return;
        }
        self.occupancy.idle -= u64::from(block.tokens);
        let position = self.position_of(block.used);
        self.contexts[position].tokens -= block.tokens;
    }

    /// Now and then, drops the empty contexts and joins the small ones.
    pub fn tidy(&mut self) {
        if self.contexts.len() < self.tidied_to + 8 {
            return;
        }
        let small = self.occupancy.idle / SMALL_CONTEXTS_PER_POOL;
        self.contexts.retain(|context| context.tokens > 0);
        self.contexts.dedup_by(|newer, older| {
            let tokens = older.tokens + newer.tokens;
            let joins = u64::from(tokens) <= small;
            if joins {
                let owner = if older.tokens > newer.tokens { older.owner } else { newer.owner };
                *older = IdleContext { tokens, owner, is_joined: true, last_use: newer.last_use };
            }
            joins
        });
        (self.tidied_to, self.last_found) = (self.contexts.len(), Default::default());
    }

    /// The context that one request left then, unless it has gone or been joined to others.
    pub fn left_at(&mut self, last_use: LastUse) -> Option<&mut IdleContext> {
        let position = self.contexts.partition_point(|context| context.last_use < last_use);
        self.contexts.get_mut(position).filter(|one| one.last_use == last_use && !one.is_joined)
    }

    fn position_of(&mut self, used: LastUse) -> usize {
        if self.last_found.0 != used {
            self.last_found = (used, self.contexts.partition_point(|one| one.last_use < used));
        }
        self.last_found.1
    }
}
