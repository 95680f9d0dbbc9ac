//! Which sessions are sub-agents of which, so that they end together.

use std::collections::BTreeSet;

use hashlink::LruCache;

use super::SessionId;

#[derive(Debug)]
pub(super) struct SubAgents {
    parents: LruCache<SessionId, SessionId>,
    /// The same pairs, each with the parent first.
    by_parent: BTreeSet<(SessionId, SessionId)>,
}

impl SubAgents {
    pub fn new(capacity: usize) -> Self {
        Self { parents: LruCache::new(capacity), by_parent: BTreeSet::new() }
    }

    pub fn note(&mut self, session: SessionId, parent: SessionId) {
        self.forget(session);
        if self.parents.len() == self.parents.capacity()
            && let Some((oldest, its_parent)) = self.parents.remove_lru()
        {
            self.by_parent.remove(&(its_parent, oldest));
        }
        self.parents.insert(session, parent);
        self.by_parent.insert((parent, session));
    }

    pub fn of(&self, parent: SessionId) -> impl Iterator<Item = SessionId> {
        let pairs = self.by_parent.range((parent, SessionId(0))..=(parent, SessionId(u64::MAX)));
        pairs.map(|&(_, session)| session)
    }

    /// Forgets a session and its sub-agents at every depth, and returns them all.
    pub fn take_family(&mut self, session: SessionId) -> Vec<SessionId> {
        let mut family = vec![session];
        let mut next = 0;
        while let Some(&member) = family.get(next) {
            self.forget(member);
            family.extend(self.of(member));
            next += 1;
        }
        family
    }

    fn forget(&mut self, session: SessionId) {
        if let Some(parent) = self.parents.remove(&session) {
            self.by_parent.remove(&(parent, session));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_ends_once_even_in_a_ring_and_the_least_recent_link_makes_room() {
        let mut all = SubAgents::new(4);
        for (session, parent) in [(9, 1), (2, 1), (3, 2), (1, 3), (5, 4)] {
            all.note(SessionId(session), SessionId(parent));
        }
        assert_eq!(all.take_family(SessionId(1)), [1, 2, 3].map(SessionId));
        assert_eq!(Vec::from_iter(all.by_parent), [(SessionId(4), SessionId(5))]);
    }
}
