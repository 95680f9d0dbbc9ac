//! The names that the workers serve, and how long each model's tokens are. It is read with no lock.

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexMap;
use serde_json::{Value, json};

use crate::dispatch::{ModelId, ModelList};
use crate::prefix::{BytesPerToken, PrefixBuilder, hash_bytes};
use crate::routing::{PoolId, WorkerId};
use crate::wire::{Keying, Model, PriorityScale};

/// What was learned of a pool outlives its last worker, for this many pools.
const MAX_EMPTY_POOLS: usize = 16;
/// The name by which SGLang's examples ask for whatever model the server has.
const SGLANG_DEFAULT: &str = "default";

/// What one worker has said of itself.
pub(super) struct Listing {
    pub worker: WorkerId,
    pub models: Option<Arc<[Model]>>,
    pub is_sglang: bool,
    pub priority_scale: Option<PriorityScale>,
}

impl Listing {
    /// `None` if it has no use for priorities, or hasn't said.
    fn scale(&self) -> Option<PriorityScale> {
        let is_vllm = !self.is_sglang && self.models.is_some();
        self.priority_scale.or(is_vllm.then(PriorityScale::default))
    }
}

/// The scale of priorities that some workers share, once one of them has a scale.
#[derive(Debug, Default)]
struct SharedScale(Option<PriorityScale>);

impl SharedScale {
    fn add(&mut self, scale: Option<PriorityScale>) {
        self.0 = match (self.0, scale) {
            (Some(one), Some(other)) => Some(one.shared_with(other)),
            (one, other) => one.or(other),
        };
    }
}

#[derive(Debug, Default)]
struct Name {
    pool: PoolId,
    is_on_sglang: bool,
    scale: SharedScale,
    /// The name that stands for this one and its aliases, if it is another.
    first_name: Option<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Catalog {
    names: HashMap<String, Name>,
    /// Some worker hasn't said what it serves, and so may serve anything.
    has_unlisted: bool,
    entries: IndexMap<String, Value>,
    /// The model that `default` stands for.
    sglangs_only_model: Option<String>,
    scale: SharedScale,
    sglangs_scale: SharedScale,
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
        for listing @ Listing { worker, models, .. } in listings {
            new.scale.add(listing.scale());
            new.sglangs_scale.add(listing.priority_scale);
            new.has_unlisted |= models.is_none();
            let models = models.as_deref().unwrap_or_default();
            let pool = pool_serving(models);
            new.add(models, pool, listing);
            new.pools.insert(*worker, pool);
            let learned = || self.token_sizes.get(&pool).cloned().unwrap_or_default();
            new.token_sizes.entry(pool).or_insert_with(learned);
        }
        new.add_default(listings);
        let most = new.token_sizes.len() + MAX_EMPTY_POOLS;
        new.token_sizes.extend(self.token_sizes.iter().map(|(&pool, size)| (pool, size.clone())));
        new.token_sizes.truncate(most);
        new
    }

    fn add(&mut self, models: &[Model], pool: PoolId, listing: &Listing) {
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
                known.is_on_sglang |= listing.is_sglang;
                known.scale.add(listing.scale());
                if name != first_name
                    && known.first_name.as_ref().is_none_or(|old| first_name < old)
                {
                    known.first_name = Some(first_name.clone());
                }
            }
        }
    }

    /// Makes `default` a name of SGLang's model, unless that could mean either of two.
    fn add_default(&mut self, listings: &[Listing]) {
        let on_sglang = listings.iter().filter(|listing| listing.is_sglang);
        let mut bases = on_sglang.filter_map(|listing| base_of(listing.models.as_deref()?));
        if let Some(base) = bases.next()
            && bases.all(|other| other.id == base.id)
            && !self.names.contains_key(SGLANG_DEFAULT)
        {
            let name = Name {
                pool: pool_named(&base.id),
                is_on_sglang: true,
                scale: SharedScale(self.sglangs_scale.0),
                first_name: Some(self.first_name(&base.id).to_owned()),
            };
            self.names.insert(SGLANG_DEFAULT.to_owned(), name);
            self.sglangs_only_model = Some(base.id.clone());
        }
    }

    /// False if every worker has said what it serves, and none serves this.
    pub fn may_serve(&self, name: &str) -> bool {
        self.names.is_empty()
            || self.names.contains_key(name)
            || self.has_unlisted
            || self.sglangs_base_of(name).is_some()
    }

    /// The listed model behind a name that only SGLang takes: `default`, or `base:adapter`.
    pub fn sglangs_base_of<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        let of_default =
            |name| self.sglangs_only_model.as_deref().filter(|_| name == SGLANG_DEFAULT);
        let Some((base, _)) = name.split_once(':') else { return of_default(name) };
        let is_adapter = self.names.get(base)?.is_on_sglang && !self.names.contains_key(name);
        is_adapter.then(|| of_default(base).unwrap_or(base))
    }

    /// What a body's `priority` means to the workers that may get the request.
    pub fn priority_scale(&self, model: Option<&str>, needs_sglang: bool) -> PriorityScale {
        // Most fleets have no worker with a scale of its own, and are spared the look-ups.
        let Some(sglangs) = self.sglangs_scale.0 else { return PriorityScale::default() };
        match model.and_then(|name| self.names.get(name)) {
            Some(known) => known.scale.0.unwrap_or_default(),
            None if needs_sglang || model.and_then(|it| self.sglangs_base_of(it)).is_some() => {
                sglangs
            }
            None => self.scale.0.unwrap_or_default(),
        }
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

    /// Whether any worker has said what it serves.
    pub fn has_lists(&self) -> bool {
        !self.entries.is_empty()
    }

    /// The merged `/v1/models` page.
    pub fn page(&self) -> Option<Value> {
        let entries: Vec<_> = self.entries.values().collect();
        self.has_lists().then(|| json!({"object": "list", "data": entries}))
    }

    /// The entry of that page which has this name, or is known by it too.
    pub fn entry(&self, name: &str) -> Option<&Value> {
        self.entries.get(name).or_else(|| self.entries.get(self.first_name(name)))
    }
}
