//! The KV space that a run's sessions would need for none of them to lose its context.

use serde::{Deserialize, Serialize};

use super::{Record, Window, Workload};

/// The contexts of the sessions running at once, with what they share counted once.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct WorkingSet {
    /// Over the time at full load.
    pub mean_tokens: f64,
    pub peak_tokens: u64,
}

/// At one instant they apply in this order, so that a turn takes over its parent's context.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Milestone {
    Released,
    Sent,
    /// The whole reply is counted from its middle, which is right on average.
    HalfGenerated,
}

impl WorkingSet {
    /// A request's context is needed until the last turn that follows it is sent.
    pub(super) fn of(
        Workload { trace, tree, .. }: &Workload,
        records: &[Record],
        window: Window,
    ) -> Option<Self> {
        let mut needed_until = vec![0.0_f64; trace.requests.len()];
        for record in records {
            needed_until[record.index] = needed_until[record.index].max(record.end_s);
            if let Some(parent) = record.parent {
                needed_until[parent] = needed_until[parent].max(record.sent_s);
            }
        }
        let mut changes = Vec::with_capacity(3 * records.len());
        for record in records {
            let until = needed_until[record.index];
            if until <= record.sent_s {
                continue;
            }
            let middle = record.first_token_s.map_or(until, |first| first.midpoint(record.end_s));
            let output = if middle < until { record.output_tokens.unwrap_or(0) } else { 0 };
            changes.push((record.sent_s, Milestone::Sent, record.index, 0));
            changes.push((middle, Milestone::HalfGenerated, record.index, output));
            changes.push((until, Milestone::Released, record.index, output));
        }
        changes.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));

        let mut prompts = tree.union();
        let mut outputs = 0;
        let mut since = window.start;
        let mut token_seconds = 0.0;
        let mut peak_tokens = 0;
        for (time, change, index, output) in changes {
            token_seconds += (prompts.tokens() + outputs) as f64 * window.overlap(since, time);
            since = time;
            match change {
                Milestone::Sent => prompts.add(index),
                Milestone::HalfGenerated => outputs += u64::from(output),
                Milestone::Released => {
                    prompts.remove(index);
                    outputs -= u64::from(output);
                }
            }
            peak_tokens = peak_tokens.max(prompts.tokens() + outputs);
        }
        Some(Self { mean_tokens: window.rate(token_seconds)?.round(), peak_tokens })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_counts_until_its_sessions_next_turn_and_a_shared_prefix_counts_once() {
        let trace = crate::trace::parse(
            r#"{"chat_id":1,"timestamp":0,"input_length":300,"output_length":40,"hash_ids":[1,2,3],"block_size":100}
               {"chat_id":2,"timestamp":2,"input_length":200,"output_length":1,"hash_ids":[1,7],"block_size":100}
               {"chat_id":3,"parent_chat_id":1,"timestamp":8,"input_length":400,"output_length":1,"hash_ids":[1,2,3,4],"block_size":100}"#,
        );
        let workload = Workload::new(String::new(), trace);
        let records = [(0, 0.0, 2.0, 40), (1, 2.0, 4.0, 0), (2, 8.0, 10.0, 0)].map(
            |(index, sent_s, end_s, output)| Record {
                due_s: sent_s,
                sent_s,
                first_token_s: Some(sent_s),
                end_s,
                output_tokens: Some(output),
                ..workload.blank_record(index, &[])
            },
        );
        let mean_tokens = (300.0 + 340.0 + 2.0 * 440.0 + 4.0 * 340.0 + 2.0 * 400.0) / 10.0;
        assert_eq!(
            WorkingSet::of(&workload, &records, Window::of(&records).unwrap()),
            Some(WorkingSet { mean_tokens, peak_tokens: 440 })
        );
    }
}
