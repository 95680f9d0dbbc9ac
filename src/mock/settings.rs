//! What a mock worker is.

use crate::engine::Profile;

pub(crate) const DEFAULT_MODEL: &str = "mock";

/// Whose routes, metrics and checks it has. The scheduler is vLLM's in either case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum EngineKind {
    Vllm,
    Sglang,
}

#[derive(Debug, Clone)]
pub(crate) struct MockSettings {
    pub profile: Profile,
    pub model: String,
    pub engine: EngineKind,
    /// Where a reply stops by itself. With none, it runs to the request's limit.
    pub output_tokens: Option<u32>,
    pub api_key: Option<String>,
}

impl MockSettings {
    pub fn of(profile: Profile) -> Self {
        let model = DEFAULT_MODEL.to_owned();
        Self { profile, model, engine: EngineKind::Vllm, output_tokens: None, api_key: None }
    }

    pub(super) fn is_sglang(&self) -> bool {
        self.engine == EngineKind::Sglang
    }
}
