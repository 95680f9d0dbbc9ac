//! One layer's attention, or what a hybrid model has in its place, as one GPU of a worker sees it.

use super::config::{Config, ConfigError, lists, positive};

pub(super) const KV_HEADS: [&str; 3] =
    ["num_key_value_heads", "num_kv_heads", "multi_query_group_num"];
/// Recurrent states are kept in 32-bit floats.
const STATE_BYTES: f64 = 4.0;
/// Operations per value of a recurrent state, for each token.
const STATE_FLOPS: f64 = 8.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Full,
    Window,
    /// DeepSeek's MLA, whose small cache every GPU keeps whole.
    Latent,
    /// An indexer picks the few tokens that are attended to.
    Sparse,
    Linear,
    Mamba,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Attention {
    pub kind: Kind,
    pub weights: f64,
    /// What it keeps for each token of a context, and reads of that in each step of decoding.
    pub kv_bytes: f64,
    pub scanned_bytes: f64,
    /// What it keeps for a request whatever its length, and reads for one in each step.
    pub state_bytes: f64,
    pub request_bytes: f64,
    /// A prefill's operations: times its length, and times the square of that.
    pub token_flops: f64,
    pub pair_flops: f64,
}

pub(super) struct Layout<'a> {
    pub config: &'a Config,
    pub hidden: f64,
    pub heads: f64,
    pub gpus: f64,
    pub kv_value_bytes: f64,
}

impl Attention {
    fn of_weights(kind: Kind, weights: f64) -> Self {
        let [kv_bytes, scanned_bytes, state_bytes, request_bytes, token_flops, pair_flops] =
            [0.0; 6];
        Self {
            kind,
            weights,
            kv_bytes,
            scanned_bytes,
            state_bytes,
            request_bytes,
            token_flops,
            pair_flops,
        }
    }

    /// The same layer if it reads an earlier one's KV, and so keeps none.
    pub fn sharing_kv(self) -> Self {
        Self { kv_bytes: 0.0, state_bytes: 0.0, ..self }
    }

    fn recurrent(kind: Kind, weights: f64, state_values: f64) -> Self {
        let state_bytes = state_values * STATE_BYTES;
        let request_bytes = 2.0 * state_bytes;
        let token_flops = state_values * STATE_FLOPS;
        Self { state_bytes, request_bytes, token_flops, ..Self::of_weights(kind, weights) }
    }
}

