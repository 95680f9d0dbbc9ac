//! Which workers serve which model, and how long its tokens are.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use serde_json::{Value, json};

use crate::prefix::{BytesPerToken, hash_bytes};
use crate::routing::{PoolId, WorkerId};
use crate::wire::Model;

type Workers = Arc<HashSet<WorkerId>>;

#[derive(Debug, Default)]
pub(crate) struct Catalog {
    /// `None` stands for every worker, which saves checking each one.
    by_name: HashMap<String, Option<Workers>>,
    /// Workers that haven't said what they serve, and so may serve anything.
    unlisted: Workers,
    entries: IndexMap<String, Value>,
    /// Each worker's pool's, in the order of the workers.
    token_sizes: IndexMap<WorkerId, (PoolId, Arc<BytesPerToken>), foldhash::fast::RandomState>,
}

/// The pool of a worker with this list. Adapters come and go, and don't change it.
pub(crate) fn pool_serving(models: &[Model]) -> PoolId {
    let base = models.iter().min_by_key(|model| (model.is_adapter(), &model.id));
    base.map(|model| PoolId(hash_bytes(0, model.id.as_bytes()))).unwrap_or_default()
}

#[derive(Debug)]
pub(crate) struct UnknownModel;

impl Catalog {
    /// The catalog of these workers, with what this one has learned of their pools.
    pub fn rebuilt(&self, workers: &[(WorkerId, Option<Arc<[Model]>>)]) -> Self {
        let unlisted: HashSet<WorkerId> =
            workers.iter().filter(|(_, models)| models.is_none()).map(|(id, _)| *id).collect();
        let mut serving: HashMap<&str, HashSet<WorkerId>> = HashMap::default();
        let mut entries = IndexMap::new();
        for (worker, models) in workers {
            for model in models.as_deref().unwrap_or_default() {
                entries.entry(model.id.clone()).or_insert_with(|| model.entry.clone());
                for name in model.names() {
                    serving.entry(name).or_insert_with(|| unlisted.clone()).insert(*worker);
                }
            }
        }
        let by_name = serving.into_iter().map(|(name, some)| {
            (name.to_owned(), (some.len() < workers.len()).then(|| some.into()))
        });
        let mut by_pool: HashMap<_, _> = self.token_sizes.values().cloned().collect();
        let token_sizes = workers.iter().map(|(worker, models)| {
            let pool = pool_serving(models.as_deref().unwrap_or_default());
            (*worker, (pool, by_pool.entry(pool).or_default().clone()))
        });
        let token_sizes = token_sizes.collect();
        Self { by_name: by_name.collect(), unlisted: unlisted.into(), entries, token_sizes }
    }

    /// That of a pool which serves the model.
    pub fn bytes_per_token(&self, model: Option<&str>) -> f32 {
        let some = model.and_then(|name| self.by_name.get(name)?.as_ref());
        let listed = some.and_then(|some| some.iter().find(|id| !self.unlisted.contains(id)));
        let size = listed.map_or(self.token_sizes.values().next(), |id| self.token_sizes.get(id));
        size.map_or(BytesPerToken::INITIAL, |(_, size)| size.get())
    }

    /// Learns from a worker's count of a text's tokens.
    pub fn observe_text(&self, worker: WorkerId, bytes: usize, tokens: u32) {
        if let Some((_, size)) = self.token_sizes.get(&worker) {
            size.observe(bytes, tokens);
        }
    }

    /// The workers that a request may use, or `None` for all of them.
    pub fn serving(&self, model: Option<&str>) -> Result<Option<Workers>, UnknownModel> {
        match model.map(|name| self.by_name.get(name)) {
            Some(Some(workers)) => Ok(workers.clone()),
            Some(None) if !self.unlisted.is_empty() => Ok(Some(self.unlisted.clone())),
            Some(None) if !self.by_name.is_empty() => Err(UnknownModel),
            _ => Ok(None),
        }
    }

    pub fn may_serve(&self, worker: WorkerId, model: Option<&str>) -> bool {
        self.serving(model).is_ok_and(|only| only.is_none_or(|only| only.contains(&worker)))
    }

    /// The merged `/v1/models` page, if any worker has said what it serves.
    pub fn page(&self) -> Option<Value> {
        let entries: Vec<_> = self.entries.values().collect();
        (!entries.is_empty()).then(|| json!({"object": "list", "data": entries}))
    }
}
