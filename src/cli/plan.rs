//! `warmlane plan`.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{ArgGroup, Args, ValueHint};

use super::estimate_flags::{ESTIMATING, EstimateFlags};
use super::server_flags::TOKEN_TIMEOUT;
use super::tenant_slo_flags::TenantSloFlags;
use super::trace_flags::{ReadFlags, ShapeFlags, WarmupFlag, WorkloadSpec, print_notes};
use super::values::{self, count, within};
use super::{console, policies, signals};
use crate::calibrate::{KvDtype, is_hybrid};
use crate::engine::Profile;
use crate::experiment::failure::Failure;
use crate::experiment::{
    Arm, Experiment, SEARCH_REPEATS, Testbed, claim_folder, refuse_to_replace,
};
use crate::plan::{Choices, Planner, Space};
use crate::run::{FileError, RunSettings, Workload};
use crate::trace::{DispatchMode, Shaping};

const ONLY_FOR_ESTIMATES: [&str; 5] = [
    "EstimateFlags",
    "max_model_len",
    "tensor_parallel_size",
    "kv_cache_dtype",
    "offload_gib_per_gpu",
];

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("subject").args(["profile", "model_config"]).required(true), after_help = "\
Examples:
  warmlane plan --model-config config.json --gpu-model h100 --trace agents.jsonl \\
    --concurrent-sessions 100 --slo-ttft-ms 10000
  warmlane plan --profile qwen3-32b-2xh100,qwen3-32b-4xh100 --trace traffic.jsonl \\
    --tenant-slo-ttft-ms chat=2000,agents=60000")]
pub(super) struct Flags {
    /// Files and folders, read as one, or - for standard input [default: the bundled synthetic trace]
    #[arg(long, value_name = "PATH", num_args = 1..)]
    trace: Vec<PathBuf>,
    /// Worker profiles to choose among, in place of --model-config
    #[arg(long, value_name = "NAME|FILE", value_delimiter = ',', value_parser = values::named_profile, value_hint = ValueHint::FilePath, conflicts_with_all = ONLY_FOR_ESTIMATES)]
    profile: Vec<(String, Profile)>,
    /// Policies. The first is tried with every kind of worker, and the others with the best kind
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = policies::named_arm, value_hint = ValueHint::FilePath, default_value = "leastdelay,llmd,cache_aware")]
    policy: Vec<(String, Arm)>,
    /// The chunk limits to try on the best kind of worker; 0 tries none
    #[arg(long, value_name = "TOKENS,..", value_delimiter = ',', value_parser = count::<u32>(0..=Profile::MAX_COUNT), default_value = "2048")]
    long_prefill_token_threshold: Vec<u32>,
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
    warmup: WarmupFlag,
    #[command(flatten)]
    slo: TenantSloFlags,
    #[command(flatten)]
    estimating: EstimateFlags,
    /// The context length [default: as the config says]
    #[arg(long, value_name = "TOKENS", value_parser = values::context_length, requires = "model_config", help_heading = ESTIMATING)]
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
        let slo = self.slo.slo().ok_or_else(|| {
            Failure::input("a plan needs --slo-ttft-ms, --slo-tpot-ms or a tenant's own limit")
        })?;
        let arms = Vec::from_iter(self.policy.iter().map(|(_, arm)| arm.clone()));
        Arm::check_names(&arms).map_err(Failure::Input)?;
        let (workload, mut choices) = self.workload_and_choices()?;
        self.slo.check_tenants(&workload.trace)?;
        choices.add_chunk_limits(&self.long_prefill_token_threshold);
        if let Some(folder) = &self.out {
            refuse_to_replace(folder, choices.file_names())?;
        }
        let names = arms.iter().map(|arm| arm.name().to_owned()).collect();
        let base = Experiment {
            workload: Arc::new(workload),
            arms,
            fleet: Testbed::Simulated,
            settings: RunSettings {
                repeats: SEARCH_REPEATS,
                token_timeout_secs: Some(TOKEN_TIMEOUT.as_secs_f64()),
                slo: Some(slo),
                tenant_slos: self.slo.tenant_slos(),
                warmup_secs: self.warmup.warmup_secs,
                ..RunSettings::plain(names, self.dispatch_mode, command)
            },
            seed: self.seed,
            folder: claim_folder(self.out.as_deref(), "plan")?,
        };
        print_notes(&base.workload.trace);
        let stop = signals::stop_token()?;
        let policies = Vec::from_iter(self.policy.into_iter().map(|(typed, _)| typed));
        let planner = Planner { base: &base, policies: &policies, slo, stop: &stop };
        let findings = planner.run(&choices).await?;
        console::show(&findings, Some(&base.folder.join("index.html")))
    }

    fn workload_and_choices(&self) -> Result<(Workload, Choices), Failure> {
        let Some(path) = &self.estimating.model_config else {
            let profiles = values::with_short_names(self.profile.clone());
            let longest = profiles.iter().map(|(_, profile)| profile.longest_request()).max();
            let choices = Choices::measured(&profiles).map_err(Failure::Input)?;
            let is_hybrid = profiles.iter().any(|(_, profile)| profile.is_hybrid());
            return Ok((self.workload(longest, is_hybrid)?, choices));
        };
        let config = self.estimating.config(path)?;
        let mut deployment = self.estimating.deployment()?;
        deployment.sizes.max_model_len = self.max_model_len;
        let model_limit = self.max_model_len.or(config.context_length());
        let workload = self.workload(model_limit, is_hybrid(&config, &deployment))?;
        let space = Space {
            tensor_parallel_sizes: self.tensor_parallel_size.clone(),
            kv_dtypes: self.kv_cache_dtype.clone(),
            offload_gib_per_gpu: self.offload_gib_per_gpu,
            longest_request: workload.trace.longest_request(),
        };
        let choices = Choices::estimated(&config, deployment, &space);
        Ok((workload, choices.map_err(|cause| FileError::new(path, cause))?))
    }

    fn workload(&self, model_limit: Option<u32>, is_hybrid: bool) -> Result<Workload, Failure> {
        let (trace, name) = self.read.read_or_bundled(&self.trace)?;
        let mut shaping = Shaping { model_limit, ..self.shape.shaping() };
        shaping.assume_appends |= is_hybrid;
        WorkloadSpec { name, shaping, seed: self.seed, modes: vec![self.dispatch_mode] }
            .workload(trace, 1.0)
    }
}
