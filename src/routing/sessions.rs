//! Which conversation a request continues, and where each one last ran.
//!
//! A conversation is a line of growing prompts. A session's name may cover several at once, as it
//! does an agent's sub-agents, and a conversation needs no name. Each prompt leaves *anchors* on a few
//! of its blocks: on its end, and at doubling distances before that, so that the next prompt finds it
//! even if its tail has been rewritten. Prompts are compared by their nominal lengths, since the
//! estimate of a text's tokens moves between one turn and the next.

use hashlink::LruCache;
use smallvec::SmallVec;

use super::index::LastUse;
use super::miss::{PastTurn, Reuse};
use super::working_set::IdleTokens;
use super::{ConversationId, RequestId, SessionId, Shape, WorkerId};
use crate::prefix::{Prefix, hash_pair};

/// Past this many under one name, a new conversation takes the place of the least recent.
const MOST_PER_NAME: usize = 32;
const ANCHORS_PER_CONVERSATION: usize = 4;
/// Under one name, a prompt this short is not worth telling apart from the one before.
const TRIVIAL_TOKENS: u32 = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Anchor {
    Of {
        conversation: ConversationId,
        history: u32,
        /// It is a prompt's first block, and says only that two prompts open alike.
        is_opening: bool,
    },
    /// Several conversations have the block, so it is common text and identifies none.
    Shared,
}

impl Anchor {
    /// Its conversation, and which of that one's histories it is of.
    fn owner(self) -> Option<(ConversationId, u32)> {
        match self {
            Self::Of { conversation, history, .. } => Some((conversation, history)),
            Self::Shared => None,
        }
    }
}

/// Where a conversation's last prompt went.
#[derive(Debug, Clone, Copy)]
pub(super) struct Home {
    pub worker: WorkerId,
    pub tokens: u32,
    /// What its first prompt found cached, which others must have brought.
    pub shared_tokens: u32,
    /// A retry of a turn is no new one.
    pub turns: u32,
    /// The last use that its blocks bear, between turns.
    pub left: Option<LastUse>,
    /// Its part in the worker's working set, between turns.
    pub idle: Option<IdleTokens>,
}

/// How far a turn is known to have got when it ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    BeforePrefill,
    AfterPrefill,
    Served,
}

#[derive(Debug, Clone)]
struct Conversation {
    home: Home,
    turns_in_flight: u32,
    /// That of its last turn, if it has ended.
    ending: Option<Ending>,
    /// Counts the times that its prompts began anew, which leaves the earlier anchors stale.
    history: u32,
    /// Of its last prompt: the hash of all of it, its last whole block, and what the prefix told.
    hash: u64,
    last_hash: u64,
    nominal_tokens: u32,
    messages: u32,
    cache_scope: u64,
    /// How much that prompt was found to share with the one before.
    kept_tokens: u32,
    last: PastTurn,
    /// The turn before that, for a prompt that the last has left nothing to be compared with.
    before_last: Option<PastTurn>,
}

impl Conversation {
    fn is_retried_by(&self, prefix: &Prefix) -> bool {
        self.ending != Some(Ending::Served) && Some(self.hash) == prefix.hash()
    }

    /// Whether a prompt can be expected to find the last one cached.
    fn last_counts_for(&self, prefix: &Prefix) -> bool {
        self.ending != Some(Ending::BeforePrefill) && !self.is_retried_by(prefix)
    }

    fn turn_before(&self, prefix: &Prefix) -> Option<&PastTurn> {
        if self.last_counts_for(prefix) { Some(&self.last) } else { self.before_last.as_ref() }
    }
}

/// The last of a prompt's blocks that has an anchor.
#[derive(Debug, Clone, Copy)]
struct Found {
    block: usize,
    anchor: Anchor,
}

/// A request's prompt, under the name that it gave.
#[derive(Debug, Clone, Copy)]
pub(super) struct Turn<'a> {
    pub name: Option<SessionId>,
    pub prefix: &'a Prefix,
    /// Where the prompt is computed, if the request is split.
    pub prefill_worker: Option<WorkerId>,
}

