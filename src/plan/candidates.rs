//! The ways to build a worker that a plan chooses among.

use std::fmt;

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use crate::calibrate::{Config, Deployment, Estimate, EstimateError, KvDtype, estimate};
use crate::engine::Profile;

const WITHIN_A_NODE: [u32; 4] = [1, 2, 4, 8];
/// Tried only if no node holds both the model and the longest request.
const OVER_NODES: [u32; 2] = [16, 32];

/// What a worker has beyond vLLM's defaults.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub(crate) struct KvOptions {
    pub fp8_kv: bool,
    pub kv_offloading_gib: Option<f64>,
}

impl KvOptions {
    pub fn count(self) -> usize {
        usize::from(self.fp8_kv) + usize::from(self.kv_offloading_gib.is_some())
    }
}

impl fmt::Display for KvOptions {
    /// Each with a comma before it.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if self.fp8_kv { ", FP8 KV" } else { "" })?;
        self.kv_offloading_gib.map_or(Ok(()), |gib| write!(formatter, ", {gib} GiB of CPU offload"))
    }
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Candidate {
    /// Its file's name in the plan's folder.
    pub profile: String,
    pub gpus_per_worker: u32,
    #[serde(flatten)]
    pub kv: KvOptions,
    /// As that file gives it, so that `compare` finds what the plan did.
    #[serde(skip)]
    pub timing: Profile,
    /// For a measured profile, what the user calls it.
    #[serde(skip)]
    pub name: Option<String>,
    /// For an estimate, how it is served and what had to be assumed.
    #[serde(skip)]
    pub deployment: Option<Deployment>,
    #[serde(skip)]
    pub assumptions: Vec<String>,
}

impl fmt::Display for Candidate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => formatter.write_str(name),
            None => write!(formatter, "TP {}{}", self.gpus_per_worker, self.kv),
        }
    }
}

/// A way to build a worker with which no fleet meets the SLO.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Rejected {
    pub worker: String,
    pub reason: String,
}

/// The settings to try. An empty list stands for the usual ones.
#[derive(Debug, Clone)]
pub(crate) struct Space {
    pub tensor_parallel_sizes: Vec<u32>,
    pub kv_dtypes: Vec<KvDtype>,
    pub offload_gib_per_gpu: f64,
    /// The trace's, which a worker's pool must hold.
    pub longest_request: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Choices {
    /// Estimates with equally many GPUs are together.
    pub(super) candidates: Vec<Candidate>,
    pub(super) rejected: Vec<Rejected>,
    pub(super) warnings: IndexSet<String>,
}

fn as_saved(profile: &Profile) -> Result<Profile, String> {
    Profile::from_toml(&profile.to_toml()).map_err(|error| error.to_string())
}

impl Choices {
    pub fn measured(profiles: &[(String, Profile)]) -> Result<Self, String> {
        let mut choices = Self::default();
        for (number, (name, profile)) in (1..).zip(profiles) {
            if profile.gpus == 0 {
                choices.warnings.insert(format!(
                    "{name} has no `gpus`, so each of its workers is counted as one GPU"
                ));
            }
            choices.candidates.push(Candidate {
                profile: format!("worker-{number}.toml"),
                gpus_per_worker: profile.gpus.max(1),
                kv: KvOptions::default(),
                deployment: None,
                assumptions: Vec::new(),
                timing: as_saved(profile)?,
                name: Some(name.clone()),
            });
        }
        Ok(choices)
    }

    pub fn estimated(
        config: &Config,
        deployment: Deployment,
        space: &Space,
    ) -> Result<Self, String> {
        let mut choices = Self::default();
        let rounds: &[&[u32]] = match &space.tensor_parallel_sizes[..] {
            [] => &[&WITHIN_A_NODE, &OVER_NODES],
            given => &[given],
        };
        for sizes in rounds {
            for gpus in IndexSet::<u32>::from_iter(sizes.iter().copied()) {
                choices.add_each(config, Deployment { gpus, ..deployment }, space)?;
            }
            if choices
                .candidates
                .iter()
                .any(|one| one.timing.longest_request() >= space.longest_request)
            {
                break;
            }
        }
        Ok(choices)
    }

