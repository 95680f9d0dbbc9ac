//! A pooled HTTP/1.1 client.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::uri::PathAndQuery;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self as pooled};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tower::ServiceExt;
use tower::util::MapResponse;

use super::reuse::{self, Tracked};
use super::{Address, Secret};

/// vLLM closes a connection that has been idle for 5 s, and doesn't say so.
const POOL_IDLE: Duration = Duration::from_secs(4);
/// A reply can be silent for many minutes, in which a host that has vanished would go unnoticed
/// and a NAT would forget the connection.
const KEEPALIVE: Duration = Duration::from_secs(15);
const MAX_PAGE_BYTES: usize = 16 << 20;

type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;
type Connector = MapResponse<HttpsConnector<HttpConnector>, fn(Stream) -> Tracked<Stream>>;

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
    pooled: pooled::Client<Connector, Full<Bytes>>,
    unpooled: pooled::Client<Connector, Full<Bytes>>,
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The innermost message, since hyper's outer ones only say which step failed.
pub(crate) fn root_cause(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

impl From<pooled::Error> for SendError {
    fn from(error: pooled::Error) -> Self {
        let mut io_errors =
            causes(&error).filter_map(|cause| cause.downcast_ref::<std::io::Error>());
        if io_errors.any(|cause| cause.kind() == std::io::ErrorKind::ConnectionRefused) {
            Self::Refused
        } else if error.is_connect() {
            Self::Connect(root_cause(&error))
        } else {
            Self::Broken(root_cause(&error))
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
        let connector: Connector =
            HttpsConnector::from((tcp, settings.tls.clone())).map_response(Tracked::new as _);
        let mut builder = pooled::Client::builder(TokioExecutor::new());
        Self {
            pooled: builder
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(POOL_IDLE)
                .build(connector.clone()),
            unpooled: builder.pool_max_idle_per_host(0).build(connector),
        }
    }

    /// Sends a request. If a pooled connection turns out to have been closed, which is nobody's
    /// fault, it is made again and sent once more on a new one.
    pub async fn send(
        &self,
        request: impl Fn() -> Result<Request<Bytes>, http::Error>,
    ) -> Result<Response<Incoming>, SendError> {
        let request = || {
            request()
                .map(|request| request.map(Full::new))
                .map_err(|error| SendError::Connect(error.to_string()))
        };
        let response = match self.pooled.request(request()?).await {
            Err(error) if reuse::was_reused(&error) => self.unpooled.request(request()?).await?,
            outcome => outcome?,
        };
        reuse::note_reply(response.extensions());
        Ok(response)
    }

    /// Gets a page whole.
    pub async fn fetch(
        &self,
        address: &Address,
        path: &PathAndQuery,
        key: Option<&Secret>,
        timeout: Duration,
    ) -> Result<Bytes, FetchError> {
        let request = || {
            let mut request = Request::get(address.join(path)?).body(Bytes::new())?;
            request.headers_mut().extend(key.map(|key| (AUTHORIZATION, key.bearer())));
            Ok(request)
        };
        let fetching = async {
            let response = self.send(request).await?;
            let status = response.status();
            let page = Limited::new(response.into_body(), MAX_PAGE_BYTES).collect().await;
            let page = page.map_err(|error| SendError::Broken(root_cause(&*error)))?.to_bytes();
            if status.is_success() { Ok(page) } else { Err(FetchError::Status(status)) }
        };
        tokio::time::timeout(timeout, fetching).await.unwrap_or(Err(FetchError::Timeout(timeout)))
    }
}
