//! Starts, kills and restarts mock workers, each on ports that stay its own.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::publisher::Publisher;
use super::routes;
use super::settings::MockSettings;
use super::worker::{EngineDriver, Intake};
use crate::runtime::clock::Clock;
use crate::scenario::Change;
use crate::transport::{Port, Server};

/// As uvicorn does.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("cannot open or close the ports of mock worker {worker}: {source}")]
pub(crate) struct MockError {
    worker: usize,
    source: io::Error,
}

/// Where a worker publishes its KV events, and where it replays them.
pub(crate) struct KvPorts {
    pub live: Port,
    pub replay: Port,
}

/// One worker, through all its restarts.
pub(crate) struct Mock {
    settings: MockSettings,
    clock: Clock,
    port: Port,
    kv_ports: Option<KvPorts>,
    process: Option<MockProcess>,
}

/// All that a crash destroys.
struct MockProcess {
    worker: Arc<EngineDriver>,
    crash: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Mock {
    pub fn new(
        port: Port,
        kv_ports: Option<KvPorts>,
        settings: MockSettings,
        clock: Clock,
    ) -> Self {
        Self { settings, clock, port, kv_ports, process: None }
    }

    fn start(&mut self) -> io::Result<()> {
        let listener = self.port.open()?;
        let publisher = match &mut self.kv_ports {
            Some(ports) => Some(Publisher::new(ports.live.open()?, ports.replay.open()?)?),
            None => None,
        };
        let log = publisher.as_ref().map(|publisher| publisher.log.clone());
        let worker =
            EngineDriver::new(self.settings.clone(), self.clock, log, listener.local_addr()?);
        let server = Server::new(routes::app(worker.clone()), None, KEEP_ALIVE);
        let crash = CancellationToken::new();
        let serving = server.run_until_crash(listener, crash.clone());
        let publishing = OptionFuture::from(publisher.map(Publisher::run));
        let driven = worker.clone();
        let task = tokio::spawn(async move {
            tokio::select! {
                () = serving => {}
                _ = async { tokio::join!(driven.drive(), publishing) } => {}
            }
        });
        self.process = Some(MockProcess { worker, crash, task: AbortOnDropHandle::new(task) });
        Ok(())
    }

    /// Returns when its ports refuse.
    async fn kill(&mut self) -> io::Result<()> {
        self.port.close()?;
        if let Some(ports) = &mut self.kv_ports {
            ports.live.close()?;
            ports.replay.close()?;
        }
        if let Some(process) = self.process.take() {
            process.crash.cancel();
            process.task.await?;
        }
        Ok(())
    }

    async fn apply(&mut self, change: Change) -> io::Result<()> {
        match (change, &self.process) {
            (Change::Crash, _) => self.kill().await?,
            (Change::Restart | Change::Join, _) => {
                self.kill().await?;
                self.start()?;
            }
            (Change::Pace(pace), Some(process)) => process.worker.set_pace(pace),
            (Change::Drain, Some(process)) => process.worker.set_intake(Intake::Aborting),
            (Change::Pace(_) | Change::Drain, None) => {}
        }
        Ok(())
    }
}

/// Its workers serve until it is dropped.
#[derive(Default)]
pub(crate) struct MockFleet(Vec<Mock>);

impl MockFleet {
    /// Starts the first `running` workers. The ports of the rest refuse until they join.
    pub async fn start(mut mocks: Vec<Mock>, running: usize) -> Result<Self, MockError> {
        for (worker, mock) in mocks.iter_mut().enumerate() {
            let outcome = if worker < running { mock.start() } else { mock.kill().await };
            outcome.map_err(|source| MockError { worker, source })?;
        }
        Ok(Self(mocks))
    }

    /// `worker` is from a scenario that was checked against this fleet.
    pub async fn apply(&mut self, worker: usize, change: Change) -> Result<(), MockError> {
        self.0[worker].apply(change).await.map_err(|source| MockError { worker, source })
    }

    /// Aborts new requests from now on, and returns when those in flight have ended.
    pub async fn drain(&self) {
        let processes = self.0.iter().filter_map(|mock| mock.process.as_ref());
        join_all(processes.map(async |process| {
            process.worker.set_intake(Intake::Aborting);
            process.worker.until_idle().await;
        }))
        .await;
    }
}
