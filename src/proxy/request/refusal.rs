//! The requests that the proxy answers itself, each with a message that names the setting.

use std::time::Duration;

use crate::wire::MAX_VALUES;

#[derive(Debug, Clone, PartialEq, thiserror::Error, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Refusal {
    #[error("a valid API key is needed, as a bearer token or in x-api-key")]
    Unauthorized,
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
    #[error("the body did not arrive within {0:?} (--upload-timeout-secs)")]
    SlowUpload(Duration),
    #[error("the body could not be read")]
    BrokenUpload,
    #[error("request bodies in memory are at the limit of {0} bytes (--max-buffered-bytes)")]
    BufferFull(usize),
    #[error(
        "{0} requests are in flight (--max-concurrent-requests) and {1} are queued (--queue-size), which are the limits"
    )]
    QueueFull(usize, usize),
    #[error(
        "it was queued for the limit of {0:?} (--queue-timeout-secs, --max-concurrent-requests)"
    )]
    QueueTimeout(Duration),
    #[error("no worker that could serve this request is available")]
    NoWorker,
    #[error("the router is shutting down")]
    ShuttingDown,
}
