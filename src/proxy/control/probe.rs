//! Asks each worker, when it is due, whether it is up, and has its pages read.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use tokio::time::timeout;

use super::pages::Pages;
use crate::proxy::fleet::{Fleet, Worker};
use crate::proxy::settings::Settings;
use crate::proxy::supervisor::Supervisor;
use crate::transport::{Client, FetchError, SendError};

/// How often standings that run out, such as an ejection, are noticed.
const TICK: Duration = Duration::from_millis(200);
/// SGLang's health check generates a token, and gives itself 20 s for that.
const SGLANG_HEALTH_TIMEOUT: Duration = Duration::from_secs(25);
/// How long a request for an unknown model waits for a worker's list.
const RELISTING_TIMEOUT: Duration = Duration::from_secs(1);
/// A worker that is down or paused is asked this often, so that it is used soon after it returns.
const INTERVAL_WHILE_DOWN: Duration = Duration::from_secs(1);

/// Ends when some new workers' first probes have. They go on if it is dropped.
pub(super) type FirstProbes = BoxFuture<'static, ()>;

#[derive(Clone)]
pub(crate) struct Prober {
    fleet: Arc<Fleet>,
    client: Client,
    supervisor: Supervisor,
}

impl Prober {
    pub(super) fn new(fleet: Arc<Fleet>, client: Client, supervisor: Supervisor) -> Self {
        Self { fleet, client, supervisor }
    }

    /// Probes each worker when it is due.
    pub(super) async fn keep_probing(self) -> Infallible {
        let registry = &self.fleet.registry;
        loop {
            tokio::time::sleep(TICK).await;
            registry.refresh_catalog();
            let now = self.fleet.clock.now();
            for worker in registry.all() {
                registry.update_health(&worker, |_, _| ());
                let mut state = worker.state.lock();
                let is_wanted = state.wants_probe;
                if state.next_probe.take_if(|due| *due <= now || is_wanted).is_some() {
                    state.wants_probe = false;
                    drop(state);
                    self.supervisor.spawn("a probe", self.clone().probe(worker));
                }
            }
        }
    }

    pub fn probe_new(&self, workers: Vec<Arc<Worker>>) -> FirstProbes {
        let start = |worker| self.supervisor.spawn("a probe", self.clone().probe(worker));
        let (probes, fleet) = (join_all(workers.into_iter().map(start)), self.fleet.clone());
        Box::pin(async move {
            probes.await;
            fleet.registry.refresh_catalog();
        })
    }

    /// Reads the lists of models whenever a request has asked for that.
    pub(super) async fn keep_relisting(self) -> Infallible {
        loop {
            self.fleet.relisting.serve_one(self.relist()).await;
        }
    }

    /// Says whether any list has changed.
    async fn relist(&self) -> bool {
        let (settings, registry) = (self.fleet.settings.load_full(), &self.fleet.registry);
        let mut workers = registry.all();
        workers.retain(|worker| worker.state.lock().health().is_up());
        let pages = Vec::from_iter(workers.iter().map(|worker| self.pages(worker, &settings)));
        let readings = pages.iter().map(|pages| timeout(RELISTING_TIMEOUT, pages.read_models()));
        let has_changed = join_all(readings).await.iter().any(|read| matches!(read, Ok(Ok(true))));
        registry.refresh_catalog();
        has_changed
    }

    fn pages<'a>(&'a self, worker: &'a Arc<Worker>, settings: &'a Settings) -> Pages<'a> {
        Pages { fleet: &self.fleet, client: &self.client, worker, settings }
    }

    async fn check_health(&self, worker: &Worker, settings: &Settings) -> Result<(), FetchError> {
        let (probes, key) = (&settings.probes, settings.keys.worker.as_ref());
        let longest = probes.timeout.max(SGLANG_HEALTH_TIMEOUT);
        let mut fetching =
            pin!(self.client.fetch(&worker.spec.address, &probes.path, key, longest));
        match timeout(probes.timeout, &mut fetching).await {
            Ok(page) => page.map(drop),
            Err(_) if worker.state.lock().is_sglang() => fetching.await.map(drop),
            Err(_) => Err(FetchError::Timeout(probes.timeout)),
        }
    }

    async fn probe(self, worker: Arc<Worker>) {
        let (settings, registry) = (self.fleet.settings.load_full(), &self.fleet.registry);
        let (probes, pages) = (&settings.probes, self.pages(&worker, &settings));
        let (health, mut restarted) =
            tokio::join!(self.check_health(&worker, &settings), pages.read());
        restarted |= matches!(health, Err(FetchError::Send(SendError::Refused)));
        let trouble = health.as_ref().err().map(|error| format!("{}: {error}", probes.path));
        if let Some(trouble) = &trouble {
            tracing::debug!(worker = %worker.spec, "probe failed: {trouble}");
        }
        worker.state.lock().trouble = trouble;
        let passed = health.is_ok() || probes.interval.is_none();
        if !matches!(health, Err(FetchError::Send(SendError::OutOfFiles))) {
            restarted |=
                registry.update_health(&worker, |health, now| health.probed(now, passed, probes));
        }
        if restarted {
            registry.suspect_restart(&worker);
        }
        let mut state = worker.state.lock();
        let is_awaited = !state.health().is_up() || state.health().is_paused();
        let longest = if is_awaited { INTERVAL_WHILE_DOWN } else { Duration::MAX };
        state.next_probe = probes.interval.map(|wait| self.fleet.clock.now() + wait.min(longest));
    }
}
