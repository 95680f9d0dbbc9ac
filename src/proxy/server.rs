//! Starts and stops the proxy's threads and tasks.
//!
//! Each serving thread has its own single-threaded runtime and connection pool, so a request's
//! two connections stay on one core. They share the routing state and nothing else of weight.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::exchange::Ending;
use super::{Limits, Proxy, admin, discovery, kv, probe, routes, sharing};
use crate::transport::{Server, accept};

/// How long the start waits for workers' first probes. Slower ones finish behind it.
const FIRST_PROBES: Duration = Duration::from_secs(2);
/// And then for what other replicas have done, which also goes on behind it.
const CATCHING_UP: Duration = Duration::from_secs(5);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How long finished replies get to leave their connections.
const FLUSH: Duration = Duration::from_secs(2);
const CONNECTIONS_AWAITING_A_THREAD: usize = 256;

pub(crate) struct Listeners {
    pub public: TcpListener,
    pub admin: Option<TcpListener>,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub threads: usize,
}

/// Dropping it stops the proxy without waiting.
pub(crate) struct Running {
    proxy: Arc<Proxy>,
    tasks: JoinSet<()>,
    threads_done: Vec<oneshot::Receiver<()>>,
}

impl Running {
    pub async fn start(proxy: Arc<Proxy>, listeners: Listeners) -> io::Result<Self> {
        proxy.enlist().await;
        let _ = tokio::time::timeout(FIRST_PROBES, probe::all(&proxy, &proxy.registry.all())).await;
        proxy.registry.rebuild_catalog();
        let Limits { upload: patience, send, .. } = proxy.settings.load().limits;
        let (mut lanes, mut threads_done) = (Vec::new(), Vec::new());
        for index in 0..listeners.threads {
            let (lane, connections) = mpsc::channel(CONNECTIONS_AWAITING_A_THREAD);
            let (done, thread_done) = oneshot::channel();
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
            let server = Server::new(routes::app(proxy.clone()), listeners.tls.clone(), patience)
                .with_write_limit(send);
            std::thread::Builder::new().name(format!("lane-{index}")).spawn(move || {
                runtime.block_on(serve_lane(server, connections));
                runtime.shutdown_background();
                let _ = done.send(());
            })?;
            lanes.push(lane);
            threads_done.push(thread_done);
        }

        let mut tasks = JoinSet::new();
        if let Some(sharing) = &proxy.sharing {
            tasks.spawn(sharing::keep_sharing(proxy.clone()));
            let _ = tokio::time::timeout(CATCHING_UP, sharing.caught_up.cancelled()).await;
        }
        tasks.spawn(deal_connections(listeners.public, lanes));
        tasks.spawn(proxy.dispatcher.clone().release_held());
        tasks.spawn(probe::keep_probing(proxy.clone()));
        tasks.spawn(discovery::keep_looking(proxy.clone()));
        tasks.spawn(kv::keep_following(proxy.clone()));
        tasks.spawn(keep_metrics(proxy.clone()));
        if let Some(listener) = listeners.admin {
            tasks.spawn(Server::new(admin::app(proxy.clone()), None, patience).run(listener));
        }
        Ok(Self { proxy, tasks, threads_done })
    }

    /// Whether any request has been sent to a worker that couldn't be reached.
    pub fn has_missed_a_worker(&self) -> bool {
        self.proxy.registry.all().iter().any(|worker| worker.counts.of(Ending::Unreachable) > 0)
    }

    /// Fails readiness, refuses new requests, and returns when those accepted have ended.
    pub async fn drain(&self) {
        self.proxy.admission.accepted.close();
        self.proxy.admission.accepted.wait().await;
    }

    /// Closes the ports and ends whatever is still in flight. Returns how many requests that was.
    pub async fn stop(mut self) -> usize {
        let cut_off = self.proxy.admission.accepted.len();
        self.tasks.shutdown().await;
        futures_util::future::join_all(self.threads_done).await;
        if let Some(recorder) = &self.proxy.recorder {
            recorder.finish().await;
        }
        cut_off
    }
}

/// Hands connections to the threads in turn. Left to themselves, one would take a whole burst.
async fn deal_connections(listener: TcpListener, lanes: Vec<mpsc::Sender<std::net::TcpStream>>) {
    for lane in lanes.iter().cycle() {
        if let Ok(stream) = accept(&listener).await.into_std() {
            let _ = lane.send(stream).await;
        }
    }
}

async fn serve_lane(server: Server, mut connections: mpsc::Receiver<std::net::TcpStream>) {
    while let Some(stream) = connections.recv().await {
        if let Ok(stream) = TcpStream::from_std(stream) {
            server.spawn(stream);
        }
    }
    let _ = tokio::time::timeout(FLUSH, server.close()).await;
}

async fn keep_metrics(proxy: Arc<Proxy>) {
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        proxy.metrics.upkeep();
    }
}
