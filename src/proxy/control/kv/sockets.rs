//! The two ZeroMQ sockets through which an engine's KV events come.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::proxy::settings::Link;
use crate::transport::zmtp::{self, Connection, Role};
use crate::wire::kv::{END_OF_REPLAY, Endpoint, Message};

/// For a connection, and for each message of a replay.
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub(super) enum SocketError {
    #[error("{0}: {1}")]
    Failed(Endpoint, zmtp::Error),
    #[error("{0} doesn't answer")]
    Silent(Endpoint),
    #[error("{0}: a second engine connected, and each needs a port of its own")]
    Shared(Endpoint),
    #[error("{0}: a message has no sequence number")]
    Unnumbered(Endpoint),
}

async fn promptly<T>(
    endpoint: &Endpoint,
    step: impl Future<Output = Result<T, zmtp::Error>>,
) -> Result<T, SocketError> {
    let outcome =
        timeout(TIMEOUT, step).await.map_err(|_| SocketError::Silent(endpoint.clone()))?;
    outcome.map_err(|error| SocketError::Failed(endpoint.clone(), error))
}

async fn dial(endpoint: &Endpoint, role: Role) -> Result<Connection, SocketError> {
    promptly(endpoint, Connection::dial(&endpoint.host, endpoint.port, role)).await
}

async fn listen(endpoint: &Endpoint) -> Result<TcpListener, SocketError> {
    promptly(endpoint, async { Ok(TcpListener::bind((&*endpoint.host, endpoint.port)).await?) })
        .await
}

fn numbered(endpoint: &Endpoint, frames: &[Bytes]) -> Result<Message, SocketError> {
    Message::of_frames(frames).ok_or_else(|| SocketError::Unnumbered(endpoint.clone()))
}

/// One connection to a publisher.
pub(super) struct Subscription {
    connection: Connection,
    /// Further engines that connect to where this one did.
    rivals: BoxStream<'static, Connection>,
    endpoint: Endpoint,
}

impl Subscription {
    /// When listening, this waits for as long as the engine takes to connect, and warns once
    /// if that is longer than `quiet`.
    pub async fn open(link: &Link, quiet: Duration) -> Result<Self, SocketError> {
        match link {
            Link::Connect(theirs) => Self::dial(theirs).await,
            Link::Listen(ours) => Ok(Self::accept(listen(ours).await?, ours, quiet).await),
            Link::Either(ours, theirs) => match listen(ours).await {
                Ok(listener) => Ok(Self::accept(listener, ours, quiet).await),
                Err(_) => Self::dial(theirs).await,
            },
        }
    }

    async fn dial(endpoint: &Endpoint) -> Result<Self, SocketError> {
        let connection = dial(endpoint, Role::Sub).await?;
        Ok(Self { connection, rivals: stream::pending().boxed(), endpoint: endpoint.clone() })
    }

    async fn accept(listener: TcpListener, endpoint: &Endpoint, quiet: Duration) -> Self {
        let mut callers = Connection::callers(listener, Role::Sub);
        let mut has_warned = false;
        loop {
            if let Ok(Some(connection)) = timeout(quiet, callers.next()).await {
                return Self { connection, rivals: callers, endpoint: endpoint.clone() };
            }
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    "no KV events yet: still waiting for an engine to connect to {endpoint}"
                );
            }
        }
    }

    /// Loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<Message, SocketError> {
        let endpoint = &self.endpoint;
        tokio::select! {
            // An engine that has hung up and called again is no second one.
            biased;
            frames = self.connection.receive() => {
                numbered(endpoint, &frames.map_err(|error| SocketError::Failed(endpoint.clone(), error))?)
            }
            _ = self.rivals.next() => Err(SocketError::Shared(endpoint.clone())),
        }
    }
}

/// The messages that an engine still has, from some number on.
pub(super) struct Replay<'a> {
    connection: Connection,
    endpoint: &'a Endpoint,
}

impl<'a> Replay<'a> {
    /// Each replay has a connection of its own, so the rest of an abandoned one can't get into it.
    pub async fn request(endpoint: &'a Endpoint, from: u64) -> Result<Self, SocketError> {
        let mut connection = dial(endpoint, Role::Dealer).await?;
        promptly(endpoint, connection.send(&[b"", &from.to_be_bytes()])).await?;
        Ok(Self { connection, endpoint })
    }

    pub async fn next(&mut self) -> Result<Option<Message>, SocketError> {
        let frames = promptly(self.endpoint, self.connection.receive()).await?;
        let message = numbered(self.endpoint, &frames)?;
        Ok((message.sequence != END_OF_REPLAY).then_some(message))
    }
}
