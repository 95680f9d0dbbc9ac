//! Traffic to replay: every input format as one [`Trace`], and what is derived from it.

mod appends;
mod fit;
mod ids;
mod prompt;
mod read;
mod schedule;
mod sessions;
mod shape;
mod stats;
mod synth;
mod tags;
mod tree;
mod write;

use std::fmt;
use std::sync::Arc;

pub(crate) use fit::Cut;
pub(crate) use prompt::{Prompts, TokenRange, word_of};
pub(crate) use read::{
    BUNDLED_NAME, BlockSize, ReadError, ReadOptions, TimeUnit, TurnRows, decode, is_comment, read,
    read_bundled,
};
pub(crate) use schedule::{DispatchMode, Schedule};
use serde::{Deserialize, Serialize};
pub(crate) use shape::{ShapeError, Shaping};
pub(crate) use stats::Stats;
pub(crate) use synth::SynthKind;
#[cfg(test)]
pub(crate) use synth::synthesize;
pub(crate) use tags::{TagFilter, Tags, is_zero};
pub(crate) use tree::{PromptTree, Reuse};
pub(crate) use write::{RECORDED, Recorded, Row, write};

use self::ids::BlockIds;
use crate::prefix::{hash_bytes, hash_pair};

/// Limits on what is read or made. Past them a trace is refused.
pub(crate) const MAX_REQUESTS: usize = 20_000_000;
pub(crate) const MAX_TOKENS: u32 = 10_000_000;
/// These take 3.2 GB.
const MAX_ID_RUNS: usize = 200_000_000;
const MAX_SECONDS: f64 = 1e9;

/// Starts a note that tells of a fault in the file, as opposed to an assumption.
pub(crate) const WARNING: &str = "warning: ";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Format {
    /// Ours, which is also Bailian's.
    Warmlane,
    Mooncake,
    ClaudeCode,
    Azure,
    #[serde(rename = "burstgpt")]
    BurstGpt,
    Dynamo,
    #[serde(rename = "tracelab")]
    TraceLab,
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Warmlane => "warmlane or Bailian",
            Self::Mooncake => "Mooncake",
            Self::ClaudeCode => "Claude Code",
            Self::Azure => "Azure",
            Self::BurstGpt => "BurstGPT",
            Self::Dynamo => "Dynamo",
            Self::TraceLab => "TraceLab",
        })
    }
}

/// What the timestamps count from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Clock {
    Common,
    PerSession,
    /// The file has no times, only an order.
    Absent,
}

/// What a file calls a request or a session.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Label {
    Number(u64),
    Text(Arc<str>),
}

