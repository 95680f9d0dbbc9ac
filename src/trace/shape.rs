//! Changes to a trace's load and timing. Each one that is made leaves a note.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::{Clock, MAX_SECONDS, TagFilter, Trace};

/// What is assumed for sessions that share no clock.
const DEFAULT_START_SPREAD: f64 = 600.0;
const DEFAULT_MAX_THINK: f64 = 60.0;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct ShapeError(pub(super) String);

/// Applied in the order of the fields. Times are in seconds.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Shaping {
    pub only: TagFilter,
    pub think_scale: Option<f64>,
    pub max_think: Option<f64>,
    pub start_spread: Option<f64>,
    pub window_start: Option<f64>,
    pub window_end: Option<f64>,
    pub sessions: Option<usize>,
    pub load: Option<f64>,
    /// Leaves lengths of 0 as they are, for a conversion that should lose nothing.
    pub keep_empty: bool,
    pub shared_prefix: Option<u32>,
    pub max_output: Option<u32>,
    pub fit_tokens: Option<u32>,
    pub assume_appends: bool,
    pub cut_sessions_at: Option<u32>,
    pub concurrent_sessions: Option<usize>,
    /// The longest request that the model allows.
    pub model_limit: Option<u32>,
}

fn scaled(sessions: usize, factor: f64) -> usize {
    (sessions as f64 * factor).round().max(1.0) as usize
}

impl Shaping {
    /// The same, at a multiple of its load.
    pub fn at_load(&self, factor: f64) -> Self {
        if factor == 1.0 {
            return self.clone();
        }
        Self {
            load: Some(self.load.unwrap_or(1.0) * factor),
            concurrent_sessions: self.concurrent_sessions.map(|sessions| scaled(sessions, factor)),
            ..self.clone()
        }
    }

    /// Shapes the trace, and gives it a common clock and, unless asked not to, no empty prompt or output.
    pub fn apply(&self, mut trace: Trace, seed: u64) -> Result<Trace, ShapeError> {
        let mut random = Pcg64Mcg::seed_from_u64(seed);
        let unless_clocked = |default| (trace.clock == Clock::PerSession).then_some(default);
        let keep_empty = self.keep_empty && trace.clock != Clock::PerSession;
        let max_think = self.max_think.or(unless_clocked(DEFAULT_MAX_THINK));
        let start_spread = self.start_spread.or(unless_clocked(DEFAULT_START_SPREAD));
        // Where the trace fixes how many sessions run at once, that number is its load.
        let own = trace.concurrent_sessions.zip(self.load).map(|(own, load)| scaled(own, load));
        let at_once = self.concurrent_sessions.or(own).or(trace.concurrent_sessions);
        let sessions_as_written = trace.sessions.len();

        trace.filter(&self.only)?;
        if self.think_scale.is_some() || max_think.is_some() {
            trace.change_think_times(self.think_scale, max_think);
        }
        if let Some(spread) = start_spread {
            // In a closed loop this only settles the sessions' order.
            trace.move_sessions(|_| random.random::<f64>() * spread);
            trace.notes.extend(at_once.is_none().then(|| {
                format!("sessions start at seeded times within {spread} s (--start-spread-secs)")
            }));
        }
        if self.window_start.is_some() || self.window_end.is_some() {
            trace.keep_window(
                self.window_start.unwrap_or(0.0),
                self.window_end.unwrap_or(f64::INFINITY),
            )?;
        }
        if self.sessions.is_some() || self.load.is_some() {
            let sessions = trace.sessions.len();
            let wanted = scaled(self.sessions.unwrap_or(sessions), self.load.unwrap_or(1.0));
            trace.resample_sessions(wanted, "--load or --sessions", &mut random)?;
            let how = if wanted > sessions { "multiplied" } else { "sampled" };
            trace.notes.push(format!("{sessions} sessions {how} to {wanted} (--load, --sessions)"));
        }
        if !keep_empty {
            trace.fill_empty_lengths();
        }
        if let Some(tokens) = self.shared_prefix {
            trace.assume_shared_prefix(tokens);
        }
        if let Some(tokens) = self.max_output {
            trace.cap_outputs(tokens);
        }
        if let Some(tokens) = self.fit_tokens {
            trace.scale_to_fit(tokens);
        }
        if self.assume_appends {
            trace.assume_appends();
        }
        if let Some(tokens) = self.cut_sessions_at {
            trace.cut_sessions_at(tokens)?;
        }
        if let Some(sessions) = self.concurrent_sessions.or(own) {
            trace.notes.push(format!(
                "{sessions} sessions run at once, each starting as another ends (--concurrent-sessions)"
            ));
        }
        if trace.clock == Clock::Absent && at_once.is_none() {
            return Err(ShapeError(
                "no row of the trace has a `timestamp`: say how many run at once with --concurrent-sessions N".to_owned(),
            ));
        }
        if let Some(tokens) = self.model_limit {
            trace.fit_model(tokens)?;
        }
        if let Some(at_once) = at_once {
            trace.sustain_concurrency(at_once, &mut random)?;
            // A converted closed loop keeps the starts that it was given.
            let is_as_written = self.concurrent_sessions.or(own).is_none()
                && start_spread.is_none()
                && trace.sessions.len() == sessions_as_written;
            if !is_as_written {
                trace.run_concurrently(at_once, self.start_spread);
            }
        }
        if trace.duration() > MAX_SECONDS {
            return Err(ShapeError(format!("the shaped trace would last over {MAX_SECONDS} s")));
        }
        Ok(trace)
    }
}

