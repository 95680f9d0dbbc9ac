//! Turns a finished request into a trace's rows: one for each of its prompts and choices.
//!
//! Block ids and session ids are SipHash values under a key that is not in the file, so they
//! can't be tested against a guessed text or name.

use std::hash::Hash;
use std::time::Duration;

use bytes::Bytes;
use hashlink::LruCache;
use siphasher::sip::SipHasher24;

use crate::prefix::{BytesPerToken, Prefix, PrefixBuilder, hash_pair};
use crate::proxy::request::{RequestRecord, shortened};
use crate::routing::{ConversationId, Usage};
use crate::trace::{Label, RECORDED, Recorded, Row, Tags};
use crate::wire::{Api, RequestView, prompts_of_batch};

const MAX_SESSIONS: usize = 100_000;
const MAX_ROWS_PER_REQUEST: usize = 1024;
/// Each choice's row repeats the prompt, so a small request could otherwise fill a disk.
const MAX_REPEATED_TOKENS: u32 = 8 << 20;
const MAX_POSITIONS: usize = 400_000;
/// The proxy has already held the body to its own, lower limit.
const MAX_DEPTH: usize = 1024;
/// Ids stay exact in tools that read numbers as floats.
const ID_BITS: u32 = 48;

/// What a row is made from.
pub(super) struct PendingRow {
    api: Api,
    body: Bytes,
    session: ConversationId,
    tags: Tags,
    arrived: Duration,
    ended: Duration,
    estimated_tokens: u32,
    usage: Usage,
}

impl PendingRow {
    /// `None` unless the request has ended with its body kept.
    pub fn of(record: &RequestRecord) -> Option<Self> {
        Some(Self {
            api: record.api,
            body: record.body.clone()?,
            session: record.conversation?,
            tags: Tags {
                model: record.model.as_deref().map(|model| shortened(model).into()),
                tenant: record.tenant.clone(),
                priority: record.priority.unwrap_or(0),
            },
            arrived: record.arrived,
            ended: record.ended?.0,
            estimated_tokens: record.estimated_tokens?,
            usage: record.deciding_attempt().map(|attempt| attempt.usage).unwrap_or_default(),
        })
    }
}

#[derive(Debug, Clone, Copy)]
struct Turn {
    chat_id: u64,
    number: u32,
    ended: Duration,
}

pub(super) struct RowMaker {
    key: SipHasher24,
    /// Tells this process's rows from those of others.
    run: u32,
    block_tokens: u32,
    /// The time of the clock's zero.
    since_1970: Duration,
    next_chat_id: u64,
    /// Each session's last turn, and the one that it followed.
    sessions: LruCache<ConversationId, (Turn, Option<Turn>)>,
    /// Where each piece of text was taken to end, in tokens, when it was first seen.
    positions: LruCache<u64, u32>,
}

impl RowMaker {
    pub fn new(block_tokens: u32, since_1970: Duration) -> Self {
        Self {
            key: SipHasher24::new(),
            run: rand::random(),
            block_tokens,
            since_1970,
            // Far from those of any other run, and still exact as a float.
            next_chat_id: rand::random_range(1 << 51..1 << 52),
            sessions: LruCache::new(MAX_SESSIONS),
            positions: LruCache::new(MAX_POSITIONS),
        }
    }

    fn conceal(&self, value: impl Hash) -> u64 {
        let mut hasher = self.key;
        value.hash(&mut hasher);
        std::hash::Hasher::finish(&hasher) >> (64 - ID_BITS)
    }

