//! How many sessions a trace has, and how many of them run at once.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rand::RngExt;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64Mcg;

use super::ids::make_room_for_new_ids;
use super::shape::ShapeError;
use super::{Label, MAX_ID_RUNS, MAX_REQUESTS, Trace};

/// Sessions that a closed loop needs for each that runs at once. With fewer, most of the run would
/// be its start and its draining.
const SESSIONS_PER_SLOT: usize = 4;
/// The longest that a closed loop takes to fill, unless told otherwise.
const LONGEST_DEFAULT_RAMP: f64 = 600.0;

impl Trace {
    /// Makes a closed loop, whose first sessions start evenly over `ramp` seconds. By default that
    /// is a mean session's length, so they start at the rate at which later ones will.
    pub(super) fn run_concurrently(&mut self, at_once: usize, ramp: Option<f64>) {
        let lengths = self.session_spans().into_iter().map(|(first, last)| last - first);
        let mean_length = lengths.sum::<f64>() / self.sessions.len() as f64;
        let ramp = ramp.unwrap_or(mean_length.floor().min(LONGEST_DEFAULT_RAMP));
        let micros = |seconds: f64| (seconds * 1e6) as u64;
        let mut openings = (0..at_once).map(|slot| micros(ramp * slot as f64 / at_once as f64));
        let mut free_at = BinaryHeap::new();
        let mut start = 0;
        // Later timestamps say when sessions would start if each took as long as it did in the trace.
        self.move_sessions(|length| {
            let next = openings.next().or_else(|| free_at.pop().map(|Reverse(end)| end));
            start = next.unwrap_or_default().max(start);
            free_at.push(Reverse(start.saturating_add(micros(length))));
            start as f64 / 1e6
        });
        self.concurrent_sessions = Some(at_once);
        if ramp > 0.0 && at_once > 1 {
            self.notes.push(format!(
                "the first {at_once} sessions start evenly over {ramp} s (--start-spread-secs)"
            ));
        }
    }

    /// When the last of a closed loop's first sessions starts.
    pub fn ramp_seconds(&self) -> f64 {
        let is_last = |session| self.concurrent_sessions == Some(session + 1);
        let first_turn = self.requests.iter().find(|request| is_last(request.session));
        first_turn.map_or(0.0, |request| request.timestamp)
    }

    /// Copies sessions if there are too few to keep a closed loop full.
    pub(super) fn sustain_concurrency(
        &mut self,
        at_once: usize,
        random: &mut Pcg64Mcg,
    ) -> Result<(), ShapeError> {
        let sessions = self.sessions.len();
        let needed = at_once.saturating_mul(SESSIONS_PER_SLOT);
        if sessions >= needed {
            return Ok(());
        }
        self.resample_sessions(needed, "--concurrent-sessions", random)?;
        self.share_assumed_prefix();
        self.notes.push(format!(
            "{sessions} sessions copied to {needed}, to keep {at_once} running: a copy shares no cache with its original (--concurrent-sessions)"
        ));
        Ok(())
    }

