//! The two ZeroMQ sockets through which an engine's KV events come.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::time::timeout;
use zeromq::{
    DealerSocket, Socket, SocketEvent, SocketRecv, SocketSend, SubSocket, ZmqError, ZmqMessage,
};

use super::source::Link;
use crate::wire::kv::{END_OF_REPLAY, Endpoint, Message};

/// For a connection, and for each message of a replay.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub(super) enum SocketError {
    #[error("{0}: {1}")]
    Failed(Endpoint, ZmqError),
    #[error("{0} doesn't answer")]
    Silent(Endpoint),
    #[error("{0}: the engine closed the connection")]
    Closed(Endpoint),
    #[error("{0}: a second engine connected, and each needs a port of its own")]
    Shared(Endpoint),
    #[error("{0}: a message has no sequence number")]
    Unnumbered(Endpoint),
}

async fn promptly<T>(
    endpoint: &Endpoint,
    step: impl Future<Output = Result<T, ZmqError>>,
) -> Result<T, SocketError> {
    let outcome =
        timeout(PATIENCE, step).await.map_err(|_| SocketError::Silent(endpoint.clone()))?;
    outcome.map_err(|error| SocketError::Failed(endpoint.clone(), error))
}

fn numbered(endpoint: &Endpoint, frames: ZmqMessage) -> Result<Message, SocketError> {
    Message::of_frames(&frames.into_vec()).ok_or_else(|| SocketError::Unnumbered(endpoint.clone()))
}

/// One connection to a publisher. ZeroMQ would reconnect unseen, but a break must be known.
pub(super) struct Subscription {
    socket: SubSocket,
    happenings: BoxStream<'static, SocketEvent>,
    endpoint: Endpoint,
}

impl Subscription {
    /// When listening, this waits for as long as the engine takes to connect, and warns once
    /// if that is longer than `quiet`.
    pub async fn open(link: &Link, quiet: Duration) -> Result<Self, SocketError> {
        let (Link::Connect(first) | Link::Listen(first) | Link::Either(first, _)) = link;
        let mut socket = SubSocket::new();
        let mut happenings = socket.monitor().boxed();
        promptly(first, socket.subscribe("")).await?;
        let dialled = match link {
            Link::Connect(endpoint) => Some(endpoint),
            Link::Listen(ours) => {
                promptly(ours, socket.bind(&ours.to_string())).await.and(Ok(None))?
            }
            Link::Either(ours, theirs) => {
                socket.bind(&ours.to_string()).await.err().and(Some(theirs))
            }
        };
        match dialled {
            Some(endpoint) => promptly(endpoint, socket.connect(&endpoint.to_string())).await?,
            None => {
                let mut accepted = pin!(async {
                    while !matches!(happenings.next().await, Some(SocketEvent::Accepted(..)) | None)
                    {
                    }
                });
                if timeout(quiet, &mut accepted).await.is_err() {
                    tracing::warn!(
                        "no KV events yet: still waiting for an engine to connect to {first}"
                    );
                    accepted.await;
                }
            }
        }
        Ok(Self { socket, happenings, endpoint: dialled.unwrap_or(first).clone() })
    }

    /// Loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<Message, SocketError> {
        let endpoint = &self.endpoint;
        loop {
            tokio::select! {
                biased;
                Some(happening) = self.happenings.next() => match happening {
                    SocketEvent::Disconnected(_) => return Err(SocketError::Closed(endpoint.clone())),
                    SocketEvent::Accepted(..) => return Err(SocketError::Shared(endpoint.clone())),
                    _ => {}
                },
                frames = self.socket.recv() => {
                    let frames = frames.map_err(|error| SocketError::Failed(endpoint.clone(), error))?;
                    return numbered(endpoint, frames);
                }
            }
        }
    }
}

/// The messages that an engine still has, from some number on.
pub(super) struct Replay<'a> {
    socket: DealerSocket,
    endpoint: &'a Endpoint,
}

impl<'a> Replay<'a> {
    /// Each replay has a connection of its own, so the rest of an abandoned one can't get into it.
    pub async fn request(endpoint: &'a Endpoint, from: u64) -> Result<Self, SocketError> {
        let mut socket = DealerSocket::new();
        promptly(endpoint, socket.connect(&endpoint.to_string())).await?;
        let mut request = ZmqMessage::from(Bytes::new());
        request.push_back(Bytes::copy_from_slice(&from.to_be_bytes()));
        promptly(endpoint, socket.send(request)).await?;
        Ok(Self { socket, endpoint })
    }

    pub async fn next(&mut self) -> Result<Option<Message>, SocketError> {
        let message = numbered(self.endpoint, promptly(self.endpoint, self.socket.recv()).await?)?;
        Ok((message.sequence != END_OF_REPLAY).then_some(message))
    }
}
