//! A whole model on one GPU of a worker: what it holds there, and the work that it takes.

use indexmap::IndexMap;

use super::attention::{Attention, KV_HEADS, Kind, Layout};
use super::config::{Config, ConfigError, positive};
use super::feed_forward::{Experts, FeedForward};
use super::gpu::Gpu;
use super::precision::{Format, Precision};
use super::settings::Deployment;

const MOST_LAYERS: f64 = 1000.0;
const ACTIVATION_BYTES: f64 = 2.0;

/// Work by name, for which `efficiency.toml` has the seconds that a unit takes.
pub(crate) type Amounts = IndexMap<&'static str, f64>;

pub(super) struct Model {
    pub hidden: f64,
    heads: f64,
    kv_heads: f64,
    pub vocabulary: f64,
    pub experts: Option<Experts>,
    pub attentions: Vec<Attention>,
    feed_forwards: Vec<FeedForward>,
    pub precision: Precision,
    pub kv_value_bytes: f64,
    gpus: f64,
    /// The input's embeddings, unless they are the output's, those of each layer, and any vision encoder.
    unread_weights: f64,
}

impl Model {
    pub fn of(config: &Config, deployment: &Deployment) -> Result<Self, ConfigError> {
        let hidden = config.required(&["hidden_size", "n_embd"])?;
        let listed = config.get("layers_block_type").as_array().map(|layers| layers.len() as f64);
        let layers = listed
            .map_or_else(|| config.required(&["num_hidden_layers", "n_layer", "num_layers"]), Ok)?;
        if layers > MOST_LAYERS {
            return Err(ConfigError::TooManyLayers(MOST_LAYERS));
        }
        let heads = config.required(&["num_attention_heads", "n_head"])?;
        let gpus = deployment.gpus.into();
        let kv_value_bytes = deployment.kv_dtype.bytes(config);
        let layout = Layout { config, hidden, heads, gpus, kv_value_bytes };
        let experts = Experts::of(config)?;
        let mut attentions = Vec::new();
        let mut feed_forwards = Vec::new();
        let first_sharing = layers - config.number(&["num_kv_shared_layers"]).unwrap_or(0.0);
        for layer in 0..layers as usize {
            let attention = layout.attention(layer)?;
            let shares_kv = layer as f64 >= first_sharing;
            attentions.extend(if shares_kv {
                attention.map(Attention::sharing_kv)
            } else {
                attention
            });
            feed_forwards.extend(FeedForward::of(config, layer, hidden, experts)?);
        }
        let vocabulary = config.required(&["vocab_size", "padded_vocab_size"])?;
        let embeddings =
            if config.is_on("tie_word_embeddings") { 0.0 } else { vocabulary * hidden };
        let per_layer_embeddings = layers
            * config.number(&["hidden_size_per_layer_input"]).unwrap_or(0.0)
            * config.number(&["vocab_size_per_layer_input"]).unwrap_or(vocabulary);
        Ok(Self {
            hidden,
            heads,
            kv_heads: config.number(&KV_HEADS).unwrap_or(heads),
            vocabulary,
            experts,
            attentions,
            feed_forwards,
            precision: Precision::of(config, deployment.quantization, experts.is_some())?,
            kv_value_bytes,
            gpus,
            unread_weights: embeddings
                + per_layer_embeddings
                + vision_weights(config).unwrap_or(0.0),
        })
    }

    /// Why vLLM can't split it over the worker's GPUs, if it can't. KV heads may be copied instead.
    pub fn uneven_split(&self) -> Option<String> {
        let Self { heads, kv_heads, gpus, .. } = *self;
        if heads % gpus != 0.0 {
            return Some(format!(
                "vLLM can't split its {heads} attention heads over that many GPUs"
            ));
        }
        (kv_heads % gpus != 0.0 && gpus % kv_heads != 0.0)
            .then(|| format!("vLLM can't split its {kv_heads} KV heads over that many GPUs"))
    }

    pub fn over_attention(&self, part: impl Fn(&Attention) -> f64) -> f64 {
        self.attentions.iter().map(part).sum()
    }

    pub fn layers_of(&self, kinds: &[Kind]) -> usize {
        self.attentions.iter().filter(|attention| kinds.contains(&attention.kind)).count()
    }

    fn over_feed_forward(&self, part: impl Fn(&FeedForward) -> f64) -> f64 {
        self.feed_forwards.iter().map(part).sum()
    }