impl<'a> Turn<'a> {
    pub fn of(shape: &'a Shape) -> Self {
        Self {
            name: shape.session,
            prefix: &shape.prefix,
            prefill_worker: shape.leg.prefill_worker(),
        }
    }

    /// Anchors under one name are not seen from another.
    fn key(self, block: usize) -> u64 {
        self.prefix.blocks()[block].hash ^ self.name.map_or(0, |name| name.0)
    }

    /// The last block that a longer prompt would also have.
    fn last_block(self) -> usize {
        self.prefix.whole_blocks().len().saturating_sub(1)
    }
}

/// A name's first conversation has the name's own number.
fn first_of(name: SessionId) -> ConversationId {
    ConversationId(name.0)
}

#[derive(Debug)]
pub(super) struct Sessions {
    conversations: LruCache<ConversationId, Conversation>,
    anchors: LruCache<u64, Anchor>,
    /// The conversations of each name that has had several, the latest last.
    names: LruCache<SessionId, Vec<ConversationId>>,
}

impl Sessions {
    pub fn new(capacity: usize) -> Self {
        Self {
            conversations: LruCache::new(capacity),
            anchors: LruCache::new(capacity.saturating_mul(ANCHORS_PER_CONVERSATION)),
            names: LruCache::new(capacity),
        }
    }

    pub fn len(&self) -> usize {
        self.conversations.len()
    }

    pub fn home(&self, conversation: ConversationId) -> Option<WorkerId> {
        self.conversations.peek(&conversation).map(|known| known.home.worker)
    }

    /// The prefill worker of its last turn.
    pub fn prefill_home(&self, conversation: ConversationId) -> Option<WorkerId> {
        self.conversations.peek(&conversation)?.last.prefill_worker
    }

    pub fn home_of(&self, conversation: ConversationId) -> Option<&Home> {
        self.conversations.peek(&conversation).map(|known| &known.home)
    }

    pub fn home_mut(&mut self, conversation: ConversationId) -> Option<&mut Home> {
        self.conversations.peek_mut(&conversation).map(|known| &mut known.home)
    }

    /// Where the last prompt under a name went, or that of a conversation with none.
    pub fn latest_home(&self, session: SessionId) -> Option<WorkerId> {
        self.under(session).next().map(|(_, known)| known.home.worker)
    }

    /// The latest first.
    fn under(&self, name: SessionId) -> impl Iterator<Item = (ConversationId, &Conversation)> {
        let several = self.names.peek(&name);
        let ids = several.into_iter().flatten().rev().copied();
        let ids = ids.chain(several.is_none().then_some(first_of(name)));
        ids.filter_map(|id| Some((id, self.conversations.peek(&id)?)))
    }

    /// The conversation that a request continues, or else the id of a new one.
    pub fn identify(&self, request: RequestId, turn: Turn<'_>) -> ConversationId {
        if let Some(name) = turn.name.filter(|&name| self.under(name).next().is_none()) {
            return first_of(name);
        }
        let found = self.find(turn);
        if let Some(continued) = found.and_then(|found| self.continued(turn, found)) {
            return continued;
        }
        let unique = ConversationId(hash_pair(turn.prefix.hash().unwrap_or(0), request.0));
        match (turn.name, turn.prefix.hash()) {
            (Some(name), _) => self.begun_anew(name, turn, found).unwrap_or(unique),
            // Named after its first prompt, so that separate routers agree.
            (None, Some(hash)) if !self.conversations.contains_key(&ConversationId(hash)) => {
                ConversationId(hash)
            }
            (None, _) => unique,
        }
    }

    fn find(&self, turn: Turn<'_>) -> Option<Found> {
        let anchored = |block| Some(Found { block, anchor: *self.anchors.peek(&turn.key(block))? });
        (0..turn.prefix.blocks().len()).rev().find_map(anchored)
    }

