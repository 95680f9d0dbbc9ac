//! Finds out, before a run, whether a server is there and what it serves.

use std::time::Duration;

use http::StatusCode;
use http::uri::PathAndQuery;

use crate::transport::{Address, Client, FetchError, Secret};
use crate::wire::parse_models;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(crate) enum DiscoveryError {
    #[error("{0} is not ready: {1}")]
    NotReady(Address, FetchError),
    #[error("{0} answered {1}: give its key with --api-key")]
    NeedsKey(Address, StatusCode),
    #[error("{address} does not serve the model `{wanted}`: choose one of {served} with --model")]
    UnknownModel { address: Address, wanted: String, served: String },
}

/// What some servers all serve. Anything that they didn't say is `None`.
#[derive(Debug, Clone, Default)]
pub(crate) struct Served {
    pub model: Option<String>,
    pub max_tokens: Option<u32>,
    pub vocabulary: Option<u32>,
    /// They are all warmlane's own mock.
    pub is_mock: bool,
}

/// A router goes on answering when its workers are gone, and only this route says so.
pub(super) async fn check_readiness(
    client: &Client,
    router: &Address,
    key: Option<&Secret>,
) -> Result<(), DiscoveryError> {
    match client.fetch(router, &PathAndQuery::from_static("/readiness"), key, TIMEOUT).await {
        Err(error @ FetchError::Status(StatusCode::SERVICE_UNAVAILABLE)) => {
            Err(DiscoveryError::NotReady(router.clone(), error))
        }
        _ => Ok(()),
    }
}

/// With no model wanted, the first server's first is taken.
pub(crate) async fn discover(
    client: &Client,
    addresses: &[Address],
    key: Option<&Secret>,
    wanted: Option<&str>,
) -> Result<Served, DiscoveryError> {
    let ask = async |address: &Address| {
        let page = async |path| {
            client.fetch(address, &PathAndQuery::from_static(path), key, TIMEOUT).await
        };
        let models = page("/v1/models").await;
        // A server may list its models while it is still loading them.
        if models.is_ok()
            && let Err(loading @ FetchError::Status(StatusCode::SERVICE_UNAVAILABLE)) =
                page("/health").await
        {
            return Err(loading);
        }
        models
    };
    let pages = futures_util::future::join_all(addresses.iter().map(ask)).await;
    let mut served =
        Served { model: wanted.map(str::to_owned), is_mock: true, ..Served::default() };
    for (address, page) in addresses.iter().cloned().zip(pages) {
        let models = match page {
            Ok(page) => parse_models(&page),
            Err(FetchError::Status(
                StatusCode::NOT_FOUND
                | StatusCode::METHOD_NOT_ALLOWED
                | StatusCode::NOT_IMPLEMENTED,
            )) => None,
            Err(FetchError::Status(
                status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN),
            )) => return Err(DiscoveryError::NeedsKey(address, status)),
            Err(error) => return Err(DiscoveryError::NotReady(address, error)),
        };
        let Some(models) = models else {
            served.is_mock = false;
            continue;
        };
        let wanted = served.model.get_or_insert_with(|| models[0].id.clone()).clone();
        let Some(model) = models.iter().find(|model| model.names().any(|name| name == wanted))
        else {
            let names: Vec<_> = models.iter().map(|model| format!("`{}`", model.id)).collect();
            return Err(DiscoveryError::UnknownModel { address, wanted, served: names.join(", ") });
        };
        let least = |a: Option<u32>, b: Option<u32>| a.into_iter().chain(b).min();
        // An adapter's entry has no limit of its own.
        served.max_tokens = least(served.max_tokens, model.max_tokens.or(models[0].max_tokens));
        served.vocabulary = least(served.vocabulary, model.vocabulary);
        served.is_mock &= model.is_mock();
    }
    Ok(served)
}
