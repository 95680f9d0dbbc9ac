//! The routes that a worker answers, and how each one's bodies are read.

use std::borrow::Cow;

use crate::proxy::settings::Settings;
use crate::wire::Api;

pub(super) const SGLANG_GENERATE: &str = "/generate";
/// SageMaker's one route for every API.
const INVOCATIONS: &str = "/invocations";

const WITH_TRANSFERS: [(&str, Api); 5] = [
    ("/v1/completions", Api::Completions),
    ("/v1/chat/completions", Api::Chat),
    ("/v1/responses", Api::Responses),
    ("/v1/messages", Api::Messages),
    ("/inference/v1/generate", Api::Generate),
];

const OF_ONE_API: [(&str, Api); 21] = [
    ("/v1/chat/completions/batch", Api::Chat),
    ("/cohere/v2/chat", Api::Chat),
    (SGLANG_GENERATE, Api::Generate),
    ("/v1/embeddings", Api::Pooling),
    ("/v2/embed", Api::Pooling),
    ("/score", Api::Pooling),
    ("/v1/score", Api::Pooling),
    ("/generative_scoring", Api::Pooling),
    ("/rerank", Api::Pooling),
    ("/v1/rerank", Api::Pooling),
    ("/v2/rerank", Api::Pooling),
    ("/pooling", Api::Pooling),
    ("/classify", Api::Pooling),
    ("/v1/classify", Api::Pooling),
    ("/v1/messages/count_tokens", Api::Other),
    ("/v1/chat/completions/render", Api::Other),
    ("/v1/completions/render", Api::Other),
    ("/v1/audio/transcriptions", Api::Other),
    ("/v1/audio/translations", Api::Other),
    ("/tokenize", Api::Other),
    ("/detokenize", Api::Other),
];

#[derive(Clone)]
pub(crate) struct Route {
    pub(super) path: Cow<'static, str>,
    /// `None` if only the body can tell.
    pub(super) api: Option<Api>,
    /// It streams only when asked to, in server-sent events, among which a keep-alive does no harm.
    pub(super) is_known: bool,
    /// vLLM can hand a prompt's KV over on it.
    pub(super) can_be_split: bool,
    /// The id in the path, on the routes that have one.
    pub(super) stored_response: Option<String>,
}

impl Route {
    pub(super) fn new(path: &'static str, api: impl Into<Option<Api>>) -> Self {
        Self {
            path: path.into(),
            api: api.into(),
            is_known: true,
            can_be_split: false,
            stored_response: None,
        }
    }

    pub(super) fn built_in() -> impl Iterator<Item = Self> {
        let of_one_api = OF_ONE_API.into_iter().map(|(path, api)| Self::new(path, api));
        let with_transfers =
            WITH_TRANSFERS.map(|(path, api)| Self { can_be_split: true, ..Self::new(path, api) });
        with_transfers.into_iter().chain(of_one_api).chain([Self::new(INVOCATIONS, None)])
    }

    pub(super) fn extra(path: &str, settings: &Settings) -> Option<Self> {
        let path = settings.extra_routes.iter().find(|route| route.0 == path)?.0.clone().into();
        Some(Self { path, api: None, is_known: false, can_be_split: false, stored_response: None })
    }

    pub fn at(path: &str, settings: &Settings) -> Option<Self> {
        Self::built_in().find(|route| route.path == path).or_else(|| Self::extra(path, settings))
    }
}
