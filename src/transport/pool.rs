//! Idle connections, kept for the next request to the same server.
//!
//! hyper-util's pool does this too, at about a tenth of all that a small request costs the proxy.

use std::pin::Pin;
use std::sync::{Arc, Once, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use http::HeaderValue;
use http_body::{Body, Frame, SizeHint};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use parking_lot::Mutex;

use super::Address;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// vLLM closes a connection that has been idle for 5 s, and doesn't say so.
const SWEEPS_KEPT: u8 = 3;
/// Each holds 28 KB of buffers, and a burst's end would otherwise leave thousands.
const MOST_IDLE: usize = 32;

pub(super) type Connection = SendRequest<Full<Bytes>>;

/// The idle connections to one server.
#[derive(Debug)]
pub(super) struct Idle {
    pub host: HeaderValue,
    /// The latest last, each with the sweeps that it has outlasted.
    connections: Mutex<Vec<(Connection, u8)>>,
}

impl Idle {
    pub fn take(&self) -> Option<Connection> {
        let mut connections = self.connections.lock();
        let latest = connections.iter().rposition(|(connection, _)| connection.is_ready())?;
        Some(connections.remove(latest).0)
    }
}

#[derive(Debug)]
pub(super) struct Pool {
    servers: Mutex<HashMap<Address, Arc<Idle>>>,
    sweeper: Once,
}

impl Pool {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { servers: Mutex::default(), sweeper: Once::new() })
    }

    pub fn to(self: &Arc<Self>, address: &Address) -> Arc<Idle> {
        let mut servers = self.servers.lock();
        if let Some(idle) = servers.get(address) {
            return idle.clone();
        }
        self.sweeper.call_once(|| drop(tokio::spawn(keep_sweeping(Arc::downgrade(self)))));
        let idle = Arc::new(Idle { host: address.host_header(), connections: Mutex::default() });
        servers.insert(address.clone(), idle.clone());
        idle
    }
}

async fn keep_sweeping(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.servers.lock().retain(|_, idle| {
            let mut connections = idle.connections.lock();
            connections.retain_mut(|(connection, sweeps)| {
                *sweeps += 1;
                *sweeps <= SWEEPS_KEPT && !connection.is_closed()
            });
            !connections.is_empty() || Arc::strong_count(idle) > 1
        });
    }
}

/// A reply's body. Its end frees the connection, and dropping it sooner closes that.
#[derive(Debug)]
pub(crate) struct ReplyBody {
    body: Incoming,
    lease: Option<(Connection, Arc<Idle>)>,
}

impl ReplyBody {
    pub(super) fn new(body: Incoming, connection: Connection, idle: Arc<Idle>) -> Self {
        Self { body, lease: Some((connection, idle)) }
    }

    fn free_connection(&mut self) {
        if let Some((connection, idle)) = self.lease.take() {
            let mut connections = idle.connections.lock();
            if connections.len() == MOST_IDLE {
                connections.remove(0);
            }
            connections.push((connection, 0));
        }
    }
}

impl Drop for ReplyBody {
    fn drop(&mut self) {
        if self.body.is_end_stream() {
            self.free_connection();
        }
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let next = Pin::new(&mut self.body).poll_frame(context);
        if matches!(next, Poll::Ready(None)) {
            self.free_connection();
        }
        next
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
