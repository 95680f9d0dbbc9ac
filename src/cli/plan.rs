//! `warmlane plan`.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{ArgGroup, Args, ValueHint};
use indexmap::IndexMap;

use super::estimate_flags::{ESTIMATING, EstimateFlags};
use super::server_flags::{PATIENCE, SloFlags};
use super::trace_flags::{ReadFlags, Recipe, ShapeFlags, print_notes};
use super::values::{self, count, within};
use super::{console, signals};
use crate::calibrate::KvDtype;
use crate::engine::Profile;
use crate::experiment::{Arm, Experiment, Fleet, SEARCH_REPEATS, claim_folder};
use crate::failure::Failure;
use crate::plan::{Choices, Planner, Space};
use crate::routing::PolicySpec;
use crate::run::{FileError, RunSettings};
use crate::trace::{DispatchMode, Shaping};

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("subject").args(["profile", "model_config"]).required(true), after_help = "\
Examples:
  warmlane plan --model-config config.json --gpu-model h100 --trace agents.jsonl \\
    --concurrent-sessions 100 --slo-ttft-ms 10000
  warmlane plan --profile qwen3-32b-2xh100,qwen3-32b-4xh100 --trace traffic.jsonl --slo-ttft-ms 5000")]
pub(super) struct Flags {
    /// A file, a folder or - for standard input [default: the bundled synthetic trace]
    #[arg(long, value_name = "PATH")]
    trace: Option<PathBuf>,
    /// Worker profiles to choose among, in place of --model-config
    #[arg(long, value_name = "NAME|FILE", value_delimiter = ',', value_parser = values::named_profile, value_hint = ValueHint::FilePath)]
    profile: Vec<(String, Profile)>,
    /// Policies. The first is tried with every kind of worker, and the others with the best kind
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = values::policy, value_hint = ValueHint::FilePath, default_value = "leastdelay,llmd,cache_aware")]
    policy: Vec<PolicySpec>,
    /// When a session's later turns are sent
    #[arg(long, value_name = "MODE", default_value = "thinktime")]
    dispatch_mode: DispatchMode,
    /// Seeds the shaping of the trace and the differences between repeats
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The folder to write [default: a new dated one under results/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    #[command(flatten)]
    slo: SloFlags,
    #[command(flatten)]
    estimating: EstimateFlags,
    /// The longest request [default: as the config says]
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(2..=1_000_000_000), requires = "model_config", help_heading = ESTIMATING)]
    max_model_len: Option<u32>,
    /// The GPUs per worker to try [default: 1,2,4,8]
    #[arg(long, value_name = "N,M", value_delimiter = ',', value_parser = count::<u32>(1..=1024), requires = "model_config", help_heading = ESTIMATING)]
    tensor_parallel_size: Vec<u32>,
    /// The precisions of the KV cache to try [default: auto,fp8]
    #[arg(long, value_name = "A,B", value_delimiter = ',', ignore_case = true, requires = "model_config", help_heading = ESTIMATING)]
    kv_cache_dtype: Vec<KvDtype>,
    /// The host memory that CPU offload may take for each GPU; 0 rules offload out
    #[arg(long, value_name = "GIB", value_parser = within(0.0..=1e5), default_value_t = 128.0, help_heading = ESTIMATING)]
    offload_gib_per_gpu: f64,
    #[command(flatten)]
    shape: ShapeFlags,
    #[command(flatten)]
    read: ReadFlags,
}

impl Flags {
    pub async fn run(self, command: Vec<String>) -> Result<(), Failure> {
        let slo = self
            .slo
            .slo()
            .ok_or_else(|| Failure::input("a plan needs --slo-ttft-ms, --slo-tpot-ms or both"))?;
        let choices = self.choices()?;
        let (trace, name) = self.read.read_or_bundled(self.trace.as_deref())?;
        let shaping = Shaping { model_limit: choices.longest_request(), ..self.shape.shaping() };
        let recipe = Recipe { name, shaping, seed: self.seed, modes: vec![self.dispatch_mode] };
        let workload = recipe.workload(trace, 1.0).map_err(|failure| match failure.to_string() {
            cause if self.profile.is_empty() && cause.contains("the model allows") => {
                Failure::Input(format!("{cause}. If the model is served with a longer context, give --max-model-len"))
            }
            _ => failure,
        })?;
        let policies: IndexMap<&str, &PolicySpec> =
            self.policy.iter().map(|policy| (policy.name(), policy)).collect();
        let base = Experiment {
            workload: Arc::new(workload),
            arms: policies.values().map(|&policy| Arm::Policy(policy.clone())).collect(),
            fleet: Fleet::Simulated,
            settings: RunSettings {
                repeats: SEARCH_REPEATS,
                token_timeout_secs: Some(PATIENCE.as_secs_f64()),
                slo: Some(slo),
                ..RunSettings::plain(
                    policies.keys().map(|&name| name.to_owned()).collect(),
                    self.dispatch_mode,
                    command,
                )
            },
            seed: self.seed,
            folder: claim_folder(self.out.as_deref(), "plan")?,
        };
        print_notes(&base.workload.trace);
        let stop = signals::stop_token()?;
        let findings = Planner { base: &base, slo, stop: &stop }.run(&choices).await?;
        console::show(&findings, Some(&base.folder.join("index.html")))
    }

    fn choices(&self) -> Result<Choices, Failure> {
        let Some(path) = &self.estimating.model_config else {
            return Choices::measured(&self.profile).map_err(Failure::Input);
        };
        let mut deployment = self.estimating.deployment()?;
        deployment.sizes.max_model_len = self.max_model_len;
        let space = Space {
            tensor_parallel_sizes: self.tensor_parallel_size.clone(),
            kv_dtypes: self.kv_cache_dtype.clone(),
            offload_gib_per_gpu: self.offload_gib_per_gpu,
        };
        let choices = Choices::estimated(&self.estimating.config(path)?, deployment, &space);
        Ok(choices.map_err(|cause| FileError::new(path, cause))?)
    }
}