    /// The weights that every token passes through.
    fn dense_parts(&self) -> [(f64, Format); 2] {
        [
            (self.over_attention(|layer| layer.weights), self.precision.attention),
            (self.over_feed_forward(|layer| layer.dense) / self.gpus, self.precision.dense),
        ]
    }

    fn expert_weights(&self) -> f64 {
        self.over_feed_forward(|layer| layer.experts) / self.gpus
    }

    fn dense_bytes(&self) -> f64 {
        let output = 2.0 * self.vocabulary * self.hidden / self.gpus;
        output
            + self
                .dense_parts()
                .map(|(weights, format)| weights * format.bits / 8.0)
                .iter()
                .sum::<f64>()
    }

    fn expert_bytes(&self) -> f64 {
        self.expert_weights() * self.precision.experts.bits / 8.0
    }

    pub fn weight_bytes(&self) -> f64 {
        self.dense_bytes() + self.expert_bytes() + 2.0 * self.unread_weights / self.gpus
    }

    pub fn expert_share(&self) -> f64 {
        self.experts.map_or(0.0, |experts| experts.per_token / experts.count)
    }

    /// Counts of kernels, and seconds that work would take at the GPU's published rates.
    pub fn amounts(&self, gpu: Gpu) -> Amounts {
        let bandwidth = gpu.terabytes_per_second * 1e12;
        let flops = gpu.teraflops * 1e12;
        let blocks = (self.attentions.len() + self.feed_forwards.len()) as f64;
        let expert_layers = self.over_feed_forward(|layer| f64::from(layer.experts > 0.0));
        let multiplying =
            |(weights, format): (f64, Format)| 2.0 * weights / flops / format.speedup(gpu);
        let dense = self.dense_parts().map(multiplying).iter().sum::<f64>();
        let used_experts = self.expert_weights() * self.expert_share();
        let activation = self.hidden * ACTIVATION_BYTES;
        let copies = self.experts.map_or(0.0, |experts| experts.per_token) * expert_layers;
        let scanning = |kinds: &[Kind]| {
            self.over_attention(|layer| {
                layer.scanned_bytes * f64::from(kinds.contains(&layer.kind))
            }) / bandwidth
        };
        IndexMap::from([
            ("constant", 1.0),
            ("blocks", blocks),
            ("expert_layers", expert_layers),
            ("latent_layers", self.layers_of(&[Kind::Latent, Kind::Sparse]) as f64),
            ("sparse_layers", self.layers_of(&[Kind::Sparse]) as f64),
            ("recurrent_layers", self.layers_of(&[Kind::Linear, Kind::Mamba]) as f64),
            ("all_reduce_rounds", blocks * self.gpus.log2()),
            (
                "all_reduce_transfer",
                blocks * activation * 2.0 * (1.0 - 1.0 / self.gpus) / (gpu.link * 1e9),
            ),
            ("dense_read", self.dense_bytes() / bandwidth),
            ("expert_read", self.expert_bytes() / bandwidth),
            ("dense_arithmetic", dense),
            ("expert_arithmetic", multiplying((used_experts, self.precision.experts))),
            ("used_expert_read", self.expert_bytes() * self.expert_share() / bandwidth),
            ("activation_traffic", blocks * activation / bandwidth),
            ("expert_traffic", copies * activation / bandwidth),
            ("sampling", self.vocabulary * 4.0 / bandwidth),
            ("state_traffic", self.over_attention(|layer| layer.request_bytes) / bandwidth),
            ("kv_read", scanning(&[Kind::Full])),
            ("latent_kv_read", scanning(&[Kind::Latent, Kind::Sparse])),
            ("local_attention", self.over_attention(|layer| layer.token_flops) / flops),
            ("attention", self.over_attention(|layer| layer.pair_flops) / flops),
            ("attention_traffic", self.over_attention(|layer| layer.pair_flops) / bandwidth),
        ])
    }
}

fn vision_weights(config: &Config) -> Option<f64> {
    let size =
        |keys: &[&str]| keys.iter().find_map(|key| positive(&config.get("vision_config")[key]));
    let layers = size(&["depth", "num_hidden_layers", "vt_num_hidden_layers"])?;
    Some(12.0 * layers * size(&["hidden_size", "vt_hidden_size"])?.powi(2))
}
