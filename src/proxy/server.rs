//! Starts and stops the proxy's threads and tasks.
//!
//! Each serving thread has its own single-threaded runtime and connection pool, so a request's
//! two connections stay on one core. The caller's runtime only accepts connections and answers
//! waiting requests. Everything else is on the control thread, where it can delay neither.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Runtime};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::accounting::{Accounting, Outputs};
use super::admin::{self, Admin};
use super::control::{Control, Reloader, sample_gpus};
use super::fleet::{Fleet, RosterError};
use super::frontend::{self, Frontend, Limiter};
use super::picker::Picker;
use super::series::Series;
use super::settings::Settings;
use super::supervisor::Supervisor;
use crate::dispatch::{AttemptOutcome, Dispatcher};
use crate::gpu::{Gpus, Sampler};
use crate::routing::Role;
use crate::runtime::clock::Clock;
use crate::transport::{Address, Client, Server, accept};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How long finished replies get to leave their connections.
const FLUSH: Duration = Duration::from_secs(2);
const CONNECTIONS_AWAITING_A_THREAD: usize = 256;

pub(crate) struct AdminPort {
    pub listener: TcpListener,
    pub is_local: bool,
    /// Workers can be listed, added and removed on the clients' port too.
    pub shares_worker_routes: bool,
}

/// All that a proxy starts with.
pub(crate) struct Launch {
    pub settings: Settings,
    pub clock: Clock,
    pub public: TcpListener,
    pub threads: usize,
    pub admin: Option<AdminPort>,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub reloader: Option<Reloader>,
    pub gpus: Option<Gpus>,
    pub outputs: Outputs,
}

impl Launch {
    /// With nothing but the clients' port.
    pub fn bare(settings: Settings, clock: Clock, public: TcpListener, threads: usize) -> Self {
        let (admin, tls, reloader, gpus, outputs) = Default::default();
        Self { settings, clock, public, threads, admin, tls, reloader, gpus, outputs }
    }
}

/// Dropping it stops the proxy without waiting.
pub(crate) struct Running {
    fleet: Arc<Fleet>,
    limiter: Arc<Limiter>,
    accounting: Arc<Accounting>,
    control: Control,
    supervisor: Supervisor,
    tasks: [AbortOnDropHandle<Infallible>; 2],
    threads_done: Vec<oneshot::Receiver<()>>,
    _control_thread: ControlThread,
    _gpu_sampler: Option<Sampler>,
}

impl Running {
    pub async fn start(launch: Launch) -> io::Result<Self> {
        let Launch { settings, clock, public, threads, admin, tls, reloader, gpus, outputs } =
            launch;
        let limits = settings.limits.clone();
        let client = settings.client.clone();
        let fleet = Fleet::new(settings, clock);
        let limiter = Limiter::new(&limits);
        let series = Arc::new(Series::new());
        let supervisor = Supervisor::default();
        let record_key = outputs.key.clone();
        let accounting = Arc::new(Accounting::start(outputs, &fleet, &series, &supervisor)?);
        let picker = Arc::new(Picker::new(fleet.clone(), &series));

        let control_thread = ControlThread::start()?;
        let starting =
            Control::start(fleet.clone(), series.clone(), reloader, record_key, supervisor.clone());
        let control = control_thread.handle.spawn(starting).await?;
        let gpu_sampler = gpus.map(|gpus| sample_gpus(fleet.clone(), gpus, &supervisor));
        let mut worker_routes = axum::Router::new();
        {
            let _spawning_there = control_thread.handle.enter();
            supervisor.keep("the metrics' upkeep", keep_up(series.clone()));
            if let Some(AdminPort { listener, is_local, shares_worker_routes }) = admin {
                let fleet = fleet.clone();
                let limiter = limiter.clone();
                let accounting = accounting.clone();
                let admin = Arc::new(Admin {
                    fleet,
                    limiter,
                    accounting,
                    series,
                    control: control.clone(),
                });
                if shares_worker_routes {
                    worker_routes = admin::public_worker_routes(admin.clone());
                }
                let server =
                    Server::new(admin::app(admin, is_local, &supervisor), None, limits.upload);
                supervisor.spawn(
                    "the admin port",
                    server.run(TcpListener::from_std(listener.into_std()?)?),
                );
            }
        }

        let start_lane = |index| {
            let app = frontend::app(Frontend {
                fleet: fleet.clone(),
                picker: picker.clone(),
                limiter: limiter.clone(),
                observers: accounting.observers.clone(),
                spans: accounting.spans.clone(),
                client: Client::new(&client),
            });
            let app = app.merge(worker_routes.clone());
            let server = Server::new(app, tls.clone(), limits.upload).with_write_limit(limits.send);
            start_serving_thread(index, server, &supervisor)
        };
        let (lanes, threads_done) = (0..threads).map(start_lane).collect::<io::Result<_>>()?;
        let tasks = [
            supervisor.keep("accepting connections", deal_connections(public, lanes)),
            supervisor
                .keep("answering waiting requests", fleet.dispatcher.clone().keep_answering()),
        ];
        Ok(Self {
            fleet,
            limiter,
            accounting,
            control,
            supervisor,
            tasks: tasks.map(AbortOnDropHandle::new),
            threads_done,
            _control_thread: control_thread,
            _gpu_sampler: gpu_sampler.transpose()?,
        })
    }

