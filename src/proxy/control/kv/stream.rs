//! Puts one engine's messages in order, and turns them into facts. It has no sockets.

use std::collections::VecDeque;
use std::sync::Arc;

use super::mirror::{Mirror, Overflow};
use crate::prefix::hash_bytes;
use crate::proxy::fleet::{KvCount, KvCounts, TaggedPrompt};
use crate::routing::{BlockChange, CacheReport, Fact, WorkerId};
use crate::wire::kv::{Event, Message, decode_batch};

/// Messages that can be recognised if they come again: more than vLLM keeps for replay.
const REMEMBERED_MESSAGES: usize = 16_384;

/// Where a message stands among those taken so far.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    Next,
    /// It came both live and in a replay.
    Repeat,
    AfterGap,
    /// Another message has had its number, so the engine is counting again.
    AfterRestart,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum BadMessage {
    #[error("a message isn't one of vLLM's KV events: {0}")]
    Unreadable(#[from] rmp_serde::decode::Error),
    #[error("the events are those of data-parallel rank {0}")]
    WrongRank(u32),
}

#[derive(Debug)]
pub(super) struct EventSequencer {
    worker: WorkerId,
    rank: Option<u32>,
    mirror: Mirror,
    counts: Arc<KvCounts>,
    next: u64,
    /// Of the latest payloads, newest first. Each holds its time, so no two runs have one alike.
    digests: VecDeque<u64>,
    /// The router has been told to do without the mirror, which waits to be shown still true.
    suspended: bool,
    changes: Vec<BlockChange>,
    cleared: bool,
}

impl EventSequencer {
    pub fn new(worker: WorkerId, rank: Option<u32>, mirror: Mirror, counts: Arc<KvCounts>) -> Self {
        Self {
            worker,
            rank,
            mirror,
            counts,
            next: 0,
            digests: VecDeque::new(),
            suspended: false,
            changes: Vec::new(),
            cleared: false,
        }
    }

    /// The number of the last message taken.
    pub fn last(&self) -> Option<u64> {
        self.next.checked_sub(1)
    }

    pub fn order(&self, message: &Message) -> Order {
        let Some(back) = self.last().and_then(|last| last.checked_sub(message.sequence)) else {
            return if message.sequence == self.next { Order::Next } else { Order::AfterGap };
        };
        match usize::try_from(back).ok().and_then(|back| self.digests.get(back)) {
            Some(&digest) if digest == hash_bytes(0, &message.payload) => Order::Repeat,
            _ => Order::AfterRestart,
        }
    }

    /// Takes a message, and gives up on any that are missing before it. A clear that is `replayed`
    /// came before we were listening, so says nothing against the prompts sent since.
    pub fn take(&mut self, message: &Message, replayed: bool) -> Result<(), BadMessage> {
        if self.order(message) == Order::AfterRestart {
            self.restart();
        }
        let order = self.order(message);
        if order == Order::AfterGap {
            self.forget(KvCount::Gap);
            self.digests.clear();
        }
        if std::mem::take(&mut self.suspended) {
            self.changes.extend(self.mirror.contents());
        }
        if order == Order::Repeat {
            return Ok(());
        }
        self.next = message.sequence.saturating_add(1);
        self.digests.truncate(REMEMBERED_MESSAGES - 1);
        self.digests.push_front(hash_bytes(0, &message.payload));
        let events = self.read(message).inspect_err(|_| self.forget(KvCount::Unreadable))?;
        for event in events {
            if let Err(Overflow) = self.apply(event, replayed) {
                self.forget(KvCount::Overflow);
            }
        }
        self.mirror.settle(&mut self.changes);
        Ok(())
    }

    /// Takes the text of a tagged attempt that the engine has served.
    pub fn served(&mut self, prompt: TaggedPrompt) {
        let mut changes = Vec::new();
        self.mirror.served(prompt, &mut changes);
        if !self.suspended {
            self.changes.append(&mut changes);
        }
    }

    fn read(&self, message: &Message) -> Result<Vec<Event>, BadMessage> {
        let batch = decode_batch(&message.payload)?;
        match batch.rank.zip(self.rank) {
            Some((theirs, ours)) if theirs != ours => Err(BadMessage::WrongRank(theirs)),
            _ => Ok(batch.events),
        }
    }

    fn apply(&mut self, event: Event, replayed: bool) -> Result<(), Overflow> {
        match event {
            Event::Stored(stored) => {
                let is_placed = self.mirror.store(&stored, &mut self.changes)?;
                let count = if is_placed { KvCount::Stored } else { KvCount::Unplaced };
                self.counts.add(count, stored.hashes.len());
            }
            Event::Checkpointed(pages, layout) => {
                self.mirror.store_checkpoint(&pages, layout)?;
                self.counts.add(KvCount::Stored, pages.hashes.len());
            }
            Event::Offloaded(pages) => {
                self.mirror.offload(&pages)?;
                self.counts.add(KvCount::Stored, pages.hashes.len());
            }
            Event::Removed(pages, medium) => {
                self.mirror.remove(&pages, medium);
                self.counts.add(KvCount::Removed, pages.hashes.len());
            }
            Event::Cleared => {
                self.forget(KvCount::Cleared);
                self.cleared |= !replayed;
            }
        }
        Ok(())
    }

    /// Notes that the engine has started again, with an empty cache.
    pub fn restart(&mut self) {
        self.forget(KvCount::Restart);
        self.digests.clear();
        (self.next, self.cleared) = (0, true);
    }

    /// Notes that messages may be going astray. The next one shows whether any did.
    pub fn suspend(&mut self) {
        self.changes.push(BlockChange::Unconfirmed);
        self.suspended = true;
    }

    fn forget(&mut self, cause: KvCount) {
        self.counts.add(cause, 1);
        self.mirror.clear();
        self.changes.push(BlockChange::Unconfirmed);
    }

    /// What the router has yet to be told.
    pub fn facts(&mut self) -> impl Iterator<Item = Fact> + use<> {
        let worker = self.worker;
        let changes = std::mem::take(&mut self.changes);
        let cleared = std::mem::take(&mut self.cleared).then_some(Fact::CacheCleared { worker });
        let report = (!changes.is_empty()).then_some(CacheReport(changes));
        cleared.into_iter().chain(report.map(|report| Fact::CacheReported { worker, report }))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::dispatch::{Arrival, DispatchSettings, Dispatcher, WorkerInfo};
    use crate::prefix::PrefixBuilder;
    use crate::routing::{PolicySpec, RequestId};
    use crate::wire::kv::captured_messages;
    use crate::wire::{Api, RequestView};

    const WORKER: WorkerId = WorkerId(0);

    struct Rig(EventSequencer, Dispatcher);

    fn arrival(ids: std::ops::Range<u32>) -> Arrival {
        let body = format!("{{\"prompt\": {:?}}}", Vec::from_iter(ids));
        let view =
            RequestView::of(Api::Completions, body.as_bytes(), 8, |_| PrefixBuilder::new(4.0));
        Arrival::new(RequestId(0), Arc::new(view.unwrap().prefix))
    }

    impl Rig {
        /// The router has sent a prompt that no event mentions.
        fn new(rank: Option<u32>) -> Self {
            let policy = PolicySpec::preset("leastwork").unwrap().build();
            let mut router = Dispatcher::new(policy, DispatchSettings::default());
            router.add_worker(Duration::ZERO, WORKER, WorkerInfo::with_kv_tokens(4096));
            router.arrive(Duration::ZERO, arrival(0..64));
            Self(
                EventSequencer::new(WORKER, rank, Mirror::new(Vec::new(), 4096), Arc::default()),
                router,
            )
        }

        /// Takes captured messages, each under a number.
        fn take(&mut self, messages: &[(usize, u64)]) -> [u32; 3] {
            for &(index, sequence) in messages {
                self.0
                    .take(&Message { sequence, ..captured_messages()[index].clone() }, false)
                    .unwrap();
            }
            self.hits()
        }

        /// For the prompt that the router sent, and the first and last in the capture.
        fn hits(&mut self) -> [u32; 3] {
            self.0.facts().for_each(|fact| self.1.apply(Duration::ZERO, fact));
            [0..64, 1000..1068, 5000..5253].map(|ids| {
                self.1.explain(Duration::ZERO, arrival(ids)).unwrap().appraisals[0].0.hit
            })
        }
    }

    #[test]
    fn vllm_stores_a_block_twice_and_removes_it_twice() {
        let mut rig = Rig::new(Some(0));
        assert_eq!(rig.take(&[(0, 0), (1, 1), (0, 0), (1, 1), (2, 2), (3, 3)]), [64, 64, 0]);
        assert_eq!(rig.take(&[(5, 4)]), [64, 0, 192]);
    }

    #[test]
    fn a_clear_takes_the_estimate_too_unless_it_is_replayed() {
        for (replayed, estimate) in [(false, 0), (true, 64)] {
            let mut rig = Rig::new(None);
            rig.take(&[(5, 21)]);
            rig.0.take(&captured_messages()[6], replayed).unwrap();
            assert_eq!(rig.hits(), [estimate, 64, 0]);
        }
    }

    #[test]
    fn a_gap_leaves_the_estimate_and_a_restart_leaves_nothing() {
        assert_eq!(Rig::new(None).take(&[(0, 0), (5, 2)]), [64, 0, 192]);
        assert_eq!(Rig::new(None).take(&[(5, 0), (0, 0)]), [0, 64, 0]);
        assert_eq!(Rig::new(None).take(&[(5, 7), (0, 3)]), [0, 64, 0]);
    }

    #[test]
    fn a_suspended_mirror_comes_back_only_if_nothing_was_missed() {
        for (message, hit) in [((0, 0), 64), ((3, 1), 64), ((3, 2), 0)] {
            let mut rig = Rig::new(None);
            rig.take(&[(0, 0)]);
            rig.0.suspend();
            assert_eq!(rig.hits(), [64, 0, 0]);
            assert_eq!(rig.take(&[message]), [64, hit, 0]);
        }
    }

    #[test]
    fn an_unreadable_message_or_another_ranks_may_hide_a_removal() {
        let mut rig = Rig::new(None);
        rig.take(&[(0, 0)]);
        let unreadable = rig.0.take(&Message { sequence: 1, payload: "{}".into() }, false);
        assert!(matches!(unreadable, Err(BadMessage::Unreadable(_))));
        assert_eq!(rig.hits(), [64, 0, 0]);
        let foreign = Rig::new(Some(1)).0.take(&captured_messages()[0], false);
        assert!(matches!(foreign, Err(BadMessage::WrongRank(0))));
    }
}
