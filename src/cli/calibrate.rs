//! `warmlane calibrate`.

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args};

use super::console;
use super::server_flags::AccessFlags;
use super::values::{count, within};
use crate::calibrate::{Gpu, Sizes, calibrate, estimate};
use crate::engine::Profile;
use crate::failure::Failure;
use crate::report::Findings;
use crate::run::{FileError, read_text, write_file};
use crate::transport::Address;

const MOST: u64 = 1_000_000_000;
const ESTIMATING: &str = "Estimating, with no server";
const SIZES: &str = "Sizes, where the server doesn't tell";

fn known_gpu() -> impl TypedValueParser<Value = Gpu> {
    PossibleValuesParser::new(Gpu::KNOWN.map(|(name, _)| name)).try_map(|name| {
        let known = Gpu::KNOWN.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(&name));
        known.map(|(_, gpu)| gpu).ok_or("unknown GPU")
    })
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("subject").args(["url", "model_config"]).required(true), after_help = "\
Examples:
  warmlane calibrate --url http://127.0.0.1:8000 --out worker.toml
  warmlane calibrate --model-config config.json --gpu-model h100 --out estimate.toml")]
pub(super) struct Flags {
    /// One worker, with no other traffic
    #[arg(long, value_name = "URL")]
    url: Option<Address>,
    /// The profile to write. It must not exist yet
    #[arg(long, value_name = "PROFILE")]
    out: PathBuf,
    /// Prompts grow until one takes this long
    #[arg(long, value_name = "SECS", value_parser = within(0.01..=3600.0), default_value_t = 8.0)]
    probe_secs: f64,

    /// The model's config.json
    #[arg(long, value_name = "FILE", help_heading = ESTIMATING)]
    model_config: Option<PathBuf>,
    /// The GPU. For another, give its three figures
    #[arg(long, value_name = "NAME", value_parser = known_gpu(), ignore_case = true, requires = "model_config", help_heading = ESTIMATING)]
    gpu_model: Option<Gpu>,
    /// Its memory
    #[arg(long, value_name = "GIB", value_parser = within(0.1..=1e5), requires = "model_config", help_heading = ESTIMATING)]
    gpu_memory_gib: Option<f64>,
    /// Its memory's bandwidth
    #[arg(long, value_name = "TB/S", value_parser = within(0.001..=1e3), requires = "model_config", help_heading = ESTIMATING)]
    gpu_bandwidth_tb_per_s: Option<f64>,
    /// Its dense arithmetic at 16 bits
    #[arg(long, value_name = "TFLOPS", value_parser = within(0.01..=1e6), requires = "model_config", help_heading = ESTIMATING)]
    gpu_tflops: Option<f64>,
    /// GPUs to a worker
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=1024), default_value_t = 1, help_heading = ESTIMATING)]
    tensor_parallel_size: u32,

    /// The KV pool
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(1..=MOST), help_heading = SIZES)]
    kv_tokens: Option<u32>,
    /// The longest request
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(2..=MOST), help_heading = SIZES)]
    max_model_len: Option<u32>,
    /// vLLM's --max-num-batched-tokens [default: measured, to a power of two]
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(1..=MOST), help_heading = SIZES)]
    step_tokens: Option<u32>,
    /// vLLM's --max-num-seqs [default: 1024]
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=MOST), help_heading = SIZES)]
    max_sequences: Option<u32>,
    #[command(flatten)]
    access: AccessFlags,
}

impl Flags {
    pub async fn run(self) -> Result<(), Failure> {
        self.check_out()?;
        let Self { kv_tokens, max_model_len, step_tokens, max_sequences, .. } = self;
        let given = Sizes { kv_tokens, max_model_len, step_tokens, max_sequences };
        let (profile, findings) = match &self.url {
            Some(url) => {
                let mut access = self.access.access()?;
                let served = access.settle_model(std::slice::from_ref(url)).await?;
                let tokens = self.access.token_range(&served)?;
                calibrate(&access.target(url.clone()), &served, tokens, given, self.probe_secs)
                    .await?
            }
            None => self.estimate(self.model_config.as_deref().unwrap_or(Path::new("")), given)?,
        };
        let text = profile.to_toml();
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

    fn estimate(&self, config: &Path, given: Sizes) -> Result<(Profile, Findings), Failure> {
        let figure = |given: Option<f64>, known: fn(Gpu) -> f64, flag: &str| {
            given
                .or(self.gpu_model.map(known))
                .ok_or_else(|| Failure::Input(format!("an estimate needs --gpu-model or {flag}")))
        };
        let gpu = Gpu {
            memory_gib: figure(self.gpu_memory_gib, |gpu| gpu.memory_gib, "--gpu-memory-gib")?,
            terabytes_a_second: figure(
                self.gpu_bandwidth_tb_per_s,
                |gpu| gpu.terabytes_a_second,
                "--gpu-bandwidth-tb-per-s",
            )?,
            teraflops: figure(self.gpu_tflops, |gpu| gpu.teraflops, "--gpu-tflops")?,
        };
        let text = read_text(config)?;
        let profile = estimate(&text, gpu, self.tensor_parallel_size, given)
            .map_err(|cause| FileError::new(config, cause))?;
        Ok((
            profile,
            Findings::titled(
                "estimate: nothing was measured, and times may be off by a factor of two"
                    .to_owned(),
            ),
        ))
    }
}
