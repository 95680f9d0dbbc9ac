//! Flags to validated settings, progress and exit statuses.

mod bench;
mod calibrate;
mod compare;
mod config;
mod console;
mod estimate_flags;
mod lists;
mod mock;
mod plan;
mod policies;
mod redaction;
mod replay;
mod report;
mod serve;
mod server_flags;
mod signals;
mod tenant_slo_flags;
mod trace;
mod trace_flags;
mod values;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use serde::de::DeserializeOwned;

use crate::experiment::failure::Failure;
use crate::routing::{self, Policy, Rule};

#[derive(Debug, Parser)]
#[command(
    name = "warmlane",
    version,
    about,
    max_term_width = 100,
    after_help = "\
Examples:
  warmlane compare                         compare policies on the bundled trace, in simulation
  warmlane compare --trace traffic.jsonl   the same on your own
  warmlane serve --worker-urls http://127.0.0.1:8000 http://127.0.0.1:8001

Exit status: 0 done; 1 anything a server caused; 2 wrong flags or files; 130 interrupted."
)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Replay a trace under several policies and say which is best
    Compare(Box<compare::Flags>),
    /// Route requests across workers
    Serve(Box<serve::Flags>),
    /// Find the fewest GPUs that serve a trace within an SLO
    Plan(Box<plan::Flags>),
    /// Replay a trace against any server or router
    Replay(Box<replay::Flags>),
    /// Rebuild a run's reports and figures from its records
    Report(report::Flags),
    /// Serve modelled vLLM workers, which need no GPU
    Mock(mock::Flags),
    /// Describe, convert or make a trace
    #[command(subcommand)]
    Trace(Box<trace::Command>),
    /// Load-test any OpenAI-compatible server
    Bench(Box<bench::Flags>),
    /// Measure or estimate a worker's timing, as a profile for the simulator
    Calibrate(Box<calibrate::Flags>),
    /// List the built-in policies and their rules
    Policies,
    /// List the built-in profiles of workers, with their sources and errors
    Profiles,
    /// Print a shell's completion script
    #[command(after_help = "\
Examples:
  warmlane completions bash > ~/.local/share/bash-completion/completions/warmlane
  warmlane completions fish > ~/.config/fish/completions/warmlane.fish")]
    Completions { shell: clap_complete::Shell },
}

/// A command line, with its config file's settings written out as flags.
struct Invocation {
    command: Command,
    words: Vec<OsString>,
    /// About flags of vllm-router that were left out.
    warnings: Vec<String>,
}

impl Invocation {
    fn parse(typed: &[OsString]) -> Result<Self, clap::Error> {
        let mut definition = CommandLine::command();
        let translation = serve::translate(typed)?;
        let words = config::expand(&definition, translation.words)?;
        let matches = definition.try_get_matches_from_mut(&words);
        let matches = matches.map_err(|error| redaction::redacted(error, &words));
        let matches = matches.map_err(|error| serve::with_a_tip(error, typed))?;
        let warnings = translation.warnings.into_iter().collect();
        Ok(Self { command: CommandLine::from_arg_matches(&matches)?.command, words, warnings })
    }

    async fn run(self, typed: Vec<OsString>) -> Result<(), Failure> {
        signals::survive_file_size_limit();
        let repeatable = || config::repeatable(&CommandLine::command(), &self.words);
        if !matches!(self.command, Command::Serve(_)) {
            console::log_for_people();
        }
        match self.command {
            Command::Compare(flags) => flags.run(&self.words[1..], repeatable()).await,
            Command::Plan(flags) => flags.run(repeatable()).await,
            Command::Serve(flags) => flags.run(typed, &self.warnings).await,
            Command::Replay(flags) => flags.run(repeatable()).await,
            Command::Report(flags) => flags.run(),
            Command::Mock(flags) => flags.run().await,
            Command::Trace(command) => command.run(),
            Command::Bench(flags) => flags.run(repeatable()).await,
            Command::Calibrate(flags) => flags.run().await,
            Command::Policies => lists::policies(),
            Command::Profiles => lists::profiles(),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(
                    shell,
                    &mut CommandLine::command(),
                    "warmlane",
                    &mut script,
                );
                console::write_out(|out| std::io::Write::write_all(out, &script))
            }
        }
    }
}

fn run(typed: Vec<OsString>) -> Result<(), Failure> {
    let invocation = match Invocation::parse(&typed) {
        Ok(invocation) => invocation,
        Err(error) if error.use_stderr() => error.exit(),
        Err(help) => return console::check_written(help.print()),
    };
    // Each stream is two sockets, and the usual soft limit is 1,024.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let runtime = match invocation.command {
        // Requests and the control plane have threads of their own there.
        Command::Serve(_) => tokio::runtime::Builder::new_current_thread().enable_all().build(),
        _ => tokio::runtime::Runtime::new(),
    };
    let runtime = runtime.map_err(Failure::cannot_start)?;
    let outcome = runtime.block_on(invocation.run(typed));
    runtime.shutdown_background();
    outcome
}

/// The whole `warmlane` command line, to which a program can add policies of its own.
///
#[cfg_attr(doc, doc = include_str!("../../docs/own-policy.md"))]
#[derive(Debug, Default)]
pub struct Cli {
    rules: Vec<(&'static str, Rule)>,
}

impl Cli {
    /// With only the built-in policies.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a rule. `--policy NAME` runs it with no parameters, and a policy file with
    /// `rule = "NAME"` gives `P` the file's other keys. Each run starts from a clone of that value.
    #[must_use]
    pub fn rule<P>(mut self, name: &'static str) -> Self
    where
        P: Policy + DeserializeOwned + Clone + Sync + 'static,
    {
        self.rules.push((name, routing::rule::<P>));
        self
    }

    /// Runs the command that the process's arguments give.
    pub fn main(self) -> ExitCode {
        let rules = policies::set_own_rules(self.rules);
        let status = match rules.and_then(|()| run(std::env::args_os().collect())) {
            Ok(()) => ExitCode::SUCCESS,
            Err(failure) => {
                console::note(format_args!("error: {failure}"));
                ExitCode::from(failure.exit_status())
            }
        };
        console::flush();
        status
    }
}

/// Runs the `warmlane` command on the process's arguments, as `Cli::new().main()` does.
pub fn main() -> ExitCode {
    Cli::new().main()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        CommandLine::command().debug_assert();
    }
}
