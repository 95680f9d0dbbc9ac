//! The flags of `compare`.

use std::path::PathBuf;

use clap::{Args, ValueEnum, ValueHint};

use super::autoscale::AutoscaleFlags;
use super::sweep::SweepFlag;
use crate::cli::policies;
use crate::cli::server_flags::{AccessFlags, GpuFlags, RestartFlags};
use crate::cli::tenant_slo_flags::TenantSloFlags;
use crate::cli::trace_flags::{ReadFlags, ShapeFlags, WarmupFlag};
use crate::cli::values::{self, MAX_REPLICAS, MAX_WORKERS, ScenarioFile, count, factor, within};
use crate::engine::{Profile, SchedulingPolicy};
use crate::experiment::Arm;
use crate::load::PromptFormat;
use crate::report::metric_key;
use crate::run::{Replication, Withheld};
use crate::trace::DispatchMode;
use crate::transport::Address;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum FleetKind {
    /// Modelled workers in virtual time
    Simulated,
    /// Modelled workers behind the real proxy, replayer and sockets
    Mock,
}

fn outside_router(text: &str) -> Result<Arm, &'static str> {
    let (name, url) =
        text.split_once('=').ok_or("expected NAME=URL, such as smg=http://127.0.0.1:30000")?;
    Ok(Arm::Outside { name: name.to_owned(), address: url.parse()? })
}

fn request_of_repeat(text: &str) -> Result<(usize, u32), &'static str> {
    let (index, repeat) = text.split_once(':').unwrap_or((text, "0"));
    let numbers = index.trim().parse().ok().zip(repeat.trim().parse().ok());
    numbers.ok_or("expected a record's index and perhaps a repeat, such as 120 or 120:3")
}

fn tenant_weight(text: &str) -> Result<(String, f64), String> {
    let (name, weight) = text.rsplit_once('=').ok_or("expected NAME=WEIGHT, such as chat=3")?;
    Ok((name.to_owned(), within(0.001..=1000.0)(weight)?))
}

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  warmlane compare --trace traffic.jsonl --policy leastdelay,leastwork,cache_aware
  warmlane compare --sweep load=1,1.5,2 --slo-ttft-ms 10000
  warmlane compare --workers 4 --scenario examples/scenarios/crash-and-join.toml
  warmlane compare --fleet mock --speed 20 --dispatch-mode thinktime
  warmlane compare --worker-urls http://127.0.0.1:8000 http://127.0.0.1:8001 --gpus 0,1")]
