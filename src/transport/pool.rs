//! Idle connections, kept for the next request to the same server.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::Address;
use super::connection::Connection;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// vLLM closes a connection that has been idle for 5 s, and doesn't say so.
const SWEEPS_KEPT: u8 = 3;

/// The idle connections to one server, the latest last, each with the sweeps that it has outlasted.
#[derive(Default)]
pub(super) struct Idle(Mutex<Vec<(Connection, u8)>>);

impl Idle {
    pub fn take(&self) -> Option<Connection> {
        let mut connections = self.0.lock();
        let mut latest_first = std::iter::from_fn(|| connections.pop());
        latest_first.find_map(|(mut connection, _)| connection.is_quiet().then_some(connection))
    }

    pub fn keep(&self, connection: Connection) {
        self.0.lock().push((connection, 0));
    }
}

pub(super) struct Pool {
    servers: Mutex<HashMap<Address, Arc<Idle>>>,
    sweeper: Once,
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_set().entries(self.servers.lock().keys()).finish()
    }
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
        servers.entry(address.clone()).or_default().clone()
    }
}

async fn keep_sweeping(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.servers.lock().retain(|_, idle| {
            let mut connections = idle.0.lock();
            connections.retain_mut(|(connection, sweeps)| {
                *sweeps += 1;
                *sweeps <= SWEEPS_KEPT && connection.is_quiet()
            });
            !connections.is_empty() || Arc::strong_count(idle) > 1
        });
    }
}
