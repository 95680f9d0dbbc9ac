//! vLLM's KV events: where they are published, how they are framed, and what they say.

mod batch;
mod sources;
mod tag;

pub(crate) use batch::{Event, GroupLayout, Medium, Pages, Stored, decode_batch};
use bytes::Bytes;
pub(crate) use sources::{Endpoint, Publisher, parse_sources};
pub(crate) use tag::Tag;

/// The sequence number of the message that ends a replay.
pub(crate) const END_OF_REPLAY: u64 = u64::MAX;

/// One engine step's events, as published or as replayed.
#[derive(Debug, Clone)]
pub(crate) struct Message {
    pub sequence: u64,
    pub payload: Bytes,
}

impl Message {
    /// Reads the last two frames. Those before them, a topic and a delimiter, vary by release.
    pub fn of_frames(frames: &[Bytes]) -> Option<Self> {
        let [.., sequence, payload] = frames else { return None };
        let sequence = u64::from_be_bytes(sequence[..].try_into().ok()?);
        Some(Self { sequence, payload: payload.clone() })
    }
}

/// Messages captured from vLLM: six in a row from one engine, and a clear from another.
#[cfg(test)]
pub(crate) fn captured_messages() -> Vec<Message> {
    let unhex = |frame: &serde_json::Value| {
        let digits = frame.as_str().unwrap().as_bytes().chunks(2);
        digits.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
    };
    let message = |line: &str| {
        let line: serde_json::Value = serde_json::from_str(line).unwrap();
        let frames: Vec<Bytes> = line["frames_hex"].as_array().unwrap().iter().map(unhex).collect();
        Message::of_frames(&frames).unwrap()
    };
    String::from_utf8(super::captured("kv-events.jsonl")).unwrap().lines().map(message).collect()
}
