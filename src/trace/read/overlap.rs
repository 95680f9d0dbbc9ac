//! Which earlier request a later one waited for, where an agent may send several at once.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::row::RawRow;

/// One agent's requests so far, as indices of rows.
#[derive(Debug, Default)]
pub(super) struct InFlight {
    /// With the microsecond at which each ends.
    running: BinaryHeap<Reverse<(u64, usize)>>,
    last_ended: Option<usize>,
    last_sent: Option<usize>,
}

impl InFlight {
    /// Adds the next row in order of time, and returns the one that it follows.
    pub fn send(&mut self, rows: &[RawRow], index: usize) -> Option<usize> {
        let row = &rows[index];
        let start = row.seconds().unwrap_or(0.0);
        let micros = |seconds: f64| (seconds * 1e6) as u64;
        while let Some(&Reverse((end, ended))) = self.running.peek()
            && end <= micros(start)
        {
            self.last_ended = Some(ended);
            self.running.pop();
        }
        self.running.push(Reverse((micros(start + row.elapsed.unwrap_or(0.0)), index)));
        // Times are rounded, so a prompt that goes on from the last is better evidence than they are.
        let previous = self.last_sent.replace(index);
        previous.filter(|&previous| continues(&rows[previous], row)).or(self.last_ended)
    }
}

fn continues(earlier: &RawRow, later: &RawRow) -> bool {
    let (Some(start), Some(whole)) = (&earlier.ids, &later.ids) else { return false };
    // The last block may have been partial.
    let shared = start.compare(whole).0;
    shared > 0
        && shared + 1 >= start.len()
        && later.input_tokens >= earlier.input_tokens + earlier.output_tokens.max(1)
}
