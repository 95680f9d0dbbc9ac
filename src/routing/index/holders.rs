//! Which workers hold each block, so that one look-up per block serves the whole fleet.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use slab::Slab;
use smallvec::{SmallVec, smallvec};

/// Most blocks are on one worker. Keeping the others' lists apart keeps the table small enough for
/// a processor's cache.
#[derive(Debug, Clone, Copy)]
enum Holding {
    One { slot: u32 },
    Several { list: u32 },
}

/// A worker is listed twice for a block that is both estimated and confirmed.
#[derive(Debug, Default)]
pub(super) struct Holders {
    blocks: HashMap<u64, Holding>,
    lists: Slab<SmallVec<[u32; 4]>>,
}

impl Holders {
    pub fn of(&self, hash: u64) -> Option<&[u32]> {
        Some(match self.blocks.get(&hash)? {
            Holding::One { slot } => std::slice::from_ref(slot),
            Holding::Several { list } => &self.lists[*list as usize],
        })
    }

    pub fn add(&mut self, hash: u64, slot: usize) {
        let slot = slot as u32;
        let another = |holding: &mut Holding| match *holding {
            Holding::One { slot: first } => {
                let list = self.lists.insert(smallvec![first, slot]) as u32;
                *holding = Holding::Several { list };
            }
            Holding::Several { list } => self.lists[list as usize].push(slot),
        };
        self.blocks.entry(hash).and_modify(another).or_insert(Holding::One { slot });
    }

    pub fn remove(&mut self, hash: u64, slot: usize) {
        let Entry::Occupied(mut entry) = self.blocks.entry(hash) else { return };
        match *entry.get() {
            Holding::One { slot: only } if only as usize == slot => _ = entry.remove(),
            Holding::One { .. } => {}
            Holding::Several { list } => {
                let slots = &mut self.lists[list as usize];
                if let Some(position) = slots.iter().position(|&holder| holder as usize == slot) {
                    slots.swap_remove(position);
                }
                if let [last] = slots[..] {
                    self.lists.remove(list as usize);
                    entry.insert(Holding::One { slot: last });
                }
            }
        }
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.blocks.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_held_until_its_last_holder_goes_and_then_leaves_nothing() {
        let mut holders = Holders::default();
        [0, 1, 1].into_iter().for_each(|slot| holders.add(7, slot));
        let mut without = |slot| {
            holders.remove(7, slot);
            holders.of(7).map(<[u32]>::to_vec)
        };
        let expected = [Some(vec![0, 1, 1]), Some(vec![1, 1]), Some(vec![1]), Some(vec![1]), None];
        assert_eq!([5, 0, 1, 0, 1].map(&mut without), expected);
        assert!(holders.lists.is_empty());
    }
}
