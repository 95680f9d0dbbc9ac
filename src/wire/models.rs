//! A server's `/v1/models` page.

use serde_json::Value;

/// The `root` by which our mock's model can be told from a real one.
pub(crate) const MOCK_ROOT: &str = "warmlane/mock";

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Model {
    pub id: String,
    pub aliases: Vec<String>,
    pub max_tokens: Option<u32>,
    pub vocabulary: Option<u32>,
    /// The entry as the server wrote it.
    pub entry: Value,
}

impl Model {
    pub fn is_mock(&self) -> bool {
        self.entry["root"] == MOCK_ROOT
    }

    /// Whether it is a LoRA adapter of another entry.
    pub fn is_adapter(&self) -> bool {
        self.entry["parent"].is_string()
    }

    pub fn is_sglangs(&self) -> bool {
        self.entry["owned_by"] == "sglang"
    }

    /// Whether two entries of one list are names of the same weights.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let root = &self.entry["root"];
        self.id == other.id
            || !self.is_adapter()
                && !other.is_adapter()
                && root.is_string()
                && *root == other.entry["root"]
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.id).chain(&self.aliases).map(String::as_str)
    }
}

/// `None` if the page isn't a list of at least one model.
pub(crate) fn parse_models(page: &[u8]) -> Option<Vec<Model>> {
    let page: Value = serde_json::from_slice(page).ok()?;
    let count = |value: &Value| u32::try_from(value.as_u64()?).ok().filter(|&count| count > 0);
    let model = |entry: &Value| {
        Some(Model {
            id: entry["id"].as_str()?.to_owned(),
            aliases: entry["aliases"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str)
                .map(str::to_owned)
                .collect(),
            // llama.cpp keeps these under `meta`.
            max_tokens: count(&entry["max_model_len"]).or_else(|| count(&entry["meta"]["n_ctx"])),
            vocabulary: count(&entry["meta"]["n_vocab"]),
            entry: entry.clone(),
        })
    };
    Some(page["data"].as_array()?.iter().filter_map(model).collect::<Vec<_>>())
        .filter(|models| !models.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_engines_pages_give_the_name_and_the_length_limit() {
        for page in ["models.json", "llama-cpp-models.json"] {
            let models = parse_models(&crate::wire::captured(page)).unwrap();
            assert_eq!((&*models[0].id, models[0].max_tokens), ("smol", Some(2048)));
        }
        assert_eq!(parse_models(br#"{"detail":"Not Found"}"#), None);
    }
}
