//! A profile from a model's `config.json` and a GPU's published figures, with nothing measured.
//!
//! Prefill is taken to be bound by arithmetic, and decoding by reading weights and KV from memory.

use serde_json::Value;

use super::{DEFAULT_MAX_SEQUENCES, DEFAULT_STEP_TOKENS, Sizes};
use crate::engine::Profile;

/// The shares of the published figures that an engine is assumed to reach.
const COMPUTE_SHARE: f64 = 0.6;
const BANDWIDTH_SHARE: f64 = 0.7;
/// vLLM's default share of memory, and what activations and graphs take of it on each GPU.
const MEMORY_SHARE: f64 = 0.9;
const WORKING_BYTES: f64 = 2e9;
/// Launching one layer's kernels.
const LAYER_SECONDS: f64 = 4e-5;
/// The batch at which the cost of reaching more experts is taken.
const TYPICAL_BATCH: f64 = 8.0;
const GIBIBYTE: f64 = (1 << 30) as f64;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Gpu {
    pub memory_gib: f64,
    pub terabytes_a_second: f64,
    /// Dense, at 16 bits.
    pub teraflops: f64,
}

impl Gpu {
    pub const KNOWN: [(&str, Self); 6] = [
        ("h20", Self { memory_gib: 96.0, terabytes_a_second: 4.0, teraflops: 148.0 }),
        ("h100", Self { memory_gib: 80.0, terabytes_a_second: 3.35, teraflops: 989.0 }),
        ("h200", Self { memory_gib: 141.0, terabytes_a_second: 4.8, teraflops: 989.0 }),
        ("a100", Self { memory_gib: 80.0, terabytes_a_second: 2.039, teraflops: 312.0 }),
        ("l40s", Self { memory_gib: 45.0, terabytes_a_second: 0.864, teraflops: 362.0 }),
        ("l4", Self { memory_gib: 22.5, terabytes_a_second: 0.3, teraflops: 121.0 }),
    ];
}

/// Counts of a decoder's parts, over all its layers.
struct Model {
    layers: f64,
    /// Weights that every token passes through, those of all routed experts, and of the output.
    shared: f64,
    experts: f64,
    vocabulary: f64,
    /// The share of the experts that one token uses.
    expert_share: f64,
    attention_width: f64,
    kv_values: f64,
    weight_bytes: f64,
    max_tokens: Option<f64>,
}

impl Model {
    fn of(config: &Value) -> Result<Self, String> {
        let text = config.get("text_config").unwrap_or(config);
        let optional =
            |keys: &[&str]| keys.iter().find_map(|key| text[key].as_f64()).filter(|&n| n > 0.0);
        let required = |keys: &[&str]| {
            optional(keys)
                .ok_or_else(|| format!("`{}` is missing, or is not a positive number", keys[0]))
        };
        let hidden = required(&["hidden_size", "n_embd"])?;
        let layers = required(&["num_hidden_layers", "n_layer"])?;
        let heads = required(&["num_attention_heads", "n_head"])?;
        let head = optional(&["head_dim"]).unwrap_or(hidden / heads);
        let kv_width = optional(&["num_key_value_heads"]).unwrap_or(heads) * head;
        let latent = optional(&["kv_lora_rank"])
            .map(|rank| rank + optional(&["qk_rope_head_dim"]).unwrap_or(0.0));
        let attention = 2.0 * hidden * (heads * head + latent.unwrap_or(kv_width));
        let feed_forward = |keys: &[&str]| required(keys).map(|width| 3.0 * hidden * width);
        let (dense, experts, expert_share) =
            match optional(&["num_experts", "num_local_experts", "n_routed_experts"]) {
                Some(count) => {
                    let each = feed_forward(&["moe_intermediate_size", "intermediate_size"])?;
                    let always_on = optional(&["n_shared_experts"]).unwrap_or(0.0);
                    (
                        always_on * each,
                        count * each,
                        (required(&["num_experts_per_tok"])? / count).min(1.0),
                    )
                }
                None => (feed_forward(&["intermediate_size", "n_inner"])?, 0.0, 1.0),
            };
        Ok(Self {
            layers,
            shared: layers * (attention + dense),
            experts: layers * experts,
            vocabulary: hidden * required(&["vocab_size"])?,
            expert_share,
            attention_width: layers * heads * head,
            kv_values: layers * latent.unwrap_or(2.0 * kv_width),
            weight_bytes: weight_bits(config, text)? / 8.0,
            max_tokens: optional(&["max_position_embeddings", "n_positions"]),
        })
    }

    fn bytes_read_by(&self, batch: f64) -> f64 {
        let reached = 1.0 - (1.0 - self.expert_share).powf(batch);
        (self.shared + self.vocabulary + self.experts * reached) * self.weight_bytes
    }
}