    /// There are none for a request with no prompt that we can read.
    pub fn rows(&mut self, pending: &PendingRow, key: [u8; 16]) -> Vec<Row> {
        self.key = SipHasher24::new_with_key(&key);
        let PendingRow { api, ref body, usage, .. } = *pending;
        let builder = PrefixBuilder::new(BytesPerToken::INITIAL).with_blocks_of(self.block_tokens);
        let Ok(view) = RequestView::of(api, body, MAX_DEPTH, |_| builder.clone()) else {
            return Vec::new();
        };
        let tokens = usage.prompt_tokens.unwrap_or(pending.estimated_tokens);
        let tokens_per_ours = f64::from(tokens) / f64::from(view.prefix.tokens().max(1));
        let output_tokens = usage.output_tokens.unwrap_or(0).div_ceil(view.sequences());
        let prompts = match view.prefix.prompts() {
            1 => vec![view.prefix],
            _ => prompts_of_batch(api, body, MAX_DEPTH, builder, MAX_ROWS_PER_REQUEST)
                .unwrap_or_default(),
        };
        let choices =
            view.choices.unwrap_or(1).min(1 + MAX_REPEATED_TOKENS / tokens.max(1)) as usize;
        let sequences = prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, choices));
        let row = |(index, prefix): (usize, &Prefix)| {
            // They run side by side, so each but the first is a session of its own.
            let session = match index {
                0 => pending.session,
                _ => ConversationId(hash_pair(pending.session.0, index as u64)),
            };
            let tokens = (f64::from(prefix.tokens()) * tokens_per_ours).round() as u32;
            self.row(pending, session, prefix, [tokens, output_tokens])
        };
        sequences.take(MAX_ROWS_PER_REQUEST).enumerate().filter_map(row).collect()
    }

    fn row(
        &mut self,
        pending: &PendingRow,
        session: ConversationId,
        prefix: &Prefix,
        [tokens, output_tokens]: [u32; 2],
    ) -> Option<Row> {
        if tokens == 0 || tokens > crate::trace::MAX_TOKENS {
            return None;
        }
        // A request that overlaps the session's last is its sibling, not its child.
        let earlier = self
            .sessions
            .get(&session)
            .into_iter()
            .flat_map(|&(last, before)| [Some(last), before]);
        let parent = earlier.flatten().find(|turn| turn.ended <= pending.arrived);
        let turn = Turn {
            chat_id: self.next_chat_id,
            number: parent.map_or(1, |parent| parent.number + 1),
            ended: pending.ended,
        };
        self.next_chat_id += 1;
        self.sessions.insert(session, (turn, parent));
        let seconds = |time: Duration| time.as_micros() as f64 / 1e6;
        Some(Row {
            chat_id: Label::Number(turn.chat_id),
            parent_chat_id: parent.map(|parent| Label::Number(parent.chat_id)),
            timestamp: seconds(self.since_1970 + pending.arrived),
            input_length: tokens,
            output_length: output_tokens.min(crate::trace::MAX_TOKENS),
            kind: Some(RECORDED.into()),
            turn: turn.number,
            session_id: Some(Label::Text(format!("s{:012x}", self.conceal(session)).into())),
            time_to_parent_chat: parent.map(|parent| seconds(pending.arrived - parent.ended)),
            tags: pending.tags.clone(),
            recorded: Some(Recorded {
                elapsed_time: seconds(pending.ended.saturating_sub(pending.arrived)),
                recorded_by: format!("{:012x}/{:08x}", self.conceal("key"), self.run),
            }),
            concurrent_sessions: None,
            sessions_known: true,
            block_size: self.block_tokens,
            hash_ids: self.block_ids(prefix, tokens),
        })
    }

    /// A block's id is its index plus the id of the piece of the prompt in which it ends. Two runs may
    /// take a piece to end in different blocks, so a reader that joins them takes the index off again.
    fn block_ids(&mut self, prefix: &Prefix, tokens: u32) -> Vec<u64> {
        let ends = self.piece_ends(prefix, tokens);
        let block_id = |block: u32| {
            let end = ((block + 1) * self.block_tokens).min(tokens);
            let piece = ends.partition_point(|&piece_end| piece_end < end);
            self.conceal(prefix.blocks()[piece].hash) + u64::from(block)
        };
        (0..tokens.div_ceil(self.block_tokens)).map(block_id).collect()
    }

    /// Where each piece ends in the engine's tokens. Only the total is known, so new pieces share
    /// out what is left of it. Known ones stay put, or a prompt's ids would change as it grew.
    fn piece_ends(&mut self, prefix: &Prefix, tokens: u32) -> Vec<u32> {
        let pieces = prefix.blocks();
        let known = pieces[..pieces.len() - 1]
            .iter()
            .map_while(|piece| self.positions.get(&piece.hash).copied());
        let mut ends: Vec<u32> = known.take_while(|&end| end <= tokens).collect();
        let (from, to) = ends.last().map_or((0, 0), |&end| (pieces[ends.len() - 1].end, end));
        let new_estimate = u64::from(prefix.tokens() - from).max(1);
        let new_tokens = u64::from(tokens - to);
        for piece in &pieces[ends.len()..pieces.len() - 1] {
            ends.push(to + (u64::from(piece.end - from) * new_tokens / new_estimate) as u32);
        }
        ends.push(tokens);
        // Tail first, so that a prompt's head is forgotten last.
        for (piece, &end) in pieces.iter().zip(&ends).rev() {
            self.positions.insert(piece.hash, end);
        }
        ends
    }
}
