//! `warmlane calibrate`.

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};

use super::console;
use super::estimate_flags::{ESTIMATING, EstimateFlags};
use super::server_flags::AccessFlags;
use super::values::{context_length, count, within};
use crate::calibrate::{Deployment, Estimate, KvDtype, Sizes, calibrate, estimate};
use crate::engine::Profile;
use crate::experiment::failure::Failure;
use crate::report::Findings;
use crate::run::{FileError, write_file, write_json};
use crate::transport::Address;

const SIZES: &str = "Sizes, which override the server's";

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("subject").args(["url", "model_config"]).required(true), after_help = "\
Examples:
  warmlane calibrate --url http://127.0.0.1:8000 --out worker.toml
  warmlane calibrate --model-config config.json --gpu-model h100 --out estimate.toml")]
pub(super) struct Flags {
    /// One worker, with no other traffic
    #[arg(long, value_name = "URL")]
    url: Option<Address>,
    /// Also time a transfer of KV from this prefill worker to that one
    #[arg(long, value_name = "URL", conflicts_with = "model_config")]
    prefill_url: Option<Address>,
    /// The profile to write. It must not exist yet
    #[arg(long, value_name = "PROFILE")]
    out: PathBuf,
    /// Prompts grow until one takes this long
    #[arg(long, value_name = "SECS", value_parser = within(0.01..=3600.0), default_value_t = 8.0)]
    probe_secs: f64,

    #[command(flatten)]
    estimating: EstimateFlags,
    /// GPUs per worker [default: 1 in an estimate]
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=1024), help_heading = ESTIMATING)]
    tensor_parallel_size: Option<u32>,
    /// The precision of the KV cache
    #[arg(long, value_name = "TYPE", default_value_t, ignore_case = true, conflicts_with = "url", help_heading = ESTIMATING)]
    kv_cache_dtype: KvDtype,
    /// A CPU tier of this size, over all of a worker's GPUs
    #[arg(long, value_name = "GIB", value_parser = within(0.001..=1e6), requires = "model_config", help_heading = ESTIMATING)]
    kv_offloading_size: Option<f64>,
    /// Also write the amounts of work that the times come from, as JSON
    #[arg(long, value_name = "FILE", requires = "model_config", hide = true)]
    amounts: Option<PathBuf>,

    /// The KV pool
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(1..=Profile::MAX_COUNT), help_heading = SIZES)]
    kv_tokens: Option<u32>,
    /// The context length, as vLLM's --max-model-len
    #[arg(long, value_name = "TOKENS", value_parser = context_length, help_heading = SIZES)]
    max_model_len: Option<u32>,
    /// vLLM's --max-num-batched-tokens [default: measured, or in an estimate vLLM's own]
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(1..=Profile::MAX_COUNT), help_heading = SIZES)]
    step_tokens: Option<u32>,
    /// vLLM's --max-num-seqs [default: 1024, or in an estimate vLLM's own]
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=Profile::MAX_COUNT), help_heading = SIZES)]
    max_sequences: Option<u32>,
    /// The CPU tier
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(0..=Profile::MAX_COUNT), conflicts_with = "kv_offloading_size", help_heading = SIZES)]
    offload_tokens: Option<u32>,
    #[command(flatten)]
    access: AccessFlags,
}

impl Flags {
    pub async fn run(self) -> Result<(), Failure> {
        self.check_out()?;
        let Self { kv_tokens, max_model_len, step_tokens, max_sequences, offload_tokens, .. } =
            self;
        let given = Sizes { kv_tokens, max_model_len, step_tokens, max_sequences, offload_tokens };
        let (profile, findings) = match &self.url {
            Some(url) => {
                if self.estimating != EstimateFlags::default() || self.kv_offloading_size.is_some()
                {
                    tracing::warn!("the flags for estimating have no effect beside --url");
                }
                let mut access = self.access.access()?;
                let served = access
                    .settle_model(&Vec::from_iter(
                        [url].into_iter().chain(&self.prefill_url).cloned(),
                    ))
                    .await?;
                let tokens = self.access.token_range(&served)?;
                calibrate(
                    &access.target(url.clone()),
                    &served,
                    tokens,
                    given,
                    self.probe_secs,
                    self.prefill_url.as_ref(),
                )
                .await?
            }
            None => self.estimate(
                self.estimating.model_config.as_deref().unwrap_or(Path::new("")),
                given,
            )?,
        };
        let gpus = self.tensor_parallel_size.unwrap_or(profile.gpus);
        let text = Profile { gpus, ..profile }.to_toml();
        Profile::from_toml(&text).map_err(|error| {
            Failure::Input(format!("the result is not a usable profile: {error}"))
        })?;
        // Each is tried whatever becomes of the other, so that minutes of measuring aren't lost.
        let written = write_file(&self.out, |out| out.write_all(text.as_bytes()));
        let shown = console::show(&findings, None).and(console::print(format_args!("\n{text}")));
        written?;
        console::note(format_args!(
            "wrote {}: give it to compare as --profile",
            self.out.display()
        ));
        shown
    }

    /// Finds out before measuring that the profile would overwrite a file, or can't be written.
    fn check_out(&self) -> Result<(), FileError> {
        match self.out.metadata() {
            Ok(file) if file.is_dir() || file.len() > 0 => {
                Err(FileError::new(&self.out, "it exists already: choose another --out"))
            }
            Err(_) if !self.out.is_symlink() => {
                write_file(&self.out, |_| Ok(()))?;
                std::fs::remove_file(&self.out).map_err(|error| FileError::new(&self.out, error))
            }
            _ => Ok(()),
        }
    }

    fn estimate(&self, path: &Path, sizes: Sizes) -> Result<(Profile, Findings), Failure> {
        let deployment = Deployment {
            gpus: self.tensor_parallel_size.unwrap_or(1),
            kv_dtype: self.kv_cache_dtype,
            offload_gib: self.kv_offloading_size,
            sizes,
            ..self.estimating.deployment()?
        };
        let estimated = estimate(&self.estimating.config(path)?, &deployment);
        let Estimate { profile, warnings, amounts, .. } =
            estimated.map_err(|cause| FileError::new(path, cause))?;
        self.amounts.as_deref().map(|file| write_json(file, &amounts)).transpose()?;
        let headline = format!("estimate: {}", profile.estimate_caveat().unwrap_or_default());
        Ok((profile, Findings { warnings, ..Findings::titled(headline) }))
    }
}