/// A guess at a scheme that isn't known could be out by a factor of four, so it is refused.
fn weight_bits(config: &Value, text: &Value) -> Result<f64, String> {
    let Some(scheme) = [config, text]
        .map(|part| &part["quantization_config"])
        .into_iter()
        .find(|scheme| !scheme.is_null())
    else {
        return Ok(16.0);
    };
    let groups = scheme["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let stated = groups.map(|group| &group["weights"]["num_bits"]).chain([&scheme["bits"]]);
    let implied = match scheme["quant_method"].as_str() {
        Some("fp8" | "fbgemm_fp8") => Some(8.0),
        Some("mxfp4") => Some(4.0),
        _ if scheme["load_in_4bit"] == true => Some(4.0),
        _ if scheme["load_in_8bit"] == true => Some(8.0),
        _ => None,
    };
    let bits = stated.filter_map(Value::as_f64).reduce(f64::max).or(implied);
    bits.filter(|bits| (1.0..=32.0).contains(bits)).ok_or_else(|| {
        "`quantization_config` doesn't say how many bits a weight has: add `bits` to it".to_owned()
    })
}

/// For one worker on `gpus` of them. Its front end is taken to be the default profile's.
pub(crate) fn estimate(config: &str, gpu: Gpu, gpus: u32, given: Sizes) -> Result<Profile, String> {
    let model = Model::of(&serde_json::from_str(config).map_err(|error| error.to_string())?)?;
    let gpus = f64::from(gpus);
    let flops = gpus * gpu.teraflops * 1e12 * COMPUTE_SHARE;
    let bandwidth = gpus * gpu.terabytes_a_second * 1e12 * BANDWIDTH_SHARE;
    let weights = (model.shared + model.experts + 2.0 * model.vocabulary) * model.weight_bytes;
    let kv_bytes = 2.0 * model.kv_values;
    let spare = gpus * (gpu.memory_gib * GIBIBYTE * MEMORY_SHARE - WORKING_BYTES) - weights;
    let kv_tokens = given.kv_tokens.unwrap_or((spare / kv_bytes) as u32);
    if kv_tokens < super::SHORTEST_MODEL {
        return Err(format!(
            "its weights take {:.0} GiB and leave no room for KV: raise --tensor-parallel-size",
            weights / GIBIBYTE
        ));
    }
    let max_model_len = given
        .max_model_len
        .or(model.max_tokens.map(|tokens| tokens as u32))
        .unwrap_or(u32::MAX)
        .min(kv_tokens);
    let per_token = 2.0 * (model.shared + model.experts * model.expert_share) / flops;
    let more_experts =
        (model.bytes_read_by(TYPICAL_BATCH) - model.bytes_read_by(1.0)) / (TYPICAL_BATCH - 1.0);
    let front_end =
        Profile::preset(Profile::DEFAULT_NAME).ok_or("the default profile is missing")?;
    Ok(Profile {
        description: format!(
            "Estimate, not measured: from the model's config.json and {gpus} GPU of {} GiB, {} TB/s and {} TFLOPS",
            gpu.memory_gib, gpu.terabytes_a_second, gpu.teraflops
        ),
        front: front_end.front,
        front_per_token: front_end.front_per_token,
        step: model.bytes_read_by(1.0) / bandwidth + model.layers * LAYER_SECONDS,
        decode_per_request: per_token + more_experts / bandwidth,
        decode_per_context_token: kv_bytes / bandwidth,
        prefill_per_token: per_token,
        // Two products of two operations each, over the half of the pairs that a causal mask leaves.
        prefill_per_token_squared: 2.0 * model.attention_width / flops,
        ..Profile::untimed(
            kv_tokens,
            max_model_len,
            given.step_tokens.unwrap_or(DEFAULT_STEP_TOKENS),
            given.max_sequences.unwrap_or(DEFAULT_MAX_SEQUENCES),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const STUDY_MODEL: &str = r#"{"hidden_size":2048,"num_hidden_layers":48,"num_attention_heads":32,"head_dim":128,
        "num_key_value_heads":4,"num_experts":128,"num_experts_per_tok":8,"moe_intermediate_size":768,"vocab_size":151936}"#;

    #[test]
    fn the_studys_model_on_its_gpu_comes_within_a_factor_of_two_of_its_timings() {
        let (guess, h20) = (
            estimate(STUDY_MODEL, Gpu::KNOWN[0].1, 1, Sizes::default()).unwrap(),
            Profile::preset("h20").unwrap(),
        );
        let ratios = [
            f64::from(guess.kv_tokens) / f64::from(h20.kv_tokens),
            guess.alone(2000, 0, 1).ttft / h20.alone(2000, 0, 1).ttft,
            guess.alone(100_000, 0, 1).ttft / h20.alone(100_000, 0, 1).ttft,
            guess.step_seconds(1, 1000.0) / h20.step_seconds(1, 1000.0),
            guess.step_seconds(8, 200_000.0) / h20.step_seconds(8, 200_000.0),
        ];
        assert!(ratios.iter().all(|ratio| (0.5..2.0).contains(ratio)), "{ratios:?}");
    }

    #[test]
    fn quantised_weights_are_counted_at_their_size_or_else_refused() {
        let bits = |scheme: &str| {
            let config = format!(r#"{{"quantization_config":{scheme}}}"#).parse().unwrap();
            weight_bits(&config, &config).ok()
        };
        assert_eq!(bits(r#"{"config_groups":{"a":{"weights":{"num_bits":4}}}}"#), Some(4.0));
        assert_eq!((bits(r#"{"quant_method":"fp8"}"#), bits("null")), (Some(8.0), Some(16.0)));
        assert_eq!(bits(r#"{"quant_method":"other"}"#), None);
    }

    #[test]
    fn a_model_that_does_not_fit_or_is_not_described_is_refused() {
        let refusal = |config| estimate(config, Gpu::KNOWN[5].1, 1, Sizes::default()).unwrap_err();
        assert!(refusal(STUDY_MODEL).contains("--tensor-parallel-size"));
        assert!(refusal("{}").contains("`hidden_size`"));
    }
}
