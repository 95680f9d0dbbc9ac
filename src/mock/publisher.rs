//! Publishes a worker's KV events over ZeroMQ and replays them, as vLLM does.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Notify;
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

use crate::wire::kv::{END_OF_REPLAY, Message};

/// vLLM's default.
const KEPT_MESSAGES: usize = 10_000;

/// The latest messages. One that leaves it unsent is lost, as to a slow subscriber of vLLM's.
pub(super) struct Log {
    /// What `/kv_event_sources` says.
    pub sources: Value,
    messages: Mutex<VecDeque<Message>>,
    appended: Notify,
}

impl Log {
    pub fn append(&self, events: Vec<Value>) {
        let time = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        // Every JSON value has a msgpack form.
        let payload = rmp_serde::to_vec(&(time, events, 0)).unwrap_or_default().into();
        let mut messages = self.messages.lock();
        let sequence = messages.back().map_or(0, |last| last.sequence + 1);
        if messages.len() == KEPT_MESSAGES {
            messages.pop_front();
        }
        messages.push_back(Message { sequence, payload });
        self.appended.notify_one();
    }

    fn since(&self, sequence: u64) -> Vec<Message> {
        let messages = self.messages.lock();
        let first = messages.partition_point(|message| message.sequence < sequence);
        messages.range(first..).cloned().collect()
    }
}

pub(crate) struct Publisher {
    pub(super) log: Arc<Log>,
    live: PubSocket,
    replay: RouterSocket,
}

impl Publisher {
    pub async fn new(live: TcpListener, replay: TcpListener) -> io::Result<Self> {
        // Only a wildcard tells a subscriber that it is the one to connect.
        let endpoint =
            |on: &TcpListener| on.local_addr().map(|at| format!("tcp://*:{}", at.port()));
        let sources = json!({"0": {
            "enable_kv_cache_events": true, "publisher": "zmq", "endpoint": endpoint(&live)?,
            "replay_endpoint": endpoint(&replay)?, "buffer_steps": KEPT_MESSAGES, "topic": "",
        }});
        let log = Arc::new(Log { sources, messages: Mutex::default(), appended: Notify::new() });
        let mut publisher = Self { log, live: PubSocket::new(), replay: RouterSocket::new() };
        publisher.live.bind_listener(live.into_std()?).await.map_err(io::Error::other)?;
        publisher.replay.bind_listener(replay.into_std()?).await.map_err(io::Error::other)?;
        Ok(publisher)
    }

    pub(super) async fn run(self) {
        tokio::join!(publish(self.live, &self.log), answer_replays(self.replay, &self.log));
    }
}

/// With an empty topic.
fn frames(Message { sequence, payload }: Message) -> ZmqMessage {
    let mut frames = ZmqMessage::from(Bytes::new());
    frames.push_back(Bytes::copy_from_slice(&sequence.to_be_bytes()));
    frames.push_back(payload);
    frames
}

async fn publish(mut socket: PubSocket, log: &Log) {
    let mut next = 0;
    loop {
        log.appended.notified().await;
        for message in log.since(next) {
            next = message.sequence + 1;
            // A publisher never learns who heard it.
            let _ = socket.send(frames(message)).await;
        }
    }
}

async fn answer_replays(mut socket: RouterSocket, log: &Log) {
    while let Ok(request) = socket.recv().await {
        let [client, _, from] = &request.into_vec()[..] else { continue };
        let Ok(from) = from[..].try_into().map(u64::from_be_bytes) else { continue };
        let end = Message { sequence: END_OF_REPLAY, payload: Bytes::new() };
        for message in log.since(from).into_iter().chain([end]) {
            let mut reply = frames(message);
            reply.push_front(Bytes::new());
            reply.push_front(client.clone());
            if socket.send(reply).await.is_err() {
                break;
            }
        }
    }
}
