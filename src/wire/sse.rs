//! Server-sent events, from reads that may end anywhere.

/// A comment, which every client ignores. vLLM sends the same.
pub(crate) const KEEP_ALIVE: &[u8] = b": keep-alive\n\n";

/// The event that OpenAI's own Responses API sends in a silence.
pub(crate) const KEEP_ALIVE_EVENT: &[u8] = b"event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n";

/// A longer line or event is cut off here. vLLM's longest repeat the prompt's token ids.
pub(crate) const MAX_EVENT_BYTES: usize = 16 << 20;
/// Buffers that one large event has grown are given back down to this.
const USUAL_EVENT_BYTES: usize = 4096;

pub(super) enum Item<'a> {
    /// An event's data.
    Event(&'a [u8]),
    Comment(&'a [u8]),
}

#[derive(Debug, Default)]
pub(super) struct EventSplitter {
    /// The start of a line whose end hasn't come.
    line: Vec<u8>,
    /// The current event's data lines, each with a newline after it.
    data: Vec<u8>,
    /// Those read since the last event ended.
    unfinished_bytes: usize,
    after_return: bool,
}

fn append_within_limit(buffer: &mut Vec<u8>, bytes: &[u8]) {
    buffer
        .extend_from_slice(&bytes[..bytes.len().min(MAX_EVENT_BYTES.saturating_sub(buffer.len()))]);
}

impl EventSplitter {
    /// Calls `on_item` with each event and comment that these bytes complete.
    pub fn feed(&mut self, mut bytes: &[u8], mut on_item: impl FnMut(Item<'_>)) {
        while !bytes.is_empty() {
            if std::mem::take(&mut self.after_return) && bytes[0] == b'\n' {
                self.unfinished_bytes += usize::from(self.unfinished_bytes > 0);
                bytes = &bytes[1..];
                continue;
            }
            let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) else {
                self.unfinished_bytes += bytes.len();
                return append_within_limit(&mut self.line, bytes);
            };
            self.unfinished_bytes += end + 1;
            if self.line.is_empty() {
                self.take_line(&bytes[..end], &mut on_item);
            } else {
                let mut line = std::mem::take(&mut self.line);
                append_within_limit(&mut line, &bytes[..end]);
                self.take_line(&line, &mut on_item);
            }
            self.after_return = bytes[end] == b'\r';
            bytes = &bytes[end + 1..];
        }
    }

    fn take_line(&mut self, line: &[u8], on_item: &mut impl FnMut(Item<'_>)) {
        if line.is_empty() {
            self.unfinished_bytes = 0;
        }
        if let Some(data) = line.strip_prefix(b"data:") {
            append_within_limit(&mut self.data, data.strip_prefix(b" ").unwrap_or(data));
            append_within_limit(&mut self.data, b"\n");
        } else if let Some(comment) = line.strip_prefix(b":") {
            on_item(Item::Comment(comment));
        } else if line.is_empty() && self.data.pop().is_some() {
            on_item(Item::Event(&self.data));
            self.data.clear();
            self.data.shrink_to(USUAL_EVENT_BYTES);
        }
    }

    /// The data of the event that hasn't ended.
    pub fn open_data(&self) -> Vec<u8> {
        [&self.data, self.line.strip_prefix(b"data:").unwrap_or_default()].concat()
    }

    pub fn unfinished_bytes(&self) -> usize {
        self.unfinished_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_split_at_any_byte_gives_the_same_events() {
        let stream = ": keep-alive\n\nevent: x\ndata: {\"t\":\"é😀\"}\n\ndata:a\ndata: b\n\ndata: [DONE]\n\n";
        for line_end in ["\n", "\r\n", "\r"] {
            let bytes = stream.replace('\n', line_end).into_bytes();
            for size in 1..=bytes.len() {
                let mut splitter = EventSplitter::default();
                let mut events = Vec::new();
                for read in bytes.chunks(size) {
                    splitter.feed(read, |(Item::Event(text) | Item::Comment(text))| {
                        events.push(String::from_utf8(text.to_vec()).unwrap());
                    });
                }
                assert_eq!(
                    events,
                    [" keep-alive", "{\"t\":\"é😀\"}", "a\nb", "[DONE]"],
                    "{line_end:?} in reads of {size}"
                );
                assert_eq!(splitter.unfinished_bytes(), 0);
            }
        }
    }

    #[test]
    fn every_byte_since_the_last_blank_line_is_unfinished() {
        for unfinished in ["d", "event: x\n", "event: x\r\ndata: {}\r\n", "data: a\rdata: b"] {
            for size in [1, 100] {
                let mut splitter = EventSplitter::default();
                let stream = format!("data: 1\r\n\r\n{unfinished}");
                stream.as_bytes().chunks(size).for_each(|read| splitter.feed(read, |_| {}));
                assert_eq!(splitter.unfinished_bytes(), unfinished.len(), "{unfinished:?}");
            }
        }
    }

    #[test]
    fn an_endless_line_takes_bounded_memory() {
        let mut splitter = EventSplitter::default();
        for _ in 0..20 {
            splitter.feed(&vec![b'x'; 1 << 20], |_| {});
        }
        assert_eq!(splitter.line.len(), MAX_EVENT_BYTES);
    }
}
