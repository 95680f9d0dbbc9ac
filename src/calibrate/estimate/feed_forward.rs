//! One layer's feed-forward part: dense, or a mixture of experts.

use super::config::{Config, ConfigError, lists, positive};

/// Counts of weights, over all of a worker's GPUs.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct FeedForward {
    /// Those that every token passes through.
    pub dense: f64,
    pub experts: f64,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Experts {
    pub count: f64,
    pub per_token: f64,
}

impl Experts {
    pub fn of(config: &Config) -> Result<Option<Self>, ConfigError> {
        let count = config.number(&[
            "num_experts",
            "num_local_experts",
            "n_routed_experts",
            "moe_num_experts",
        ]);
        let Some(count) = count.filter(|&count| count > 1.0) else { return Ok(None) };
        let keys = [
            "num_experts_per_tok",
            "num_experts_per_token",
            "top_k_experts",
            "experts_per_token",
            "moe_top_k",
            "moe_k",
        ];
        Ok(Some(Self { count, per_token: config.required(&keys)?.min(count) }))
    }
}

impl FeedForward {
    /// `None` for a layer that has none.
    pub fn of(
        config: &Config,
        layer: usize,
        hidden: f64,
        experts: Option<Experts>,
    ) -> Result<Option<Self>, ConfigError> {
        let is_ungated = *config.get("mlp_hidden_act") == "relu2"
            || config.is_family(&[
                "nemotron_h",
                "gpt2",
                "gpt_neox",
                "gpt_bigcode",
                "starcoder2",
                "opt",
            ]);
        let matrices = if is_ungated { 2.0 } else { 3.0 };
        let letter = config.layer_letter(layer);
        let has_experts = match letter.or(config.get("layers_block_type")[layer].as_str()) {
            Some("E" | "moe") => true,
            Some("-" | "mlp") => false,
            Some(_) => return Ok(None),
            None => is_sparse(config, layer),
        };
        let (Some(experts), true) = (experts, has_experts) else {
            return Ok(dense_width(config, layer, hidden)?
                .map(|width| Self { dense: matrices * hidden * width, experts: 0.0 }));
        };
        let width = config.required(&["moe_intermediate_size", "intermediate_size"])?;
        let latent = config.number(&["moe_latent_size", "routed_expert_hidden_size"]);
        let beside = hidden * (experts.count + 2.0 * latent.unwrap_or(0.0));
        Ok(Some(Self {
            dense: matrices * hidden * shared_width(config, width) + beside,
            experts: experts.count * matrices * latent.unwrap_or(hidden) * width,
        }))
    }
}

fn is_sparse(config: &Config, layer: usize) -> bool {
    let periods = [
        "decoder_sparse_step",
        "interleave_moe_layer_step",
        "moe_layer_freq",
        "expert_layer_period",
    ];
    layer as f64 >= config.number(&["first_k_dense_replace"]).unwrap_or(0.0)
        && config.ends_a_period(&periods, layer) != Some(false)
        && config.get("moe_layer_freq")[layer] != 0
        && config.get("mlp_layer_types")[layer] != "dense"
        && !lists(config.get("mlp_only_layers"), layer)
}

fn dense_width(config: &Config, layer: usize, hidden: f64) -> Result<Option<f64>, ConfigError> {
    // Models made by architecture search describe each layer.
    let own = &config.get("block_configs")[layer]["ffn"];
    if own["no_op"] == true {
        return Ok(None);
    }
    if own.is_object() {
        return Ok(positive(&own["ffn_mult"]).map(|multiple| 2.0 * multiple * hidden / 3.0));
    }
    let special = config.number(&["dense_intermediate_size", "intermediate_size_mlp"]);
    special
        .map_or_else(|| config.required(&["intermediate_size", "ffn_hidden_size", "n_inner"]), Ok)
        .map(Some)
}

fn shared_width(config: &Config, expert_width: f64) -> f64 {
    let keys = [
        "moe_shared_expert_intermediate_size",
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "share_expert_dim",
    ];
    let has_dense_beside = config.is_on("enable_moe_block") || config.is_family(&["llama4"]);
    let dense_beside = if has_dense_beside { config.number(&["intermediate_size"]) } else { None };
    (config.number(&keys))
        .or(config
            .number(&["n_shared_experts", "num_shared_experts"])
            .map(|count| count * expert_width))
        .or(dense_beside)
        .unwrap_or(0.0)
}
