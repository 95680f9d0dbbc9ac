//! A model's `config.json`, in which each family has its own names for the same things.

use serde_json::Value;

/// Far beyond any model's widths and counts, and low enough that their products stay finite.
const MOST: f64 = 1e9;

#[derive(Debug, Clone)]
pub(crate) struct Config {
    whole: Value,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self, String> {
        // Python writes these, and JSON has no such words.
        let nulled = |text: String, word| text.replace(word, "null");
        let text = ["-Infinity", "Infinity", "NaN"].into_iter().fold(text.to_owned(), nulled);
        Ok(Self { whole: serde_json::from_str(&text).map_err(|error| error.to_string())? })
    }

    pub fn is_quantized(&self) -> bool {
        !self.get("quantization_config").is_null()
    }

    /// A key of the language model, which a multimodal model nests, or else of the whole.
    pub(super) fn get(&self, key: &str) -> &Value {
        let nested =
            ["text_config", "llm_config", "language_config"].map(|part| &self.whole[part][key]);
        nested.into_iter().find(|value| !value.is_null()).unwrap_or(&self.whole[key])
    }

    /// The first of the keys that holds a positive number.
    pub(super) fn number(&self, keys: &[&str]) -> Option<f64> {
        keys.iter().find_map(|key| positive(self.get(key)))
    }

    pub(super) fn required(&self, keys: &[&str]) -> Result<f64, String> {
        self.number(keys)
            .ok_or_else(|| format!("`{}` is missing, or is not a positive number", keys[0]))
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
