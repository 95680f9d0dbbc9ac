//! Which workers hold each block, so that one look-up per block serves the whole fleet.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use smallvec::SmallVec;

/// A worker is listed twice for a block that is both estimated and confirmed.
#[derive(Debug, Default)]
pub(super) struct Holders(HashMap<u64, SmallVec<[u32; 4]>>);

impl Holders {
    pub fn of(&self, hash: u64) -> Option<&[u32]> {
        self.0.get(&hash).map(SmallVec::as_slice)
    }

    pub fn add(&mut self, hash: u64, slot: usize) {
        self.0.entry(hash).or_default().push(slot as u32);
    }

    pub fn remove(&mut self, hash: u64, slot: usize) {
        if let Entry::Occupied(mut entry) = self.0.entry(hash)
            && let Some(position) = entry.get().iter().position(|&holder| holder as usize == slot)
        {
            entry.get_mut().swap_remove(position);
            if entry.get().is_empty() {
                entry.remove();
            }
        }
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.0.len()
    }
}
