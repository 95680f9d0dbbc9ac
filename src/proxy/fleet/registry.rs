//! The workers that the proxy knows, kept in step with the routing core's list.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use dashmap::DashMap;
use parking_lot::Mutex;

use super::breaker::Peers;
use super::catalog::{Catalog, Listing};
use super::health::Health;
use super::shared_router::SharedRouter;
use super::worker::Worker;
use crate::proxy::settings::WorkerSpec;
use crate::routing::{Fact, Standing, WorkerId};

/// Rebuilding the catalog visits every worker. Changes gather for this long per worker first, so
/// that a whole fleet's first probes share a few rebuilds.
const GATHERING_PER_WORKER: Duration = Duration::from_micros(25);

/// The most workers that one is compared with.
const MOST_PEERS: usize = 32;

pub(crate) struct Registry {
    workers: DashMap<WorkerId, Arc<Worker>, foldhash::fast::RandomState>,
    pub catalog: ArcSwap<Catalog>,
    router: Arc<SharedRouter>,
    /// Also held while the list or the catalog changes.
    changes: Mutex<Changes>,
}

/// Counts of the changes to workers and their lists.
#[derive(Default)]
struct Changes {
    made: u64,
    in_catalog: u64,
}

impl Registry {
    pub fn new(router: Arc<SharedRouter>) -> Self {
        Self {
            workers: DashMap::default(),
            catalog: ArcSwap::default(),
            router,
            changes: Mutex::default(),
        }
    }

    pub fn get(&self, id: WorkerId) -> Option<Arc<Worker>> {
        self.workers.get(&id).map(|worker| worker.clone())
    }

    pub fn len(&self) -> usize {
        self.workers.len()
    }

    pub fn is_idle(&self, worker: &Worker) -> bool {
        self.router.with(|router, _| {
            router.worker(worker.id).is_none_or(|load| load.booked_requests() == 0)
        })
    }

    /// In index order.
    pub fn all(&self) -> Vec<Arc<Worker>> {
        let mut all: Vec<_> = self.workers.iter().map(|worker| worker.clone()).collect();
        all.sort_by_key(|worker| worker.index);
        all
    }

    /// Those whose health passes a test, in no order.
    pub fn whose_health(&self, passes: impl Fn(&Health, Duration) -> bool) -> Vec<WorkerId> {
        let now = self.router.now();
        let all: Vec<_> = self.workers.iter().map(|worker| worker.clone()).collect();
        let passing = all.iter().filter(|worker| passes(worker.state.lock().health(), now));
        passing.map(|worker| worker.id).collect()
    }

    /// Adds a worker, which is a last resort until its first probe. `None` if it is known already,
    /// or if there is no room.
    pub fn add(
        &self,
        spec: &WorkerSpec,
        kv_tokens: u32,
        slow_start: Duration,
    ) -> Option<Arc<Worker>> {
        let mut changes = self.changes.lock();
        let id = spec.id();
        if self.workers.contains_key(&id) || self.len() >= WorkerSpec::MOST {
            return None;
        }
        let index = self.router.with(|router, now| {
            router.apply(now, Fact::WorkerAdded { worker: id, kv_tokens });
            router.apply(now, Fact::WorkerStanding { worker: id, standing: Standing::Draining });
            router.worker(id).map(|worker| worker.index())
        })?;
        let worker = Arc::new(Worker::new(spec.clone(), index, slow_start));
        changes.made += 1;
        self.workers.insert(id, worker.clone());
        self.update_health(&worker, |_, _| ());
        Some(worker)
    }

    /// Forgets workers. The replies that they are sending go on to their end.
    pub fn remove(&self, ids: impl IntoIterator<Item = WorkerId>) {
        let mut changes = self.changes.lock();
        for id in ids {
            self.router.apply(Fact::WorkerRemoved { worker: id });
            if let Some((_, worker)) = self.workers.remove(&id) {
                tracing::info!(worker = %worker.spec, "worker removed");
                changes.made += 1;
            }
        }
        drop(changes);
        self.refresh_catalog();
    }

