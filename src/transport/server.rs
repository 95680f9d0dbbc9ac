//! Listening, and serving HTTP/1.1 connections until told to stop.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::socket::Accepted;

/// Room for a burst of connections. The kernel lowers it to its own limit.
pub(super) const BACKLOG: u32 = 8192;
const LARGE_BUFFER_BYTES: usize = 256 << 10;
/// Also the limit on a request's headers, on every connection.
const SMALL_BUFFER_BYTES: usize = 16 << 10;

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {host}:{port}: {source}")]
pub(crate) struct BindError {
    host: String,
    port: u16,
    source: io::Error,
}

/// The address that [`bind`] would listen on.
pub(crate) fn resolve(host: &str, port: u16) -> Result<SocketAddr, BindError> {
    let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs();
    let first = addresses.and_then(|all| all.min().ok_or(io::ErrorKind::AddrNotAvailable.into()));
    first.map_err(|source| BindError { host: host.to_owned(), port, source })
}

/// A listener, and its address with the port that 0 turned out to mean.
pub(crate) fn bind(host: &str, port: u16) -> Result<(TcpListener, SocketAddr), BindError> {
    let address = resolve(host, port)?;
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?;
        let address = listener.local_addr()?;
        Ok((listener, address))
    };
    listen().map_err(|source| BindError { host: host.to_owned(), port, source })
}

/// The next connection. Running out of file descriptors passes, so it is waited out.
pub(crate) async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                // Without this each streamed token would wait for the last one's acknowledgement.
                let _ = stream.set_nodelay(true);
                return stream;
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    }
}

/// Serves an application on the connections that it is given.
pub(crate) struct Server {
    app: axum::Router,
    http: http1::Builder,
    tls: Option<TlsAcceptor>,
    /// How long a connection may take over a handshake or a request's headers, or lie idle.
    header_timeout: Duration,
    write_limit: Option<Duration>,
    connections: GracefulShutdown,
}

impl Server {
    pub fn new(
        app: axum::Router,
        tls: Option<Arc<rustls::ServerConfig>>,
        header_timeout: Duration,
    ) -> Self {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(header_timeout)
            .max_header_size(SMALL_BUFFER_BYTES);
        Self {
            app,
            http,
            tls: tls.map(TlsAcceptor::from),
            header_timeout,
            write_limit: None,
            connections: GracefulShutdown::new(),
        }
    }

    /// Closes a connection whose client takes nothing of a waiting reply for this long.
    pub fn with_write_limit(self, limit: Duration) -> Self {
        Self { write_limit: Some(limit), ..self }
    }

    fn take(&self, stream: TcpStream) -> (Accepted, http1::Builder) {
        let stream = Accepted::new(stream, self.write_limit);
        let mut http = self.http.clone();
        http.max_buf_size(if stream.is_roomy { LARGE_BUFFER_BYTES } else { SMALL_BUFFER_BYTES });
        (stream, http)
    }

    pub fn spawn(&self, stream: TcpStream) {
        let (stream, http) = self.take(stream);
        let app = self.app.clone();
        let watcher = self.connections.watcher();
        let Some(tls) = &self.tls else {
            tokio::spawn(serve(stream, app, http, watcher));
            return;
        };
        let handshake = tokio::time::timeout(self.header_timeout, tls.accept(stream));
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = handshake.await {
                serve(stream, app, http, watcher).await;
            }
        });
    }

    /// Serves a listener for as long as this is polled.
    pub async fn run(self, listener: TcpListener) {
        loop {
            self.spawn(accept(&listener).await);
        }
    }

    /// Serves a listener, without TLS, until `crash` is cancelled. It then resets every connection.
    pub async fn run_until_crash(self, listener: Arc<TcpListener>, crash: CancellationToken) {
        let mut connections = JoinSet::new();
        while let Some(stream) = crash.run_until_cancelled(accept(&listener)).await {
            let (mut stream, http) = self.take(stream);
            let service = TowerToHyperService::new(self.app.clone());
            // A token of its own spares each write the lock of the shared one.
            let crash = crash.child_token();
            connections.spawn(async move {
                tokio::select! {
                    biased;
                    () = crash.cancelled() => {}
                    _ = http.serve_connection(TokioIo::new(&mut stream), service) => return,
                }
                stream.reset();
            });
            while connections.try_join_next().is_some() {}
        }
        drop(listener);
        connections.join_all().await;
    }

    /// Closes each connection once it has finished its reply.
    pub async fn close(self) {
        self.connections.shutdown().await;
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    app: axum::Router,
    http: http1::Builder,
    watcher: Watcher,
) {
    let connection = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(app));
    if let Err(error) = watcher.watch(connection).await {
        tracing::debug!("a connection ended early: {error}");
    }
}
