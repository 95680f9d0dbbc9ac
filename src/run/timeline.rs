//! A run in Chrome's trace format, which Perfetto opens: a process for the router and for each worker.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::Path;

use serde_json::{Value, json};

use super::{FileError, Record, write_file};

const FILE: &str = "timeline.json";
/// Perfetto takes process 0 for the kernel's idle task.
const ROUTER: usize = 1;

/// One attempt of a request on a worker, in seconds of the run.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stay {
    pub request: usize,
    pub worker: usize,
    pub start: f64,
    /// Unknown outside simulation, and for an attempt that failed.
    pub admitted: Option<f64>,
    pub first_token: Option<f64>,
    pub end: f64,
}

/// An engine's gauges.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Load {
    pub kv_usage: f64,
    pub running: usize,
    pub waiting: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Timeline {
    /// Each request's are in order.
    pub stays: Vec<Stay>,
    loads: BTreeMap<usize, Vec<(f64, Load)>>,
}

impl Timeline {
    /// As much as a client can see. A worker that isn't known is taken to be the first.
    pub fn of_records(records: &[Record]) -> Self {
        let stay = |record: &Record| Stay {
            request: record.index,
            worker: record.worker.unwrap_or(0),
            start: (record.sent_s + record.held_ms / 1000.0)
                .min(record.first_token_s.unwrap_or(record.end_s)),
            admitted: None,
            first_token: record.first_token_s,
            end: record.end_s,
        };
        Self { stays: records.iter().map(stay).collect(), ..Self::default() }
    }

    pub fn note_load(&mut self, worker: usize, at: f64, load: Load) {
        let loads = self.loads.entry(worker).or_default();
        if loads.last().is_none_or(|&(_, last)| last != load) {
            loads.pop_if(|(time, _)| *time == at);
            loads.push((at, load));
        }
    }

    pub fn save(mut self, folder: &Path, records: &[Record]) -> Result<(), FileError> {
        self.stays.sort_by_key(|stay| stay.request);
        write_file(&folder.join(FILE), |out| {
            out.write_all(br#"{"displayTimeUnit":"ms","traceEvents":["#)?;
            self.write(&mut Events { out, spans: 0, has_begun: false }, records)?;
            out.write_all(b"\n]}\n")
        })
    }

    fn write(&self, events: &mut Events<'_>, records: &[Record]) -> io::Result<()> {
        events.name(ROUTER, "router")?;
        let workers = self.stays.iter().map(|stay| stay.worker).chain(self.loads.keys().copied());
        for worker in BTreeSet::from_iter(workers) {
            events.name(process_of(worker), &format!("worker {worker}"))?;
        }
        let mut changes_in_held = Vec::new();
        for record in records {
            let first = self.stays.partition_point(|stay| stay.request < record.index);
            let stays = self.stays[first..].iter().take_while(|stay| stay.request == record.index);
            // It is in the router whenever it is on no worker.
            let starts = [record.sent_s].into_iter().chain(stays.clone().map(|stay| stay.end));
            let ends = stays.clone().map(|stay| stay.start).chain([record.end_s]);
            for (start, end) in starts.zip(ends).filter(|(start, end)| start < end) {
                events.span(ROUTER, ("held", start, end), &[], record)?;
                changes_in_held.extend([(micros(start), 1), (micros(end), -1)]);
            }
            for &Stay { worker, start, admitted, first_token, end, .. } in stays {
                let admitted = admitted.unwrap_or(start);
                let first_token = first_token.unwrap_or(end);
                let phases = [
                    ("queue", start, admitted),
                    ("prefill", admitted, first_token),
                    ("decode", first_token, end),
                ];
                events.span(process_of(worker), ("request", start, end), &phases, record)?;
            }
        }
        changes_in_held.sort_unstable();
        let mut held = 0;
        for (time, change) in changes_in_held {
            held += change;
            events.count(ROUTER, time, "requests", json!({"held": held}))?;
        }
        for (&worker, loads) in &self.loads {
            for &(time, Load { kv_usage, running, waiting }) in loads {
                let process = process_of(worker);
                let time = micros(time);
                events.count(
                    process,
                    time,
                    "KV pool",
                    json!({"used %": (1e4 * kv_usage).round() / 100.0}),
                )?;
                events.count(
                    process,
                    time,
                    "requests",
                    json!({"running": running, "waiting": waiting}),
                )?;
            }
        }
        Ok(())
    }
}

fn process_of(worker: usize) -> usize {
    ROUTER + 1 + worker
}

fn micros(seconds: f64) -> u64 {
    (seconds * 1e6).round() as u64
}

/// A name, a start and an end.
type Span = (&'static str, f64, f64);

struct Events<'a> {
    out: &'a mut dyn Write,
    spans: u64,
    has_begun: bool,
}

impl Events<'_> {
    fn add(&mut self, event: Value) -> io::Result<()> {
        let separator = if std::mem::replace(&mut self.has_begun, true) { "," } else { "" };
        write!(self.out, "{separator}\n{event}")
    }

    fn name(&mut self, process: usize, name: &str) -> io::Result<()> {
        self.add(json!({"ph": "M", "pid": process, "name": "process_name", "args": {"name": name}}))
    }

    fn count(&mut self, process: usize, time: u64, name: &str, values: Value) -> io::Result<()> {
        self.add(json!({"ph": "C", "pid": process, "ts": time, "name": name, "args": values}))
    }

    /// Asynchronous, since requests overlap. Perfetto puts those of one name on one track.
    fn span(
        &mut self,
        process: usize,
        whole: Span,
        parts: &[Span],
        record: &Record,
    ) -> io::Result<()> {
        self.spans += 1;
        let id = format!("{:#x}", self.spans);
        let edge = |phase: &str, name: &str, time: f64| json!({"ph": phase, "pid": process, "tid": process, "ts": micros(time), "name": name, "cat": "request", "id2": {"local": id}});
        let mut begin = edge("b", whole.0, whole.1);
        begin["args"] = json!({
            "index": record.index, "session": record.session, "turn": record.turn, "decision": record.decision,
            "prompt_tokens": record.input_tokens(), "cached_tokens": record.cached_tokens,
            "output_tokens": record.output_tokens, "miss_cause": record.miss_cause, "split_ms": record.split_ms,
            "preemptions": record.preemptions, "error": record.error.as_ref().map(|error| &error.cause),
        });
        self.add(begin)?;
        for &(name, start, end) in parts.iter().filter(|(_, start, end)| start < end) {
            self.add(edge("b", name, start))?;
            self.add(edge("e", name, end))?;
        }
        self.add(edge("e", whole.0, whole.2))
    }
}
