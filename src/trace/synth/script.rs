//! Sessions as lengths and times alone, and the trace that gives their prompts block ids.

use super::SYNTHETIC;
use super::draw::milliseconds;
use crate::trace::ids::BlockIds;
use crate::trace::{Clock, Format, Label, Request, Trace};

pub(super) const BLOCK_TOKENS: u32 = 512;

#[derive(Debug, Clone, Copy)]
pub(super) struct Turn {
    pub timestamp: f64,
    pub think: Option<f64>,
    pub input: u32,
    pub output: u32,
    /// Where it parts from the prompt before, if it doesn't extend that.
    pub rewritten_from: Option<u32>,
}

impl Turn {
    pub fn new(timestamp: f64, think: Option<f64>, input: f64, output: f64) -> Self {
        Self { timestamp, think, input: input as u32, output: output as u32, rewritten_from: None }
    }

    /// The turn after this one. Timestamps stand for a fleet that served 50 tokens per second.
    pub fn followed_by(self, think: f64, input: f64, output: f64) -> Self {
        let think = milliseconds(think);
        let timestamp = milliseconds(self.timestamp + 2.0 + f64::from(self.output) / 50.0 + think);
        Self::new(timestamp, Some(think), input, output)
    }
}

pub(super) struct Session {
    /// The blocks that it shares with other sessions, as runs of a first id and a length.
    pub opening: Vec<(u64, u32)>,
    pub turns: Vec<Turn>,
}

/// Ids below `next_id` are those of the sessions' openings.
pub(super) fn assemble(sessions: &[Session], mut next_id: u64) -> Trace {
    let mut requests: Vec<Request> = Vec::new();
    for (index, session) in sessions.iter().enumerate() {
        let mut whole_blocks = BlockIds::default();
        session.opening.iter().for_each(|&(first, blocks)| whole_blocks.push_run(first, blocks));
        for (earlier, turn) in session.turns.iter().enumerate() {
            if let Some(position) = turn.rewritten_from {
                let kept = position.min(turn.input) / BLOCK_TOKENS;
                whole_blocks = whole_blocks.iter().take(kept as usize).collect();
            }
            let mut grow = |ids: &mut BlockIds, blocks: u32| {
                let added = blocks - ids.len();
                ids.push_run(next_id, added);
                next_id += u64::from(added);
            };
            grow(&mut whole_blocks, turn.input / BLOCK_TOKENS);
            let mut ids = whole_blocks.clone();
            grow(&mut ids, turn.input.div_ceil(BLOCK_TOKENS));
            requests.push(Request {
                chat_id: Label::Number(requests.len() as u64),
                parent: (earlier > 0).then(|| requests.len() - 1),
                session: index,
                turn: earlier as u32 + 1,
                timestamp: turn.timestamp,
                think: turn.think,
                input_tokens: turn.input,
                output_tokens: turn.output,
                cached_tokens: 0,
                kind: Some(SYNTHETIC.into()),
                tags: None,
                ids,
            });
        }
    }
    let mut trace = Trace {
        requests,
        sessions: (0..sessions.len())
            .map(|index| Label::Text(format!("s{index}").into()))
            .collect(),
        format: Format::Warmlane,
        block_tokens: BLOCK_TOKENS,
        has_sessions: true,
        clock: Clock::Common,
        concurrent_sessions: None,
        assumed_prefix_blocks: 0,
        cut: None,
        notes: Vec::new(),
    };
    trace.put_in_order();
    trace
}
