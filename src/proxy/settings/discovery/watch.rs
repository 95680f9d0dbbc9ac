//! A watch on a Kubernetes API server, which is a reply that never ends, with an event to a line.

use bytes::Bytes;
use futures_util::StreamExt;
use http::header::AUTHORIZATION;
use http::uri::PathAndQuery;
use http::{HeaderMap, Method};
use http_body_util::BodyExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::transport::{Address, Call, Client, ClientSettings, FetchError, Secret};

/// etcd stores no object over 1.5 MiB.
const MAX_EVENT_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
#[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
enum Event<T> {
    #[serde(alias = "ADDED")]
    Modified(T),
    Deleted(T),
    /// It comes inside a reply with status 200.
    Error {
        message: String,
    },
}

pub(super) struct Watch {
    pub server: Address,
    pub path: PathAndQuery,
    pub client: ClientSettings,
    pub token: Option<Secret>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum WatchError {
    #[error(transparent)]
    Fetch(#[from] FetchError),
    #[error("it sent an error: {0}")]
    Reported(String),
    #[error("it sent something that is no event")]
    Unreadable,
    #[error("it ended the watch")]
    Ended,
}

impl Watch {
    /// Returns at the first change that `matters`, which is given the object and whether it still exists.
    pub async fn until<T: DeserializeOwned>(
        &self,
        matters: impl Fn(&T, bool) -> bool,
    ) -> Result<(), WatchError> {
        let headers =
            &HeaderMap::from_iter(self.token.iter().map(|token| (AUTHORIZATION, token.bearer())));
        let Self { server: address, path, .. } = self;
        let call = Call { address, method: &Method::GET, path, headers, body: &Bytes::new() };
        let response = Client::new(&self.client).send(call).await.map_err(FetchError::from)?;
        if !response.status().is_success() {
            return Err(FetchError::Status(response.status()).into());
        }
        let mut body = response.into_body().into_data_stream();
        let mut line = Vec::new();
        while let Some(Ok(bytes)) = body.next().await {
            for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(piece);
                if line.len() > MAX_EVENT_BYTES {
                    return Err(WatchError::Unreadable);
                }
                if !line.ends_with(b"\n") {
                    continue;
                }
                match serde_json::from_slice(&line).map_err(|_| WatchError::Unreadable)? {
                    Event::Modified(object) if matters(&object, true) => return Ok(()),
                    Event::Deleted(object) if matters(&object, false) => return Ok(()),
                    Event::Error { message } => return Err(WatchError::Reported(message)),
                    Event::Modified(_) | Event::Deleted(_) => line.clear(),
                }
            }
        }
        Err(WatchError::Ended)
    }
}
