//! What LRU caches of any sizes would hit, in one pass over the requests.
//!
//! A token is a hit if fewer than the cache holds have been used since it was (Mattson's stack
//! distance). A session of n turns is n nodes deep, so prompts are walked by heavy paths, of which
//! each crosses at most log n, and not by nodes.

use smallvec::SmallVec;

use super::{PromptTree, ROOT};

/// A stretch of a heavy path that one request was the last to use. It begins where the one above
/// it ends.
#[derive(Debug, Clone, Copy)]
struct Stretch {
    request: u32,
    end: u32,
}

/// The tokens that each request was the last to use, as a Fenwick tree.
struct LastUses(Vec<i64>);

impl LastUses {
    fn add(&mut self, request: usize, tokens: i64) {
        let mut place = request + 1;
        while place > 0 {
            self.0[place - 1] += tokens;
            place &= place - 1;
        }
    }

    fn later_than(&self, request: usize) -> u64 {
        let mut place = request + 2;
        let mut tokens = 0;
        while let Some(part) = self.0.get(place - 1) {
            tokens += part;
            place += 1 << place.trailing_zeros();
        }
        tokens as u64
    }
}

impl PromptTree {
    /// The tokens hit by all requests, in timestamp order, in a cache of each capacity that evicts
    /// the least recently used, tail first.
    pub fn lru_hits(&self, capacities: &[u64]) -> Vec<u64> {
        let tops = self.tops_of_heavy_paths();
        // Each path's stretches are kept at its top, deepest first.
        let mut stretches = vec![SmallVec::<[Stretch; 2]>::new(); self.nodes.len()];
        let mut last_uses = LastUses(vec![0; self.ends.len()]);
        let mut hits = vec![0; capacities.len()];
        for (request, &last) in self.ends.iter().enumerate() {
            let exits =
                std::iter::successors(Some(last), |&node| Some(self.nodes[tops[node]].parent));
            let exits: SmallVec<[usize; 32]> = exits.take_while(|&node| node != ROOT).collect();
            let mut start = 0;
            for &exit in exits.iter().rev() {
                let path = &mut stretches[tops[exit]];
                let end = self.nodes[exit].end;
                while let Some(&earlier) = path.last().filter(|_| start < end) {
                    let tokens = earlier.end.min(end) - start;
                    let distance = last_uses.later_than(earlier.request as usize);
                    for (hits, capacity) in hits.iter_mut().zip(capacities) {
                        *hits += capacity.saturating_sub(distance).min(tokens.into());
                    }
                    last_uses.add(earlier.request as usize, -i64::from(tokens));
                    last_uses.add(request, tokens.into());
                    start += tokens;
                    if earlier.end <= end {
                        path.pop();
                    }
                }
                last_uses.add(request, (end - start).into());
                start = end;
                path.push(Stretch { request: request as u32, end });
            }
        }
        hits
    }

    /// A heavy path goes on from each node to the child with the most descendants.
    fn tops_of_heavy_paths(&self) -> Vec<usize> {
        let mut downwards = Vec::from_iter(1..self.nodes.len());
        downwards.sort_unstable_by_key(|&node| self.nodes[node].end);
        let mut sizes = vec![1_u32; self.nodes.len()];
        let mut heaviest = vec![None; self.nodes.len()];
        for &node in downwards.iter().rev() {
            let parent = self.nodes[node].parent;
            sizes[parent] += sizes[node];
            if heaviest[parent].is_none_or(|other: usize| sizes[other] < sizes[node]) {
                heaviest[parent] = Some(node);
            }
        }
        let mut tops = Vec::from_iter(0..self.nodes.len());
        for node in downwards {
            if let Some(child) = heaviest[node] {
                tops[child] = tops[node];
            }
        }
        tops
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::trace::parse;

    /// A token is named by the prompt up to it, and the newest come first.
    fn hits_token_by_token(prompts: &[Vec<u64>], capacity: u64) -> u64 {
        let mut cache: Vec<&[u64]> = Vec::new();
        let mut hits = 0;
        for prompt in prompts {
            let tokens = Vec::from_iter((1..=prompt.len()).map(|end| &prompt[..end]));
            hits += tokens.iter().filter(|token| cache.contains(token)).count() as u64;
            cache.retain(|token| !tokens.contains(token));
            cache.splice(..0, tokens);
            cache.truncate(capacity as usize);
        }
        hits
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(200))]

        #[test]
        fn hits_are_those_of_a_cache_kept_token_by_token(
            prompts in proptest::collection::vec(proptest::collection::vec(0..2_u64, 1..8), 1..25),
        ) {
            let row = |(n, ids): (usize, &Vec<u64>)| format!(
                r#"{{"timestamp":{n},"input_length":{},"output_length":1,"hash_ids":{ids:?},"block_size":1}}"#,
                ids.len()
            );
            let tree = PromptTree::new(&parse(&String::from_iter(prompts.iter().enumerate().map(row))));
            let capacities = [1, 3, 7, 12, 30];
            let expected = capacities.map(|capacity| hits_token_by_token(&prompts, capacity));
            prop_assert_eq!(tree.lru_hits(&capacities), expected);
        }
    }

    #[test]
    fn a_session_that_only_grows_is_one_path_however_long() {
        let round = |n: u32| {
            format!(r#"{{"session_id":1,"round_index":{n},"input_tokens_total":{}}}"#, 100 + 70 * n)
        };
        let tree = PromptTree::new(&parse(&String::from_iter((0..500).map(round))));
        let tops = tree.tops_of_heavy_paths();
        assert_eq!(tree.ancestry(499).count(), 500);
        assert!(tree.ancestry(499).all(|node| tops[node] == tree.ends[0]));
    }
}
