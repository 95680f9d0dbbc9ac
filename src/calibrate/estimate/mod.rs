//! A profile from a model's `config.json` and a GPU's published figures, with nothing measured.
//!
//! The config gives the [`model`]'s size and its amounts of work. Each of a profile's times is a sum of
//! such amounts, by weights that were fitted to published measurements of other models.

mod attention;
mod config;
mod feed_forward;
mod gpu;
mod layout;
mod model;
mod precision;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use indexmap::IndexMap;
use serde::Deserialize;

use self::attention::Kind;
pub(crate) use self::config::Config;
use self::config::ConfigError;
pub(crate) use self::gpu::Gpu;
use self::layout::PoolLayout;
pub(crate) use self::model::Amounts;
use self::model::Model;
pub(crate) use self::precision::{KvDtype, Quantization};
pub(crate) use self::settings::Deployment;
use super::SHORTEST_MODEL;
use crate::engine::Profile;

const GIBIBYTE: f64 = (1 << 30) as f64;
/// Before it sizes its pool, vLLM sets memory aside: for CUDA itself, for NCCL, and for the peak of
/// sampling a full batch, as a multiple of that batch's logits.
const CONTEXT_BYTES: f64 = 0.65e9;
const NCCL_BYTES: f64 = 0.4e9;
const COPIES_OF_LOGITS: f64 = 4.5;
const MOST_TOKENS: f64 = Profile::MAX_COUNT as f64;

#[derive(Debug, Deserialize)]
struct Efficiency {
    /// The mean error of E2E latency on models that the fit had not seen, in percent.
    error: f64,
    /// For each time of a profile, the seconds per unit of each amount.
    times: IndexMap<String, IndexMap<String, f64>>,
}

static EFFICIENCY: LazyLock<Efficiency> = LazyLock::new(|| {
    toml::from_str(include_str!("efficiency.toml")).expect("a test reads the file")
});

#[derive(Debug, Clone)]
pub(crate) struct Estimate {
    pub profile: Profile,
    /// What had to be assumed.
    pub warnings: Vec<String>,
    pub amounts: Amounts,
    pub kv_bits: u32,
    /// Why vLLM can't split the model over this many GPUs, if it can't.
    pub uneven_split: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum EstimateError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(
        "its weights take {0:.0} GiB and leave no room for KV on {1}: raise --tensor-parallel-size, or give --quantization"
    )]
    NoRoom(f64, String),
}

pub(crate) fn estimate(
    config: &Config,
    deployment: &Deployment,
) -> Result<Estimate, EstimateError> {
    let model = Model::of(config, deployment)?;
    let Deployment { gpu, gpus, .. } = *deployment;
    let amounts = model.amounts(gpu);
    let kv_bits = 8 * model.kv_value_bytes as u32;
    let time =
        |key: &str| EFFICIENCY.times[key].iter().map(|(name, unit)| unit * amounts[&**name]).sum();
    let profile = Profile {
        description: format!(
            "Estimate, not measured: from the model's config.json on {gpus} x {}, with {}-bit weights and {kv_bits}-bit KV",
            gpu.name,
            model.precision.experts.bits.floor(),
        ),
        estimate_error: Some(usual_error()),
        gpus,
        front: time("front"),
        front_per_token: time("front_per_token"),
        step: time("step"),
        prefill_step: time("prefill_step"),
        weight_read: time("weight_read"),
        expert_read: time("expert_read"),
        expert_share: model.expert_share(),
        decode_per_request: time("decode_per_request"),
        decode_per_context_token: time("decode_per_context_token"),
        mixed_per_context_token: time("mixed_per_context_token"),
        prefill_per_token: time("prefill_per_token"),
        prefill_per_token_squared: time("prefill_per_token_squared"),
        ..sized(config, &model, deployment)?
    };
    let profile = profile.checked().map_err(|error| ConfigError::Unusable(error.to_string()))?;
    let uneven_split = model.uneven_split();
    let mut warnings = assumptions(config, &model, deployment);
    warnings.extend(context_warnings(config, deployment, &profile));
    warnings.extend(uneven_split.clone());
    Ok(Estimate { profile, warnings, amounts, kv_bits, uneven_split })
}

/// Whether a model's hits can end only at checkpoints.
pub(crate) fn is_hybrid(config: &Config, deployment: &Deployment) -> bool {
    Model::of(config, deployment)
        .is_ok_and(|model| PoolLayout::of(config, &model.attentions).checkpoint_bytes > 0.0)
}

/// The mean error of estimates on models that their fit had not seen, in percent.
pub(crate) fn usual_error() -> f64 {
    EFFICIENCY.error
}

