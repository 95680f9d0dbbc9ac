//! A trace, with what every run of it needs worked out once.

use std::time::Duration;

use super::{Record, TraceInfo};
use crate::engine::Profile;
use crate::trace::{PromptTree, Reuse, Schedule, Trace};

#[derive(Debug)]
pub(crate) struct Workload {
    pub trace: Trace,
    pub tree: PromptTree,
    pub info: TraceInfo,
    pub(super) reuse: Vec<Reuse>,
}

impl Workload {
    pub fn new(name: String, trace: Trace) -> Self {
        let tree = PromptTree::new(&trace);
        let info = TraceInfo {
            name,
            digest: trace.digest(),
            requests: trace.requests.len(),
            sessions: trace.sessions.len(),
            longest_prompt: trace.requests.iter().map(|one| one.input_tokens).max().unwrap_or(0),
            synthetic: trace.is_synthetic(),
            concurrent_sessions: trace.concurrent_sessions,
            ramp_s: trace.concurrent_sessions.map(|_| trace.ramp_seconds()),
            cut: trace.cut,
            notes: trace.notes.clone(),
        };
        Self { reuse: tree.reuse(&trace), trace, tree, info }
    }

    /// The records of a run in which every request is at its floor, in the order that they are due.
    pub fn records_alone(&self, mut schedule: Schedule<'_>, profile: &Profile) -> Vec<Record> {
        let mut records = Vec::new();
        while let Some((due, index)) = schedule.pop_due(Duration::MAX) {
            let blank = self.blank_record(index, std::slice::from_ref(profile));
            let due_s = due.as_secs_f64();
            let after = |floor_ms: Option<f64>| due_s + floor_ms.unwrap_or(0.0) / 1000.0;
            let end_s = after(blank.floor_e2e_ms);
            schedule.finished(index, Duration::from_secs_f64(end_s));
            records.push(Record {
                due_s,
                sent_s: due_s,
                first_token_s: Some(after(blank.floor_ttft_ms)),
                last_token_s: Some(end_s),
                end_s,
                output_tokens: Some(self.trace.requests[index].output_tokens),
                ..blank
            });
        }
        records
    }

    /// A request's record, with only what is known before it is sent. Its floor is that of the
    /// profile on which it would end soonest.
    pub fn blank_record(&self, index: usize, profiles: &[Profile]) -> Record {
        let request = &self.trace.requests[index];
        let alone = |profile: &Profile| {
            profile.alone(request.input_tokens, self.reuse[index].tokens, request.output_tokens)
        };
        let floor = profiles.iter().map(alone).min_by(|a, b| a.e2e.total_cmp(&b.e2e));
        let millis = |seconds: f64| (seconds * 1e6).round() / 1e3;
        Record {
            index,
            chat_id: request.chat_id.clone(),
            session: request.session,
            turn: request.turn,
            parent: request.parent,
            priority: request.tags().priority,
            tenant: request.tags().tenant.clone(),
            worker: None,
            prefill_worker: None,
            attempts: 0,
            decision: None,
            due_s: 0.0,
            sent_s: 0.0,
            held_ms: 0.0,
            first_token_s: None,
            last_token_s: None,
            end_s: 0.0,
            input_length: request.input_tokens,
            prompt_tokens: None,
            cached_tokens: None,
            output_tokens: None,
            miss_cause: None,
            recomputed_tokens: None,
            split_ms: None,
            preemptions: None,
            best_cached_tokens: self.reuse[index].tokens,
            floor_ttft_ms: floor.map(|floor| millis(floor.ttft)),
            floor_e2e_ms: floor.map(|floor| millis(floor.e2e)),
            error: None,
        }
    }
}
