//! `warmlane replay`.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, ValueHint};

use super::report::{conclude, point_to_records};
use super::server_flags::{AccessFlags, GpuFlags, SloFlags};
use super::trace_flags::{ReadFlags, ShapeFlags, WarmupFlag, WorkloadSpec, print_notes};
use super::values::{self, factor};
use super::{console, signals};
use crate::engine::Profile;
use crate::experiment::failure::Failure;
use crate::experiment::{Arm, Experiment, Results, Testbed, Watch, claim_folder};
use crate::load::PromptFormat;
use crate::report::Figures;
use crate::run::RunSettings;
use crate::trace::{DispatchMode, Shaping};
use crate::transport::Address;

/// What the one arm is called in tables and figures.
const ARM: &str = "server";

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  warmlane replay --url http://127.0.0.1:30000 --trace traffic.jsonl
  warmlane replay --url http://127.0.0.1:8000 --fit-tokens 4096 --prompt-format text")]
pub(super) struct Flags {
    /// The server or router
    #[arg(long, value_name = "URL")]
    url: Address,
    /// Files and folders, read as one, or - for standard input [default: the bundled synthetic trace]
    #[arg(long, value_name = "PATH", num_args = 1..)]
    trace: Vec<PathBuf>,
    /// When a session's later turns are sent
    #[arg(long, value_name = "MODE", default_value = "thinktime")]
    dispatch_mode: DispatchMode,
    /// Send the trace this many times faster. Latencies are not rescaled
    #[arg(long, value_name = "X", value_parser = factor, default_value_t = 1.0)]
    speed: f64,
    /// The folder to write [default: a new dated one under results/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// How prompts are sent
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t)]
    prompt_format: PromptFormat,
    /// The workers' timing, from which the report works out the best possible latency
    #[arg(long, value_name = "NAME|FILE", value_parser = values::named_profile, value_hint = ValueHint::FilePath)]
    profile: Option<(String, Profile)>,
    /// Seeds the shaping
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    warmup: WarmupFlag,
    #[command(flatten)]
    slo: SloFlags,
    #[command(flatten)]
    shape: ShapeFlags,
    #[command(flatten)]
    read: ReadFlags,
    #[command(flatten)]
    access: AccessFlags,
    #[command(flatten)]
    gpus: GpuFlags,
}

impl Flags {
    pub async fn run(self, command: Vec<String>) -> Result<(), Failure> {
        let (trace, name) = self.read.read_or_bundled(&self.trace)?;
        let mut access = self.access.access()?;
        let served = access.settle_model(std::slice::from_ref(&self.url)).await?;
        let servers =
            self.gpus.attach(self.access.servers(access, served, self.prompt_format)?)?;
        let spec = WorkloadSpec {
            name,
            shaping: Shaping { model_limit: servers.served.max_tokens, ..self.shape.shaping() },
            seed: self.seed,
            modes: vec![self.dispatch_mode],
        };
        let named = values::with_short_names(self.profile.into_iter().collect());
        let (profile_names, profiles) = named.into_iter().unzip();
        let experiment = Experiment {
            workload: Arc::new(spec.workload(trace, 1.0)?),
            arms: vec![Arm::Outside { name: ARM.to_owned(), address: self.url }],
            fleet: Testbed::Running(servers.clone()),
            settings: RunSettings {
                profiles,
                profile_names,
                speed: self.speed,
                prompts: Some(servers.prompt_settings()),
                slo: self.slo.slo(),
                warmup_secs: self.warmup.warmup_secs,
                ..RunSettings::plain(vec![ARM.to_owned()], self.dispatch_mode, command)
            },
            seed: self.seed,
            folder: claim_folder(self.out.as_deref(), "replay")?,
        };
        print_notes(&experiment.workload.trace);
        let stop = signals::stop_token()?;
        let bar = console::progress_bar(experiment.size());
        let run = experiment
            .run_single(
                &servers,
                Watch { stop: &stop, progress: &|requests| bar.inc(requests as u64) },
            )
            .await;
        drop(bar);
        let run = run.inspect_err(|_| point_to_records(&experiment.folder))?;
        conclude(
            Results::Single(run.ok_or(Failure::Interrupted)?),
            &experiment.folder,
            Figures::Draw,
            &stop,
        )
    }
}
