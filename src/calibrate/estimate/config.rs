//! A model's `config.json`, in which each family has its own names for the same things.

use serde_json::{Value, json};

use crate::formats::python_json;

/// Far beyond any model's widths and counts, and low enough that their products stay finite.
const MOST: f64 = 1e9;

/// Why no worker of any size can be estimated from a config.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConfigError {
    #[error(transparent)]
    NotJson(#[from] serde_json::Error),
    #[error("`{0}` is missing, or is not a positive number")]
    Missing(String),
    #[error("it has more than the limit of {0} layers")]
    TooManyLayers(f64),
    #[error("layers of the type {0:?} are not modelled: calibrate a worker with --url")]
    UnknownLayer(String),
    #[error("`quantization_config` doesn't say how many bits a weight has: give --quantization")]
    UnknownQuantization,
    #[error(
        "no layer keeps KV for a whole context, so it has no pool to estimate: calibrate a worker with --url"
    )]
    NoPool,
    #[error("it gives no usable profile: {0}")]
    Unusable(String),
}

#[derive(Debug, Clone)]
pub(crate) struct Config {
    whole: Value,
    /// What transformers takes for the keys that a family's published configs leave out.
    defaults: Value,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        let json = python_json::with_nulls_for(&["NaN", "Infinity", "-Infinity"], text.as_bytes());
        let whole = serde_json::from_slice(&json)?;
        let mut config = Self { whole, defaults: Value::Null };
        if config.is_family(&["gemma3"]) {
            config.defaults = json!({"vocab_size": 262_208, "num_attention_heads": 8, "head_dim": 256,
                "num_key_value_heads": 4, "max_position_embeddings": 131_072, "tie_word_embeddings": true});
        }
        Ok(config)
    }

    /// The longest request that the model is made for, with any YaRN scaling.
    pub fn context_length(&self) -> Option<u32> {
        let keys = [
            "max_position_embeddings",
            "n_positions",
            "max_seq_len",
            "seq_length",
            "max_sequence_length",
        ];
        let scaled = ["rope_scaling", "rope_parameters"].into_iter().find_map(|key| {
            let rope = self.get(key);
            Some(positive(&rope["original_max_position_embeddings"])? * positive(&rope["factor"])?)
        });
        let longest = self.number(&keys)?.max(scaled.unwrap_or(0.0));
        Some(longest.min(MOST) as u32)
    }

    pub fn is_quantized(&self) -> bool {
        !self.get("quantization_config").is_null()
    }

    /// A key of the language model, which a multimodal model nests, or else of the whole.
    pub(super) fn get(&self, key: &str) -> &Value {
        let nested =
            ["text_config", "llm_config", "language_config"].map(|part| &self.whole[part][key]);
        let mut given = nested.into_iter().chain([&self.whole[key]]);
        given.find(|value| !value.is_null()).unwrap_or(&self.defaults[key])
    }

    /// The first of the keys that holds a positive number.
    pub(super) fn number(&self, keys: &[&str]) -> Option<f64> {
        keys.iter().find_map(|key| positive(self.get(key)))
    }

    pub(super) fn required(&self, keys: &[&str]) -> Result<f64, ConfigError> {
        self.number(keys).ok_or_else(|| ConfigError::Missing(keys[0].to_owned()))
    }

    pub(super) fn is_on(&self, key: &str) -> bool {
        *self.get(key) == true
    }

    pub(super) fn is_family(&self, families: &[&str]) -> bool {
        let kind = self.get("model_type").as_str().unwrap_or_default();
        families.iter().any(|family| kind.starts_with(family))
    }

    pub(super) fn has_sliding_window(&self) -> bool {
        self.number(&["sliding_window"]).is_some() && *self.get("use_sliding_window") != false
    }

    /// Some hybrid models spell their layers' types as a word, with a letter for each.
    pub(super) fn layer_letter(&self, layer: usize) -> Option<&str> {
        self.get("hybrid_override_pattern").as_str()?.get(layer..=layer)
    }

    /// Whether a layer is the last of each run of as many as the key says.
    pub(super) fn ends_a_period(&self, keys: &[&str], layer: usize) -> Option<bool> {
        Some((layer + 1).is_multiple_of(self.number(keys)?.ceil() as usize))
    }
}

pub(super) fn positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number > 0.0 && number <= MOST)
}

pub(super) fn lists(list: &Value, number: usize) -> bool {
    list.as_array().is_some_and(|list| list.iter().any(|item| *item == number))
}
