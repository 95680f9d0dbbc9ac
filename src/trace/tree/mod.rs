//! All of a trace's prompts as one radix tree, which says to the token what any two share.
//!
//! Prefixes made from the tree don't depend on the trace's block size, nor on whether its ids
//! are chained.

mod lru;

use smallvec::SmallVec;

use super::Trace;
use crate::prefix::{Block, Prefix, hash_pair};

const ROOT: usize = 0;
/// The engine model evicts in pieces of at most this many tokens.
const ENGINE_BLOCK_TOKENS: u32 = 512;

/// The tokens from the parent's end to this node's.
#[derive(Debug, Clone, Copy)]
struct Node {
    parent: usize,
    end: u32,
    /// The first session to send them.
    author: u32,
}

impl Node {
    const NO_AUTHOR: u32 = u32::MAX;

    fn new(parent: usize, end: u32) -> Self {
        Self { parent, end, author: Self::NO_AUTHOR }
    }
}

/// The start of a prompt that an earlier one also had.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Reuse {
    pub tokens: u32,
    /// The part of that which the request's own session had sent before.
    pub within_session: u32,
    /// The first request to send all of it.
    pub source: Option<u32>,
}

#[derive(Debug)]
pub(crate) struct PromptTree {
    nodes: Vec<Node>,
    /// The node at which each request's prompt ends.
    ends: Vec<usize>,
}

/// The distinct tokens of a set of prompts that changes.
pub(crate) struct PromptUnion<'a> {
    tree: &'a PromptTree,
    /// For each node, the prompts that end there and its children that are in use.
    users: Vec<u32>,
    tokens: u64,
}

impl PromptUnion<'_> {
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    pub fn add(&mut self, request: usize) {
        for node in self.tree.ancestry(request) {
            self.users[node] += 1;
            if self.users[node] > 1 {
                return;
            }
            self.tokens += u64::from(self.tree.length(node));
        }
    }

    /// The request must have been added.
    pub fn remove(&mut self, request: usize) {
        for node in self.tree.ancestry(request) {
            self.users[node] -= 1;
            if self.users[node] > 0 {
                return;
            }
            self.tokens -= u64::from(self.tree.length(node));
        }
    }
}

impl PromptTree {
    pub fn new(trace: &Trace) -> Self {
        let requests = &trace.requests;
        let mut order: Vec<usize> = (0..requests.len()).collect();
        order.sort_by(|&a, &b| {
            let a = &requests[a];
            let b = &requests[b];
            a.ids.compare(&b.ids).1.then(a.input_tokens.cmp(&b.input_tokens))
        });

        // In dictionary order, each prompt branches off the path of the one before.
        let mut nodes = vec![Node::new(ROOT, 0)];
        let mut ends = vec![ROOT; requests.len()];
        let mut tip = ROOT;
        let mut previous = None::<&super::Request>;
        for index in order {
            let request = &requests[index];
            let shared = previous.map_or(0, |previous| trace.shared_tokens(previous, request));
            let mut below = tip;
            while nodes[tip].end > shared {
                (below, tip) = (tip, nodes[tip].parent);
            }
            if nodes[tip].end < shared {
                nodes.push(Node::new(tip, shared));
                tip = nodes.len() - 1;
                nodes[below].parent = tip;
            }
            if request.input_tokens > shared {
                nodes.push(Node::new(tip, request.input_tokens));
                tip = nodes.len() - 1;
            }
            ends[index] = tip;
            previous = Some(request);
        }
        for (request, mut node) in requests.iter().zip(ends.iter().copied()) {
            while nodes[node].author == Node::NO_AUTHOR {
                nodes[node].author = request.session as u32;
                node = nodes[node].parent;
            }
        }
        Self { nodes, ends }
    }

