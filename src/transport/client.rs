//! A pooled HTTP/1.1 client.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper_util::client::legacy::connect::HttpConnector;
use tokio_rustls::TlsConnector;
use tower::{BoxError, ServiceExt};

use super::connection::{Connection, NoReply, Opening};
use super::framing::Framing;
use super::pool::Pool;
use super::{Address, ReplyBody, Secret};

/// A reply can be silent for many minutes, in which a host that has vanished would go unnoticed
/// and a NAT would forget the connection.
pub(super) const KEEPALIVE: Duration = Duration::from_secs(15);
pub(super) const KEEPALIVE_PROBES: u32 = 3;
/// `ENFILE` and `EMFILE`, which have these numbers on every Unix.
const OUT_OF_FILES: [i32; 2] = [23, 24];
/// A connection that breaks later than this was not already closed: the request may have run.
const CLOSED_WITHIN: Duration = Duration::from_secs(1);
const MAX_PAGE_BYTES: usize = 16 << 20;

#[derive(Debug, Clone)]
pub(crate) struct ClientSettings {
    pub connect_timeout: Duration,
    pub tls: Arc<rustls::ClientConfig>,
}

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum SendError {
    /// Nothing listens there, so whatever ran there has lost its state.
    #[error("connection refused")]
    Refused,
    #[error("cannot connect: {0}")]
    Connect(String),
    /// Our own lack, which says nothing of the server.
    #[error("cannot connect, since warmlane has too many open files: raise its `ulimit -n`")]
    OutOfFiles,
    /// The server may have begun on the request.
    #[error("the connection broke: {0}")]
    Broken(String),
}

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum FetchError {
    #[error(transparent)]
    Send(#[from] SendError),
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    #[error("it answered {0}")]
    Status(StatusCode),
}

/// Its connections run on the runtime that first used them, so each thread makes its own.
#[derive(Debug, Clone)]
pub(crate) struct Client {
    tcp: HttpConnector,
    settings: ClientSettings,
    pool: Arc<Pool>,
}

/// A request. Its headers leave out the host and the length.
#[derive(Debug)]
pub(crate) struct Call<'a> {
    pub address: &'a Address,
    pub method: &'a Method,
    pub path: &'a PathAndQuery,
    pub headers: &'a HeaderMap,
    pub body: &'a Bytes,
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The innermost message, since hyper's outer ones only say which step failed.
pub(crate) fn root_cause(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

impl SendError {
    fn of_connecting(error: BoxError) -> Self {
        let io_error = causes(&*error).filter_map(|cause| cause.downcast_ref::<io::Error>()).last();
        match io_error.map(|error| (error.kind(), error.raw_os_error())) {
            Some((io::ErrorKind::ConnectionRefused, _)) => Self::Refused,
            Some((_, Some(code))) if OUT_OF_FILES.contains(&code) => Self::OutOfFiles,
            _ => Self::Connect(root_cause(&*error)),
        }
    }

    fn broken(error: &io::Error) -> Self {
        Self::Broken(root_cause(error))
    }
}

impl Client {
    pub fn new(settings: &ClientSettings) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
        // No probe is sent while a request is unacknowledged, so that needs a limit of its own.
        #[cfg(target_os = "linux")]
        tcp.set_tcp_user_timeout(Some(KEEPALIVE * (1 + KEEPALIVE_PROBES)));
        // This divides the time among a name's addresses.
        tcp.set_connect_timeout(Some(settings.connect_timeout));
        Self { tcp, settings: settings.clone(), pool: Pool::new() }
    }

    /// Sends a request. If a pooled connection turns out to have been closed, which is nobody's
    /// fault, it is sent once more on a new one.
    pub async fn send(&self, call: Call<'_>) -> Result<Response<ReplyBody>, SendError> {
        self.send_with(call, || None).await
    }

    /// The same, with a body that is good for one write. `other_body` is asked each time that a
    /// connection is ready, and what it gives takes the place of the call's.
    pub async fn send_with(
        &self,
        call: Call<'_>,
        mut other_body: impl FnMut() -> Option<Bytes>,
    ) -> Result<Response<ReplyBody>, SendError> {
        let idle = self.pool.to(call.address);
        let mut pooled = idle.take();
        let mut first_failure = None;
        loop {
            let (mut connection, is_reused) = match pooled.take() {
                Some(connection) => (connection, true),
                // Boxed, or every request would carry room for a TLS handshake.
                None => match Box::pin(self.connect(call.address)).await {
                    Ok(connection) => (connection, false),
                    // The request may be what killed the server, so it mustn't pass for unsent.
                    Err(error) => return Err(first_failure.unwrap_or(error)),
                },
            };
            let sent = Instant::now();
            let body = other_body();
            let call = Call { body: body.as_ref().unwrap_or(call.body), ..call };
            match connection.exchange(&call).await {
                Ok(Opening { head, rest, is_reusable }) => {
                    let framing = Framing::of(&head, call.method);
                    let framing = framing.map_err(|error| SendError::broken(&error))?;
                    let idle = is_reusable.then_some(idle);
                    return Ok(head.map(|()| ReplyBody::new(connection, idle, framing, &rest)));
                }
                Err(NoReply { cause, had_begun: false })
                    if is_reused && sent.elapsed() < CLOSED_WITHIN =>
                {
                    first_failure = Some(SendError::broken(&cause));
                }
                Err(NoReply { cause, .. }) => return Err(SendError::broken(&cause)),
            }
        }
    }

    /// The time limit covers the look-up and the handshake too.
    async fn connect(&self, address: &Address) -> Result<Connection, SendError> {
        let connecting = async {
            let socket = self.tcp.clone().oneshot(address.origin()?).await?.into_inner();
            let Some(name) = address.tls_name() else { return Ok(Connection(Box::new(socket))) };
            let tls = TlsConnector::from(self.settings.tls.clone());
            Ok(Connection(Box::new(tls.connect(name.to_owned().try_into()?, socket).await?)))
        };
        let limit = self.settings.connect_timeout;
        match tokio::time::timeout(limit, connecting).await {
            Ok(outcome) => outcome.map_err(SendError::of_connecting),
            Err(_) => Err(SendError::Connect(format!("no answer within {limit:?}"))),
        }
    }

    /// Gets a page whole.
    pub async fn fetch(
        &self,
        address: &Address,
        path: &PathAndQuery,
        key: Option<&Secret>,
        timeout: Duration,
    ) -> Result<Bytes, FetchError> {
        let headers = &key.map(|key| (AUTHORIZATION, key.bearer())).into_iter().collect();
        let call = Call { address, method: &Method::GET, path, headers, body: &Bytes::new() };
        self.read_whole(call, timeout).await
    }

    /// Posts JSON, and gets the reply whole.
    pub async fn post(
        &self,
        address: &Address,
        path: &PathAndQuery,
        body: Bytes,
        key: Option<&Secret>,
        timeout: Duration,
    ) -> Result<Bytes, FetchError> {
        let json = (CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let key = key.map(|key| (AUTHORIZATION, key.bearer()));
        let headers = &key.into_iter().chain([json]).collect();
        self.read_whole(
            Call { address, method: &Method::POST, path, headers, body: &body },
            timeout,
        )
        .await
    }

    pub async fn read_whole(&self, call: Call<'_>, timeout: Duration) -> Result<Bytes, FetchError> {
        let fetching = async {
            let response = self.send(call).await?;
            let status = response.status();
            let page = Limited::new(response.into_body(), MAX_PAGE_BYTES).collect().await;
            let page = page.map_err(|error| SendError::Broken(root_cause(&*error)))?.to_bytes();
            if status.is_success() { Ok(page) } else { Err(FetchError::Status(status)) }
        };
        tokio::time::timeout(timeout, fetching).await.unwrap_or(Err(FetchError::Timeout(timeout)))
    }
}
