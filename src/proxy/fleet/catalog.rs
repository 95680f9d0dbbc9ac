//! Which workers serve which model, with how long a context, and how long its tokens are.

use std::sync::{Arc, OnceLock};

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use serde_json::{Value, json};

use crate::prefix::{BytesPerToken, PrefixBuilder, hash_bytes};
use crate::routing::{PoolId, WorkerId};
use crate::wire::{Keying, Model};

pub(crate) type Workers = Arc<HashSet<WorkerId>>;

/// What one worker has said of itself.
pub(super) struct Listing {
    pub worker: WorkerId,
    pub models: Option<Arc<[Model]>>,
    pub is_sglang: bool,
}

/// The workers that serve one name.
#[derive(Debug, Default)]
pub(crate) struct Serving {
    /// Each one's longest context, which is `u32::MAX` if it hasn't said.
    contexts: HashMap<WorkerId, u32>,
    /// For each distinct context, shortest first: the workers with at least that.
    tiers: Vec<(u32, OnceLock<Workers>)>,
    /// Then no request need be checked against each worker.
    is_whole_fleet: bool,
    /// The name that stands for this one and its aliases, if it is another.
    first_name: Option<String>,
}

impl Serving {
    fn finish(&mut self, unlisted: &HashSet<WorkerId>, fleet_size: usize) {
        self.contexts.extend(unlisted.iter().map(|&worker| (worker, u32::MAX)));
        self.tiers = self.contexts.values().map(|&tokens| (tokens, OnceLock::new())).collect();
        self.tiers.sort_unstable_by_key(|&(tokens, _)| tokens);
        self.tiers.dedup_by_key(|&mut (tokens, _)| tokens);
        self.is_whole_fleet = self.contexts.len() == fleet_size;
    }

    /// Those whose context holds this many tokens, or else those with the longest. `None` stands for
    /// every worker.
    pub fn fitting(&self, tokens: u32) -> Option<Workers> {
        // A worker that hasn't stated a context is no better a last resort than one that has.
        let stated = self.tiers.partition_point(|&(context, _)| context < u32::MAX);
        let tier = self.tiers.partition_point(|&(context, _)| context < tokens);
        let tier = tier.min(stated.saturating_sub(1));
        if tier == 0 && self.is_whole_fleet {
            return None;
        }
        let (least, workers) = self.tiers.get(tier)?;
        let long_enough = self.contexts.iter().filter(|&(_, context)| context >= least);
        Some(workers.get_or_init(|| Arc::new(long_enough.map(|(&id, _)| id).collect())).clone())
    }

    pub fn longest_context(&self) -> u32 {
        self.tiers.last().map_or(u32::MAX, |&(tokens, _)| tokens)
    }