/// A profile with the worker's sizes, and of its times only that of a load from the CPU tier.
fn sized(
    config: &Config,
    model: &Model,
    deployment: &Deployment,
) -> Result<Profile, EstimateError> {
    let Deployment { gpu, gpus, sizes, .. } = *deployment;
    let layout = PoolLayout::of(config, &model.attentions);
    let token_bytes = layout.token_bytes;
    if token_bytes == 0.0 {
        return Err(ConfigError::NoPool.into());
    }
    let (step_tokens, max_sequences) = gpu.batch_limits();
    let max_sequences = sizes.max_sequences.unwrap_or(max_sequences);
    let logits = f64::from(max_sequences) * model.vocabulary * 4.0;
    let set_aside = CONTEXT_BYTES + NCCL_BYTES * f64::from(gpus > 1) + COPIES_OF_LOGITS * logits;
    let spare = gpu.memory_gib * GIBIBYTE * deployment.memory_utilization
        - set_aside
        - model.weight_bytes();
    let in_tokens = |bytes: f64| (bytes / token_bytes).min(MOST_TOKENS) as u32;
    let state_tokens = in_tokens(layout.state_bytes);
    let kv_tokens = sizes.kv_tokens.unwrap_or(in_tokens(spare));
    let context_length = sizes.max_model_len.or(config.context_length());
    let max_model_len = context_length.unwrap_or(u32::MAX).min(kv_tokens);
    let offload_tokens = sizes
        .offload_tokens
        .or(deployment.offload_gib.map(|gib| in_tokens(gib * GIBIBYTE / f64::from(gpus))));
    let profile = Profile {
        state_tokens,
        page_tokens: layout.page_tokens.min(MOST_TOKENS) as u32,
        checkpoint_tokens: (layout.checkpoint_bytes / token_bytes).round().min(MOST_TOKENS) as u32,
        window_tokens: layout.window_tokens as u32,
        window_page_tokens: layout.window_page_tokens as u32,
        offload_tokens: offload_tokens.unwrap_or(0),
        offload_per_token: token_bytes / (gpu.host_link * 1e9),
        async_scheduling: true,
        ..Profile::untimed(
            kv_tokens,
            max_model_len,
            sizes.step_tokens.unwrap_or(step_tokens),
            max_sequences,
        )
    };
    if kv_tokens.saturating_sub(state_tokens) < SHORTEST_MODEL
        || profile.is_hybrid() && profile.longest_in_pool() < SHORTEST_MODEL
    {
        let weights = model.weight_bytes() * f64::from(gpus) / GIBIBYTE;
        return Err(EstimateError::NoRoom(weights, format!("{gpus} x {}", gpu.name)));
    }
    Ok(profile)
}

fn context_warnings(config: &Config, deployment: &Deployment, profile: &Profile) -> Vec<String> {
    let stated = config.context_length();
    let pool = profile.longest_request();
    let Some(wanted) = deployment.sizes.max_model_len.or(stated) else {
        return vec![
            "the config gives no context length, so a request may fill the KV pool (--max-model-len)"
                .to_owned(),
        ];
    };
    let past_the_config = stated.filter(|&stated| stated < wanted).map(|stated| {
        format!(
            "the config's context length is {stated} tokens, so vLLM takes --max-model-len {wanted} only with RoPE \
             scaling, such as YaRN through --hf-overrides: see the model's card"
        )
    });
    let past_the_pool = (pool < wanted).then(|| {
        format!(
            "the KV pool holds a request of only about {pool} tokens, so vLLM won't start with a context length of \
             {wanted}: give it a lower --max-model-len"
        )
    });
    past_the_config.into_iter().chain(past_the_pool).collect()
}

fn assumptions(config: &Config, model: &Model, deployment: &Deployment) -> Vec<String> {
    let layers = |kinds: &[Kind], what: &str| {
        let some = model.layers_of(kinds);
        let all = model.attentions.len();
        (some > 0).then(|| format!("{some} of {all} attention layers {what}"))
    };
    let when = |holds: bool, text: &str| holds.then(|| text.to_owned());
    let is_set = |key| !config.get(key).is_null();
    let warnings = [
        layers(
            &[Kind::Linear, Kind::Mamba],
            "are linear or Mamba layers. Their state is taken to be cached as by vLLM 0.36, only at each prompt's end",
        ),
        layers(
            &[Kind::Window],
            "have a sliding window. It is taken to be cached as by vLLM 0.36, only at each prompt's end",
        ),
        layers(
            &[Kind::Sparse],
            "are sparse, and no measurement of such a model had prompts beyond 8,192 tokens",
        ),
        when(
            model.layers_of(&[Kind::Window]) > 0
                && model.layers_of(&[Kind::Linear, Kind::Mamba]) > 0,
            "its windows take no room in the cache beside its recurrent states, so real hit rates may be lower",
        ),
        when(
            is_set("compress_ratios"),
            "its KV is compressed across tokens, which no measured model's was",
        ),
        when(
            is_set("sparse_attention_config")
                || is_set("attention_chunk_size") && config.is_family(&["llama4"]),
            "its sparse or chunked attention is taken as full attention, so long prompts will be faster than estimated",
        ),
        when(
            config.has_sliding_window()
                && !is_set("compress_ratios")
                && model.layers_of(&[Kind::Window]) == 0,
            "its sliding window is taken as full attention",
        ),
        when(
            is_set("vision_config"),
            "its vision encoder is counted only by its weights, and requests are taken to be text",
        ),
        when(
            deployment.kv_dtype == KvDtype::Auto && model.kv_value_bytes == 1.0,
            "KV is taken to be FP8, as the checkpoint asks (--kv-cache-dtype)",
        ),
        when(
            deployment.quantization.is_some()
                && model.precision.experts != model.precision.attention,
            "only the experts are taken to have 4 bits, and the other weights 16",
        ),
        when(deployment.gpus > 8, "its GPUs are assumed to be linked as well as those of one node"),
        when(
            deployment.gpu.name == Gpu::OTHER.name,
            "the GPU is assumed to have an H100's links and FP8 support",
        ),
    ];
    warnings.into_iter().flatten().collect()
}