    /// Keeps or copies whole sessions. A copy has new block ids, so it shares nothing with its
    /// original, and copies of one round share with each other what their originals did.
    pub(super) fn resample_sessions(
        &mut self,
        wanted: usize,
        flags: &str,
        random: &mut Pcg64Mcg,
    ) -> Result<(), ShapeError> {
        let sessions = self.sessions.len();
        let requests = self.requests.len();
        let rounds = wanted.div_ceil(sessions);
        if rounds.saturating_mul(requests) > MAX_REQUESTS {
            return Err(ShapeError(format!(
                "{flags} would make more than the limit of {MAX_REQUESTS} requests"
            )));
        }
        let id_runs: usize = self.requests.iter().map(|request| request.ids.runs()).sum();
        if rounds.saturating_mul(id_runs) > MAX_ID_RUNS {
            return Err(ShapeError(format!(
                "{flags} would make more than the limit of {MAX_ID_RUNS} block ids"
            )));
        }
        self.cut_links_between_sessions();
        let mut order: Vec<usize> = (0..sessions).collect();
        order.shuffle(random);
        let spans = self.session_spans();
        let last_start = spans.last().map_or(0.0, |&(first, _)| first);
        let id_stride = if rounds > 1 {
            make_room_for_new_ids(self.requests.iter_mut().map(|r| &mut r.ids))
        } else {
            0
        };

        for round in 1..rounds {
            // One rotation of the start times keeps the round's order, and so its reuse.
            let turn = random.random::<f64>() * last_start;
            for index in 0..requests {
                let mut copy = self.requests[index].clone();
                copy.timestamp += if spans[copy.session].0 + turn > last_start {
                    turn - last_start
                } else {
                    turn
                };
                copy.parent = copy.parent.map(|parent| parent + round * requests);
                copy.session += round * sessions;
                copy.ids.shift(id_stride * round as u64);
                self.requests.push(copy);
            }
        }
        if rounds > 1 {
            self.sessions = (0..(rounds * sessions) as u64).map(Label::Number).collect();
            for (number, request) in (0..).zip(&mut self.requests) {
                request.chat_id = Label::Number(number);
            }
        }
        self.retain(|request, _| {
            request.session / sessions * sessions + order[request.session % sessions] < wanted
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::trace::{DispatchMode, Schedule, Shaping, Stats, Trace, synthesize};

    fn at_once(sessions: usize) -> Shaping {
        Shaping { concurrent_sessions: Some(sessions), ..Shaping::default() }
    }

    fn was_copied(trace: &Trace) -> bool {
        trace.notes.iter().any(|note| note.contains("copied"))
    }

    #[test]
    fn sessions_are_copied_up_to_four_for_each_that_runs_and_only_once() {
        let original = synthesize(12, 1);
        let enough = at_once(3).apply(original.clone(), 0).unwrap();
        assert!(enough.sessions.len() == 12 && !was_copied(&enough));

        let copied = at_once(9).apply(original.clone(), 0).unwrap();
        assert!(copied.sessions.len() == 36 && was_copied(&copied));
        assert!((Stats::of(&copied).apc_ceiling - Stats::of(&original).apc_ceiling).abs() < 1e-9);
        assert_eq!(Shaping::default().apply(copied.clone(), 5).unwrap().digest(), copied.digest());
    }

    #[test]
    fn the_first_sessions_start_evenly_over_the_spread_or_else_over_a_mean_sessions_length() {
        let rows = (0..16).map(|id| {
            format!(
                r#"{{"session_id":{id},"timestamp":0,"input_length":9,"output_length":1}}
                   {{"session_id":{id},"timestamp":40000,"input_length":9,"output_length":1}}"#
            )
        });
        let original = crate::trace::parse(&String::from_iter(rows));
        for (start_spread, gap) in [(None, 10.0), (Some(600.0), 150.0), (Some(0.0), 0.0)] {
            let trace = Shaping { start_spread, ..at_once(4) }.apply(original.clone(), 0).unwrap();
            let mut schedule = Schedule::new(&trace, DispatchMode::Thinktime, 1.0, None);
            let due = std::iter::from_fn(|| schedule.pop_due(Duration::MAX));
            let starts = Vec::from_iter(due.map(|(due, _)| due.as_secs_f64()));
            assert_eq!(starts, [0.0, gap, 2.0 * gap, 3.0 * gap]);
            assert_eq!(trace.ramp_seconds(), 3.0 * gap);
            assert!(!trace.notes.iter().any(|note| note.contains("seeded times")));
        }
    }

    #[test]
    fn a_trace_that_carries_its_own_concurrency_is_copied_too() {
        let carrying = Trace { concurrent_sessions: Some(5), ..synthesize(6, 1) };
        assert_eq!(Shaping::default().apply(carrying.clone(), 0).unwrap().sessions.len(), 20);
        assert_eq!(Shaping::default().at_load(2.0).apply(carrying, 0).unwrap().sessions.len(), 40);
    }

    #[test]
    fn copies_make_up_for_the_sessions_that_are_cut() {
        let shaping = Shaping { cut_sessions_at: Some(16_000), ..at_once(3) };
        let trace = shaping.apply(synthesize(12, 1), 0).unwrap();
        assert!(trace.sessions.len() == 12 && was_copied(&trace));
    }

    #[test]
    fn copies_share_an_assumed_prefix() {
        let azure = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-01-01 00:00:00,2048,1";
        let shaping = Shaping { shared_prefix: Some(1024), ..at_once(1) };
        let trace = shaping.apply(crate::trace::parse(azure), 0).unwrap();
        assert_eq!(Stats::of(&trace).apc_ceiling, 3.0 / 8.0);
    }
}