    /// The idle conversation whose last prompt this one repeats, extends, or extends but for its tail.
    fn continued(&self, turn: Turn<'_>, Found { block, anchor }: Found) -> Option<ConversationId> {
        let Anchor::Of { conversation, history, is_opening } = anchor else { return None };
        let last = self.conversations.peek(&conversation)?;
        let prefix = turn.prefix;
        let shared = turn.prefix.blocks()[block];
        let is_longer = prefix.nominal_tokens() > last.nominal_tokens;
        // Some agents keep their whole history in one message.
        let may_grow_in_place =
            prefix.messages() == last.messages && (turn.name.is_some() || last.messages == 1);
        let goes_on = if shared.hash == last.last_hash {
            is_longer || turn.prefix.hash() == Some(last.hash)
        } else if prefix.messages() > 0 && last.messages > 0 && !may_grow_in_place {
            // Separate questions after one system prompt have equally many messages.
            prefix.messages() > last.messages && !is_opening
        } else {
            // They also share no more with each other as they go on.
            is_longer
                && shared.nominal_end >= last.nominal_tokens / 2
                && shared.nominal_end > last.kept_tokens
        };
        (goes_on && last.turns_in_flight == 0 && last.history == history).then_some(conversation)
    }

    /// The conversation under a name that goes on with another history, as after a compaction.
    fn begun_anew(
        &self,
        name: SessionId,
        turn: Turn<'_>,
        found: Option<Found>,
    ) -> Option<ConversationId> {
        let Turn { prefix, .. } = turn;
        let owner = found.and_then(|found| found.anchor.owner());
        // An edit leaves stale the anchors before it, but for the opening's.
        let of_opening = found.and_then(|_| self.anchors.peek(&turn.key(0))?.owner());
        let owner = of_opening.filter(|&(id, _)| owner.is_some_and(|it| it.0 == id)).or(owner);
        let is_replaced = |&(id, last): &(ConversationId, &Conversation)| {
            // With a new cache salt, or as the sequel to a stored response, it can share nothing.
            let is_incomparable = prefix.cache_scope() != last.cache_scope;
            let is_trivial = prefix.nominal_tokens().max(last.nominal_tokens) < TRIVIAL_TOKENS;
            // Sub-agents that start together also open alike, but have had only one turn each.
            let opens_alike = owner == Some((id, last.history)) && last.home.turns > 1;
            prefix.tokens() == 0
                || is_trivial
                || last.turns_in_flight == 0 && (is_incomparable || opens_alike)
        };
        let is_changed = |(_, last): &(ConversationId, &Conversation)| {
            let outlines = prefix.outline().zip(last.last.outline.as_ref());
            last.turns_in_flight == 0
                && outlines.is_some_and(|(own, last)| own.repeats_but_for_its_opening(last))
        };
        let replaced = self.under(name).find(is_changed);
        let replaced = replaced.or_else(|| self.under(name).find(is_replaced));
        replaced.or_else(|| self.under(name).nth(MOST_PER_NAME - 1)).map(|(id, _)| id)
    }

    /// How a prompt that is about to be sent stands to its conversation's last.
    pub fn reuse(&self, id: ConversationId, turn: Turn<'_>, worker: WorkerId, hit: u32) -> Reuse {
        let known = self.conversations.peek(&id);
        let last = known.and_then(|known| known.turn_before(turn.prefix));
        // The anchors are the last turn's, whether or not that was computed.
        let found =
            known.filter(|known| known.last_counts_for(turn.prefix)).and_then(|_| self.find(turn));
        let anchored = found.map_or(0, |found| turn.prefix.blocks()[found.block].end);
        Reuse::of(turn.prefix, last, anchored, worker, hit)
    }

    /// Notes the engine's count of a prompt that it has served.
    pub fn note_tokens(&mut self, id: ConversationId, prefix: &Prefix, tokens: Option<u32>) {
        if let Some(known) = self.conversations.peek_mut(&id)
            && Some(known.hash) == prefix.hash()
        {
            known.last.counted_tokens = tokens.or(known.last.counted_tokens);
        }
    }

