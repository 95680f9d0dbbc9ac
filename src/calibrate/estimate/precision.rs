//! How many bits a model's weights and KV take, and at what precision it multiplies.

use serde_json::Value;

use super::config::{Config, ConfigError, positive};
use super::gpu::Gpu;

/// vLLM's `--quantization`, for a checkpoint other than the one that the config describes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Quantization {
    /// 16 bits
    #[value(alias = "bf16", alias = "fp16")]
    None,
    /// 8-bit weights and arithmetic
    #[value(alias = "int8")]
    Fp8,
    /// 4-bit weights and arithmetic
    #[value(alias = "fp4", alias = "modelopt_fp4")]
    Nvfp4,
    /// 4-bit weights, with a scale for every 32
    Mxfp4,
    /// 4-bit weights and 16-bit arithmetic, as AWQ and GPTQ have
    #[value(alias = "awq", alias = "gptq")]
    Int4,
}

/// vLLM's `--kv-cache-dtype`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum KvDtype {
    /// 16 bits, unless the checkpoint asks for 8
    #[default]
    Auto,
    /// 16 bits
    #[value(alias = "bf16", alias = "float16", alias = "fp16")]
    Bfloat16,
    /// 8 bits
    #[value(alias = "fp8_e4m3", alias = "fp8_e5m2")]
    Fp8,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Format {
    /// Per weight, with its share of the scales.
    pub bits: f64,
    activation_bits: f64,
}

const PLAIN: Format = Format { bits: 16.0, activation_bits: 16.0 };
const FP8: Format = Format { bits: 8.0, activation_bits: 8.0 };
const NVFP4: Format = Format { bits: 4.5, activation_bits: 4.0 };
const MXFP4: Format = Format { bits: 4.25, activation_bits: 8.0 };
const INT4: Format = Format { bits: 4.25, activation_bits: 16.0 };

impl Format {
    /// A GPU with no units for a format unpacks its weights to 16 bits.
    pub fn speedup(self, gpu: Gpu) -> f64 {
        match (self.bits < 8.0, self.activation_bits) {
            (true, _) if gpu.fp4_speedup == 1.0 => 1.0,
            (_, ..=4.0) => gpu.fp4_speedup,
            (_, ..=8.0) => gpu.fp8_speedup,
            _ => 1.0,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Precision {
    pub attention: Format,
    /// Of dense feed-forward layers and shared experts.
    pub dense: Format,
    pub experts: Format,
}

impl Precision {
    pub fn of(
        config: &Config,
        given: Option<Quantization>,
        has_experts: bool,
    ) -> Result<Self, ConfigError> {
        let all = |format| Self { attention: format, dense: format, experts: format };
        let stated = Self::stated(config, has_experts);
        let format = match given {
            None => return stated,
            Some(Quantization::None) => return Ok(all(PLAIN)),
            Some(Quantization::Fp8) => return Ok(all(FP8)),
            Some(Quantization::Nvfp4) => NVFP4,
            Some(Quantization::Mxfp4) => MXFP4,
            Some(Quantization::Int4) => INT4,
        };
        // Published 4-bit checkpoints of such models leave all but the experts at 16 bits.
        Ok(if has_experts { Self { experts: format, ..all(PLAIN) } } else { all(format) })
    }

    /// A guess at a scheme that isn't known could be out by a factor of four, so it is refused.
    fn stated(config: &Config, has_experts: bool) -> Result<Self, ConfigError> {
        let scheme = config.get("quantization_config");
        let format = if scheme.is_null() { Some(PLAIN) } else { format_of(scheme) };
        let format = format.ok_or(ConfigError::UnknownQuantization)?;
        let lists = ["ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules"];
        let skipped = lists.iter().filter_map(|key| scheme[key].as_array()).flatten();
        let skipped = Vec::from_iter(skipped.filter_map(Value::as_str));
        let is_only_for_experts = format == MXFP4 && has_experts;
        let unless_skipped = |endings: &[&str]| {
            let names_one = |pattern: &&str| {
                endings
                    .iter()
                    .any(|ending| pattern.trim_end_matches(['.', '*', '$']).ends_with(ending))
            };
            if skipped.iter().any(names_one) || is_only_for_experts { PLAIN } else { format }
        };
        Ok(Self {
            attention: unless_skipped(&["self_attn", "linear_attn", "o_proj"]),
            dense: unless_skipped(&["shared_expert", "shared_experts"]),
            experts: if *config.get("expert_dtype") == "fp4" { MXFP4 } else { format },
        })
    }
}

fn format_of(scheme: &Value) -> Option<Format> {
    let named = [&scheme["quant_algo"], &scheme["quant_method"]].map(|name| {
        match &*name.as_str()?.to_ascii_lowercase() {
            "fp8" | "fbgemm_fp8" => Some(FP8),
            "nvfp4" => Some(NVFP4),
            "mxfp4" => Some(MXFP4),
            _ => None,
        }
    });
    let counted = |weights: &Value, key: &str, activations: &Value| {
        let bits = positive(&weights[key]).filter(|bits| (1.0..=32.0).contains(bits))?;
        let scale_bits = if weights["type"] == "float" { 8.0 } else { 16.0 };
        let scales =
            positive(&weights["group_size"]).map_or(0.0, |group| scale_bits / group.max(1.0));
        Some(Format {
            bits: bits + scales,
            activation_bits: positive(&activations["num_bits"]).unwrap_or(16.0),
        })
    };
    let groups = scheme["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let of_groups = groups
        .filter_map(|group| counted(&group["weights"], "num_bits", &group["input_activations"]));
    let of_bitsandbytes = [("load_in_4bit", INT4), ("load_in_8bit", Format { bits: 8.0, ..PLAIN })];
    (named.into_iter().flatten().next())
        .or(of_groups.max_by(|a, b| a.bits.total_cmp(&b.bits)))
        .or(counted(scheme, "bits", &Value::Null))
        .or(of_bitsandbytes
            .into_iter()
            .find(|(key, _)| scheme[key] == true)
            .map(|(_, format)| format))
}

impl KvDtype {
    pub(super) fn bytes(self, config: &Config) -> f64 {
        let scheme = &config.get("quantization_config")["kv_cache_scheme"];
        match self {
            Self::Auto if *scheme == "FP8" || scheme["num_bits"] == 8 => 1.0,
            Self::Fp8 => 1.0,
            _ => 2.0,
        }
    }
}