impl Layout<'_> {
    /// `None` for a layer that has none.
    pub fn attention(&self, layer: usize) -> Result<Option<Attention>, ConfigError> {
        let Some(kind) = self.kind(layer)? else { return Ok(None) };
        Ok(Some(match kind {
            Kind::Linear => self.linear(),
            Kind::Mamba => self.mamba(),
            _ if self.config.get("compress_ratios").is_array() => self.compressed(layer)?,
            _ if let Some(rank) = self.config.number(&["kv_lora_rank"]) => self.latent(layer, rank),
            Kind::Window => self.windowed(layer)?,
            _ => self.grouped(layer, kind),
        }))
    }

    fn kind(&self, layer: usize) -> Result<Option<Kind>, ConfigError> {
        let config = self.config;
        let letter = config.layer_letter(layer);
        let listed =
            ["layer_types", "layers_block_type"].map(|key| config.get(key)[layer].as_str());
        if let Some(name) = letter.or(listed[0]).or(listed[1]) {
            return match name {
                "*" | "attention" | "full_attention" | "chunked_attention" => Ok(Some(Kind::Full)),
                "sliding_attention" => Ok(Some(Kind::Window)),
                "linear_attention" => Ok(Some(Kind::Linear)),
                "M" | "mamba" => Ok(Some(Kind::Mamba)),
                "-" | "E" | "mlp" | "moe" => Ok(None),
                _ => Err(ConfigError::UnknownLayer(name.to_owned())),
            };
        }
        if config.get("block_configs")[layer]["attention"]["no_op"] == true {
            return Ok(None);
        }
        let is_linear = lists(&config.get("linear_attn_config")["kda_layers"], layer + 1)
            || config.ends_a_period(&["full_attention_interval"], layer) == Some(false)
            || config.get("attn_type_list")[layer] == 0;
        let is_window = match config.get("hybrid_layer_pattern")[layer].as_u64() {
            Some(pattern) => pattern == 1,
            None if let Some(is_global) =
                config.ends_a_period(&["sliding_window_pattern"], layer) =>
            {
                !is_global
            }
            None if config.is_family(&["gemma2"]) => layer.is_multiple_of(2),
            None => {
                config.has_sliding_window()
                    && config.is_family(&["gemma3"])
                    && !(layer + 1).is_multiple_of(6)
            }
        };
        let is_mamba = config.ends_a_period(&["attn_layer_period"], layer) == Some(false);
        let special =
            [(is_linear, Kind::Linear), (is_mamba, Kind::Mamba), (is_window, Kind::Window)];
        Ok(Some(special.into_iter().find(|&(is, _)| is).map_or(Kind::Full, |(_, kind)| kind)))
    }

    fn head_size(&self) -> f64 {
        self.config.number(&["head_dim", "attention_head_dim"]).unwrap_or(self.hidden / self.heads)
    }

    /// Each GPU keeps at least one whole KV head.
    fn grouped(&self, layer: usize, kind: Kind) -> Attention {
        let config = self.config;
        let heads = self.heads / self.gpus;
        let [own_heads, own_size] = match kind {
            Kind::Window => ["swa_num_key_value_heads", "swa_head_dim"],
            _ => ["num_global_key_value_heads", "global_head_dim"],
        };
        let group = positive(&config.get("block_configs")[layer]["attention"]["n_heads_in_group"]);
        let kv_heads = config.number(&[own_heads]).or(config.number(&KV_HEADS));
        let kv_heads = group.map(|group| self.heads / group).or(kv_heads).unwrap_or(self.heads);
        let key = config.number(&[own_size]).unwrap_or(self.head_size());
        let both = key + config.number(&["v_head_dim"]).unwrap_or(key);
        let kv_values = (kv_heads / self.gpus).ceil() * both;
        let gate = if config.is_on("attn_output_gate") { key } else { 0.0 };
        let kv_bytes = kv_values * self.kv_value_bytes;
        let weights = self.hidden * (heads * (both + gate) + kv_values);
        // Two products of two operations each, over the half of the pairs that a causal mask leaves.
        Attention {
            kv_bytes,
            scanned_bytes: kv_bytes,
            pair_flops: heads * both,
            ..Attention::of_weights(kind, weights)
        }
    }

    fn windowed(&self, layer: usize) -> Result<Attention, ConfigError> {
        let window = self.config.required(&["sliding_window"])?;
        let full = self.grouped(layer, Kind::Window);
        let state_bytes = window * full.kv_bytes;
        Ok(Attention {
            state_bytes,
            request_bytes: state_bytes,
            token_flops: 2.0 * window * full.pair_flops,
            ..Attention::of_weights(Kind::Window, full.weights)
        })
    }

    fn latent(&self, layer: usize, rank: f64) -> Attention {
        let config = self.config;
        let heads = self.heads / self.gpus;
        let size = |key, usual| config.number(&[key]).unwrap_or(usual);
        let [plain, rotary, value] = [
            size("qk_nope_head_dim", 128.0),
            size("qk_rope_head_dim", 64.0),
            size("v_head_dim", 128.0),
        ];
        let query_rank = config.number(&["q_lora_rank"]);
        let outputs = if config.is_on("mla_use_output_gate") { 2.0 } else { 1.0 };
        let per_head = query_rank.unwrap_or(self.hidden) * (plain + rotary)
            + rank * (plain + value)
            + outputs * value * self.hidden;
        let weights = self.hidden * (query_rank.unwrap_or(0.0) + rank + rotary) + heads * per_head;
        let kv_bytes = (rank + rotary) * self.kv_value_bytes;
        let dense = Attention {
            kv_bytes,
            scanned_bytes: kv_bytes,
            pair_flops: heads * (plain + rotary + value),
            ..Attention::of_weights(Kind::Latent, weights)
        };
        let has_own_indexer = config.get("indexer_types")[layer] != "shared";
        self.indexed(dense, 2.0 * rank + rotary, f64::from(has_own_indexer))
    }

    /// DeepSeek-V4 keeps one entry for every few tokens, beside a short window of whole ones.
    fn compressed(&self, layer: usize) -> Result<Attention, ConfigError> {
        let config = self.config;
        let heads = self.heads / self.gpus;
        let size = self.head_size();
        let [query_rank, output_rank] =
            [config.required(&["q_lora_rank"])?, config.required(&["o_lora_rank"])?];
        let groups = config.number(&["o_groups"]).unwrap_or(1.0);
        let weights = self.hidden * (query_rank + 3.0 * size + groups * output_rank / self.gpus)
            + heads * size * (query_rank + output_rank);
        let entries_per_token =
            positive(&config.get("compress_ratios")[layer]).map_or(0.0, f64::recip);
        let entry_bytes = size * self.kv_value_bytes;
        let dense = Attention {
            kv_bytes: entries_per_token * entry_bytes,
            scanned_bytes: entries_per_token * entry_bytes,
            state_bytes: config.number(&["sliding_window"]).unwrap_or(0.0) * entry_bytes,
            pair_flops: entries_per_token * heads * 2.0 * size,
            ..Attention::of_weights(Kind::Latent, weights)
        };
        // Only the lightly compressed layers have an indexer.
        Ok(if entries_per_token > 0.1 {
            self.indexed(dense, 2.0 * size, entries_per_token)
        } else {
            dense
        })
    }

    /// The same with an indexer, if the model has one. Its 8-bit keys are not split over GPUs.
    fn indexed(&self, dense: Attention, width: f64, keys_per_token: f64) -> Attention {
        let sizes =
            ["index_topk", "index_n_heads", "index_head_dim"].map(|key| self.config.number(&[key]));
        let [Some(picked), Some(heads), Some(size)] = sizes else { return dense };
        let query_rank = self.config.number(&["q_lora_rank"]).unwrap_or(self.hidden);
        Attention {
            kind: Kind::Sparse,
            weights: dense.weights
                + keys_per_token.ceil() * size * (query_rank * heads + self.hidden),
            kv_bytes: dense.kv_bytes + keys_per_token * size,
            scanned_bytes: keys_per_token * size,
            request_bytes: picked * width / 2.0 * self.kv_value_bytes,
            token_flops: 2.0 * picked * width * self.heads / self.gpus,
            pair_flops: keys_per_token * heads * size / 2.0,
            ..dense
        }
    }

    fn linear(&self) -> Attention {
        let config = self.config;
        let kimis = self.config.get("linear_attn_config");
        let heads = |key| {
            config.number(&[key]).or(positive(&kimis["num_heads"])).unwrap_or(self.heads)
                / self.gpus
        };
        let size = |key| {
            config.number(&[key]).or(positive(&kimis["head_dim"])).unwrap_or(self.head_size())
        };
        let keys = heads("linear_num_key_heads") * size("linear_key_head_dim");
        let values = heads("linear_num_value_heads") * size("linear_value_head_dim");
        Attention::recurrent(
            Kind::Linear,
            self.hidden * (2.0 * keys + 3.0 * values),
            values * size("linear_key_head_dim"),
        )
    }

    fn mamba(&self) -> Attention {
        let config = self.config;
        let by_heads = config
            .number(&["mamba_num_heads", "mamba_n_heads"])
            .zip(config.number(&["mamba_head_dim", "mamba_d_head"]));
        let expanded = self.hidden * config.number(&["expand", "mamba_expand"]).unwrap_or(2.0);
        let inner = by_heads.map_or(expanded, |(heads, size)| heads * size) / self.gpus;
        let state = config.number(&["ssm_state_size", "mamba_d_state"]).unwrap_or(128.0);
        let groups =
            (config.number(&["n_groups", "mamba_n_groups"]).unwrap_or(1.0) / self.gpus).ceil();
        Attention::recurrent(
            Kind::Mamba,
            self.hidden * (3.0 * inner + 2.0 * groups * state),
            inner * state,
        )
    }
}
