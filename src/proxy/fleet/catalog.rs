//! The names that the workers serve, and how long each model's tokens are. It is read with no lock.

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexMap;
use serde_json::{Value, json};

use crate::dispatch::{ModelId, ModelList};
use crate::prefix::{BytesPerToken, PrefixBuilder, hash_bytes};
use crate::routing::{PoolId, WorkerId};
use crate::wire::{Keying, Model};

/// What was learned of a pool outlives its last worker, for this many pools.
const MAX_EMPTY_POOLS: usize = 16;

/// What one worker has said of itself.
pub(super) struct Listing {
    pub worker: WorkerId,
    pub models: Option<Arc<[Model]>>,
    pub is_sglang: bool,
}

#[derive(Debug, Default)]
struct Name {
    pool: PoolId,
    is_on_sglang: bool,
    /// The name that stands for this one and its aliases, if it is another.
    first_name: Option<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Catalog {
    names: HashMap<String, Name>,
    /// Some worker hasn't said what it serves, and so may serve anything.
    has_unlisted: bool,
    entries: IndexMap<String, Value>,
    pools: HashMap<WorkerId, PoolId>,
    /// In the order of the workers, and then those of the pools that have none.
    token_sizes: IndexMap<PoolId, Arc<BytesPerToken>, foldhash::fast::RandomState>,
}

fn base_of(models: &[Model]) -> Option<&Model> {
    models.iter().min_by_key(|model| (model.is_adapter(), &model.id))
}

/// The pool of a worker with this list. Adapters come and go, and don't change it.
pub(super) fn pool_serving(models: &[Model]) -> PoolId {
    base_of(models).map(|model| pool_named(&model.id)).unwrap_or_default()
}

fn pool_named(name: &str) -> PoolId {
    PoolId(hash_bytes(0, name.as_bytes()))
}

/// Every name on a worker's list, with its context.
pub(super) fn model_list(models: &[Model]) -> Option<ModelList> {
    let base = base_of(models)?;
    let base_first = std::iter::once(base).chain(models.iter().filter(|one| one.id != base.id));
    let names = base_first.flat_map(|model| {
        let inherited = if model.is_adapter() { base.max_tokens } else { None };
        model.names().map(move |name| (ModelId::named(name), model.max_tokens.or(inherited)))
    });
    Some(names.collect())
}

impl Catalog {
    /// The catalog of these workers, with what this one has learned of their pools.
    pub(super) fn rebuilt(&self, listings: &[Listing]) -> Self {
        let mut new = Self::default();
        for Listing { worker, models, is_sglang } in listings {
            new.has_unlisted |= models.is_none();
            let models = models.as_deref().unwrap_or_default();
            let pool = pool_serving(models);
            new.add(models, pool, *is_sglang);
            new.pools.insert(*worker, pool);
            let learned = || self.token_sizes.get(&pool).cloned().unwrap_or_default();
            new.token_sizes.entry(pool).or_insert_with(learned);
        }
        let most = new.token_sizes.len() + MAX_EMPTY_POOLS;
        new.token_sizes.extend(self.token_sizes.iter().map(|(&pool, size)| (pool, size.clone())));
        new.token_sizes.truncate(most);
        new
    }

    fn add(&mut self, models: &[Model], pool: PoolId, is_sglang: bool) {
        let Some(base) = base_of(models) else { return };
        for model in models {
            let entry = self.entries.entry(model.id.clone()).or_insert_with(|| model.entry.clone());
            if entry["max_model_len"].as_u64() < model.entry["max_model_len"].as_u64() {
                entry.clone_from(&model.entry);
            }
            let first_name = if model.is_same_as(base) { &base.id } else { &model.id };
            for name in model.names() {
                let known = self.names.entry(name.to_owned());
                let known = known.or_insert_with(|| Name { pool, ..Name::default() });
                known.is_on_sglang |= is_sglang;
                if name != first_name
                    && known.first_name.as_ref().is_none_or(|old| first_name < old)
                {
                    known.first_name = Some(first_name.clone());
                }
            }
        }
    }

    /// False if every worker has said what it serves, and none serves this.
    pub fn may_serve(&self, name: &str) -> bool {
        self.names.is_empty()
            || self.names.contains_key(name)
            || self.has_unlisted
            || self.sglangs_base_of(name).is_some()
    }

    /// SGLang takes `base:adapter`, which is on no list.
    pub fn sglangs_base_of<'a>(&self, name: &'a str) -> Option<&'a str> {
        let (base, _) = name.split_once(':')?;
        (self.names.get(base)?.is_on_sglang && !self.names.contains_key(name)).then_some(base)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.keys().map(String::as_str)
    }

    /// The model that a pool is named after.
    pub fn name_of(&self, pool: PoolId) -> Option<&str> {
        self.names().find(|name| pool_named(name) == pool)
    }

    /// The name that stands for a model and its aliases.
    pub fn first_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.names.get(name).and_then(|known| known.first_name.as_deref()).unwrap_or(name)
    }

    pub fn keying(&self, model: Option<&str>) -> Keying {
        let known = model.and_then(|name| self.names.get(name));
        let size =
            known.map_or(self.token_sizes.values().next(), |it| self.token_sizes.get(&it.pool));
        Keying {
            builder: PrefixBuilder::new(size.map_or(BytesPerToken::INITIAL, |size| size.get())),
            first_name: known.and_then(|known| known.first_name.clone()),
        }
    }

    /// Learns from a worker's count of a text's tokens.
    pub fn observe_text(&self, worker: WorkerId, bytes: usize, tokens: u32) {
        if let Some(size) = self.pools.get(&worker).and_then(|pool| self.token_sizes.get(pool)) {
            size.observe(bytes, tokens);
        }
    }

    /// The merged `/v1/models` page, if any worker has said what it serves.
    pub fn page(&self) -> Option<Value> {
        let entries: Vec<_> = self.entries.values().collect();
        (!entries.is_empty()).then(|| json!({"object": "list", "data": entries}))
    }
}
