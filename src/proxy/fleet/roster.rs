//! Which workers belong in the registry, and on whose word.
//!
//! A worker is *given*, by the settings or an admin call, or *found* by discovery, or both. One that
//! an operator takes away goes at once. One that is no longer found may be back in a moment, so it
//! is only drained, and goes when a later look-up still misses it and it is idle.

use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use parking_lot::Mutex;

use super::registry::Registry;
use super::upstream::Upstream;
use crate::dispatch::WorkerState;
use crate::proxy::settings::{Settings, WorkerSpec};
use crate::routing::{Role, WorkerId};
use crate::transport::Address;

type List = IndexMap<WorkerId, WorkerSpec>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum RosterError {
    #[error("{0} is a worker already")]
    Given(String),
    #[error("there is no room for it: the limit is {} workers", WorkerSpec::MOST)]
    Full,
    #[error("{0} was discovered, and would come back: drain it, or take it out of its source")]
    Found(String),
}

#[derive(Default)]
struct Lists {
    given: List,
    found: List,
    /// Those that are there from the start get no slow start.
    running: bool,
    warned_of_limit: bool,
}

/// Each change returns the workers that it added, which await their first probe.
#[derive(Default)]
pub(crate) struct Roster(Mutex<Lists>);

fn list_of<'a>(specs: impl IntoIterator<Item = &'a WorkerSpec>) -> List {
    specs.into_iter().map(|spec| (spec.id(), spec.clone())).collect()
}

impl Roster {
    /// Puts both lists in force in one step, so that a worker can move between them.
    pub fn replace<'a>(
        &self,
        registry: &Registry,
        settings: &Settings,
        found: impl Iterator<Item = &'a WorkerSpec>,
    ) -> Vec<Arc<Upstream>> {
        let mut lists = self.0.lock();
        let given_before = std::mem::replace(&mut lists.given, list_of(&settings.workers));
        lists.found = list_of(found);
        registry.remove(given_before.into_keys().filter(|&id| lists.spec(id).is_none()));
        let added = lists.apply(registry, settings);
        lists.running = true;
        added
    }

    pub fn set_found<'a>(
        &self,
        registry: &Registry,
        settings: &Settings,
        found: impl Iterator<Item = &'a WorkerSpec>,
    ) -> Vec<Arc<Upstream>> {
        let mut lists = self.0.lock();
        lists.found = list_of(found);
        let is_done = |worker: &Arc<Upstream>| {
            let state = registry.tell(worker, |dispatcher, _| dispatcher.state_of(worker.id));
            let was_leaving = state.flatten() == Some(WorkerState::Leaving);
            was_leaving && lists.spec(worker.id).is_none() && registry.is_idle(worker)
        };
        let done: Vec<_> = registry.all().into_iter().filter(is_done).collect();
        registry.remove(done.iter().map(|worker| worker.id));
        lists.apply(registry, settings)
    }

    /// Giving a worker that was found keeps it when it no longer is.
    pub fn give(
        &self,
        registry: &Registry,
        settings: &Settings,
        address: &Address,
        role: Role,
    ) -> Result<Vec<Arc<Upstream>>, RosterError> {
        let mut lists = self.0.lock();
        let specs = WorkerSpec::ranks_of(address, settings.ranks)
            .map(|spec| (spec.id(), spec.in_role(role)));
        let specs: List = specs.filter(|(id, _)| !lists.given.contains_key(id)).collect();
        if specs.is_empty() {
            return Err(RosterError::Given(address.to_string()));
        }
        let new = specs.keys().filter(|&&id| registry.get(id).is_none()).count();
        if registry.len() + new > WorkerSpec::MOST {
            return Err(RosterError::Full);
        }
        lists.given.extend(specs);
        Ok(lists.apply(registry, settings))
    }

    pub fn take_away(
        &self,
        registry: &Registry,
        workers: &[Arc<Upstream>],
    ) -> Result<(), RosterError> {
        let mut lists = self.0.lock();
        if let Some(found) = workers.iter().find_map(|worker| lists.found.get(&worker.id)) {
            return Err(RosterError::Found(found.to_string()));
        }
        lists.given.retain(|id, _| workers.iter().all(|worker| worker.id != *id));
        registry.remove(workers.iter().map(|worker| worker.id));
        Ok(())
    }
}

impl Lists {
    fn spec(&self, id: WorkerId) -> Option<&WorkerSpec> {
        self.given.get(&id).or_else(|| self.found.get(&id))
    }

    /// Adds the listed workers, and drains the rest.
    fn apply(&mut self, registry: &Registry, settings: &Settings) -> Vec<Arc<Upstream>> {
        let slow_start = if self.running { settings.discovery.slow_start } else { Duration::ZERO };
        // One that is now found by another name must show that name's certificate, and a new Pod on
        // an old address has neither the cache nor the faults of the old. Another role is another pool.
        let is_replaced = |worker: &Arc<Upstream>| {
            let old = &worker.spec;
            self.spec(worker.id).is_some_and(|new| {
                let instances = new.instance.as_ref().zip(old.instance.as_ref());
                new.address.tls_name() != old.address.tls_name()
                    || new.role != old.role
                    || instances.is_some_and(|(new, old)| new != old)
            })
        };
        registry.remove(registry.all().into_iter().filter(is_replaced).map(|worker| worker.id));
        let listed = || self.given.iter().chain(&self.found);
        let added: Vec<_> = listed()
            .filter_map(|(_, spec)| registry.add(spec, settings.kv_tokens, slow_start))
            .collect();
        let left_out = listed().filter(|(id, _)| registry.get(**id).is_none()).count();
        if !std::mem::replace(&mut self.warned_of_limit, left_out > 0) && left_out > 0 {
            tracing::warn!(left_out, "no room for more: the limit is {} workers", WorkerSpec::MOST);
        }
        for worker in registry.all() {
            let specs = [&self.given, &self.found].map(|list| list.get(&worker.id));
            let leaving = specs == [None, None];
            if !leaving {
                let gpus = specs.into_iter().flatten().find_map(|spec| spec.gpus.clone());
                worker.readings.lock().gpus = gpus;
            }
            registry
                .tell(&worker, |dispatcher, now| dispatcher.set_leaving(now, worker.id, leaving));
        }
        added
    }
}