impl Trace {
    /// Timestamps move with the think times, so that both dispatch modes see the change.
    fn change_think_times(&mut self, scale: Option<f64>, cap: Option<f64>) {
        let pauses: Vec<Option<f64>> =
            self.requests.iter().map(|request| self.pause_before(request)).collect();
        let mut moved = vec![0.0; pauses.len()];
        let mut capped = 0;
        for (index, pause) in pauses.into_iter().enumerate() {
            let (Some(pause), Some(parent)) = (pause, self.requests[index].parent) else {
                continue;
            };
            let scaled = pause * scale.unwrap_or(1.0);
            let changed = scaled.min(cap.unwrap_or(MAX_SECONDS));
            capped += usize::from(changed < scaled);
            moved[index] = moved[parent] + changed - pause;
            let earliest = self.requests[parent].timestamp;
            let request = &mut self.requests[index];
            request.timestamp = (request.timestamp + moved[index]).max(earliest);
            request.think = request.think.and(Some(changed));
        }
        self.notes.extend(
            scale.map(|scale| format!("think times multiplied by {scale} (--think-scale)")),
        );
        self.notes.extend(cap.map(|cap| {
            format!("{capped} gaps between turns capped at {cap} s (--max-think-secs)")
        }));
        self.put_in_order();
    }

    /// Each session's first and last timestamp.
    pub(super) fn session_spans(&self) -> Vec<(f64, f64)> {
        let mut spans = vec![(f64::INFINITY, 0.0); self.sessions.len()];
        for request in &self.requests {
            let (first, _) = spans[request.session];
            spans[request.session] = (first.min(request.timestamp), request.timestamp);
        }
        spans
    }

    pub(super) fn move_sessions(&mut self, mut start_for: impl FnMut(f64) -> f64) {
        self.cut_links_between_sessions();
        let shifts: Vec<f64> = self
            .session_spans()
            .iter()
            .map(|(first, last)| start_for(last - first) - first)
            .collect();
        for request in &mut self.requests {
            request.timestamp += shifts[request.session];
        }
        self.clock = Clock::Common;
        self.put_in_order();
    }

    fn keep_window(&mut self, start: f64, end: f64) -> Result<(), ShapeError> {
        let before = self.requests.len();
        let duration = self.duration();
        self.retain(|request, _| (start..end).contains(&request.timestamp));
        let kept = self.requests.len();
        let end = end.min(duration);
        if kept == 0 {
            return Err(ShapeError(format!(
                "no request lies between --window-start-secs and --window-end-secs: the trace runs from 0 to {duration} s"
            )));
        }
        self.notes.push(format!("kept the {kept} of {before} requests from {start} to {end} s (--window-start-secs, --window-end-secs)"));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Label, Stats, parse, read_bundled};

    fn shaped(shaping: Shaping) -> Stats {
        Stats::of(&shaping.apply(read_bundled().unwrap(), 1).unwrap())
    }

