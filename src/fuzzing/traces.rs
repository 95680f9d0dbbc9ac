//! Traces of every format, encoding and compression.

use crate::trace::{self, MAX_TOKENS, Shaping, Stats, Trace};

/// A short row can stand for millions of blocks, which would take all of the fuzzer's time.
const MOST_BLOCKS: u64 = 20_000;

/// A trace that is accepted keeps its promises, and reads the same once it is converted.
pub fn traces(bytes: &[u8]) {
    let Ok(read) = Trace::from_bytes(bytes) else { return };
    assert!(read.requests.is_sorted_by_key(|request| request.timestamp));
    for (index, request) in read.requests.iter().enumerate() {
        assert!(request.parent.is_none_or(|parent| parent < index));
        assert!(request.session < read.sessions.len());
        assert!(request.input_tokens.max(request.output_tokens) <= MAX_TOKENS);
        for seconds in [request.timestamp, request.think.unwrap_or(0.0)] {
            assert!(seconds.is_finite() && seconds >= 0.0, "{request:?}");
        }
    }
    let blocks = read.requests.iter().map(|r| u64::from(r.input_tokens / read.block_tokens));
    if blocks.sum::<u64>() > MOST_BLOCKS {
        return;
    }
    Stats::of(&read);
    let _ = Shaping::default().apply(read.clone(), 0);
    let Ok(shaped) = Shaping { keep_empty: true, ..Shaping::default() }.apply(read, 0) else {
        return;
    };
    let mut converted = Vec::new();
    trace::write(&shaped, &mut converted).expect("memory takes it");
    let again = Trace::from_bytes(&converted).expect("we read what we write");
    let outline = |trace: &Trace| {
        let requests = trace.requests.iter();
        Vec::from_iter(requests.map(|r| (r.parent, r.timestamp, r.input_tokens, r.output_tokens)))
    };
    assert_eq!(outline(&again), outline(&shaped));
}