    /// Notes that a worker's list of models has changed, and returns once the catalog has it.
    pub async fn models_changed(&self) {
        let change = {
            let mut changes = self.changes.lock();
            changes.made += 1;
            changes.made
        };
        tokio::time::sleep(GATHERING_PER_WORKER * self.len() as u32).await;
        if self.changes.lock().in_catalog < change {
            self.refresh_catalog();
        }
    }

    pub fn refresh_catalog(&self) {
        let mut changes = self.changes.lock();
        if changes.in_catalog < changes.made {
            changes.in_catalog = changes.made;
            let listing = |worker: &Arc<Worker>| {
                let state = worker.state.lock();
                Listing {
                    worker: worker.id,
                    models: state.models.clone(),
                    is_sglang: state.is_sglang(),
                }
            };
            let lists: Vec<_> = self.all().iter().map(listing).collect();
            self.catalog.store(Arc::new(self.catalog.load().rebuilt(&lists)));
        }
    }

    /// Takes a worker's cache as lost, unless its KV events go on to show otherwise.
    pub fn suspect_restart(&self, worker: &Arc<Worker>) {
        self.tell_router(worker, Fact::CacheCleared { worker: worker.id });
        worker.kv_resync.notify_waiters();
    }

    /// Has a worker probed at once. One that `said_so` has also cleared its cache.
    pub fn suspect_pause(&self, worker: &Arc<Worker>, said_so: bool) {
        let is_known = {
            let mut state = worker.state.lock();
            state.wants_probe = true;
            state.health.is_paused()
        };
        if said_so && !is_known {
            self.update_health(worker, Health::said_paused);
            self.suspect_restart(worker);
        }
    }

    /// How the serving workers of the same model are faring.
    pub fn peers_of(&self, worker: &Worker) -> Peers {
        let (now, mut peers) = (self.router.now(), Peers::default());
        for peer in
            self.catalog.load().peers_of(worker.id).filter_map(|id| self.get(id)).take(MOST_PEERS)
        {
            let state = peer.state.lock();
            if state.health.is_serving(now) {
                peers.add(&state.health.breaker);
            }
        }
        peers
    }

    /// Gives the routing core a fact about a worker, unless that has been removed meanwhile.
    pub fn tell_router(&self, worker: &Arc<Worker>, fact: Fact) {
        self.router.with(|router, now| {
            let current =
                self.workers.get(&worker.id).is_some_and(|known| Arc::ptr_eq(&known, worker));
            if current && router.worker(worker.id).is_some() {
                router.apply(now, fact);
            }
        });
    }

    /// Changes a worker's health, and tells the routing core if its standing has changed.
    pub fn update_health<T>(
        &self,
        worker: &Arc<Worker>,
        change: impl FnOnce(&mut Health, Duration) -> T,
    ) -> T {
        let now = self.router.now();
        let mut state = worker.state.lock();
        let result = change(&mut state.health, now);
        let (standing, word) = state.health.standing(now);
        let before = state.announced.replace((standing, word));
        if before != Some((standing, word)) {
            if let Some(over) = state.slow_start.take_if(|_| standing == Standing::Serving) {
                self.tell_router(worker, Fact::WorkerEasing { worker: worker.id, over });
                tracing::info!(worker = %worker.spec, "worker has a slow start of {over:?}");
            }
            self.tell_router(worker, Fact::WorkerStanding { worker: worker.id, standing });
            let is_passing = |word| matches!(word, "doubted" | "on_trial" | "resting");
            match word {
                "starting" => {}
                "down" | "ejected" => {
                    tracing::warn!(worker = %worker.spec, cause = state.explanation(word), "worker is {word}");
                }
                _ if is_passing(word)
                    || word == "serving" && before.is_some_and(|(_, was)| is_passing(was)) =>
                {
                    tracing::debug!(worker = %worker.spec, "worker is {word}");
                }
                _ => tracing::info!(worker = %worker.spec, "worker is {word}"),
            }
        }
        result
    }
}