    #[test]
    fn multiplying_raises_the_load_and_not_the_reuse() {
        let once = shaped(Shaping::default());
        let thrice = shaped(Shaping { load: Some(3.0), ..Shaping::default() });
        assert_eq!(
            (thrice.sessions, thrice.input_tokens),
            (3 * once.sessions, 3 * once.input_tokens)
        );
        assert!((thrice.apc_ceiling - once.apc_ceiling).abs() < 1e-9);
        assert!(thrice.notes[0].contains("274 sessions multiplied to 822"));
    }

    #[test]
    fn load_multiplies_the_sessions_at_once_whether_a_flag_or_the_trace_gives_them() {
        let by_flag = Shaping { concurrent_sessions: Some(4), ..Shaping::default() };
        let carrying = by_flag.apply(read_bundled().unwrap(), 1).unwrap();
        for (shaping, trace) in [(by_flag, read_bundled().unwrap()), (Shaping::default(), carrying)]
        {
            assert_eq!(shaping.at_load(2.0).apply(trace, 1).unwrap().concurrent_sessions, Some(8));
        }
    }

    #[test]
    fn a_child_in_another_session_is_set_free_when_sessions_move() {
        let rows = r#"
            {"chat_id":1,"parent_chat_id":-1,"session_id":"a","timestamp":0,"input_length":9,"output_length":1}
            {"chat_id":2,"parent_chat_id":1,"session_id":"b","timestamp":1,"input_length":9,"output_length":1}
            {"chat_id":3,"parent_chat_id":-1,"session_id":"c","timestamp":9,"input_length":9,"output_length":1}"#;
        let moves = [
            Shaping { start_spread: Some(100.0), ..Shaping::default() },
            Shaping { load: Some(3.0), ..Shaping::default() },
            Shaping { concurrent_sessions: Some(1), ..Shaping::default() },
        ];
        for shaping in moves {
            let trace = shaping.apply(parse(rows), 1).unwrap();
            assert!(trace.requests.iter().all(|request| request.parent.is_none()));
            assert!(trace.notes.iter().any(|note| note.contains("another session")));
        }
        assert_eq!(Shaping::default().apply(parse(rows), 1).unwrap().requests[1].parent, Some(0));
    }

    #[test]
    fn sampling_keeps_sessions_whole() {
        let whole = read_bundled().unwrap();
        let half =
            Shaping { load: Some(0.5), ..Shaping::default() }.apply(whole.clone(), 1).unwrap();
        let turns = |trace: &Trace, name: &Label| {
            trace.requests.iter().filter(|r| trace.sessions[r.session] == *name).count()
        };
        assert_eq!(half.sessions.len(), 137);
        assert!(half.sessions.iter().all(|name| turns(&half, name) == turns(&whole, name)));
    }

    const THREE_TURNS: &str = r#"
        {"chat_id":1,"parent_chat_id":-1,"timestamp":0,"input_length":9,"output_length":1}
        {"chat_id":2,"parent_chat_id":1,"timestamp":105,"input_length":9,"output_length":1,"time_to_parent_chat":100}
        {"chat_id":3,"parent_chat_id":2,"timestamp":111,"input_length":9,"output_length":1,"time_to_parent_chat":4}"#;

    fn times(shaping: Shaping) -> Vec<(f64, Option<f64>)> {
        shaping
            .apply(parse(THREE_TURNS), 0)
            .unwrap()
            .requests
            .iter()
            .map(|r| (r.timestamp, r.think))
            .collect()
    }

    #[test]
    fn changed_think_times_move_the_later_timestamps() {
        let shaping =
            Shaping { think_scale: Some(0.5), max_think: Some(10.0), ..Shaping::default() };
        assert_eq!(times(shaping), [(0.0, None), (15.0, Some(10.0)), (19.0, Some(2.0))]);
    }

    #[test]
    fn a_turn_whose_parent_is_before_the_window_starts_its_session() {
        assert_eq!(
            times(Shaping { window_start: Some(100.0), ..Shaping::default() }),
            [(0.0, None), (6.0, Some(4.0))]
        );
        let empty = Shaping { window_start: Some(500.0), ..Shaping::default() }
            .apply(parse(THREE_TURNS), 0);
        assert!(empty.unwrap_err().to_string().contains("0 to 111 s"));
    }
}
