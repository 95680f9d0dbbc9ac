//! Our trace format, as we write it.

use std::io::{self, Write};
use std::sync::Arc;

use serde::{Serialize, Serializer};

use super::{Label, Tags, Trace};

pub(super) const FORMAT_VERSION: u32 = 1;
/// The `type` of rows that `serve --record` writes.
pub(crate) const RECORDED: &str = "recorded";

/// One line of a trace file. Each stands alone, so files can be cut, sorted and joined.
#[derive(Debug, Serialize)]
pub(crate) struct Row {
    pub chat_id: Label,
    #[serde(serialize_with = "parent_or_minus_one")]
    pub parent_chat_id: Option<Label>,
    pub timestamp: f64,
    pub input_length: u32,
    pub output_length: u32,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<Arc<str>>,
    pub turn: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<Label>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_to_parent_chat: Option<f64>,
    #[serde(flatten)]
    pub tags: Tags,
    #[serde(flatten)]
    pub recorded: Option<Recorded>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrent_sessions: Option<usize>,
    /// Written only as false, so that a replay names no sessions where the source had none.
    #[serde(skip_serializing_if = "Clone::clone")]
    pub sessions_known: bool,
    pub block_size: u32,
    pub hash_ids: Vec<u64>,
}

/// What a reader needs to join the recordings of several runs.
#[derive(Debug, Serialize)]
pub(crate) struct Recorded {
    /// Seconds from its arrival to its end.
    pub elapsed_time: f64,
    /// An id of the key and one of the run, with a slash between.
    pub recorded_by: String,
}

fn parent_or_minus_one<S: Serializer>(
    parent: &Option<Label>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match parent {
        Some(parent) => parent.serialize(serializer),
        None => serializer.serialize_i64(-1),
    }
}

impl Row {
    pub fn write_line(&self, out: &mut impl Write) -> io::Result<()> {
        #[derive(Serialize)]
        struct Versioned<'a> {
            version: u32,
            #[serde(flatten)]
            row: &'a Row,
        }
        serde_json::to_writer(&mut *out, &Versioned { version: FORMAT_VERSION, row: self })?;
        out.write_all(b"\n")
    }
}

pub(crate) fn write(trace: &Trace, out: &mut impl Write) -> io::Result<()> {
    for request in &trace.requests {
        let row = Row {
            chat_id: request.chat_id.clone(),
            parent_chat_id: request.parent.map(|parent| trace.requests[parent].chat_id.clone()),
            timestamp: request.timestamp,
            input_length: request.input_tokens,
            output_length: request.output_tokens,
            kind: request.kind.clone(),
            turn: request.turn,
            session_id: trace.has_sessions.then(|| trace.sessions[request.session].clone()),
            time_to_parent_chat: request.think,
            tags: request.tags().clone(),
            recorded: None,
            concurrent_sessions: trace.concurrent_sessions,
            sessions_known: trace.has_sessions,
            block_size: trace.block_tokens,
            hash_ids: request.ids.iter().collect(),
        };
        row.write_line(out)?;
    }
    Ok(())
}