    /// Notes where a prompt went and what it found there, and returns the home before. The prompt
    /// must not be empty.
    pub fn begin_turn(
        &mut self,
        conversation: ConversationId,
        turn: Turn<'_>,
        worker: WorkerId,
        hit: u32,
    ) -> Option<Home> {
        let prefix = turn.prefix;
        let found = self.find(turn);
        let before = self.conversations.peek(&conversation);
        let kept = found.filter(|&found| self.continued(turn, found) == Some(conversation));
        let history = before.map_or(0, |before| before.history.wrapping_add(kept.is_none().into()));
        let home = Home {
            worker,
            tokens: prefix.tokens(),
            shared_tokens: before.map_or(hit, |before| before.home.shared_tokens),
            turns: before.map_or(1, |last| {
                last.home.turns.saturating_add((!last.is_retried_by(prefix)).into())
            }),
            left: None,
            idle: None,
        };
        let now = Conversation {
            home,
            turns_in_flight: before.map_or(0, |before| before.turns_in_flight) + 1,
            ending: None,
            history,
            hash: turn.prefix.hash().unwrap_or(0),
            last_hash: prefix.blocks()[turn.last_block()].hash,
            nominal_tokens: prefix.nominal_tokens(),
            messages: prefix.messages(),
            cache_scope: prefix.cache_scope(),
            kept_tokens: kept.map_or(0, |found| prefix.blocks()[found.block].nominal_end),
            last: PastTurn::of(prefix, worker, turn.prefill_worker),
            before_last: before.and_then(|before| before.turn_before(prefix).cloned()),
        };
        let home_before = before.map(|before| before.home);
        self.conversations.insert(conversation, now);
        self.leave_anchors(conversation, history, turn, found);
        if let Some(name) = turn.name {
            self.list_under(name, conversation);
        }
        home_before
    }

    fn leave_anchors(
        &mut self,
        conversation: ConversationId,
        history: u32,
        turn: Turn<'_>,
        found: Option<Found>,
    ) {
        let own = |is_opening| Anchor::Of { conversation, history, is_opening };
        let last_block = turn.last_block();
        let first_new = found.map_or(0, |found| found.block + 1);
        if let Some(Found { block, anchor: Anchor::Of { conversation: owner, .. } }) = found {
            let hash = turn.prefix.blocks()[block].hash;
            // A request that branches off another's end leaves that to be continued.
            let is_a_branch = block < last_block
                && self.conversations.peek(&owner).is_some_and(|other| other.last_hash == hash);
            if owner == conversation {
                self.anchors.insert(turn.key(block), own(false));
            } else if !is_a_branch {
                self.anchors.insert(turn.key(block), Anchor::Shared);
            }
        }
        // A name's history can begin anew, which only its opening survives.
        if turn.name.is_some() && self.anchors.peek(&turn.key(0)) != Some(&Anchor::Shared) {
            self.anchors.insert(turn.key(0), own(last_block > 0));
        }
        let distances = std::iter::successors(Some(1_usize), |distance| distance.checked_mul(2));
        let before_the_end = distances.map_while(|distance| last_block.checked_sub(distance));
        let blocks = [last_block, first_new.min(last_block)].into_iter().chain(before_the_end);
        for block in blocks.filter(|&block| block >= first_new) {
            self.anchors.insert(turn.key(block), own(block == 0 && last_block > 0));
        }
    }

    fn list_under(&mut self, name: SessionId, conversation: ConversationId) {
        if let Some(ids) = self.names.get_mut(&name) {
            ids.retain(|&id| id != conversation && self.conversations.contains_key(&id));
            ids.drain(..(ids.len() + 1).saturating_sub(MOST_PER_NAME));
            ids.push(conversation);
        } else if conversation != first_of(name) {
            self.names.insert(name, vec![first_of(name), conversation]);
        }
    }

    pub fn end_turn(&mut self, conversation: ConversationId, ending: Ending) {
        if let Some(known) = self.conversations.peek_mut(&conversation) {
            known.turns_in_flight = known.turns_in_flight.saturating_sub(1);
            known.ending = Some(ending);
            known.before_last.take_if(|_| ending == Ending::Served);
        }
    }

    /// Forgets the conversations under a name, and returns them with their homes.
    pub fn finish(&mut self, name: SessionId) -> SmallVec<[(ConversationId, Home); 1]> {
        let ended: SmallVec<_> = self.under(name).map(|(id, known)| (id, known.home)).collect();
        self.names.remove(&name);
        for (id, _) in &ended {
            self.conversations.remove(id);
        }
        ended
    }
}