pub(in crate::cli) struct Flags {
    /// Files and folders, read as one, or - for standard input [default: the bundled synthetic trace]
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub(super) trace: Vec<PathBuf>,
    /// Policies, by name or file [default: leastdelay, leastwork, unified_ab, unified_def, sticky, lmetric]
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = policies::arm, value_hint = ValueHint::FilePath)]
    pub(super) policy: Vec<Arm>,
    /// When a session's later turns are sent
    #[arg(long, value_name = "MODE", value_delimiter = ',', default_value = "thinktime,tracets")]
    pub(super) dispatch_mode: Vec<DispatchMode>,
    /// Runs of each policy in each mode [default: 10 in simulation, otherwise 1]
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=10_000))]
    pub(super) repeats: Option<u32>,
    /// The metric that the verdict is about: any key of verdict.json, such as ttft_p99 or ttft_p99:tenant=chat [default: e2e_mean]
    #[arg(long, value_name = "METRIC", value_parser = metric_key)]
    pub(super) rank_by: Option<String>,
    #[command(flatten)]
    pub(super) warmup: WarmupFlag,
    /// Seeds the shaping of the trace and the differences between repeats
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(super) seed: u64,
    /// The folder to write [default: a new dated one under results/]
    #[arg(long, value_name = "DIR")]
    pub(super) out: Option<PathBuf>,

    /// Modelled workers [default: 8]
    #[arg(long, value_name = "N", value_parser = count::<usize>(1..=MAX_WORKERS), conflicts_with_all = ["worker_urls", "router"], help_heading = "Fleet")]
    pub(super) workers: Option<usize>,
    /// The workers' timing; workers take several in rotation. For real workers it only sets the best possible latency in the report [default: h20, if they are modelled]
    #[arg(long, value_name = "NAME|FILE", value_delimiter = ',', value_parser = values::named_profile, value_hint = ValueHint::FilePath, help_heading = "Fleet")]
    pub(super) profile: Vec<(String, Profile)>,
    /// Of the workers, the first so many only prefill, and the rest decode
    #[arg(long, value_name = "N", value_parser = count::<usize>(0..=MAX_WORKERS), default_value_t = 0, help_heading = "Fleet")]
    pub(super) prefill_workers: usize,
    /// The timing of modelled prefill workers [default: as --profile]
    #[arg(long, value_name = "NAME|FILE", value_parser = values::profile, value_hint = ValueHint::FilePath, conflicts_with_all = ["worker_urls", "router"], help_heading = "Fleet")]
    pub(super) prefill_profile: Option<Profile>,
    /// How workers are modelled; real ones are given by --worker-urls [default: simulated]
    #[arg(long, value_name = "KIND", conflicts_with_all = ["worker_urls", "router"], help_heading = "Fleet")]
    pub(super) fleet: Option<FleetKind>,
    /// A TOML file of events that crash, restart, hang, slow, drain and add modelled workers. Retries and ejection are then on, as in serve
    #[arg(long, value_name = "FILE", value_parser = ScenarioFile::read, value_hint = ValueHint::AnyPath, help_heading = "Fleet")]
    pub(super) scenario: Option<ScenarioFile>,
    #[command(flatten)]
    pub(super) scaling: AutoscaleFlags,
    /// With --fleet mock, run the whole clock faster; otherwise, compress only the schedule
    #[arg(long, value_name = "X", value_parser = factor, default_value_t = 1.0, help_heading = "Fleet")]
    pub(super) speed: f64,
    /// Run on these workers, through the real proxy
    #[arg(long, value_name = "URL", num_args = 1.., value_delimiter = ',', help_heading = "Fleet")]
    pub(super) worker_urls: Vec<Address>,
    /// Also measure this running router, beside the policies
    #[arg(long, value_name = "NAME=URL", value_parser = outside_router, help_heading = "Fleet")]
    pub(super) router: Vec<Arm>,
    /// How prompts are sent
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t, help_heading = "Fleet")]
    pub(super) prompt_format: PromptFormat,
    /// The KV pool of a modelled worker, or of a real one that doesn't publish its own [default: the profile's, or 262144]
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(1..=Profile::MAX_COUNT), help_heading = "Fleet")]
    pub(super) kv_tokens: Option<u32>,
    /// A CPU tier of this size behind each modelled worker's pool [default: the profile's, or none]
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(0..=Profile::MAX_COUNT), conflicts_with_all = ["worker_urls", "router"], help_heading = "Fleet")]
    pub(super) offload_tokens: Option<u32>,
    /// The longest that a policy may hold a request, as in serve [default: 180]
    #[arg(long, value_name = "SECS", value_parser = within(0.0..=1e6), help_heading = "Fleet")]
    pub(super) max_hold_secs: Option<f64>,
    /// Hide from the router what real clients often don't give it
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = "Fleet")]
    pub(super) withhold: Vec<Withheld>,
    /// The order in which modelled workers take requests, as in vLLM [default: the profile's, or fcfs]
    #[arg(long, value_name = "POLICY", conflicts_with_all = ["worker_urls", "router"], help_heading = "Fleet")]
    pub(super) scheduling_policy: Option<SchedulingPolicy>,
    /// The shares of the trace's tenants while requests are held, in simulation [default: 1 each]
    #[arg(long, value_name = "NAME=WEIGHT,..", value_delimiter = ',', value_parser = tenant_weight, help_heading = "Fleet")]
    pub(super) tenant_weights: Vec<(String, f64)>,

    /// Continue the experiment in --out, which must have the same settings
    #[arg(long, requires = "out", help_heading = "Experiment")]
    pub(super) resume: bool,
    /// A TOML file whose keys are these flags. Flags given here win
    #[arg(long, value_name = "FILE", help_heading = "Experiment")]
    config: Option<PathBuf>,
    /// Compare at each value of a numeric flag, a profile key, a policy parameter or `profile`
    #[arg(long, value_name = "NAME=A,B", help_heading = "Experiment")]
    pub(super) sweep: Option<SweepFlag>,
    /// Write no figures and no page. `warmlane report` can add them later
    #[arg(long, help_heading = "Experiment")]
    pub(super) skip_figures: bool,
    /// Write each run as timeline.json too, a Chrome trace that Perfetto opens
    #[arg(long, help_heading = "Experiment")]
    pub(super) timeline: bool,
    /// In place of the comparison, explain the simulated request with this index, with every worker's score
    #[arg(long, value_name = "INDEX[:REPEAT]", value_parser = request_of_repeat, help_heading = "Experiment")]
    pub(super) explain: Option<(usize, u32)>,

    #[command(flatten)]
    pub(super) replicas: ReplicaFlags,
    #[command(flatten)]
    pub(super) slo: TenantSloFlags,
    /// Don't search for each policy's highest load and fewest workers
    #[arg(long, help_heading = "Service-level objective")]
    pub(super) skip_capacity: bool,
    #[command(flatten)]
    pub(super) shape: ShapeFlags,
    #[command(flatten)]
    pub(super) read: ReadFlags,
    #[command(flatten)]
    pub(super) access: AccessFlags,
    #[command(flatten)]
    pub(super) restart: RestartFlags,
    #[command(flatten)]
    pub(super) gpus: GpuFlags,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Simulated replicas")]
pub(super) struct ReplicaFlags {
    /// Routers in front of the fleet. Each request comes through one at random
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=MAX_REPLICAS), default_value_t = 1)]
    replicas: u32,
    /// The delay before a router learns of another's decisions
    #[arg(long, value_name = "MS", value_parser = within(0.0..=60_000.0), default_value_t = 5.0)]
    replica_delay_ms: f64,
    /// The routers share no state, as without --redis-url
    #[arg(long, conflicts_with = "replica_delay_ms")]
    isolated_replicas: bool,
}

impl ReplicaFlags {
    pub fn replication(&self) -> Replication {
        let delay_ms = (!self.isolated_replicas).then_some(self.replica_delay_ms);
        Replication { replicas: self.replicas, delay_ms }
    }
}
