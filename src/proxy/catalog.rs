//! Which workers serve which model.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use serde_json::{Value, json};

use crate::routing::WorkerId;
use crate::wire::Model;

type Workers = Arc<HashSet<WorkerId>>;

#[derive(Debug, Default)]
pub(super) struct Catalog {
    /// `None` stands for every worker, which saves checking each one.
    by_name: HashMap<String, Option<Workers>>,
    /// Workers that haven't said what they serve, and so may serve anything.
    unlisted: Workers,
    entries: IndexMap<String, Value>,
}

#[derive(Debug)]
pub(super) struct UnknownModel;

impl Catalog {
    pub fn of(workers: &[(WorkerId, Option<Vec<Model>>)]) -> Self {
        let unlisted: HashSet<WorkerId> =
            workers.iter().filter(|(_, models)| models.is_none()).map(|(id, _)| *id).collect();
        let mut serving: HashMap<&str, HashSet<WorkerId>> = HashMap::default();
        let mut entries = IndexMap::new();
        for (worker, models) in workers {
            for model in models.iter().flatten() {
                entries.entry(model.id.clone()).or_insert_with(|| model.entry.clone());
                for name in model.names() {
                    serving.entry(name).or_insert_with(|| unlisted.clone()).insert(*worker);
                }
            }
        }
        let by_name = serving.into_iter().map(|(name, some)| {
            (name.to_owned(), (some.len() < workers.len()).then(|| some.into()))
        });
        Self { by_name: by_name.collect(), unlisted: unlisted.into(), entries }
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
