//! Keeps the number of workers that each pool wants up to date, under the name of the pool's model.

use std::collections::BTreeMap;
use std::sync::Arc;

use arc_swap::ArcSwap;

use crate::dispatch::WorkersWanted;
use crate::proxy::fleet::Fleet;
use crate::proxy::supervisor::Supervisor;
use crate::routing::{PoolId, Role};

/// The pool of workers that list no model.
const UNNAMED: &str = "default";

/// By the pool's name, and by role if the fleet is split.
type Wanted = BTreeMap<(String, Option<Role>), u32>;

#[derive(Clone)]
pub(crate) struct Scaling(Arc<ArcSwap<Wanted>>);

struct Sampler {
    fleet: Arc<Fleet>,
    wanted: WorkersWanted,
    /// The catalog forgets a name with its last worker.
    names: BTreeMap<PoolId, String>,
}

impl Sampler {
    fn sample(&mut self) -> Wanted {
        self.fleet.dispatcher.with(|dispatcher, now| {
            dispatcher.catch_up(now);
            self.wanted.sample(now, dispatcher);
        });
        let catalog = self.fleet.registry.catalog.load();
        let is_split = self.fleet.settings.load().is_split;
        let known = std::mem::take(&mut self.names);
        let mut named = BTreeMap::new();
        for ((pool, role), workers) in self.wanted.of_each_pool() {
            let listed = || {
                let unnamed = (pool == PoolId::default()).then_some(UNNAMED);
                unnamed.or_else(|| catalog.name_of(pool)).map(str::to_owned)
            };
            if let Some(name) = known.get(&pool).cloned().or_else(listed) {
                let role = (is_split || role == Role::Prefill).then_some(role);
                named.insert((name.clone(), role), workers);
                self.names.insert(pool, name);
            }
        }
        named
    }
}

impl Scaling {
    pub fn start(fleet: Arc<Fleet>, supervisor: &Supervisor) -> Self {
        let mut sampler =
            Sampler { fleet, wanted: WorkersWanted::default(), names: BTreeMap::new() };
        let scaling = Self(Arc::new(ArcSwap::from_pointee(sampler.sample())));
        let latest = scaling.0.clone();
        supervisor.keep("counting the workers wanted", async move {
            loop {
                tokio::time::sleep(WorkersWanted::INTERVAL).await;
                latest.store(Arc::new(sampler.sample()));
            }
        });
        scaling
    }

    pub fn workers_wanted(&self) -> Arc<Wanted> {
        self.0.load_full()
    }
}
