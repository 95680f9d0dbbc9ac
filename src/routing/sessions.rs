//! Where each conversation last ran, and which conversation an unnamed request continues.

use hashlink::LruCache;

use super::working_set::IdleContext;
use super::{RequestId, SessionId, WorkerId};
use crate::prefix::{Block, Prefix, hash_pair};

/// The last unnamed prompt whose whole blocks ended at some block.
#[derive(Debug)]
enum Ending {
    Of {
        session: SessionId,
        tail_tokens: u32,
        hash: u64,
        in_flight: bool,
    },
    /// Several conversations ended there, so it is common text and identifies none.
    Shared,
}

/// Where a session's last prompt went.
#[derive(Debug, Clone, Copy)]
pub(super) struct Home {
    pub worker: WorkerId,
    pub tokens: u32,
    /// What its first prompt found cached, which other sessions must have brought.
    pub shared_tokens: u32,
    pub has_returned: bool,
    /// Its part in the worker's working set, between turns.
    pub idle: Option<IdleContext>,
}

#[derive(Debug)]
pub(super) struct Sessions {
    homes: LruCache<SessionId, Home>,
    endings: LruCache<u64, Ending>,
}

impl Sessions {
    pub fn new(capacity: usize) -> Self {
        Self { homes: LruCache::new(capacity), endings: LruCache::new(capacity) }
    }

    pub fn len(&self) -> usize {
        self.homes.len().max(self.endings.len())
    }

    pub fn home(&self, session: SessionId) -> Option<WorkerId> {
        self.homes.peek(&session).map(|home| home.worker)
    }

    pub fn home_mut(&mut self, session: SessionId) -> Option<&mut Home> {
        self.homes.peek_mut(&session)
    }

    /// Notes where a prompt went and what it found there, and returns the home before.
    pub fn settle(
        &mut self,
        session: SessionId,
        worker: WorkerId,
        tokens: u32,
        hit: u32,
    ) -> Option<Home> {
        let first = Home { worker, tokens, shared_tokens: hit, has_returned: false, idle: None };
        let Some(home) = self.homes.get_mut(&session) else {
            return self.homes.insert(session, first);
        };
        let later = Home { shared_tokens: home.shared_tokens, has_returned: true, ..first };
        Some(std::mem::replace(home, later))
    }

    /// The session whose finished prompt this one repeats or extends, or else a new one.
    pub fn infer(&self, request: RequestId, prefix: &Prefix) -> SessionId {
        let whole = prefix.blocks().last().map(|block| block.hash);
        let known =
            |block: &Block| Some((self.endings.peek(&block.hash)?, prefix.tokens() - block.end));
        match (prefix.blocks().iter().rev().find_map(known), whole) {
            (Some((&Ending::Of { session, tail_tokens, hash, in_flight: false }, beyond)), _)
                if beyond > tail_tokens || Some(hash) == whole =>
            {
                session
            }
            // Named after its first prompt, so that separate routers agree.
            (None, Some(hash)) => SessionId(hash),
            _ => SessionId(hash_pair(whole.unwrap_or(0), request.0)),
        }
    }

    pub fn begin_turn(&mut self, session: SessionId, prefix: &Prefix) {
        let (Some(key), Some(last)) = (ending_block(prefix), prefix.blocks().last()) else {
            return;
        };
        let ending = match self.endings.peek(&key.hash) {
            Some(Ending::Of { session: other, .. }) if *other != session => Ending::Shared,
            Some(Ending::Shared) => Ending::Shared,
            _ => Ending::Of {
                session,
                tail_tokens: last.end - key.end,
                hash: last.hash,
                in_flight: true,
            },
        };
        self.endings.insert(key.hash, ending);
    }

    pub fn end_turn(&mut self, prefix: &Prefix) {
        if let Some(key) = ending_block(prefix)
            && let Some(Ending::Of { in_flight, .. }) = self.endings.peek_mut(&key.hash)
        {
            *in_flight = false;
        }
    }
}

fn ending_block(prefix: &Prefix) -> Option<&Block> {
    prefix.whole_blocks().last().or(prefix.blocks().last())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::tests::{branch, prompt};

    fn turn(sessions: &mut Sessions, request: u64, prefix: &Prefix) -> SessionId {
        let session = sessions.infer(RequestId(request), prefix);
        sessions.begin_turn(session, prefix);
        sessions.end_turn(prefix);
        session
    }

    #[test]
    fn a_growing_prompt_is_one_session() {
        let mut sessions = Sessions::new(100);
        let first = turn(&mut sessions, 1, &prompt(1, 3000));
        assert_ne!(turn(&mut sessions, 2, &prompt(2, 3000)), first);
        assert_eq!(turn(&mut sessions, 3, &prompt(1, 3010)), first);
        assert_eq!(turn(&mut sessions, 4, &prompt(1, 9000)), first);
    }

    #[test]
    fn short_questions_after_one_system_prompt_are_separate_sessions() {
        let mut sessions = Sessions::new(100);
        let found: std::collections::HashSet<_> = (0..20)
            .map(|n| turn(&mut sessions, n, &branch(0, 4096, n + 1, 4200 - n as u32 % 2 * 50)))
            .collect();
        assert_eq!(found.len(), 20);
    }
}
