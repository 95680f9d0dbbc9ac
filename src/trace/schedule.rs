//! When each request of a trace is due, given when earlier ones ended. It has no clock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::Trace;

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(crate) enum DispatchMode {
    /// A later turn waits for the previous one to end, then for its think time, as agents do
    Thinktime,
    /// A later turn is sent at its timestamp, or when the turn before ends if that is later
    Tracets,
}

#[derive(Debug, Clone, Default)]
struct Session {
    first_turns: SmallVec<[usize; 1]>,
    unfinished: usize,
    /// Seconds by which its timestamps are moved.
    shift: f64,
}

#[derive(Debug)]
pub(crate) struct Schedule<'a> {
    trace: &'a Trace,
    mode: DispatchMode,
    /// Seconds of the run for each second of the trace.
    scale: f64,
    children: Vec<SmallVec<[u32; 2]>>,
    sessions: Vec<Session>,
    started_sessions: usize,
    due: BinaryHeap<Reverse<(Duration, usize)>>,
}

impl<'a> Schedule<'a> {
    /// `speed` compresses the schedule. With a `jitter_seed`, each session starts slightly late.
    pub fn new(trace: &'a Trace, mode: DispatchMode, speed: f64, jitter_seed: Option<u64>) -> Self {
        let mut children = vec![SmallVec::new(); trace.requests.len()];
        let mut sessions = vec![Session::default(); trace.sessions.len()];
        for (index, request) in trace.requests.iter().enumerate() {
            sessions[request.session].unfinished += 1;
            match request.parent {
                Some(parent) => children[parent].push(index as u32),
                None => sessions[request.session].first_turns.push(index),
            }
        }
        if let Some(seed) = jitter_seed {
            let mut random = Pcg64Mcg::seed_from_u64(seed);
            let width = Self::jitter_seconds(trace);
            sessions.iter_mut().for_each(|session| session.shift = random.random::<f64>() * width);
        }
        let mut schedule = Self {
            trace,
            mode,
            scale: speed.recip(),
            children,
            sessions,
            started_sessions: 0,
            due: BinaryHeap::new(),
        };
        for _ in 0..trace.concurrent_sessions.unwrap_or(usize::MAX).min(trace.sessions.len()) {
            schedule.start_session(None);
        }
        schedule
    }

    /// The most that a start is moved: the mean gap between sessions, which can swap neighbours
    /// and leaves the load as it was.
    pub fn jitter_seconds(trace: &Trace) -> f64 {
        let last_start = trace.requests.iter().rfind(|request| request.parent.is_none());
        (last_start.map_or(0.0, |request| request.timestamp) / trace.sessions.len() as f64)
            .clamp(0.1, 10.0)
    }

    /// Starts the next session, at its timestamp unless a time is given.
    fn start_session(&mut self, at: Option<Duration>) {
        let Some(session) = self.sessions.get_mut(self.started_sessions) else { return };
        self.started_sessions += 1;
        if let (Some(at), Some(&first)) = (at, session.first_turns.first()) {
            session.shift += at.as_secs_f64() / self.scale - self.trace.requests[first].timestamp;
        }
        for index in std::mem::take(&mut session.first_turns) {
            self.due.push(Reverse((self.timestamp(index).max(at.unwrap_or_default()), index)));
        }
    }

    fn timestamp(&self, index: usize) -> Duration {
        let request = &self.trace.requests[index];
        self.run_time(request.timestamp + self.sessions[request.session].shift)
    }

    fn run_time(&self, trace_seconds: f64) -> Duration {
        Duration::from_nanos_u128((trace_seconds * self.scale * 1e9).round() as u128)
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.due.peek().map(|&Reverse((due, _))| due)
    }

    /// Takes the next request that is due by `now`, with its due time.
    pub fn pop_due(&mut self, now: Duration) -> Option<(Duration, usize)> {
        self.next_due().filter(|&due| due <= now)?;
        self.due.pop().map(|Reverse(entry)| entry)
    }

