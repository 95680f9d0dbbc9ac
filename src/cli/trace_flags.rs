//! The flags that read and shape a trace, which are the same in every command.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;

use super::values::{count, factor, within};
use crate::experiment::failure::Failure;
use crate::run::Workload;
use crate::trace::{
    self, BlockSize, DispatchMode, MAX_REQUESTS, MAX_TOKENS, ReadOptions, Shaping, TagFilter,
    TimeUnit, Trace, TurnRows, WARNING,
};

const TOKENS: u64 = MAX_TOKENS as u64;
const SESSIONS: u64 = MAX_REQUESTS as u64;

fn span(text: &str) -> Result<f64, String> {
    within(0.0..=1e9)(text)
}

#[derive(Debug, PartialEq, Args)]
#[command(next_help_heading = "Reading the trace")]
pub(super) struct ReadFlags {
    /// Tokens per block id, if it can't be inferred from the rows
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(1..=TOKENS))]
    block_size: Option<u32>,
    /// Take each id as an equal part of its own row's prompt, even where a block size is known
    #[arg(long)]
    uneven_ids: bool,
    /// What the rows of later turns hold [default: inferred from their shared prefixes]
    #[arg(long, value_name = "KIND")]
    turn_rows: Option<TurnRows>,
    /// The unit of the timestamps, if the format doesn't fix it
    #[arg(long, value_name = "UNIT")]
    time_unit: Option<TimeUnit>,
}

impl ReadFlags {
    pub fn read(&self, paths: &[PathBuf]) -> Result<Trace, Failure> {
        let uneven = self.uneven_ids.then_some(BlockSize::Uneven);
        let block_size = uneven.or(self.block_size.map(BlockSize::Tokens));
        let options =
            ReadOptions { block_size, time_unit: self.time_unit, turn_rows: self.turn_rows };
        Ok(trace::read(paths, &options)?)
    }

    /// The trace at `paths` or, given none, the bundled one, with its name for reports.
    pub fn read_or_bundled(&self, paths: &[PathBuf]) -> Result<(Trace, String), Failure> {
        let trace = if paths.is_empty() { trace::read_bundled()? } else { self.read(paths)? };
        Ok((trace, WorkloadSpec::name_of(paths)))
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Shaping the trace (applied in this order)")]
pub(super) struct ShapeFlags {
    /// Keep only the requests for these models
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    only_model: Vec<Arc<str>>,
    /// Keep only these tenants' requests
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    only_tenant: Vec<Arc<str>>,
    /// Keep only the requests of these priorities
    #[arg(long, value_name = "N,M", value_delimiter = ',', allow_hyphen_values = true)]
    only_priority: Vec<i32>,
    /// Multiply think times
    #[arg(long, value_name = "X", value_parser = within(0.0..=1e6))]
    think_scale: Option<f64>,
    /// Cap think times [default: 60 where sessions share no clock]
    #[arg(long, value_name = "SECS", value_parser = span)]
    max_think_secs: Option<f64>,
    /// Start sessions at seeded times within this span [default: 600 where they share no clock].
    /// With --concurrent-sessions, the first N start evenly over it [default: a mean session's length, up to 600]
    #[arg(long, value_name = "SECS", value_parser = span)]
    start_spread_secs: Option<f64>,
    /// Keep only requests from this time on
    #[arg(long, value_name = "SECS", value_parser = span)]
    window_start_secs: Option<f64>,
    /// Keep only requests before this time
    #[arg(long, value_name = "SECS", value_parser = span)]
    window_end_secs: Option<f64>,
    /// Sample or copy whole sessions to get this many
    #[arg(long, value_name = "N", value_parser = count::<usize>(1..=SESSIONS))]
    sessions: Option<usize>,
    /// Sample or copy whole sessions to multiply the load
    #[arg(long, value_name = "X", value_parser = factor)]
    load: Option<f64>,
    /// Assume that all prompts begin with the same system prefix
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(1..=TOKENS))]
    shared_prefix_tokens: Option<u32>,
    /// Cap output lengths
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(1..=TOKENS))]
    max_output_tokens: Option<u32>,
    /// Scale all lengths down to fit a smaller model, keeping the prefix structure
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(32..=TOKENS))]
    fit_tokens: Option<u32>,
    /// Assume that a turn which repeats the last prompt's whole blocks repeats its partial block too
    /// [default: with a hybrid model's profile]
    #[arg(long)]
    assume_appends: bool,
    /// End each session at its first request longer than this
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(2..=TOKENS))]
    cut_sessions_at_tokens: Option<u32>,
    /// Keep this many sessions running, starting one as another ends. Sessions are copied if there
    /// are under four times as many
    #[arg(long, value_name = "N", value_parser = count::<usize>(1..=SESSIONS))]
    concurrent_sessions: Option<usize>,
}

impl ShapeFlags {
    pub fn shaping(&self) -> Shaping {
        Shaping {
            only: TagFilter {
                models: self.only_model.clone(),
                tenants: self.only_tenant.clone(),
                priorities: self.only_priority.clone(),
            },
            think_scale: self.think_scale,
            max_think: self.max_think_secs,
            start_spread: self.start_spread_secs,
            window_start: self.window_start_secs,
            window_end: self.window_end_secs,
            sessions: self.sessions,
            load: self.load,
            keep_empty: false,
            assume_appends: self.assume_appends,
            shared_prefix: self.shared_prefix_tokens,
            max_output: self.max_output_tokens,
            fit_tokens: self.fit_tokens,
            cut_sessions_at: self.cut_sessions_at_tokens,
            concurrent_sessions: self.concurrent_sessions,
            model_limit: None,
        }
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = None)]
pub(super) struct WarmupFlag {
    /// Leave the requests due in a run's first seconds out of latencies, hit rates and the SLO
    #[arg(long, value_name = "SECS", value_parser = span)]
    pub warmup_secs: Option<f64>,
}

/// How a trace as read becomes what is replayed.
#[derive(Debug, Clone)]
pub(super) struct WorkloadSpec {
    pub name: String,
    pub shaping: Shaping,
    pub seed: u64,
    pub modes: Vec<DispatchMode>,
}

impl WorkloadSpec {
    /// Only the last part of the first path, which is enough for a title.
    pub fn name_of(paths: &[PathBuf]) -> String {
        let path = paths.first().map_or(Path::new(trace::BUNDLED_NAME), PathBuf::as_path);
        let name = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy();
        match paths.len() {
            1 if path == Path::new("-") => "standard input".to_owned(),
            0 | 1 => name.into_owned(),
            count => format!("{name} and {} more", count - 1),
        }
    }

    pub fn with_concurrency(&self, sessions: usize) -> Self {
        let shaping = Shaping { concurrent_sessions: Some(sessions), ..self.shaping.clone() };
        Self { shaping, ..self.clone() }
    }

    pub fn workload(&self, trace: Trace, load: f64) -> Result<Workload, Failure> {
        let mut trace = self.shaping.at_load(load).apply(trace, self.seed)?;
        if self.modes.contains(&DispatchMode::Thinktime) {
            trace.notes.extend(trace.thinktime_caveat());
        }
        trace.notes.extend(trace.models_caveat());
        Ok(Workload::new(self.name.clone(), trace))
    }
}

pub(super) fn print_notes(trace: &Trace) {
    trace.notes.iter().for_each(|note| print_note(note));
}

pub(super) fn print_note(note: &str) {
    match note.strip_prefix(WARNING) {
        Some(fault) => tracing::warn!("{fault}"),
        None => tracing::info!("note: {note}"),
    }
}
