//! A chat's parts as a few hashes, by which its next turn can be told how it differs.

use serde::{Deserialize, Serialize};

use super::hash_bytes;

/// An outline is kept for each conversation, so later messages are left out.
const MOST_MESSAGES: usize = 1024;
/// A sketch has each text's length and this much of its end, so that it costs next to nothing.
const SKETCHED_BYTES: usize = 64;

/// Its hashes are short, since each is only ever compared with one other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Message {
    /// Of the whole prompt up to its end.
    hash: u16,
    /// Of the dialogue alone up to there, so it is the same under any tools and system text.
    sketch: u16,
    /// The prompt's blocks up to there.
    blocks: u16,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Outline {
    /// The prompt's hash after its tools, and after the system text that follows them.
    tools: u64,
    system: u64,
    /// The messages at the start of the client's list that are system text.
    system_messages: u32,
    dialogue: Box<[Message]>,
}

/// The first part in which a prompt doesn't repeat another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Difference {
    Tools,
    System,
    /// Its index in the client's list, and how many blocks come before it, as far as is known.
    Message {
        index: u32,
        blocks_before: usize,
    },
}

impl Outline {
    pub fn difference_from(&self, earlier: &Self) -> Option<Difference> {
        if self.tools != earlier.tools {
            return Some(Difference::Tools);
        }
        if self.system != earlier.system {
            return Some(Difference::System);
        }
        let pairs = self.dialogue.iter().zip(&earlier.dialogue);
        let same = pairs.take_while(|(own, other)| own.hash == other.hash).count();
        (same < earlier.dialogue.len()).then(|| Difference::Message {
            index: self.system_messages.saturating_add(same as u32),
            blocks_before: self.dialogue[..same].last().map_or(0, |last| last.blocks.into()),
        })
    }

    /// Whether it has all of an earlier prompt's dialogue, after other tools or system text.
    pub fn repeats_but_for_its_opening(&self, earlier: &Self) -> bool {
        let Some(last) = earlier.dialogue.last() else { return false };
        let own = self.dialogue.get(earlier.dialogue.len() - 1);
        self.system != earlier.system && own.is_some_and(|own| own.sketch == last.sketch)
    }

    pub(super) fn is_well_formed(&self) -> bool {
        self.dialogue.len() <= MOST_MESSAGES
    }
}

/// What a message is to an outline.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum MessageKind {
    /// System text in a field of its own.
    Instructions,
    System,
    Other,
}

#[derive(Debug, Clone, Default)]
pub(super) struct OutlineBuilder {
    opening: Outline,
    dialogue: Vec<Message>,
    sketch: u64,
}

impl OutlineBuilder {
    /// `hash` is that of the prompt with its tools.
    pub fn after_tools(hash: u64) -> Self {
        Self {
            opening: Outline { tools: hash, system: hash, ..Outline::default() },
            ..Self::default()
        }
    }

    pub fn text(&mut self, text: &[u8]) {
        let end = &text[text.len().saturating_sub(SKETCHED_BYTES)..];
        self.sketch = hash_bytes(self.sketch ^ text.len() as u64, end);
    }

    pub fn end_message(&mut self, kind: MessageKind, hash: u64, blocks: usize) {
        if kind != MessageKind::Other && self.dialogue.is_empty() {
            self.opening.system = hash;
            self.opening.system_messages += u32::from(kind == MessageKind::System);
            self.sketch = 0;
        } else if self.dialogue.len() < MOST_MESSAGES {
            let blocks = u16::try_from(blocks).unwrap_or(u16::MAX);
            self.dialogue.push(Message { hash: hash as u16, sketch: self.sketch as u16, blocks });
        }
    }

    pub fn finish(self) -> Outline {
        Outline { dialogue: self.dialogue.into(), ..self.opening }
    }
}
