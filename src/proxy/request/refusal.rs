//! The requests that the proxy answers itself, each with a message that names the setting.

use std::time::Duration;

use strum::VariantNames;

use crate::dispatch::Denial;
use crate::wire::MAX_VALUES;

/// The most of a client's own text, such as a model's name, that is ever shown.
const MOST_SHOWN_BYTES: usize = 200;

pub(crate) fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MOST_SHOWN_BYTES)]
}

#[derive(Debug, Clone, PartialEq, thiserror::Error, strum::IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Refusal {
    #[error("a valid API key is needed, as a bearer token or in x-api-key")]
    Unauthorized,
    #[error("a web page may use the workers' --api-key only with one of the --client-api-keys")]
    WebPage,
    #[error(
        "there is no such route here: --port has those for clients, and --prometheus-port the rest"
    )]
    UnknownRoute,
    #[error("this route doesn't take that method")]
    WrongMethod,
    #[error("WebSockets are not served: send the request over HTTP")]
    #[strum(serialize = "websocket")]
    WebSocket,
    #[error("name the session, as in /finish_session?session_id=NAME")]
    NoSessionId,
    #[error("The model `{0}` does not exist: no worker serves it. /v1/models lists those that do.")]
    UnknownModel(String),
    #[error("the body is larger than the limit of {0} bytes (--max-payload-size)")]
    BodyTooLarge(usize),
    #[error("the body's JSON is nested deeper than the limit of {0} (--max-json-depth)")]
    TooDeep(usize),
    #[error(
        "the body's JSON has more than the limit of {MAX_VALUES} values, a list of numbers counting as one"
    )]
    TooManyValues,
    #[error("the body's JSON must be in UTF-8")]
    NotUtf8,
    #[error(
        "a client may not send kv_transfer_params or ec_transfer_params, which name a host for a worker to dial (--allow-kv-transfer-params)"
    )]
    TransferParams,
    #[error("the body did not arrive within {0:?} (--upload-timeout-secs)")]
    SlowUpload(Duration),
    #[error("the body could not be read")]
    BrokenUpload,
    #[error("request bodies in memory are at the limit of {0} bytes (--max-buffered-bytes)")]
    BufferFull(usize),
    #[error(transparent)]
    Denied(#[from] Denial),
}

impl Refusal {
    /// The dispatcher knows a model only by its hash, and the client should see its name.
    pub fn of(denial: Denial, model: Option<&str>) -> Self {
        match (denial, model) {
            (Denial::UnknownModel, Some(model)) => Self::UnknownModel(shortened(model).to_owned()),
            _ => Self::Denied(denial),
        }
    }

    /// Its word in the metrics and the logs.
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Denied(denial) => denial.into(),
            own => own.into(),
        }
    }

    pub fn causes() -> impl Iterator<Item = &'static str> {
        let own = Self::VARIANTS.iter().filter(|&&cause| cause != "denied");
        own.chain(Denial::VARIANTS).copied()
    }
}
