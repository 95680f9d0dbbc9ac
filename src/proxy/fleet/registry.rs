//! The workers that the proxy knows, kept in step with the dispatcher's list.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::catalog::{Catalog, Listing};
use super::shared_dispatcher::SharedDispatcher;
use super::upstream::{Upstream, Upstreams};
use crate::dispatch::{Dispatcher, WorkerInfo, WorkerState};
use crate::proxy::settings::WorkerSpec;
use crate::routing::{Worker, WorkerId};

/// Rebuilding the catalog visits every worker. Changes gather for this long per worker first, so
/// that a whole fleet's first probes share a few rebuilds.
const GATHERING_PER_WORKER: Duration = Duration::from_micros(25);

pub(crate) struct Registry {
    workers: Arc<Upstreams>,
    pub catalog: ArcSwap<Catalog>,
    dispatcher: Arc<SharedDispatcher>,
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
    pub(super) fn new(workers: Arc<Upstreams>, dispatcher: Arc<SharedDispatcher>) -> Self {
        Self { workers, catalog: ArcSwap::default(), dispatcher, changes: Mutex::default() }
    }

    pub fn get(&self, id: WorkerId) -> Option<Arc<Upstream>> {
        self.workers.get(&id).map(|worker| worker.clone())
    }

    pub fn len(&self) -> usize {
        self.workers.len()
    }

    pub fn is_idle(&self, worker: &Upstream) -> bool {
        self.dispatcher.with(|dispatcher, _| {
            dispatcher.worker(worker.id).is_none_or(|load| load.booked_requests() == 0)
        })
    }

    /// Another worker of the same pool that takes requests.
    pub fn serving_peer_of(&self, worker: &Upstream) -> Option<Arc<Upstream>> {
        let peer = self.dispatcher.with(|dispatcher, _| {
            let pool = dispatcher.worker(worker.id)?.pool();
            let mut others = dispatcher.workers().filter(|it| it.pool() == pool).map(Worker::id);
            others.find(|&id| {
                id != worker.id && dispatcher.state_of(id) == Some(WorkerState::Serving)
            })
        });
        self.get(peer?)
    }

    /// In index order.
    pub fn all(&self) -> Vec<Arc<Upstream>> {
        let mut all: Vec<_> = self.workers.iter().map(|worker| worker.clone()).collect();
        all.sort_by_key(|worker| worker.index);
        all
    }

    /// Adds a worker, which is a last resort until its first probe. `None` if it is known already,
    /// or if there is no room.
    pub fn add(
        &self,
        spec: &WorkerSpec,
        kv_tokens: u32,
        slow_start: Duration,
    ) -> Option<Arc<Upstream>> {
        let mut changes = self.changes.lock();
        let id = spec.id();
        if self.workers.contains_key(&id) || self.len() >= WorkerSpec::MOST {
            return None;
        }
        changes.made += 1;
        // Both learn of it under the dispatcher's lock, so that no request is sent to a stranger.
        Some(self.dispatcher.with(|dispatcher, now| {
            let info = WorkerInfo { role: spec.role, ..WorkerInfo::with_kv_tokens(kv_tokens) };
            let index = dispatcher.add_worker(now, id, info);
            dispatcher.start_slowly(id, slow_start);
            let worker = Arc::new(Upstream::new(spec.clone(), index, kv_tokens));
            self.workers.insert(id, worker.clone());
            worker
        }))
    }

    /// Forgets workers. The replies that they are sending go on to their end.
    pub fn remove(&self, ids: impl IntoIterator<Item = WorkerId>) {
        let mut changes = self.changes.lock();
        for id in ids {
            let removed = self.dispatcher.with(|dispatcher, now| {
                dispatcher.remove_worker(now, id);
                self.workers.remove(&id)
            });
            if let Some((_, worker)) = removed {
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
            let listing = |worker: &Arc<Upstream>| {
                let state = worker.readings.lock();
                Listing {
                    worker: worker.id,
                    models: state.models.clone(),
                    is_sglang: state.is_sglang(),
                    priority_scale: state.priority_scale,
                }
            };
            let lists: Vec<_> = self.all().iter().map(listing).collect();
            self.catalog.store(Arc::new(self.catalog.load().rebuilt(&lists)));
        }
    }

    /// Tells the dispatcher what a worker has said of itself.
    pub fn describe(&self, worker: &Arc<Upstream>) {
        // The readings stay locked, so that an older description can't overtake a newer one.
        let readings = worker.readings.lock();
        let info = readings.info(worker.spec.role);
        self.tell(worker, |dispatcher, now| dispatcher.add_worker(now, worker.id, info));
    }

    /// Tells the dispatcher something about a worker, unless that has been removed meanwhile.
    pub fn tell<T>(
        &self,
        worker: &Arc<Upstream>,
        news: impl FnOnce(&mut Dispatcher, Duration) -> T,
    ) -> Option<T> {
        self.dispatcher.with(|dispatcher, now| {
            let is_current =
                self.workers.get(&worker.id).is_some_and(|it| Arc::ptr_eq(&it, worker));
            is_current.then(|| news(dispatcher, now))
        })
    }
}