    pub fn workers(&self) -> usize {
        self.fleet.registry.len()
    }

    /// As `POST /workers` does, without waiting for the worker's first probe.
    pub fn add_worker(&self, address: &Address) -> Result<(), RosterError> {
        let Fleet { roster, registry, settings, .. } = &*self.fleet;
        drop(self.control.prober.probe_new(roster.give(
            registry,
            &settings.load(),
            address,
            Role::Decode,
        )?));
        Ok(())
    }

    /// As `POST /workers/W/drain` and `POST /workers/W/resume` do.
    pub fn set_draining(&self, address: &Address, draining: bool) {
        let registry = &self.fleet.registry;
        for worker in registry.all().iter().filter(|worker| worker.spec.address == *address) {
            registry.tell(worker, |all, now| all.set_draining(now, worker.id, draining));
        }
    }

    /// The outcome is logged.
    pub fn ask_for_reload(&self) {
        self.control.reloads.ask();
    }

    /// Waits for a background task to die, and says what its job was.
    pub async fn death(&self) -> &'static str {
        self.supervisor.death().await
    }

    /// Whether any request has been sent to a worker that couldn't be reached.
    pub fn has_missed_a_worker(&self) -> bool {
        let workers = self.fleet.registry.all();
        workers.iter().any(|worker| worker.counts.attempts(AttemptOutcome::Unreachable) > 0)
    }

    /// Fails readiness, refuses new requests, lets none wait, and returns when all have ended.
    pub async fn drain(&self) {
        self.limiter.accepted.close();
        self.fleet.dispatcher.with(Dispatcher::shut_down);
        self.limiter.accepted.wait().await;
    }

    /// Closes the ports and ends whatever is still in flight. Returns how many requests that was.
    pub async fn stop(self) -> usize {
        let cut_off = self.limiter.accepted.len();
        drop(self.tasks);
        futures_util::future::join_all(self.threads_done).await;
        self.accounting.flush().await;
        cut_off
    }
}

/// Dropping it ends its tasks, without waiting for any call that has blocked.
struct ControlThread {
    handle: runtime::Handle,
    runtime: Option<Runtime>,
}

impl ControlThread {
    fn start() -> io::Result<Self> {
        let mut builder = runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).thread_name("control").enable_all().build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Where a serving thread takes its connections from. It ends when this is dropped.
type Lane = mpsc::Sender<std::net::TcpStream>;

/// Also returns what says that the thread has ended, and all its requests with it.
fn start_serving_thread(
    index: usize,
    server: Server,
    supervisor: &Supervisor,
) -> io::Result<(Lane, oneshot::Receiver<()>)> {
    let (lane, mut connections) = mpsc::channel(CONNECTIONS_AWAITING_A_THREAD);
    let (done, thread_done) = oneshot::channel();
    let runtime = runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    let guard = supervisor.guard("a serving thread");
    std::thread::Builder::new().name(format!("lane-{index}")).spawn(move || {
        let _guard = guard;
        runtime.block_on(async {
            while let Some(stream) = connections.recv().await {
                if let Ok(stream) = TcpStream::from_std(stream) {
                    server.spawn(stream);
                }
            }
            let _ = tokio::time::timeout(FLUSH, server.close()).await;
        });
        runtime.shutdown_background();
        let _ = done.send(());
    })?;
    Ok((lane, thread_done))
}

/// Hands connections to the threads in turn. Left to themselves, one would take a whole burst.
async fn deal_connections(listener: TcpListener, lanes: Vec<Lane>) -> Infallible {
    loop {
        for lane in &lanes {
            if let Ok(stream) = accept(&listener).await.into_std() {
                let _ = lane.send(stream).await;
            }
        }
    }
}

async fn keep_up(series: Arc<Series>) -> Infallible {
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        series.upkeep();
    }
}