    /// Notes that a request ended, well or badly, which lets its later turns fall due.
    pub fn finished(&mut self, index: usize, at: Duration) {
        for &child in &self.children[index] {
            let child = child as usize;
            let due = match self.mode {
                DispatchMode::Tracets => self.timestamp(child).max(at),
                DispatchMode::Thinktime => {
                    at + self.run_time(
                        self.trace.pause_before(&self.trace.requests[child]).unwrap_or(0.0),
                    )
                }
            };
            self.due.push(Reverse((due, child)));
        }
        let session = &mut self.sessions[self.trace.requests[index].session];
        session.unfinished -= 1;
        if session.unfinished == 0 && self.trace.concurrent_sessions.is_some() {
            self.start_session(Some(at));
        }
    }
}

impl Trace {
    /// What `thinktime` has to do without, if anything.
    pub fn thinktime_caveat(&self) -> Option<String> {
        let later_turns = self.requests.iter().filter(|request| request.parent.is_some());
        let (all, without) = later_turns
            .fold((0, 0), |(all, without), r| (all + 1, without + usize::from(r.think.is_none())));
        match (all, without) {
            (0, _) => Some("the trace has no later turns, so no think times: thinktime uses the timestamps, as tracets does".to_owned()),
            (_, 0) => None,
            _ => Some(format!(
                "{without} of {all} later turns have no think time: thinktime uses the gap between their timestamp and their parent's instead"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::parse;

    const TWO_SESSIONS: &str = r#"
        {"chat_id":1,"parent_chat_id":-1,"timestamp":0,"input_length":9,"output_length":1}
        {"chat_id":2,"parent_chat_id":-1,"timestamp":4,"input_length":9,"output_length":1}
        {"chat_id":3,"parent_chat_id":1,"timestamp":10,"input_length":9,"output_length":1,"time_to_parent_chat":2}
        {"chat_id":4,"parent_chat_id":3,"timestamp":11,"input_length":9,"output_length":1}"#;

    /// Each request's due time, when each takes `service` seconds.
    fn due_times(mut schedule: Schedule<'_>, service: f64) -> Vec<f64> {
        let mut times = vec![f64::NAN; 4];
        while let Some((due, index)) = schedule.pop_due(Duration::MAX) {
            times[index] = due.as_secs_f64();
            schedule.finished(index, due + Duration::from_secs_f64(service));
        }
        times
    }

    #[test]
    fn thinktime_counts_from_the_end_of_the_turn_before() {
        let trace = parse(TWO_SESSIONS);
        let schedule = Schedule::new(&trace, DispatchMode::Thinktime, 1.0, None);
        assert_eq!(due_times(schedule, 3.0), [0.0, 4.0, 5.0, 9.0]);
        assert!(trace.thinktime_caveat().unwrap().starts_with("1 of 2"));
    }

    #[test]
    fn tracets_waits_for_the_timestamp_and_for_the_turn_before() {
        let trace = parse(TWO_SESSIONS);
        assert_eq!(
            due_times(Schedule::new(&trace, DispatchMode::Tracets, 1.0, None), 3.0),
            [0.0, 4.0, 10.0, 13.0]
        );
    }

    #[test]
    fn speed_compresses_timestamps_and_think_times_only() {
        let trace = parse(TWO_SESSIONS);
        assert_eq!(
            due_times(Schedule::new(&trace, DispatchMode::Thinktime, 2.0, None), 3.0),
            [0.0, 2.0, 4.0, 7.5]
        );
    }

    #[test]
    fn with_fixed_concurrency_a_session_starts_when_another_ends() {
        let trace = Trace { concurrent_sessions: Some(1), ..parse(TWO_SESSIONS) };
        assert_eq!(
            due_times(Schedule::new(&trace, DispatchMode::Thinktime, 1.0, None), 3.0),
            [0.0, 12.0, 5.0, 9.0]
        );
    }

    #[test]
    fn jitter_moves_whole_sessions_slightly() {
        let trace = parse(TWO_SESSIONS);
        let times = due_times(Schedule::new(&trace, DispatchMode::Tracets, 1.0, Some(5)), 0.0);
        assert!(times[0] > 0.0 && times[0] < 2.0 && times[1] > 4.0 && times[1] < 6.0);
        assert!((times[2] - times[0] - 10.0).abs() < 1e-6);
    }
}
