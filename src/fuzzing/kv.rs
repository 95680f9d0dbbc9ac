//! The frames and payloads of vLLM's KV events.

use crate::transport::zmtp::read_in_pieces;
use crate::wire::kv::{Event, decode_batch, parse_sources};

/// Whatever the payload, a stored run has the shape that its readers index it by.
pub fn kv_events(payload: &[u8]) {
    assert_eq!(read_in_pieces(payload, 1), read_in_pieces(payload, usize::MAX));
    let _ = parse_sources(payload);
    let Ok(batch) = decode_batch(payload) else { return };
    for event in batch.events {
        if let Event::Stored(stored) = event {
            assert!(stored.block_tokens > 0);
            assert_eq!(stored.token_ids.len(), stored.hashes.len() * stored.block_tokens);
            assert!(stored.salt.is_none() || stored.parent.is_none());
        }
    }
}
