//! A prompt's block ids, stored as runs: traces number their blocks in sequence, so a prompt of
//! thousands of blocks is usually a few runs.

use std::cmp::Ordering;

use foldhash::HashMap;

use crate::prefix::hash_pair;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Run {
    first: u64,
    len: u32,
}

/// Runs are as long as they can be, so equal lists have equal runs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct BlockIds(Vec<Run>);

impl BlockIds {
    pub fn push(&mut self, id: u64) {
        self.push_run(id, 1);
    }

    pub fn push_run(&mut self, first: u64, len: u32) {
        match self.0.last_mut() {
            _ if len == 0 => {}
            Some(run) if run.first.checked_add(run.len.into()) == Some(first) => run.len += len,
            _ => self.0.push(Run { first, len }),
        }
    }

    pub fn shrink_to_fit(&mut self) {
        self.0.shrink_to_fit();
    }

    pub fn runs(&self) -> usize {
        self.0.len()
    }

    pub fn len(&self) -> u32 {
        self.0.iter().map(|run| run.len).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.0.iter().flat_map(|run| (0..run.len).map(|offset| run.first + u64::from(offset)))
    }

    /// Its first `blocks` ids.
    pub fn start(&self, mut blocks: u32) -> Self {
        let mut start = Self::default();
        for run in &self.0 {
            start.push_run(run.first, run.len.min(blocks));
            blocks = blocks.saturating_sub(run.len);
        }
        start
    }

    pub fn shift(&mut self, offset: u64) {
        for run in &mut self.0 {
            run.first += offset;
        }
    }

    pub fn digest(&self) -> u64 {
        self.0.iter().fold(0, |hash, run| hash_pair(hash_pair(hash, run.first), run.len.into()))
    }

    /// How many leading ids two lists share, and their dictionary order.
    pub fn compare(&self, other: &Self) -> (u32, Ordering) {
        let mut shared = 0;
        for (index, (ours, theirs)) in self.0.iter().zip(&other.0).enumerate() {
            if ours.first != theirs.first {
                return (shared, ours.first.cmp(&theirs.first));
            }
            let common = ours.len.min(theirs.len);
            shared += common;
            if ours.len != theirs.len {
                let next = |ids: &Self| match ids.0[index] {
                    run if run.len > common => Some(run.first + u64::from(common)),
                    _ => ids.0.get(index + 1).map(|run| run.first),
                };
                return (shared, next(self).cmp(&next(other)));
            }
        }
        (shared, self.0.len().cmp(&other.0.len()))
    }
}

impl FromIterator<u64> for BlockIds {
    fn from_iter<I: IntoIterator<Item = u64>>(ids: I) -> Self {
        let mut list = Self::default();
        ids.into_iter().for_each(|id| list.push(id));
        list
    }
}

/// Renumbers the ids if they leave too little room above them, and returns the first that is unused.
pub(super) fn make_room_for_new_ids<'a>(lists: impl IntoIterator<Item = &'a mut BlockIds>) -> u64 {
    let mut lists: Vec<&mut BlockIds> = lists.into_iter().collect();
    let runs = lists.iter().flat_map(|list| &list.0);
    match runs.map(|run| run.first + u64::from(run.len - 1)).max() {
        None => 0,
        Some(largest) if largest < u64::from(u32::MAX) => largest + 1,
        Some(_) => {
            let mut numbers = HashMap::default();
            for list in &mut lists {
                let renumber = |id| {
                    let next = numbers.len() as u64;
                    *numbers.entry(id).or_insert(next)
                };
                **list = list.iter().map(renumber).collect();
            }
            numbers.len() as u64
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn runs_compare_as_the_lists_that_they_stand_for(
            [a, b] in proptest::array::uniform2(proptest::collection::vec((0..4_u64).prop_map(|n| n.wrapping_sub(2)), 0..6)),
        ) {
            let (runs_a, runs_b): (BlockIds, BlockIds) = (a.iter().copied().collect(), b.iter().copied().collect());
            let shared = a.iter().zip(&b).take_while(|(a, b)| a == b).count() as u32;
            prop_assert_eq!(runs_a.compare(&runs_b), (shared, a.cmp(&b)));
            prop_assert_eq!(runs_a.iter().collect::<Vec<_>>(), a);
        }
    }
}
