//! Publishes a worker's KV events over ZeroMQ and replays them, as vLLM does.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::transport::zmtp::{self, Connection, Role};
use crate::wire::kv::{END_OF_REPLAY, Message};

/// vLLM's default.
const KEPT_MESSAGES: usize = 10_000;
/// Any more wait their turn.
const MAX_PEERS: usize = 256;

/// The latest messages. One that leaves it unsent is lost, as to a slow subscriber of vLLM's.
pub(super) struct Log {
    /// What `/kv_event_sources` says.
    pub sources: Value,
    messages: Mutex<VecDeque<Message>>,
    /// The number that the next message will have.
    next: watch::Sender<u64>,
}

impl Log {
    pub fn append(&self, events: Vec<Value>) {
        let time = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        // Every JSON value has a msgpack form.
        let payload = rmp_serde::to_vec(&(time, events, 0)).unwrap_or_default().into();
        let mut messages = self.messages.lock();
        let sequence = *self.next.borrow();
        if messages.len() == KEPT_MESSAGES {
            messages.pop_front();
        }
        messages.push_back(Message { sequence, payload });
        self.next.send_replace(sequence + 1);
    }

    fn since(&self, sequence: u64) -> Vec<Message> {
        let messages = self.messages.lock();
        let first = messages.partition_point(|message| message.sequence < sequence);
        messages.range(first..).cloned().collect()
    }
}

pub(super) struct Publisher {
    pub log: Arc<Log>,
    live: Arc<TcpListener>,
    replay: Arc<TcpListener>,
}

impl Publisher {
    pub fn new(live: Arc<TcpListener>, replay: Arc<TcpListener>) -> io::Result<Self> {
        // Only a wildcard tells a subscriber that it is the one to connect.
        let endpoint =
            |on: &TcpListener| on.local_addr().map(|at| format!("tcp://*:{}", at.port()));
        let sources = json!({"0": {
            "enable_kv_cache_events": true, "publisher": "zmq", "endpoint": endpoint(&live)?,
            "replay_endpoint": endpoint(&replay)?, "buffer_steps": KEPT_MESSAGES, "topic": "",
        }});
        let log = Log { sources, messages: Mutex::default(), next: watch::Sender::new(0) };
        Ok(Self { log: Arc::new(log), live, replay })
    }

    pub async fn run(self) {
        let mut subscribers = Connection::callers(self.live, Role::Pub);
        let mut askers = Connection::callers(self.replay, Role::Router);
        // A publisher never learns who heard it, so how a peer's turn ends is of no interest.
        let mut peers = JoinSet::new();
        loop {
            let log = self.log.clone();
            let has_room = peers.len() < MAX_PEERS;
            tokio::select! {
                Some(peer) = subscribers.next(), if has_room => {
                    peers.spawn(async move { publish(peer, &log).await });
                }
                Some(peer) = askers.next(), if has_room => {
                    peers.spawn(async move { answer_replays(peer, &log).await });
                }
                Some(_) = peers.join_next() => {}
            }
        }
    }
}

/// The topic is empty.
async fn publish(mut peer: Connection, log: &Log) -> Result<Infallible, zmtp::Error> {
    let mut appended = log.next.subscribe();
    let mut next = *appended.borrow_and_update();
    loop {
        tokio::select! {
            subscription = peer.receive() => drop(subscription?),
            _ = appended.changed() => {}
        }
        for Message { sequence, payload } in log.since(next) {
            next = sequence + 1;
            peer.send(&[b"", &sequence.to_be_bytes(), &payload]).await?;
        }
    }
}

async fn answer_replays(mut peer: Connection, log: &Log) -> Result<Infallible, zmtp::Error> {
    loop {
        let [_, from] = &peer.receive().await?[..] else { continue };
        let Ok(from) = from[..].try_into().map(u64::from_be_bytes) else { continue };
        let end = Message { sequence: END_OF_REPLAY, payload: Bytes::new() };
        for Message { sequence, payload } in log.since(from).into_iter().chain([end]) {
            peer.send(&[b"", b"", &sequence.to_be_bytes(), &payload]).await?;
        }
    }
}
