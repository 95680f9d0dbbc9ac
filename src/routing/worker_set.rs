//! A set of workers, as a bit for each one's index.

use smallvec::SmallVec;

const BITS: usize = u64::BITS as usize;

/// Equal sets compare equal, since the last word is never zero.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WorkerSet(SmallVec<[u64; 2]>);

impl WorkerSet {
    pub fn contains(&self, index: usize) -> bool {
        self.0.get(index / BITS).is_some_and(|word| word >> (index % BITS) & 1 == 1)
    }

    pub fn intersects(&self, others: &Self) -> bool {
        self.0.iter().zip(&others.0).any(|(ours, theirs)| ours & theirs != 0)
    }

    pub fn insert(&mut self, index: usize) {
        if self.0.len() <= index / BITS {
            self.grow_to(index / BITS + 1);
        }
        self.0[index / BITS] |= 1 << (index % BITS);
    }

    pub fn insert_all(&mut self, others: &Self) {
        self.grow_to(others.0.len());
        self.0.iter_mut().zip(&others.0).for_each(|(word, more)| *word |= more);
    }

    fn grow_to(&mut self, words: usize) {
        if self.0.len() < words {
            self.0.resize(words, 0);
        }
    }
}

impl FromIterator<usize> for WorkerSet {
    fn from_iter<I: IntoIterator<Item = usize>>(indices: I) -> Self {
        let mut set = Self::default();
        indices.into_iter().for_each(|index| set.insert(index));
        set
    }
}