    /// A request's nodes, from its end up to the root, which is left out.
    fn ancestry(&self, request: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(self.ends[request]), |&node| Some(self.nodes[node].parent))
            .take_while(|&node| node != ROOT)
    }

    fn length(&self, node: usize) -> u32 {
        self.nodes[node].end - self.nodes[self.nodes[node].parent].end
    }

    /// Of no prompts, to begin with.
    pub fn union(&self) -> PromptUnion<'_> {
        PromptUnion { tree: self, users: vec![0; self.nodes.len()], tokens: 0 }
    }

    /// A request's prompt as the proxy would cut its token ids.
    pub fn router_prefix(&self, request: usize) -> Prefix {
        let mut path: SmallVec<[usize; 32]> = self.ancestry(request).collect();
        let mut node = ROOT;
        Prefix::from_hashes(self.nodes[self.ends[request]].end, |end| {
            while self.nodes[node].end < end {
                node = path.pop().unwrap_or(ROOT);
            }
            hash_pair(node as u64, end.into())
        })
    }

    /// The same blocks, with the lengths that the proxy would guess from their text. `scale_of` gives
    /// the guess over the truth for the text that a session was the first to send.
    pub fn estimated_prefix(&self, request: usize, scale_of: impl Fn(usize) -> f64) -> Prefix {
        let exact = self.router_prefix(request);
        let mut path: SmallVec<[usize; 32]> = self.ancestry(request).collect();
        let mut node = self.nodes[ROOT];
        let mut scale = 1.0;
        // Where the current node ends by the estimate, and where the last block did.
        let mut node_end = 0.0;
        let mut end = 0;
        let blocks = exact.blocks().iter().map(|block| {
            while node.end < block.end
                && let Some(next) = path.pop().map(|next| self.nodes[next])
            {
                scale = scale_of(next.author as usize);
                node_end += scale * f64::from(next.end - node.end);
                node = next;
            }
            let estimate = node_end - scale * f64::from(node.end - block.end);
            end = (estimate.round() as u32).max(end + 1);
            Block { end, ..*block }
        });
        let is_ragged = exact.whole_blocks().len() < exact.blocks().len();
        Prefix::from_blocks(blocks.collect()).with_ragged_end(is_ragged)
    }

    /// A request's prompt for the engine model: cut at the last page before every branch, so that
    /// hits are those of a pool of single pages, with far fewer blocks.
    pub fn engine_prefix(&self, request: usize, page_tokens: u32) -> Prefix {
        let stride = ENGINE_BLOCK_TOKENS.next_multiple_of(page_tokens);
        let tokens = self.nodes[self.ends[request]].end;
        let path: SmallVec<[usize; 32]> = self.ancestry(request).collect();
        let mut blocks = Vec::with_capacity((tokens / stride) as usize + path.len() + 1);
        let mut end = 0;
        for &node in path.iter().rev() {
            let last_page = self.nodes[node].end / page_tokens * page_tokens;
            while end < last_page {
                end = (end + 1).next_multiple_of(stride).min(last_page);
                blocks.push(Block::exact(hash_pair(node as u64, end.into()), end));
            }
        }
        if end < tokens {
            blocks.push(Block::exact(hash_pair(self.ends[request] as u64, tokens.into()), tokens));
        }
        Prefix::from_blocks(blocks)
    }

    /// What each request, in timestamp order, would find in a cache that forgot nothing.
    pub fn reuse(&self, trace: &Trace) -> Vec<Reuse> {
        let mut first_senders = vec![None; self.nodes.len()];
        let mut seen_by = foldhash::HashSet::default();
        let end_of = |node: Option<usize>| node.map_or(0, |node| self.nodes[node].end);
        let reuse = trace.requests.iter().enumerate().map(|(index, request)| {
            let own = index as u32;
            let seen =
                self.ancestry(index).find(|&node| *first_senders[node].get_or_insert(own) != own);
            let mut in_session = self.ancestry(index).take_while(|_| trace.has_sessions);
            Reuse {
                tokens: end_of(seen),
                within_session: end_of(
                    in_session.find(|&node| !seen_by.insert((request.session, node))),
                ),
                source: seen.and_then(|node| first_senders[node]),
            }
        });
        reuse.collect()
    }

    /// The tokens that a cache would need to forget nothing.
    pub fn distinct_tokens(&self) -> u64 {
        (0..self.nodes.len()).map(|node| u64::from(self.length(node))).sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::trace::{Prompts, TokenRange, parse};

    const BLOCK: u32 = 100;

    fn shared(a: &Prefix, b: &Prefix) -> u32 {
        let pairs = a.whole_blocks().iter().zip(b.whole_blocks());
        pairs.take_while(|(a, b)| a == b).last().map_or(0, |(block, _)| block.end)
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(200))]

        #[test]
        fn the_tree_shares_what_the_replayed_tokens_share(
            prompts in proptest::collection::vec((proptest::collection::vec(0..2_u64, 1..9), 1..=BLOCK), 1..10),
        ) {
            let rows = prompts.iter().enumerate().map(|(n, (ids, last))| {
                let length = (ids.len() as u32 - 1) * BLOCK + last;
                format!(r#"{{"timestamp":{n},"input_length":{length},"output_length":1,"hash_ids":{ids:?},"block_size":{BLOCK}}}"#)
            });
            let trace = parse(&rows.collect::<Vec<_>>().join("\n"));
            let tree = PromptTree::new(&trace);
            let maker = Prompts::new(&trace, 1, TokenRange::default());
            let tokens: Vec<Vec<u32>> = (0..prompts.len()).map(|n| maker.tokens(n).collect()).collect();
            let mut ceiling = 0;
            for (b, reuse) in tree.reuse(&trace).into_iter().enumerate() {
                let mut best = 0;
                for a in 0..b {
                    let common = tokens[a].iter().zip(&tokens[b]).take_while(|(a, b)| a == b).count() as u32;
                    best = best.max(common);
                    let live = shared(&Prefix::from_token_ids(&tokens[a]), &Prefix::from_token_ids(&tokens[b]));
                    prop_assert_eq!(shared(&tree.router_prefix(a), &tree.router_prefix(b)), live);
                    let paged = shared(&tree.engine_prefix(a, 16), &tree.engine_prefix(b, 16));
                    prop_assert_eq!(paged / 16, common / 16);
                }
                prop_assert_eq!(reuse.tokens, best);
                ceiling += u64::from(best);
            }
            prop_assert_eq!(tree.lru_hits(&[0, tree.distinct_tokens()]), [0, ceiling]);
        }
    }
}
