//! Prompts made up from block ids, so that equal ids give equal prefixes.

use std::fmt;
use std::str::FromStr;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::Trace;
use crate::prefix::hash_pair;

/// With a space before it, each is one token for common tokenizers, and four bytes.
const WORDS: [&str; 64] = [
    "the", "and", "for", "are", "but", "not", "you", "all", "any", "can", "had", "her", "was",
    "one", "our", "out", "day", "get", "has", "him", "his", "how", "man", "new", "now", "old",
    "see", "two", "way", "who", "boy", "did", "its", "let", "put", "say", "she", "too", "use",
    "air", "art", "bad", "bed", "big", "box", "car", "cut", "dog", "end", "eye", "far", "few",
    "hot", "job", "key", "law", "low", "map", "oil", "red", "run", "sea", "sun", "top",
];

/// The word that stands for a token id in a prompt of text.
pub(crate) fn word_of(token: u32) -> &'static str {
    WORDS[token as usize % WORDS.len()]
}

/// The token ids that made-up prompts use, both ends included.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct TokenRange {
    first: u32,
    last: u32,
}

impl Default for TokenRange {
    /// Clear of special tokens, and inside the vocabulary of nearly every model.
    fn default() -> Self {
        Self { first: 1000, last: 29_999 }
    }
}

impl TokenRange {
    pub fn last(self) -> u32 {
        self.last
    }

    pub fn len(self) -> u64 {
        u64::from(self.last - self.first) + 1
    }

    /// The id at `offset`, wrapping round.
    pub fn nth(self, offset: u64) -> u32 {
        self.first + (offset % self.len()) as u32
    }

    /// Endless ids that follow from the seed.
    pub fn draw(self, seed: u64) -> impl Iterator<Item = u32> {
        let mut random = Pcg64Mcg::seed_from_u64(seed);
        std::iter::repeat_with(move || {
            self.first + ((u64::from(random.next_u32()) * self.len()) >> 32) as u32
        })
    }
}

impl FromStr for TokenRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ends = text
            .split_once('-')
            .and_then(|(first, last)| Some((first.parse().ok()?, last.parse().ok()?)));
        match ends {
            Some((first, last)) if last >= first && last - first >= 63 => Ok(Self { first, last }),
            _ => Err("expected FIRST-LAST with at least 64 ids, such as 1000-29999"),
        }
    }
}

impl fmt::Display for TokenRange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.first, self.last)
    }
}

/// A trace's prompts under one salt. Those of different salts share nothing.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Prompts<'a> {
    trace: &'a Trace,
    salt: u64,
    range: TokenRange,
}

impl<'a> Prompts<'a> {
    pub fn new(trace: &'a Trace, salt: u64, range: TokenRange) -> Self {
        Self { trace, salt, range }
    }

    pub fn tokens(&self, request: usize) -> impl Iterator<Item = u32> {
        let request = &self.trace.requests[request];
        let block =
            |id| self.range.draw(hash_pair(self.salt, id)).take(self.trace.block_tokens as usize);
        request.ids.iter().flat_map(block).take(request.input_tokens as usize)
    }

    /// The prompt as text, a word for each token.
    pub fn words(&self, request: usize) -> impl Iterator<Item = &'static str> {
        self.tokens(request).map(word_of)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_stay_in_range_and_follow_the_salt() {
        let trace = crate::trace::parse(
            r#"{"timestamp":0,"input_length":1000,"output_length":1,"hash_ids":[0,1]}"#,
        );
        let tokens = |salt| {
            Prompts::new(&trace, salt, "10-99".parse().unwrap()).tokens(0).collect::<Vec<_>>()
        };
        assert_eq!(tokens(1).len(), 1000);
        assert_eq!(
            (tokens(1).into_iter().min(), tokens(1).into_iter().max()),
            (Some(10), Some(99))
        );
        assert_eq!(tokens(1), tokens(1));
        assert_ne!(tokens(1)[..8], tokens(2)[..8]);
    }
}
