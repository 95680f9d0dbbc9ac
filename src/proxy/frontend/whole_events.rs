//! Keeps back the start of an event until its end has come, so that no client is left with half.

use bytes::{Bytes, BytesMut};

use crate::wire::MAX_EVENT_BYTES;

#[derive(Debug, Default)]
pub(super) struct WholeEvents {
    kept: BytesMut,
    /// Part of an event has been passed on, since it was too long to keep.
    pub is_inside_event: bool,
}

impl WholeEvents {
    /// What may be passed on after `read`, given how many bytes the stream's open event has so far.
    pub fn pass(&mut self, read: Bytes, unfinished_bytes: usize) -> Bytes {
        self.is_inside_event = unfinished_bytes > MAX_EVENT_BYTES;
        let to_keep = if self.is_inside_event { 0 } else { unfinished_bytes };
        if to_keep == 0 && self.kept.is_empty() {
            return read;
        }
        self.kept.extend_from_slice(&read);
        let whole = self.kept.split_to(self.kept.len().saturating_sub(to_keep)).freeze();
        if self.kept.is_empty() {
            self.kept = BytesMut::new();
        }
        whole
    }

    /// For a stream that has ended in good order.
    pub fn rest(&mut self) -> Bytes {
        std::mem::take(&mut self.kept).freeze()
    }
}
