//! The flags that describe a model and a GPU, which `calibrate` and `plan` have in common.

use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::values::within;
use crate::calibrate::{Config, Deployment, Gpu, Quantization};
use crate::experiment::failure::Failure;
use crate::run::{FileError, read_text};

pub(super) const ESTIMATING: &str = "Estimating, with no server";

fn known_gpu() -> impl TypedValueParser<Value = Gpu> {
    PossibleValuesParser::new(Gpu::KNOWN.map(|gpu| gpu.name))
        .try_map(|name| Gpu::named(&name).ok_or("unknown GPU"))
}

#[derive(Debug, Default, PartialEq, Args)]
#[command(next_help_heading = ESTIMATING)]
pub(super) struct EstimateFlags {
    /// The model's config.json
    #[arg(long, value_name = "FILE")]
    pub model_config: Option<PathBuf>,
    /// The GPU. For one not listed, give its memory, bandwidth and TFLOPS
    #[arg(long, value_name = "NAME", value_parser = known_gpu(), ignore_case = true, requires = "model_config")]
    gpu_model: Option<Gpu>,
    /// The GPU's memory
    #[arg(long, value_name = "GIB", value_parser = within(0.1..=1e5), requires = "model_config")]
    gpu_memory_gib: Option<f64>,
    /// The GPU's memory bandwidth
    #[arg(long, value_name = "TB/S", value_parser = within(0.001..=1e3), requires = "model_config")]
    gpu_bandwidth_tb_per_s: Option<f64>,
    /// The GPU's dense 16-bit TFLOPS
    #[arg(long, value_name = "TFLOPS", value_parser = within(0.01..=1e6), requires = "model_config")]
    gpu_tflops: Option<f64>,
    /// The weights' format [default: as the config says]
    #[arg(long, value_name = "FORMAT", ignore_case = true, requires = "model_config")]
    quantization: Option<Quantization>,
    /// The share of each GPU's memory that vLLM may use [default: 0.9]
    #[arg(long, value_name = "SHARE", value_parser = within(0.01..=1.0), requires = "model_config")]
    gpu_memory_utilization: Option<f64>,
}

impl EstimateFlags {
    pub fn config(&self, path: &Path) -> Result<Config, FileError> {
        let config =
            Config::parse(&read_text(path)?).map_err(|cause| FileError::new(path, cause))?;
        // Some checkpoints state their format in another file.
        let name = path.to_string_lossy().to_lowercase();
        let hint =
            ["fp8", "fp4", "int4", "awq", "gptq"].into_iter().find(|hint| name.contains(hint));
        if let Some(hint) = hint
            && self.quantization.is_none()
            && !config.is_quantized()
        {
            tracing::warn!(
                "the path says {hint}, but the config doesn't, so weights are taken to have 16 bits (--quantization)"
            );
        }
        Ok(config)
    }

    /// On one GPU, with vLLM's other defaults.
    pub fn deployment(&self) -> Result<Deployment, Failure> {
        let figure = |given: Option<f64>, known: fn(Gpu) -> f64, flag: &str| {
            given
                .or(self.gpu_model.map(known))
                .ok_or_else(|| Failure::Input(format!("an estimate needs --gpu-model or {flag}")))
        };
        let gpu = Gpu {
            memory_gib: figure(self.gpu_memory_gib, |gpu| gpu.memory_gib, "--gpu-memory-gib")?,
            terabytes_per_second: figure(
                self.gpu_bandwidth_tb_per_s,
                |gpu| gpu.terabytes_per_second,
                "--gpu-bandwidth-tb-per-s",
            )?,
            teraflops: figure(self.gpu_tflops, |gpu| gpu.teraflops, "--gpu-tflops")?,
            ..self.gpu_model.unwrap_or(Gpu::OTHER)
        };
        Ok(Deployment {
            quantization: self.quantization,
            memory_utilization: self
                .gpu_memory_utilization
                .unwrap_or(Deployment::MEMORY_UTILIZATION),
            ..Deployment::on(gpu, 1)
        })
    }
}
