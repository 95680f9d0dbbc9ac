//! Cuts text or token ids into blocks, without a tokenizer and without parsing the ids.

use super::outline::{MessageKind, OutlineBuilder};
use super::{Batch, Block, Prefix, block_tokens, hash_bytes};

/// Where text is cut must not depend on the learned estimate, or hashes would drift with it.
const NOMINAL_BYTES_PER_TOKEN: usize = 4;
/// The router books each block under its lock. Past this many, a million tokens' worth, blocks
/// double in length after every so many more, so that no body makes more than about 5,000.
const FINE_BLOCKS: usize = 2048;
const BLOCKS_PER_DOUBLING: usize = 256;

/// Builds a [`Prefix`] from the pieces of a prompt, in the order that the engine reads them.
#[derive(Debug, Clone)]
pub(crate) struct PrefixBuilder {
    blocks: Vec<Block>,
    chain: u64,
    tokens: f64,
    tokens_per_byte: f64,
    text_bytes: usize,
    /// The tokens that are not text, whose count needs no estimate.
    marked_tokens: u32,
    /// Tokens in every block, in place of the router's sizes.
    even_blocks: Option<u32>,
    /// Something was added since the last block ended.
    open: bool,
    /// The ends that were passed over since then.
    skipped_ends: usize,
    has_token_ids: bool,
    /// The prompts that have been ended, and their tokens.
    batch: Batch,
    batched_tokens: f64,
    messages: u32,
    cache_scope: u64,
    outline: Option<OutlineBuilder>,
}

impl PrefixBuilder {
    pub fn new(bytes_per_token: f32) -> Self {
        Self {
            blocks: Vec::new(),
            chain: 0,
            tokens: 0.0,
            tokens_per_byte: 1.0 / f64::from(bytes_per_token),
            text_bytes: 0,
            marked_tokens: 0,
            even_blocks: None,
            open: false,
            skipped_ends: 0,
            has_token_ids: false,
            batch: Batch::default(),
            batched_tokens: 0.0,
            messages: 0,
            cache_scope: 0,
            outline: None,
        }
    }

    pub fn with_blocks_of(self, tokens: u32) -> Self {
        Self { even_blocks: Some(tokens), ..self }
    }

    /// Starts the chain of hashes from `hash`. Call it before adding anything.
    pub fn opening_with(self, hash: u64) -> Self {
        Self { chain: hash, cache_scope: hash, ..self }
    }

    fn block_at(&self, position: u32) -> u32 {
        self.even_blocks.unwrap_or_else(|| block_tokens(position))
    }

    /// Adds something that sets prompts apart and stands for `tokens`: a model, a role, an image.
    pub fn mark(&mut self, bytes: &[u8], tokens: u32) {
        self.chain = hash_bytes(self.chain, bytes);
        self.tokens += f64::from(tokens);
        self.marked_tokens = self.marked_tokens.saturating_add(tokens);
        self.open |= tokens > 0;
    }

    pub fn text(&mut self, mut text: &[u8]) {
        if let Some(outline) = &mut self.outline {
            outline.text(text);
        }
        while !text.is_empty() {
            let position = u32::try_from(self.text_bytes / NOMINAL_BYTES_PER_TOKEN);
            let room =
                self.block_at(position.unwrap_or(u32::MAX)) as usize * NOMINAL_BYTES_PER_TOKEN;
            let (piece, rest) = text.split_at(room.min(text.len()));
            self.chain = hash_bytes(self.chain, piece);
            self.tokens += piece.len() as f64 * self.tokens_per_byte;
            self.text_bytes += piece.len();
            self.open = true;
            if piece.len() == room {
                self.end_block();
            }
            text = rest;
        }
    }

    /// Adds token ids spelled in decimal with a bare comma between them.
    pub fn token_ids(&mut self, mut ids: &[u8]) {
        self.has_token_ids = true;
        while !ids.is_empty() {
            let room = self.block_at(self.tokens as u32);
            let (piece, count) = first_ids(ids, room);
            self.mark(piece, count);
            if count == room {
                self.end_block();
            }
            ids = ids.get(piece.len() + 1..).unwrap_or_default();
        }
    }

    /// Ends a block where a later prompt may go on differently, such as after a message.
    pub fn end_block(&mut self) {
        let doublings = self.blocks.len().saturating_sub(FINE_BLOCKS).div_ceil(BLOCKS_PER_DOUBLING);
        self.skipped_ends += 1;
        if self.even_blocks.is_some() || self.skipped_ends >> doublings > 0 {
            self.push_block();
        }
    }

    /// Says that the prompt is a chat, and that all so far was its tools.
    pub fn begin_messages(&mut self) {
        self.outline = Some(OutlineBuilder::after_tools(self.chain));
    }

    pub fn end_message(&mut self, kind: MessageKind) {
        self.messages += 1;
        self.end_block();
        if let Some(outline) = &mut self.outline {
            outline.end_message(kind, self.chain, self.blocks.len());
        }
    }

