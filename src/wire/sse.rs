//! Server-sent events, from reads that may end anywhere.

/// A longer line or event is cut off here. vLLM's longest repeat the prompt's token ids.
const MAX_EVENT_BYTES: usize = 16 << 20;
/// Buffers that one large event has grown are given back down to this.
const USUAL_EVENT_BYTES: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct EventSplitter {
    /// The start of a line whose end hasn't come.
    line: Vec<u8>,
    /// The current event's data lines, each with a newline after it.
    data: Vec<u8>,
    in_event: bool,
    after_return: bool,
}

fn append_within_limit(buffer: &mut Vec<u8>, bytes: &[u8]) {
    buffer
        .extend_from_slice(&bytes[..bytes.len().min(MAX_EVENT_BYTES.saturating_sub(buffer.len()))]);
}

impl EventSplitter {
    /// Calls `on_event` with the data of each event that these bytes complete.
    pub fn feed(&mut self, mut bytes: &[u8], mut on_event: impl FnMut(&[u8])) {
        while !bytes.is_empty() {
            if std::mem::take(&mut self.after_return) && bytes[0] == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) else {
                return append_within_limit(&mut self.line, bytes);
            };
            if self.line.is_empty() {
                self.take_line(&bytes[..end], &mut on_event);
            } else {
                let mut line = std::mem::take(&mut self.line);
                append_within_limit(&mut line, &bytes[..end]);
                self.take_line(&line, &mut on_event);
            }
            self.after_return = bytes[end] == b'\r';
            bytes = &bytes[end + 1..];
        }
    }

    fn take_line(&mut self, line: &[u8], on_event: &mut impl FnMut(&[u8])) {
        self.in_event = !line.is_empty();
        if let Some(data) = line.strip_prefix(b"data:") {
            append_within_limit(&mut self.data, data.strip_prefix(b" ").unwrap_or(data));
            append_within_limit(&mut self.data, b"\n");
        } else if line.is_empty() && self.data.pop().is_some() {
            on_event(&self.data);
            self.data.clear();
            self.data.shrink_to(USUAL_EVENT_BYTES);
        }
    }

    pub fn is_between_events(&self) -> bool {
        !self.in_event && self.line.is_empty()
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
                let (mut splitter, mut events) = (EventSplitter::default(), Vec::new());
                for read in bytes.chunks(size) {
                    splitter
                        .feed(read, |data| events.push(String::from_utf8(data.to_vec()).unwrap()));
                }
                assert_eq!(
                    events,
                    ["{\"t\":\"é😀\"}", "a\nb", "[DONE]"],
                    "{line_end:?} in reads of {size}"
                );
                assert!(splitter.is_between_events());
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