    fn add_each(
        &mut self,
        config: &Config,
        deployment: Deployment,
        space: &Space,
    ) -> Result<(), String> {
        let gpus = deployment.gpus;
        let dtypes = match &space.kv_dtypes[..] {
            [] if deployment.gpu.fp8_speedup > 1.0 => &[KvDtype::Auto, KvDtype::Fp8],
            [] => &[KvDtype::Auto][..],
            given => given,
        };
        let tier = Some(space.offload_gib_per_gpu * f64::from(gpus)).filter(|&gib| gib > 0.0);
        for (offload_gib, &kv_dtype) in
            [None, tier].into_iter().flat_map(|gib| dtypes.iter().map(move |dtype| (gib, dtype)))
        {
            let deployment = Deployment { kv_dtype, offload_gib, ..deployment };
            let estimated = match estimate(config, &deployment) {
                Ok(Estimate { uneven_split: Some(reason), .. }) => {
                    self.reject(gpus, reason);
                    break;
                }
                Ok(estimated) => estimated,
                Err(EstimateError::NoRoom(gib, _)) => {
                    self.reject(
                        gpus,
                        format!("the weights take {gib:.0} GiB and leave no room for KV"),
                    );
                    break;
                }
                Err(EstimateError::Config(cause)) => return Err(cause),
            };
            let kv = KvOptions { fp8_kv: estimated.kv_bits == 8, kv_offloading_gib: offload_gib };
            let profile = format!(
                "tp{gpus}-kv{}{}.toml",
                estimated.kv_bits,
                offload_gib.map_or("", |_| "-offload")
            );
            // A tier has the pool's blocks too, so a smaller one adds nothing.
            let is_useful = offload_gib.is_none()
                || estimated.profile.offload_tokens > estimated.profile.kv_tokens;
            if is_useful && self.candidates.iter().all(|other| other.profile != profile) {
                let timing = as_saved(&estimated.profile)?;
                self.candidates.push(Candidate {
                    profile,
                    gpus_per_worker: gpus,
                    kv,
                    timing,
                    name: None,
                    deployment: Some(deployment),
                    assumptions: estimated.warnings,
                });
            }
        }
        Ok(())
    }

    fn reject(&mut self, gpus: u32, reason: String) {
        self.rejected.push(Rejected { worker: format!("TP {gpus}"), reason });
    }

    /// The candidates among which only the cheapest need be found. The best equipped of each size
    /// stands alone, to show what that size is worth. The others, which show what an option is
    /// worth, are grouped by their options, the largest first since it has the fewest fleets to try.
    pub(super) fn search_groups(&self) -> Vec<Vec<&Candidate>> {
        let (mut alone, mut by_options) = (Vec::new(), IndexMap::<_, Vec<_>>::new());
        for same_size in self.candidates.chunk_by(|a, b| a.gpus_per_worker == b.gpus_per_worker) {
            let most_options = same_size.iter().map(|one| one.kv.count()).max();
            for candidate in same_size {
                let KvOptions { fp8_kv, kv_offloading_gib } = candidate.kv;
                if Some(candidate.kv.count()) == most_options {
                    alone.push(vec![candidate]);
                } else {
                    let group = by_options.entry((fp8_kv, kv_offloading_gib.is_some()));
                    group.or_default().insert(0, candidate);
                }
            }
        }
        by_options.into_values().chain(alone).collect()
    }

    /// Of the profiles that a plan may write.
    pub fn file_names(&self) -> impl Iterator<Item = &str> {
        self.candidates.iter().map(|candidate| candidate.profile.as_str())
    }
}
