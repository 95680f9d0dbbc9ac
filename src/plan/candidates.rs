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
    /// A chunk limit that the plan adds.
    pub long_prefill_token_threshold: Option<u32>,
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

impl Candidate {
    /// How many changes to vLLM's defaults it needs.
    pub fn changes(&self) -> usize {
        self.kv.count() + usize::from(self.long_prefill_token_threshold.is_some())
    }

    /// Those changes, each with a comma before it.
    pub fn options(&self) -> String {
        let limit = self.long_prefill_token_threshold.map(|limit| format!(", chunks of {limit}"));
        format!("{}{}", self.kv, limit.unwrap_or_default())
    }

    fn with_chunk_limit(&self, limit: u32) -> Self {
        Self {
            profile: self.profile.replace(".toml", &format!("-chunk{limit}.toml")),
            long_prefill_token_threshold: Some(limit),
            timing: Profile { long_prefill_token_threshold: limit, ..self.timing.clone() },
            ..self.clone()
        }
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => write!(formatter, "{name}{}", self.options()),
            None => write!(formatter, "TP {}{}", self.gpus_per_worker, self.options()),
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
    /// Under each one's profile, the same with each chunk limit.
    chunked: IndexMap<String, Vec<Candidate>>,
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
                long_prefill_token_threshold: None,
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
                Err(EstimateError::Config(cause)) => return Err(cause.to_string()),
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
                    long_prefill_token_threshold: None,
                    timing,
                    name: None,
                    deployment: Some(deployment),
                    assumptions: estimated.warnings,
                });
            }
        }
        Ok(())
    }

    /// A limit of a whole step or more would change nothing, and a profile's own is left alone.
    pub fn add_chunk_limits(&mut self, limits: &[u32]) {
        let limits = IndexSet::<u32>::from_iter(limits.iter().copied());
        for one in self.candidates.iter().filter(|it| it.timing.long_prefill_token_threshold == 0) {
            let useful = limits.iter().filter(|limit| (1..one.timing.step_tokens).contains(limit));
            let chunked = useful.map(|&limit| one.with_chunk_limit(limit));
            self.chunked.insert(one.profile.clone(), chunked.collect());
        }
    }

    pub(super) fn with_chunk_limits(&self, candidate: &Candidate) -> &[Candidate] {
        self.chunked.get(&candidate.profile).map_or(&[], Vec::as_slice)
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
        let all = self.candidates.iter().chain(self.chunked.values().flatten());
        all.map(|candidate| candidate.profile.as_str())
    }
}