    /// Those that have stated a longer context than this worker's.
    pub fn longer_than(&self, worker: WorkerId) -> impl Iterator<Item = WorkerId> {
        let own = self.contexts.get(&worker).copied().unwrap_or(u32::MAX);
        let longer =
            self.contexts.iter().filter(move |&(_, &other)| own < other && other < u32::MAX);
        longer.map(|(&id, _)| id)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Catalog {
    by_name: HashMap<String, Serving>,
    /// For a request that names no model, and so gets any worker's own.
    unnamed: Serving,
    /// Workers that haven't said what they serve, and so may serve anything.
    unlisted: Serving,
    sglang: Workers,
    entries: IndexMap<String, Value>,
    /// Each worker's pool's, in the order of the workers.
    token_sizes: IndexMap<WorkerId, (PoolId, Arc<BytesPerToken>), foldhash::fast::RandomState>,
}

fn base_of(models: &[Model]) -> Option<&Model> {
    models.iter().min_by_key(|model| (model.is_adapter(), &model.id))
}

/// The pool of a worker with this list. Adapters come and go, and don't change it.
pub(crate) fn pool_serving(models: &[Model]) -> PoolId {
    base_of(models).map(|model| PoolId(hash_bytes(0, model.id.as_bytes()))).unwrap_or_default()
}

impl Catalog {
    /// The catalog of these workers, with what this one has learned of their pools.
    pub(super) fn rebuilt(&self, listings: &[Listing]) -> Self {
        let ids = |wanted: fn(&Listing) -> bool| -> HashSet<WorkerId> {
            listings.iter().filter(|listing| wanted(listing)).map(|one| one.worker).collect()
        };
        let mut new = Self { sglang: ids(|listing| listing.is_sglang).into(), ..Self::default() };
        let mut by_pool: HashMap<_, _> = self.token_sizes.values().cloned().collect();
        for Listing { worker, models, .. } in listings {
            let models = models.as_deref().unwrap_or_default();
            new.add(*worker, models);
            let pool = pool_serving(models);
            new.token_sizes.insert(*worker, (pool, by_pool.entry(pool).or_default().clone()));
        }
        let unlisted = ids(|listing| listing.models.is_none());
        for serving in new.by_name.values_mut().chain([&mut new.unnamed, &mut new.unlisted]) {
            serving.finish(&unlisted, listings.len());
        }
        new
    }

    fn add(&mut self, worker: WorkerId, models: &[Model]) {
        let Some(base) = base_of(models) else { return };
        self.unnamed.contexts.insert(worker, base.max_tokens.unwrap_or(u32::MAX));
        for model in models {
            let entry = self.entries.entry(model.id.clone()).or_insert_with(|| model.entry.clone());
            if entry["max_model_len"].as_u64() < model.entry["max_model_len"].as_u64() {
                entry.clone_from(&model.entry);
            }
            let inherited = if model.is_adapter() { base.max_tokens } else { None };
            let context = model.max_tokens.or(inherited);
            let first_name = if model.is_same_as(base) { &base.id } else { &model.id };
            for name in model.names() {
                let serving = self.by_name.entry(name.to_owned()).or_default();
                serving.contexts.insert(worker, context.unwrap_or(u32::MAX));
                if name != first_name
                    && serving.first_name.as_ref().is_none_or(|old| first_name < old)
                {
                    serving.first_name = Some(first_name.clone());
                }
            }
        }
    }

    /// `None` if every worker has said what it serves, and none serves this.
    pub fn serving(&self, model: Option<&str>) -> Option<&Serving> {
        let (Some(name), false) = (model, self.by_name.is_empty()) else {
            return Some(&self.unnamed);
        };
        let unlisted = || Some(&self.unlisted).filter(|serving| !serving.contexts.is_empty());
        self.by_name.get(name).or_else(|| self.serving_base_of(name)).or_else(unlisted)
    }

    /// SGLang takes `base:adapter`, which is on no list.
    fn serving_base_of(&self, name: &str) -> Option<&Serving> {
        let (base, _) = name.split_once(':')?;
        let is_sglangs =
            |serving: &&Serving| self.sglang.iter().any(|id| serving.contexts.contains_key(id));
        self.by_name.get(base).filter(is_sglangs)
    }

    /// Whether only SGLang would understand the name.
    pub fn is_sglangs_name(&self, name: &str) -> bool {
        !self.sglang.is_empty()
            && !self.by_name.contains_key(name)
            && self.serving_base_of(name).is_some()
    }

    /// The SGLang workers among `some`, unless there are none.
    pub fn sglang_among(&self, some: Option<Workers>) -> Option<Workers> {
        let among = match &some {
            Some(some) => Arc::new(some.intersection(&self.sglang).copied().collect()),
            None => self.sglang.clone(),
        };
        if among.is_empty() { some } else { Some(among) }
    }

    pub fn may_serve(&self, worker: WorkerId, model: Option<&str>) -> Option<bool> {
        let serving = self.serving(model)?;
        Some(
            serving.is_whole_fleet
                || serving.contexts.is_empty()
                || serving.contexts.contains_key(&worker),
        )
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    /// The name that stands for a model and its aliases.
    pub fn first_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.by_name.get(name).and_then(|serving| serving.first_name.as_deref()).unwrap_or(name)
    }

    pub fn keying(&self, model: Option<&str>) -> Keying {
        let serving = model.and_then(|name| self.by_name.get(name));
        let some = serving.filter(|serving| !serving.is_whole_fleet).map(|some| &some.contexts);
        let listed =
            some.and_then(|some| some.keys().find(|id| !self.unlisted.contexts.contains_key(id)));
        let size = listed.map_or(self.token_sizes.values().next(), |id| self.token_sizes.get(id));
        Keying {
            builder: PrefixBuilder::new(
                size.map_or(BytesPerToken::INITIAL, |(_, size)| size.get()),
            ),
            first_name: serving.and_then(|serving| serving.first_name.clone()),
        }
    }

    /// Learns from a worker's count of a text's tokens.
    pub fn observe_text(&self, worker: WorkerId, bytes: usize, tokens: u32) {
        if let Some((_, size)) = self.token_sizes.get(&worker) {
            size.observe(bytes, tokens);
        }
    }

    /// The other workers that serve the same model.
    pub fn peers_of(&self, worker: WorkerId) -> impl Iterator<Item = WorkerId> {
        let pool = self.token_sizes.get(&worker).map(|&(pool, _)| pool);
        let peers = self
            .token_sizes
            .iter()
            .filter(move |&(&id, &(its, _))| id != worker && Some(its) == pool);
        peers.map(|(&id, _)| id)
    }

    /// The merged `/v1/models` page, if any worker has said what it serves.
    pub fn page(&self) -> Option<Value> {
        let entries: Vec<_> = self.entries.values().collect();
        (!entries.is_empty()).then(|| json!({"object": "list", "data": entries}))
    }
}
