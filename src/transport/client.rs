//! A pooled HTTP/1.1 client.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{AUTHORIZATION, HOST};
use http::uri::PathAndQuery;
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector};
use hyper_util::client::legacy::connect::HttpConnector;
use tower::{BoxError, ServiceExt};

use super::pool::{Connection, Pool};
use super::{Address, ReplyBody, Secret};

/// A reply can be silent for many minutes, in which a host that has vanished would go unnoticed
/// and a NAT would forget the connection.
const KEEPALIVE: Duration = Duration::from_secs(15);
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
    tls: Arc<rustls::ClientConfig>,
    pool: Arc<Pool>,
}

/// A request, which may have to be sent twice.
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
    fn of_connecting(error: impl Into<BoxError>) -> Self {
        let error = error.into();
        let mut io_errors =
            causes(&*error).filter_map(|cause| cause.downcast_ref::<std::io::Error>());
        match io_errors.any(|cause| cause.kind() == std::io::ErrorKind::ConnectionRefused) {
            true => Self::Refused,
            false => Self::Connect(root_cause(&*error)),
        }
    }
}

impl Client {
    pub fn new(settings: &ClientSettings) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        tcp.set_keepalive_retries(Some(3));
        tcp.set_connect_timeout(Some(settings.connect_timeout));
        Self { tcp, tls: settings.tls.clone(), pool: Pool::new() }
    }

    /// Sends a request. If a pooled connection turns out to have been closed, which is nobody's
    /// fault, it is sent once more on a new one.
    pub async fn send(&self, call: Call<'_>) -> Result<Response<ReplyBody>, SendError> {
        let idle = self.pool.to(call.address);
        let mut pooled = idle.take();
        loop {
            let mut request = Request::new(Full::new(call.body.clone()));
            *request.method_mut() = call.method.clone();
            *request.uri_mut() =
                call.address.target(call.path).map_err(SendError::of_connecting)?;
            request.headers_mut().clone_from(call.headers);
            request.headers_mut().insert(HOST, idle.host.clone());
            let (mut connection, is_reused) = match pooled.take() {
                Some(connection) => (connection, true),
                // Boxed, or every request would carry room for a TLS handshake.
                None => (Box::pin(self.connect(call.address)).await?, false),
            };
            let sent = Instant::now();
            match connection.send_request(request).await {
                Ok(reply) => return Ok(reply.map(|body| ReplyBody::new(body, connection, idle))),
                Err(_) if is_reused && sent.elapsed() < CLOSED_WITHIN => {}
                Err(error) => return Err(SendError::Broken(root_cause(&error))),
            }
        }
    }

    async fn connect(&self, address: &Address) -> Result<Connection, SendError> {
        let origin = address.origin().map_err(SendError::of_connecting)?;
        let (tcp, tls) = (self.tcp.clone(), self.tls.clone());
        let connector = match address.found_as() {
            None => HttpsConnector::from((tcp, tls)),
            Some(name) => {
                let name = name.to_owned().try_into().map_err(SendError::of_connecting)?;
                HttpsConnector::new(tcp, tls, false, Arc::new(FixedServerNameResolver::new(name)))
            }
        };
        let stream = connector.oneshot(origin).await.map_err(SendError::of_connecting)?;
        let (connection, driver) = hyper::client::conn::http1::handshake(stream)
            .await
            .map_err(SendError::of_connecting)?;
        tokio::spawn(driver);
        Ok(connection)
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
        let fetching = async {
            let response = self
                .send(Call { address, method: &Method::GET, path, headers, body: &Bytes::new() })
                .await?;
            let status = response.status();
            let page = Limited::new(response.into_body(), MAX_PAGE_BYTES).collect().await;
            let page = page.map_err(|error| SendError::Broken(root_cause(&*error)))?.to_bytes();
            if status.is_success() { Ok(page) } else { Err(FetchError::Status(status)) }
        };
        tokio::time::timeout(timeout, fetching).await.unwrap_or(Err(FetchError::Timeout(timeout)))
    }
}
