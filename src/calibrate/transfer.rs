//! Times the transfer of a prompt's KV from a prefill worker.

use bytes::Bytes;
use http::uri::PathAndQuery;

use super::probes::seconds_to_first_token;
use crate::experiment::failure::Failure;
use crate::load::{Forced, Probe, Target, forced_completion};
use crate::runtime::clock::Clock;
use crate::trace::TokenRange;
use crate::transport::Address;
use crate::wire::{Api, TransferParameters, prefill_body};

/// The first transfer pays for the workers' handshake, and noise only adds, so the quickest counts.
const TRIES: usize = 3;
static COMPLETIONS: PathAndQuery = PathAndQuery::from_static("/v1/completions");

/// The seconds for each token that a pulled prompt takes beyond one that is cached.
pub(super) async fn seconds_per_token(
    decode: &Target,
    prefill: &Address,
    ids: TokenRange,
    tokens: u32,
) -> Result<f64, Failure> {
    tracing::info!("timing transfers of {tokens} tokens");
    let clock = Clock::start(1.0);
    let first_token = async |body: Bytes| {
        let measured = decode.measure(Probe::forced(Api::Completions, body, 1), clock).await;
        match &measured.error {
            Some(error) => Err(Failure::Server(format!("a transfer failed: {}", error.message))),
            None => Ok(seconds_to_first_token(&measured)),
        }
    };
    let mut pulled = f64::INFINITY;
    let mut cached = f64::INFINITY;
    for _ in 0..TRIES {
        let reply = Forced::with_usage(decode.access.model.as_deref(), 1);
        let body = forced_completion(reply, ids.draw(rand::random()), tokens);
        let second_leg = parameters(decode, prefill, &body).await?.decode_body(&body);
        pulled = pulled.min(first_token(second_leg.unwrap_or_default().into()).await?);
        cached = cached.min(first_token(body).await?);
    }
    // A time of 0 would stand for one that was never measured.
    Ok((pulled - cached).max(1e-6) / f64::from(tokens))
}

async fn parameters(
    decode: &Target,
    prefill: &Address,
    body: &[u8],
) -> Result<TransferParameters, Failure> {
    let first_leg = prefill_body(Api::Completions, body).unwrap_or_default().into();
    let access = &decode.access;
    let reply = decode.client.post(
        prefill,
        &COMPLETIONS,
        first_leg,
        access.key.as_ref(),
        access.token_timeout,
    );
    let reply = reply.await.map_err(|error| Failure::Server(format!("{prefill}: {error}")))?;
    TransferParameters::in_reply(&reply).ok_or_else(|| {
        Failure::Server(format!(
            "{prefill} gave no kv_transfer_params: start both workers with vLLM's NixlConnector"
        ))
    })
}