impl fmt::Display for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(formatter),
            Self::Text(text) => text.fmt(formatter),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Request {
    pub chat_id: Label,
    /// The request that must end before this one is sent. It comes earlier in the trace.
    pub parent: Option<usize>,
    /// An index into [`Trace::sessions`].
    pub session: usize,
    pub turn: u32,
    /// Seconds from the trace's start.
    pub timestamp: f64,
    /// Seconds from the parent's end, if the file tells.
    pub think: Option<f64>,
    pub input_tokens: u32,
    pub output_tokens: u32,
    /// What the provider's cache held of the prompt, in a format that has no ids.
    cached_tokens: u32,
    kind: Option<Arc<str>>,
    /// Shared among the requests that have the same.
    pub tags: Option<Arc<Tags>>,
    /// One for every block of the prompt, the partial last one included.
    ids: BlockIds,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Trace {
    /// In timestamp order.
    pub requests: Vec<Request>,
    /// In order of first request.
    pub sessions: Vec<Label>,
    pub format: Format,
    /// Tokens that a block id stands for.
    pub block_tokens: u32,
    /// False if the source knew of no sessions, so that each request only stands in for one.
    pub has_sessions: bool,
    clock: Clock,
    /// Sessions start as others end, this many running at once, instead of at their timestamps.
    pub concurrent_sessions: Option<usize>,
    /// Blocks at the start of every prompt that were assumed to be the same.
    assumed_prefix_blocks: u32,
    pub cut: Option<Cut>,
    /// What was assumed in reading it or done to it since, for the user and the report.
    pub notes: Vec<String>,
}

impl Trace {
    pub fn is_synthetic(&self) -> bool {
        self.requests.iter().all(|request| request.kind.as_deref() == Some(synth::SYNTHETIC))
    }

    pub fn duration(&self) -> f64 {
        self.requests.last().map_or(0.0, |last| last.timestamp)
    }

    /// A request's think time or, failing that, the gap since its parent's timestamp.
    fn pause_before(&self, request: &Request) -> Option<f64> {
        let parent = &self.requests[request.parent?];
        Some(request.think.unwrap_or(request.timestamp - parent.timestamp))
    }

    /// The leading tokens that two of its prompts have in common.
    pub fn shared_tokens(&self, one: &Request, other: &Request) -> u32 {
        let tokens = one.ids.compare(&other.ids).0.saturating_mul(self.block_tokens);
        tokens.min(one.input_tokens).min(other.input_tokens)
    }

    /// A hash of everything that affects a replay.
    pub fn digest(&self) -> String {
        let settings = [self.concurrent_sessions.unwrap_or(0) as u64, self.has_sessions.into()];
        let mut hash = settings.into_iter().fold(self.block_tokens.into(), hash_pair);
        for request in &self.requests {
            let fields = [
                request.parent.map_or(u64::MAX, |parent| parent as u64),
                request.session as u64,
                request.timestamp.to_bits(),
                request.think.map_or(u64::MAX, f64::to_bits),
                request.input_tokens.into(),
                request.output_tokens.into(),
                request.ids.digest(),
            ];
            hash = fields.into_iter().fold(hash, hash_pair);
            let Tags { tenant, priority, .. } = request.tags();
            if tenant.is_some() || *priority != 0 {
                let tenant = tenant.as_deref().unwrap_or_default();
                hash = hash_bytes(hash_pair(hash, *priority as u64), tenant.as_bytes());
            }
        }
        format!("{hash:016x}")
    }

    /// Keeps the requests for which `keep` holds, given whether their parent was kept.
    /// One that outlives its parent becomes a first turn.
    fn retain(&mut self, mut keep: impl FnMut(&Request, bool) -> bool) {
        let mut new_index = Vec::with_capacity(self.requests.len());
        let mut kept = 0;
        self.requests.retain_mut(|request| {
            let parent = request.parent.map(|parent| new_index[parent]);
            let stays = keep(request, parent != Some(None));
            request.parent = parent.flatten();
            new_index.push(stays.then_some(kept));
            kept += usize::from(stays);
            stays
        });
        self.put_in_order();
    }

    /// Needed before sessions are moved or started apart from one another.
    fn cut_links_between_sessions(&mut self) {
        let mut cut = 0;
        for index in 0..self.requests.len() {
            let Request { parent, session, .. } = self.requests[index];
            if parent.is_some_and(|parent| self.requests[parent].session != session) {
                (self.requests[index].parent, self.requests[index].think) = (None, None);
                cut += 1;
            }
        }
        self.notes.extend((cut > 0).then(|| {
            format!("{cut} turns whose parent is in another session no longer wait for it")
        }));
    }

    /// Restores the promised order after a change. Parents must come before their children
    /// already, in place and in time. Ties keep their order.
    fn put_in_order(&mut self) {
        let start =
            self.requests.iter().map(|request| request.timestamp).fold(f64::INFINITY, f64::min);
        for request in &mut self.requests {
            request.timestamp = whole_microseconds(request.timestamp - start);
            request.think = request.parent.and(request.think).map(whole_microseconds);
        }
        if !self.requests.is_sorted_by(|a, b| a.timestamp <= b.timestamp) {
            let mut order: Vec<usize> = (0..self.requests.len()).collect();
            order.sort_by(|&a, &b| {
                self.requests[a].timestamp.total_cmp(&self.requests[b].timestamp)
            });
            self.reorder(&order);
        }
        let mut new_session = vec![None; self.sessions.len()];
        let mut sessions = Vec::new();
        for request in &mut self.requests {
            request.session = *new_session[request.session].get_or_insert_with(|| {
                sessions.push(self.sessions[request.session].clone());
                sessions.len() - 1
            });
        }
        self.sessions = sessions;
    }

    /// Moves request `order[n]` to place `n`, for every `n`.
    fn reorder(&mut self, order: &[usize]) {
        let mut position = vec![0; order.len()];
        for (new, &old) in order.iter().enumerate() {
            position[old] = new;
        }
        for request in &mut self.requests {
            request.parent = request.parent.map(|parent| position[parent]);
        }
        for index in 0..position.len() {
            while position[index] != index {
                let target = position[index];
                self.requests.swap(index, target);
                position.swap(index, target);
            }
        }
    }
}

/// Rounding makes a time the same whichever unit or origin it was written in.
fn whole_microseconds(seconds: f64) -> f64 {
    (seconds * 1e6).round() / 1e6
}

#[cfg(test)]
pub(crate) fn parse(text: &str) -> Trace {
    read::read_bytes("test.jsonl", text.as_bytes(), &ReadOptions::default()).unwrap()
}
