//! Turns that only append to the prompt before them.
//!
//! A partial last block has an id of its own, so the next turn seems to change the end of the
//! prompt. With full attention that loses part of a block. A hybrid model has its only checkpoint
//! there, and would lose the whole hit.

use foldhash::HashMap;

use super::{PromptTree, Request, Trace};

impl Trace {
    /// Makes a prompt's partial last block the start of the block that the next turn has there.
    pub(super) fn assume_appends(&mut self) {
        let mut next_turns = vec![None; self.requests.len()];
        for (index, before) in self.previous_turns().into_iter().enumerate() {
            if let Some(before) = before.filter(|&before| self.appends(before, index)) {
                next_turns[before].get_or_insert(index);
            }
        }
        // Equal prompts must stay equal, so they all follow the first of them that has a next turn.
        let prompt = |request: &Request| (request.ids.digest(), request.input_tokens);
        let mut next_turn_of = HashMap::default();
        for (request, next) in self.requests.iter().zip(next_turns) {
            if let Some(next) = next {
                next_turn_of.entry(prompt(request)).or_insert(next);
            }
        }
        // The next turn may end in the same block, and so must have its final ids already.
        let mut order = Vec::from_iter(0..self.requests.len());
        order.sort_by_key(|&index| std::cmp::Reverse(self.requests[index].input_tokens));
        let mut changed = 0;
        for index in order {
            if let Some(&next) = next_turn_of.get(&prompt(&self.requests[index])) {
                let ids = self.requests[next].ids.start(self.requests[index].ids.len());
                changed += usize::from(ids != self.requests[index].ids);
                self.requests[index].ids = ids;
            }
        }
        self.notes.extend((changed > 0).then(|| {
            format!(
                "{changed} prompts whose whole blocks the next turn repeats are assumed to be repeated to their \
                 last token (--assume-appends)"
            )
        }));
    }

    fn appends(&self, before: usize, after: usize) -> bool {
        let before = &self.requests[before];
        let after = &self.requests[after];
        after.input_tokens > before.input_tokens
            && before.ids.compare(&after.ids).0 >= before.input_tokens / self.block_tokens
    }

    /// Without sessions, a request follows the one at whose last whole block its longest match ends.
    /// That one must have been the first to send the block, or follow another, since prompts that
    /// share only a system prompt are no conversation.
    fn previous_turns(&self) -> Vec<Option<usize>> {
        if self.has_sessions {
            return self.requests.iter().map(|request| request.parent).collect();
        }
        let reuse = PromptTree::new(self).reuse(self);
        let mut ending_at = HashMap::default();
        let previous = |(index, request): (usize, &Request)| {
            let matched = reuse[index].tokens / self.block_tokens;
            let whole = request.input_tokens / self.block_tokens;
            let before = ending_at.remove(&request.ids.start(matched).digest());
            if whole > matched || before.is_some_and(|before| self.appends(before, index)) {
                ending_at.insert(request.ids.start(whole).digest(), index);
            }
            before
        };
        self.requests.iter().enumerate().map(previous).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each request shares with earlier ones, given its parent, tokens and ids of 100 tokens.
    fn reuse(rows: &[(Option<i32>, u32, &[u64])]) -> Vec<u32> {
        let row = |(chat, &(parent, tokens, ids)): (usize, &(Option<i32>, u32, &[u64]))| {
            let link =
                parent.map(|parent| format!(r#""chat_id":{chat},"parent_chat_id":{parent},"#));
            format!(
                r#"{{{}"timestamp":{chat},"input_length":{tokens},"output_length":1,"hash_ids":{ids:?},"block_size":100}}"#,
                link.unwrap_or_default()
            )
        };
        let mut trace =
            crate::trace::parse(&Vec::from_iter(rows.iter().enumerate().map(row)).join("\n"));
        trace.assume_appends();
        PromptTree::new(&trace).reuse(&trace).iter().map(|reuse| reuse.tokens).collect()
    }

    #[test]
    fn a_turn_that_appends_shares_all_of_the_one_before_and_so_does_a_retry() {
        let turns: [(_, _, &[u64]); 4] = [
            (Some(-1), 230, &[1, 2, 3]),
            (Some(0), 230, &[1, 2, 3]),
            (Some(1), 260, &[1, 2, 4]),
            (Some(2), 410, &[1, 2, 5, 6, 7]),
        ];
        assert_eq!(reuse(&turns), [0, 230, 230, 260]);
    }

    #[test]
    fn a_turn_that_changes_a_whole_block_or_adds_nothing_is_still_a_rewrite() {
        let first: (_, _, &[u64]) = (Some(-1), 230, &[1, 2, 3]);
        assert_eq!(reuse(&[first, (Some(0), 410, &[1, 4, 5, 6, 7])]), [0, 100]);
        assert_eq!(reuse(&[first, (Some(0), 230, &[1, 2, 4])]), [0, 200]);
    }

    #[test]
    fn without_sessions_a_conversation_is_found_but_not_made_from_a_system_prompt() {
        let rows: [(_, _, &[u64]); 5] = [
            (None, 230, &[1, 2, 3]),
            (None, 120, &[1, 4]),
            (None, 250, &[1, 5, 6]),
            (None, 270, &[1, 2, 7]),
            (None, 310, &[1, 2, 8, 9]),
        ];
        assert_eq!(reuse(&rows), [0, 100, 100, 230, 270]);
    }
}
