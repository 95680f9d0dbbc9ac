//! The workers that the proxy knows, kept in step with the routing core's list.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use dashmap::DashMap;
use http::HeaderValue;
use parking_lot::Mutex;

use super::WorkerSpec;
use super::catalog::Catalog;
use super::dispatcher::Dispatcher;
use super::health::Health;
use super::kv::FollowerHandle;
use super::metrics::WorkerCounts;
use crate::gpu::{GpuGroup, Reading};
use crate::routing::{Fact, Standing, WorkerId};
use crate::wire::{EngineMetrics, Model};

pub(super) struct Worker {
    pub id: WorkerId,
    pub index: usize,
    pub index_header: HeaderValue,
    pub spec: WorkerSpec,
    pub counts: WorkerCounts,
    pub kv: FollowerHandle,
    pub state: Mutex<WorkerState>,
}

#[derive(Debug, Default)]
pub(super) struct WorkerState {
    health: Health,
    /// What the routing core was last told.
    announced: Option<(Standing, &'static str)>,
    /// The time that it is to be eased in over, until it first serves.
    ease_in: Option<Duration>,
    pub models: Option<Vec<Model>>,
    pub engine: EngineMetrics,
    pub warned_of_metrics: bool,
    pub warned_of_models: bool,
    /// Why it last missed a probe or could not be reached, until it passes one.
    pub trouble: Option<String>,
    /// `None` while a probe is under way.
    pub next_probe: Option<Duration>,
    pub gpus: Option<GpuGroup>,
    pub gpu: Reading,
}

impl WorkerState {
    pub fn health(&self) -> &Health {
        &self.health
    }
}

pub(super) struct Registry {
    workers: DashMap<WorkerId, Arc<Worker>, foldhash::fast::RandomState>,
    pub catalog: ArcSwap<Catalog>,
    dispatcher: Arc<Dispatcher>,
    /// Held while the list or the catalog changes.
    changing: Mutex<()>,
}

impl Registry {
    pub fn new(dispatcher: Arc<Dispatcher>) -> Self {
        Self {
            workers: DashMap::default(),
            catalog: ArcSwap::default(),
            dispatcher,
            changing: Mutex::new(()),
        }
    }

    pub fn get(&self, id: WorkerId) -> Option<Arc<Worker>> {
        self.workers.get(&id).map(|worker| worker.clone())
    }

    pub fn len(&self) -> usize {
        self.workers.len()
    }

    pub fn is_idle(&self, worker: &Worker) -> bool {
        self.dispatcher.with_router(|router, _| {
            router.worker(worker.id).is_none_or(|load| load.booked_requests() == 0)
        })
    }

    /// In index order.
    pub fn all(&self) -> Vec<Arc<Worker>> {
        let mut all: Vec<_> = self.workers.iter().map(|worker| worker.clone()).collect();
        all.sort_by_key(|worker| worker.index);
        all
    }

    /// The workers that have asked to be left alone for now.
    pub fn resting(&self) -> impl Iterator<Item = WorkerId> {
        let now = self.dispatcher.now();
        let all = self.all().into_iter();
        all.filter(move |worker| worker.state.lock().health.is_resting(now)).map(|worker| worker.id)
    }

    /// Adds a worker, which is a last resort until its first probe. `None` if it is known already,
    /// or if there is no room.
    pub fn add(&self, spec: &WorkerSpec, kv_tokens: u32, ease_in: Duration) -> Option<Arc<Worker>> {
        let _changing = self.changing.lock();
        let id = spec.id();
        if self.workers.contains_key(&id) || self.len() >= WorkerSpec::MOST {
            return None;
        }
        let index = self.dispatcher.with_router(|router, now| {
            router.apply(now, Fact::WorkerAdded { worker: id, kv_tokens });
            router.apply(now, Fact::WorkerStanding { worker: id, standing: Standing::Draining });
            router.worker(id).map(|worker| worker.index())
        })?;
        let ease_in = Some(ease_in).filter(|time| !time.is_zero());
        let state = Mutex::new(WorkerState { ease_in, ..WorkerState::default() });
        let worker = Arc::new(Worker {
            id,
            index,
            index_header: index.into(),
            spec: spec.clone(),
            counts: WorkerCounts::default(),
            kv: FollowerHandle::default(),
            state,
        });
        self.workers.insert(id, worker.clone());
        self.update_health(&worker, |_, _| ());
        Some(worker)
    }

    /// Forgets workers. The replies that they are sending go on to their end.
    pub fn remove(&self, ids: impl IntoIterator<Item = WorkerId>) {
        let changing = self.changing.lock();
        let before = self.len();
        for id in ids {
            self.dispatcher.apply(Fact::WorkerRemoved { worker: id });
            if let Some((_, worker)) = self.workers.remove(&id) {
                tracing::info!(worker = %worker.spec, "worker removed");
            }
        }
        let changed = self.len() != before;
        drop(changing);
        if changed {
            self.rebuild_catalog();
        }
    }

    pub fn rebuild_catalog(&self) {
        let _changing = self.changing.lock();
        let lists: Vec<_> = self
            .all()
            .iter()
            .map(|worker| (worker.id, worker.state.lock().models.clone()))
            .collect();
        self.catalog.store(Arc::new(self.catalog.load().rebuilt(&lists)));
    }

    /// Takes a worker's cache as lost, unless its KV events go on to show otherwise.
    pub fn suspect_restart(&self, worker: &Arc<Worker>) {
        self.tell_router(worker, Fact::CacheCleared { worker: worker.id });
        worker.kv.doubt();
    }

    /// Gives the routing core a fact about a worker, unless that has been removed meanwhile.
    pub fn tell_router(&self, worker: &Arc<Worker>, fact: Fact) {
        self.dispatcher.with_router(|router, now| {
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
        let now = self.dispatcher.now();
        let mut state = worker.state.lock();
        let result = change(&mut state.health, now);
        let (standing, word) = state.health.standing(now);
        if state.announced.replace((standing, word)) != Some((standing, word)) {
            if let Some(over) = state.ease_in.take_if(|_| standing == Standing::Serving) {
                self.tell_router(worker, Fact::WorkerEasing { worker: worker.id, over });
                tracing::info!(worker = %worker.spec, "worker is eased in over {over:?}");
            }
            self.tell_router(worker, Fact::WorkerStanding { worker: worker.id, standing });
            match word {
                "starting" => {}
                "down" => {
                    tracing::warn!(worker = %worker.spec, cause = state.trouble, "worker is down")
                }
                "ejected" => tracing::warn!(worker = %worker.spec, "worker is ejected"),
                _ => tracing::info!(worker = %worker.spec, "worker is {word}"),
            }
        }
        result
    }
}