    /// Ends one prompt of a batch.
    pub fn end_prompt(&mut self) {
        let tokens =
            (self.tokens - std::mem::replace(&mut self.batched_tokens, self.tokens)) as u32;
        let Batch { prompts, longest, squares } = &mut self.batch;
        *prompts += 1;
        *longest = tokens.max(*longest);
        *squares = squares.saturating_add(u64::from(tokens).pow(2));
    }

    fn push_block(&mut self) {
        self.skipped_ends = 0;
        if std::mem::take(&mut self.open) {
            let text = u32::try_from(self.text_bytes.div_ceil(NOMINAL_BYTES_PER_TOKEN));
            self.blocks.push(Block {
                hash: self.chain,
                end: self.tokens.ceil() as u32,
                nominal_end: text.unwrap_or(u32::MAX).saturating_add(self.marked_tokens),
            });
        }
    }

    pub fn text_bytes(&self) -> usize {
        self.text_bytes
    }

    pub fn finish(mut self) -> Prefix {
        let ragged = self.open;
        self.push_block();
        let batch = Some(self.batch).filter(|batch| batch.prompts > 1);
        let is_token_ids = self.has_token_ids && self.text_bytes == 0 && batch.is_none();
        let Self { blocks, messages, cache_scope, outline, .. } = self;
        let outline = outline.filter(|_| batch.is_none()).map(|outline| outline.finish().into());
        Prefix { blocks, ragged, is_token_ids, batch, messages, cache_scope, outline }
    }
}

/// The text of the first `wanted` ids, and how many that is if there are fewer.
fn first_ids(ids: &[u8], wanted: u32) -> (&[u8], u32) {
    let mut commas = 0;
    let mut position = 0;
    // Counting over fixed-size pieces lets the compiler vectorise it on any target.
    for piece in ids.as_chunks::<64>().0 {
        let here = piece.iter().map(|&byte| u8::from(byte == b',')).sum::<u8>();
        if commas + u32::from(here) >= wanted {
            break;
        }
        commas += u32::from(here);
        position += piece.len();
    }
    for (offset, &byte) in ids[position..].iter().enumerate() {
        commas += u32::from(byte == b',');
        if commas == wanted {
            return (&ids[..position + offset], wanted);
        }
    }
    (ids, commas + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared_tokens(a: &Prefix, b: &Prefix) -> u32 {
        let pairs = a.blocks().iter().zip(b.blocks());
        pairs.take_while(|(a, b)| a.hash == b.hash).last().map_or(0, |(a, _)| a.end)
    }

    #[test]
    fn ids_are_counted_exactly_and_cut_where_traces_are() {
        for length in [1, 63, 64, 65, 512, 2048, 2049, 5000] {
            let ids: Vec<u32> = (0..length).map(|n| n * 37 % 120_000).collect();
            let ends = |prefix: &Prefix| prefix.blocks().iter().map(|b| b.end).collect::<Vec<_>>();
            let from_ids = Prefix::from_token_ids(&ids);
            let from_trace = Prefix::from_hashes(length, u64::from);
            assert_eq!(from_ids.tokens(), length);
            assert_eq!(ends(&from_ids), ends(&from_trace));
            assert_eq!(from_ids.ragged, from_trace.ragged);
        }
    }

    #[test]
    fn a_longer_prompt_has_every_whole_block_of_its_start() {
        let ids: Vec<u32> = (0..4000).collect();
        let long = Prefix::from_token_ids(&ids);
        assert_eq!(shared_tokens(&Prefix::from_token_ids(&ids[..3000]), &long), 2560);
        assert_eq!(shared_tokens(&Prefix::from_token_ids(&ids[..128]), &long), 128);
    }

    #[test]
    fn a_million_messages_make_few_blocks_and_still_share_their_start() {
        let chat = |messages: u32| {
            let mut builder = PrefixBuilder::new(4.0);
            for _ in 0..messages {
                builder.mark(b"user", 4);
                builder.end_block();
            }
            builder.finish()
        };
        let short = chat(10_000);
        let long = chat(1_000_000);
        assert!(long.blocks().len() < 5000 && long.tokens() == 4_000_000);
        assert!(shared_tokens(&short, &long) > 39_800);
    }

    #[test]
    fn ids_that_only_start_with_the_same_digits_share_nothing() {
        let a = Prefix::from_token_ids(&[1234]);
        let b = Prefix::from_token_ids(&[12345]);
        assert_eq!(shared_tokens(&a, &b), 0);
    }

    #[test]
    fn text_hashes_do_not_depend_on_the_token_estimate() {
        let build = |bytes_per_token| {
            let mut builder = PrefixBuilder::new(bytes_per_token);
            builder.text(&[b'x'; 12_000]);
            builder.finish()
        };
        let coarse = build(4.0);
        let fine = build(2.0);
        assert_eq!((coarse.tokens(), fine.tokens()), (3000, 6000));
        assert_eq!((coarse.nominal_tokens(), fine.nominal_tokens()), (3000, 3000));
        assert_eq!(shared_tokens(&coarse, &fine), 3000);
    }
}
