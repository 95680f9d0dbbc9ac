//! What vLLM's NixlConnector does between two workers, over a side channel of our own.
//!
//! A decode worker claims a prompt's blocks by a request that it keeps open while it needs them. That
//! stands for its renewals of the lease, and closing it frees them.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use foldhash::HashMap;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderName, Method, StatusCode};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::worker::{EngineDriver, Generation};
use crate::prefix::Prefix;
use crate::transport::{Address, Call, Client, ClientSettings, ReplyBody, client_tls};
use crate::wire::ApiError;

pub(super) const ROUTE: &str = "/mock/kv/{engine}/{request}";
const LEASE: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The hash of the prompt whose blocks are claimed. There is none if they have been freed.
const PROMPT: HeaderName = HeaderName::from_static("x-mock-prompt");

/// A request's `kv_transfer_params`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Parameters {
    pub do_remote_decode: Option<bool>,
    pub do_remote_prefill: Option<bool>,
    remote_engine_id: Option<String>,
    remote_request_id: Option<String>,
    remote_host: Option<IpAddr>,
    remote_port: Option<u16>,
    pub remote_prefill_cached_tokens: Option<u32>,
}

impl Parameters {
    /// They are read apart from the rest, since a request that is refused still has its blocks freed.
    pub fn of(body: &[u8]) -> Self {
        const KEY: &str = "kv_transfer_params";
        let read = || {
            memchr::memmem::find(body, KEY.as_bytes())?;
            let members: HashMap<String, &RawValue> = serde_json::from_slice(body).ok()?;
            serde_json::from_str(members.get(KEY)?.get()).ok()
        };
        read().unwrap_or_default()
    }
}

/// One worker's part in transfers.
pub(super) struct Connector {
    address: SocketAddr,
    engine_id: String,
    /// The blocks that are pinned and not yet claimed, with their prompts' hashes.
    offers: Mutex<HashMap<String, (Generation, u64)>>,
    pub expired: AtomicU64,
    client: OnceLock<Option<Client>>,
}

impl Connector {
    pub fn at(address: SocketAddr) -> Self {
        Self {
            address,
            engine_id: format!("{:016x}", rand::random::<u64>()),
            offers: Mutex::default(),
            expired: 0.into(),
            client: OnceLock::new(),
        }
    }
}

/// The blocks that a request will leave for a decode worker.
pub(super) struct Offer {
    pub worker: Arc<EngineDriver>,
    pub prefix: Prefix,
}

impl Offer {
    /// Keeps the ended request's blocks for the lease, and returns the parameters that lead to them.
    pub fn make(self, generation: Generation, cached_tokens: u32) -> Value {
        let Self { worker, prefix } = self;
        let name = format!("{:016x}", rand::random::<u64>());
        let parameters = json!({
            "do_remote_prefill": true, "do_remote_decode": false,
            "remote_block_ids": [Vec::from_iter(1..=prefix.blocks().len())],
            "remote_engine_id": worker.connector.engine_id, "remote_request_id": name,
            "remote_host": worker.connector.address.ip(),
            "remote_port": worker.connector.address.port(),
            "tp_size": 1, "remote_num_tokens": prefix.tokens(),
            "remote_prefill_cached_tokens": cached_tokens,
        });
        let offered = (generation, prefix.hash().unwrap_or(0));
        worker.connector.offers.lock().insert(name.clone(), offered);
        tokio::spawn(async move {
            worker.clock.sleep_until(worker.clock.now() + LEASE).await;
            let unclaimed = worker.connector.offers.lock().remove(&name);
            worker.connector.expired.fetch_add(unclaimed.is_some().into(), Ordering::Relaxed);
        });
        parameters
    }
}

/// The prefill worker's end of the side channel.
pub(super) async fn lend(
    State(worker): State<Arc<EngineDriver>>,
    Path((engine, request)): Path<(String, String)>,
) -> Response {
    if engine != worker.connector.engine_id {
        return StatusCode::NOT_FOUND.into_response();
    }
    let offered = worker.connector.offers.lock().remove(&request);
    let headers = HeaderMap::from_iter(offered.as_ref().map(|&(_, hash)| (PROMPT, hash.into())));
    let holding = stream::once(async move {
        let _pinned = offered;
        std::future::pending::<Result<Bytes, Infallible>>().await
    });
    (headers, Body::from_stream(stream::iter([Ok(Bytes::from_static(b" "))]).chain(holding)))
        .into_response()
}

/// A decode worker's hold on a prefill worker's blocks.
pub(super) struct Claim {
    channel: ReplyBody,
    prompt: Option<u64>,
}

/// vLLM says no more than this of a transfer that failed.
pub(super) fn failure() -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError", "Internal server error")
}

impl Claim {
    /// `None` if the prefill worker is gone.
    pub async fn open(worker: &EngineDriver, parameters: &Parameters) -> Option<Self> {
        let new_client = || {
            let tls = client_tls(None).ok()?;
            Some(Client::new(&ClientSettings { connect_timeout: CONNECT_TIMEOUT, tls }))
        };
        let client = worker.connector.client.get_or_init(new_client).as_ref()?;
        let Parameters { remote_engine_id, remote_request_id, remote_host, .. } = parameters;
        let socket = SocketAddr::new((*remote_host)?, parameters.remote_port?);
        let path =
            format!("/mock/kv/{}/{}", remote_engine_id.as_ref()?, remote_request_id.as_ref()?);
        let call = Call {
            address: &Address::of_socket(socket),
            method: &Method::GET,
            path: &path.parse().ok()?,
            headers: &HeaderMap::new(),
            body: &Bytes::new(),
        };
        let reply = client.send(call).await.ok().filter(|reply| reply.status().is_success())?;
        let prompt = reply.headers().get(PROMPT).and_then(|hash| hash.to_str().ok()?.parse().ok());
        Some(Self { channel: reply.into_body(), prompt })
    }

    /// Nothing in vLLM checks this. The blocks may have been freed, or be those of another prompt.
    pub fn is_for(&self, prefix: &Prefix) -> bool {
        self.prompt == prefix.hash()
    }

    /// Holds the blocks until the request's first token. False if the prefill worker dies first.
    pub async fn pull_for(mut self, generation: &mut Generation) -> bool {
        let broken = async { while let Some(Ok(_)) = self.channel.frame().await {} };
        tokio::select! {
            biased;
            () = generation.begun() => true,
            () = broken => false,
        }
    }
}
