//! Asks each worker, when it is due, whether it is up, and has its pages read.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use tokio::time::timeout;

use super::pages::Pages;
use crate::dispatch::{Dispatcher, ProbeResult, Probes};
use crate::proxy::fleet::{Fleet, Upstream};
use crate::proxy::settings::Settings;
use crate::proxy::supervisor::Supervisor;
use crate::transport::{Client, FetchError, SendError};

/// SGLang's health check generates a token, and gives itself 20 s for that.
const SGLANG_HEALTH_TIMEOUT: Duration = Duration::from_secs(25);
/// A pause holds that check up, so the worker's pages are read this often meanwhile.
const BETWEEN_READINGS: Duration = Duration::from_secs(1);
/// How long a request for an unknown model waits for a worker's list.
const RELISTING_TIMEOUT: Duration = Duration::from_secs(1);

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
        let Fleet { registry, dispatcher, clock, .. } = &*self.fleet;
        loop {
            clock.sleep_until(clock.now() + Probes::TICK).await;
            registry.refresh_catalog();
            let due = dispatcher.with(Dispatcher::due_probes);
            for worker in due.into_iter().filter_map(|id| registry.get(id)) {
                self.supervisor.spawn("a probe", self.clone().probe(worker));
            }
        }
    }

    pub fn probe_new(&self, workers: Vec<Arc<Upstream>>) -> FirstProbes {
        let start = |worker| self.supervisor.spawn("a probe", self.clone().probe(worker));
        let probes = join_all(workers.into_iter().map(start));
        let fleet = self.fleet.clone();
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
        let settings = self.fleet.settings.load_full();
        let registry = &self.fleet.registry;
        let mut workers = registry.all();
        self.fleet.dispatcher.with(|all, _| workers.retain(|worker| all.is_up(worker.id)));
        let pages = Vec::from_iter(workers.iter().map(|worker| self.pages(worker, &settings)));
        let readings = pages.iter().map(|pages| timeout(RELISTING_TIMEOUT, pages.read_models()));
        let has_changed = join_all(readings).await.iter().any(|read| matches!(read, Ok(Ok(true))));
        registry.refresh_catalog();
        has_changed
    }

    fn pages<'a>(&'a self, worker: &'a Arc<Upstream>, settings: &'a Settings) -> Pages<'a> {
        Pages { fleet: &self.fleet, client: &self.client, worker, settings }
    }

    async fn check_health(
        &self,
        worker: &Arc<Upstream>,
        settings: &Settings,
    ) -> Result<(), FetchError> {
        let check = &settings.health_check;
        let key = settings.keys.worker.as_ref();
        let longest = check.timeout.max(SGLANG_HEALTH_TIMEOUT);
        let mut fetching = pin!(self.client.fetch(&worker.spec.address, &check.path, key, longest));
        match timeout(check.timeout, &mut fetching).await {
            Ok(page) => page.map(drop),
            Err(_) if worker.readings.lock().is_sglang() => tokio::select! {
                page = fetching => page.map(drop),
                never = self.keep_reading(worker, settings) => match never {},
            },
            Err(_) => Err(FetchError::Timeout(check.timeout)),
        }
    }

    async fn keep_reading(&self, worker: &Arc<Upstream>, settings: &Settings) -> Infallible {
        loop {
            tokio::time::sleep(BETWEEN_READINGS).await;
            self.pages(worker, settings).read().await;
        }
    }

    async fn probe(self, worker: Arc<Upstream>) {
        let settings = self.fleet.settings.load_full();
        let pages = self.pages(&worker, &settings);
        let (health, ()) = tokio::join!(self.check_health(&worker, &settings), pages.read());
        let result = health.map_or_else(
            |error| {
                let trouble = format!("{}: {error}", settings.health_check.path);
                tracing::debug!(worker = %worker.spec, "probe failed: {trouble}");
                match error {
                    FetchError::Send(SendError::OutOfFiles) => ProbeResult::NotMade,
                    FetchError::Send(SendError::Refused) => ProbeResult::Refused(trouble),
                    _ => ProbeResult::Failed(trouble),
                }
            },
            |()| ProbeResult::Passed,
        );
        let result = note_health_check(&worker, result);
        self.fleet.registry.tell(&worker, |all, now| all.probed(now, worker.id, result));
    }
}

/// Returns the result that counts. A paused SGLang can't generate its health check's token.
fn note_health_check(worker: &Upstream, result: ProbeResult) -> ProbeResult {
    let mut readings = worker.readings.lock();
    let is_excused =
        readings.is_sglang() && readings.is_paused && readings.passed_health_check == Some(true);
    match result {
        ProbeResult::NotMade => {}
        ProbeResult::Passed => readings.passed_health_check = Some(true),
        ProbeResult::Failed(_) if is_excused => return ProbeResult::NotMade,
        ProbeResult::Failed(_) | ProbeResult::Refused(_) => {
            readings.passed_health_check = Some(false);
            // It may be starting again, with other settings.
            readings.has_server_info = false;
        }
    }
    result
}
