//! Which worker is meant: an address, a rank and its GPUs.

use std::fmt;

use crate::gpu::GpuGroup;
use crate::routing::{Role, WorkerId};
use crate::transport::Address;

/// A server, or one data-parallel rank of it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct WorkerSpec {
    pub address: Address,
    pub rank: Option<u32>,
    pub role: Role,
    pub gpus: Option<GpuGroup>,
    /// Tells it from an earlier server at its address, where its source can.
    pub instance: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ListError {
    #[error("that is {0} workers, and the limit is {most}", most = WorkerSpec::MOST)]
    TooMany(usize),
    #[error("there are {entries} GPU entries for {workers} workers")]
    GpuEntries { entries: usize, workers: usize },
    #[error("{0} is listed twice")]
    Repeated(String),
}

impl WorkerSpec {
    /// The most that a router has, each rank counting as one.
    pub const MOST: usize = 10_000;

    /// The workers behind some URLs. `gpus` is empty, or has an entry for each worker.
    pub fn list(urls: &[Address], ranks: u32, gpus: &[GpuGroup]) -> Result<Vec<Self>, ListError> {
        let workers = urls.len().saturating_mul(ranks as usize);
        let entries = gpus.len();
        if workers > Self::MOST {
            return Err(ListError::TooMany(workers));
        }
        if entries != 0 && entries != workers {
            return Err(ListError::GpuEntries { entries, workers });
        }
        if let Some(url) = Self::first_repeated(urls) {
            return Err(ListError::Repeated(url.to_string()));
        }
        let specs = urls.iter().flat_map(|url| Self::ranks_of(url, ranks)).enumerate();
        Ok(specs.map(|(place, spec)| Self { gpus: gpus.get(place).cloned(), ..spec }).collect())
    }

    pub fn first_repeated(urls: &[Address]) -> Option<&Address> {
        let mut seen = foldhash::HashSet::default();
        urls.iter().find(|&url| !seen.insert(url))
    }

    /// The workers behind one URL.
    pub fn ranks_of(address: &Address, ranks: u32) -> impl Iterator<Item = Self> {
        (0..ranks).map(move |rank| Self {
            address: address.clone(),
            rank: (ranks > 1).then_some(rank),
            role: Role::Decode,
            gpus: None,
            instance: None,
        })
    }

    pub fn in_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub fn id(&self) -> WorkerId {
        WorkerId::of_address(&self.to_string())
    }
}

impl fmt::Display for WorkerSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank {
            Some(rank) => write!(formatter, "{}@{rank}", self.address),
            None => self.address.fmt(formatter),
        }
    }
}
