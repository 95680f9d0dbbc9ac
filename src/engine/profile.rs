//! A worker's size and timing, as a profile file gives them.

use serde::{Deserialize, Serialize};

use crate::version;

const FORMAT_VERSION: u32 = 1;

macro_rules! presets {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../profiles/", $name, ".toml")))),*]
    };
}

const PRESETS: &[(&str, &str)] = presets![
    "h20",
    "qwen3-32b-2xh100",
    "qwen3-32b-4xh100",
    "qwen3-32b-8xh100",
    "gpt-oss-120b-2xh200",
    "gpt-oss-120b-1xb200",
    "minimax-m2.5-4xh200",
    "minimax-m2.5-2xb200",
    "kimi-k2.5-8xh200",
    "deepseek-r1-8xh200",
    "deepseek-r1-8xb200",
    "qwen3.5-397b-8xh200",
    "glm-5-8xb200",
];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct ProfileError(String);

/// vLLM's `--scheduling-policy`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum SchedulingPolicy {
    /// In order of arrival
    #[default]
    Fcfs,
    /// The lowest priority value first
    Priority,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Times are in seconds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Profile {
    #[serde(default = "format_version")]
    pub version: u32,
    #[serde(default)]
    pub description: String,
    /// 0 if that isn't known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gpus: u32,
    pub kv_tokens: u32,
    pub max_model_len: u32,
    pub step_tokens: u32,
    pub max_sequences: u32,
    /// Tokens in a page of the KV pool: vLLM's `--block-size`.
    #[serde(default = "default_page_tokens")]
    pub page_tokens: u32,
    /// What each running request takes of the pool besides its tokens: recurrent states and windows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub state_tokens: u32,
    /// The CPU tier, and the time to load one token from it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub offload_tokens: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub offload_per_token: f64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub scheduling_policy: SchedulingPolicy,
    /// Each step is put together while the one before runs, so a new request waits one step more.
    #[serde(default, skip_serializing_if = "is_default")]
    pub async_scheduling: bool,
    pub front: f64,
    pub front_per_token: f64,
    pub step: f64,
    /// The least that a step with a prefill takes, whose kernels are launched one by one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prefill_step: f64,
    /// Reading the weights that every token uses, and those of all experts. Arithmetic overlaps it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub weight_read: f64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub expert_read: f64,
    /// The share of the experts that one token reaches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub expert_share: f64,
    pub decode_per_request: f64,
    pub decode_per_context_token: f64,
    /// What that takes more beside a prefill, when attention runs as a kernel tiled for prompts.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mixed_per_context_token: f64,
    pub prefill_per_token: f64,
    pub prefill_per_token_squared: f64,
    /// If it is an estimate, the mean error in percent that such estimates have had.
    #[serde(default, skip_serializing_if = "is_default")]
    pub estimate_error: Option<f64>,
}

fn format_version() -> u32 {
    FORMAT_VERSION
}

fn default_page_tokens() -> u32 {
    16
}

/// A request's latencies, in seconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Latency {
    pub ttft: f64,
    pub e2e: f64,
}

impl Profile {
    pub const DEFAULT_NAME: &str = "h20";
    /// For a tier whose profile gives no time: 128 KiB per token and GPU, at 50 GB/s.
    pub const USUAL_OFFLOAD_PER_TOKEN: f64 = 2.6e-6;

    pub fn preset(name: &str) -> Option<Self> {
        let (_, text) = PRESETS.iter().find(|(known, _)| *known == name)?;
        Self::from_toml(text).ok()
    }

    pub fn preset_names() -> impl Iterator<Item = &'static str> {
        PRESETS.iter().map(|(name, _)| *name)
    }

    pub fn from_toml(text: &str) -> Result<Self, ProfileError> {
        toml::from_str::<Self>(text).map_err(|error| ProfileError(error.to_string()))?.checked()
    }

    pub fn checked(self) -> Result<Self, ProfileError> {
        self.check().map_err(ProfileError)?;
        Ok(self)
    }

    /// The same with one of its file's numbers changed. `None` if it has no number of that name.
    pub fn with_number(&self, key: &str, value: f64) -> Option<Result<Self, ProfileError>> {
        let is_count = self.counts().iter().any(|&(name, ..)| name == key);
        if !is_count && self.times().iter().all(|&(name, ..)| name != key) {
            return None;
        }
        let mut table = toml::Table::try_from(self).ok()?;
        let is_whole = is_count && value.fract() == 0.0;
        table.insert(key.to_owned(), if is_whole { (value as i64).into() } else { value.into() });
        let changed = table.try_into::<Self>();
        Some(
            changed
                .map_err(|error| ProfileError(format!("`{key}`: {}", error.message())))
                .and_then(Self::checked),
        )
    }

    /// The same with every time multiplied.
    pub fn slowed(&self, factor: f64) -> Self {
        let times = self.times().into_iter().filter(|&(key, ..)| key != "expert_share");
        times.fold(self.clone(), |profile, (key, seconds, _)| {
            profile.with_number(key, seconds * factor).and_then(Result::ok).unwrap_or(profile)
        })
    }

    /// What every output that comes from an estimate says.
    pub fn estimate_caveat(&self) -> Option<String> {
        // The first release marked its estimates only so.
        let is_an_old_one = self.description.starts_with("Estimate, not measured");
        match self.estimate_error {
            Some(error) => Some(format!(
                "the workers' timing is estimated, not measured. On models that they were not fitted to, such estimates \
                 of mean E2E latency were off by {error:.0}% on average"
            )),
            None => is_an_old_one.then(|| {
                "the workers' timing is an estimate by an earlier release, which may be off many times over: \
                 run `warmlane calibrate` again".to_owned()
            }),
        }
    }

    /// A worker of this size on which everything takes no time.
    pub fn untimed(
        kv_tokens: u32,
        max_model_len: u32,
        step_tokens: u32,
        max_sequences: u32,
    ) -> Self {
        Self {
            version: FORMAT_VERSION,
            description: String::new(),
            gpus: 0,
            kv_tokens,
            max_model_len,
            step_tokens,
            max_sequences,
            page_tokens: default_page_tokens(),
            state_tokens: 0,
            offload_tokens: 0,
            offload_per_token: 0.0,
            scheduling_policy: SchedulingPolicy::Fcfs,
            async_scheduling: false,
            prefill_step: 0.0,
            weight_read: 0.0,
            expert_read: 0.0,
            expert_share: 0.0,
            estimate_error: None,
            front: 0.0,
            front_per_token: 0.0,
            step: 0.0,
            decode_per_request: 0.0,
            decode_per_context_token: 0.0,
            mixed_per_context_token: 0.0,
            prefill_per_token: 0.0,
            prefill_per_token_squared: 0.0,
        }
    }

    /// The text of its file, with times to four digits.
    pub fn to_toml(&self) -> String {
        let line = |(key, value): (String, toml::Value)| match value.as_float() {
            Some(percent) if key == "estimate_error" => format!("{key} = {percent:.1}\n"),
            Some(seconds) => format!("{key} = {seconds:.3e}\n"),
            None => format!("{key} = {value}\n"),
        };
        toml::Table::try_from(self).unwrap_or_default().into_iter().map(line).collect()
    }

    /// Each one's key, value and least value.
    fn counts(&self) -> [(&'static str, u32, u32); 7] {
        let least_pool = self.page_tokens.saturating_mul(3).saturating_add(self.state_tokens);
        [
            ("page_tokens", self.page_tokens, 1),
            ("state_tokens", self.state_tokens, 0),
            ("kv_tokens", self.kv_tokens, least_pool),
            ("offload_tokens", self.offload_tokens, 0),
            ("max_model_len", self.max_model_len, 2),
            ("step_tokens", self.step_tokens, 1),
            ("max_sequences", self.max_sequences, 1),
        ]
    }

    /// Each one's key, value and most, with which no trace outlasts the simulator's clock.
    fn times(&self) -> [(&'static str, f64, f64); 13] {
        [
            ("front", self.front, 100.0),
            ("front_per_token", self.front_per_token, 100.0),
            ("step", self.step, 100.0),
            ("prefill_step", self.prefill_step, 100.0),
            ("weight_read", self.weight_read, 100.0),
            ("expert_read", self.expert_read, 100.0),
            ("expert_share", self.expert_share, 1.0),
            ("decode_per_request", self.decode_per_request, 100.0),
            ("decode_per_context_token", self.decode_per_context_token, 0.001),
            ("mixed_per_context_token", self.mixed_per_context_token, 0.001),
            ("prefill_per_token", self.prefill_per_token, 100.0),
            ("prefill_per_token_squared", self.prefill_per_token_squared, 0.001),
            ("offload_per_token", self.offload_per_token, 1.0),
        ]
    }

    fn check(&self) -> Result<(), String> {
        version::check(&self.version, FORMAT_VERSION)?;
        for (key, value, least) in self.counts() {
            if !(least..=1_000_000_000).contains(&value) {
                return Err(format!("`{key}` must be from {least} to 1000000000, not {value}"));
            }
        }
        for (key, value, most) in self.times() {
            if !(0.0..=most).contains(&value) {
                let unit = if key == "expert_share" { "" } else { " seconds" };
                return Err(format!("`{key}` must be from 0 to {most}{unit}, not {value}"));
            }
        }
        Ok(())
    }

    /// The pool in whole pages, less the one that vLLM reserves.
    pub fn usable_kv_tokens(&self) -> u32 {
        (self.kv_tokens / self.page_tokens - 1) * self.page_tokens
    }

    /// The most tokens, prompt and output together, that one request may have.
    pub fn longest_request(&self) -> u32 {
        self.max_model_len.min(self.usable_kv_tokens() - self.state_pages())
    }

    /// `state_tokens` in whole pages.
    pub(super) fn state_pages(&self) -> u32 {
        self.state_tokens.next_multiple_of(self.page_tokens)
    }

    pub fn seconds_to_load_a_token(&self) -> f64 {
        if self.offload_per_token > 0.0 {
            self.offload_per_token
        } else {
            Self::USUAL_OFFLOAD_PER_TOKEN
        }
    }

    /// A hit is whole pages, and leaves at least one token to compute.
    pub(super) fn usable_hit(&self, tokens: u32, cached: u32) -> u32 {
        cached.min(tokens.saturating_sub(1)) / self.page_tokens * self.page_tokens
    }

    pub(super) fn front_seconds(&self, tokens: u32) -> f64 {
        self.front + self.front_per_token * f64::from(tokens)
    }

    /// What computing the tokens from `start` to `end` of a prompt adds to a step.
    pub(super) fn prefill_seconds(&self, start: u32, end: u32) -> f64 {
        let (start, end) = (f64::from(start), f64::from(end));
        (end - start) * (self.prefill_per_token + self.prefill_per_token_squared * (end + start))
    }

    /// What reading weights adds to a step of this many tokens, `prefilled` of them prompts'.
    /// Arithmetic hides the reading, so this shrinks as that grows.
    pub(super) fn read_seconds(&self, tokens: u32, prefilled: u32) -> f64 {
        if self.weight_read == 0.0 && self.expert_read == 0.0 {
            return 0.0;
        }
        let reached = 1.0 - (1.0 - self.expert_share).powf(tokens.into());
        let arithmetic = self.prefill_per_token * f64::from(prefilled);
        (self.weight_read + self.expert_read * reached).hypot(arithmetic) - arithmetic
    }

    /// One decode step of `requests` that hold `context_tokens` in all.
    pub fn step_seconds(&self, requests: u32, context_tokens: f64) -> f64 {
        self.step
            + self.read_seconds(requests, 0)
            + self.decode_per_request * f64::from(requests)
            + self.decode_per_context_token * context_tokens
    }

    /// A request's latencies with the worker to itself and `cached` tokens of its prompt there.
    pub fn alone(&self, tokens: u32, cached: u32, output_tokens: u32) -> Latency {
        let hit = self.usable_hit(tokens, cached);
        let (full_steps, rest) =
            ((tokens - hit) / self.step_tokens, (tokens - hit) % self.step_tokens);
        let overhead = |chunk: u32| {
            let (arithmetic, own) = (
                self.prefill_per_token * f64::from(chunk),
                self.step + self.read_seconds(chunk, chunk),
            );
            if chunk == 0 { 0.0 } else { own.max(self.prefill_step - arithmetic) }
        };
        let steps = f64::from(full_steps) * overhead(self.step_tokens) + overhead(rest);
        let ttft = self.front_seconds(tokens) + steps + self.prefill_seconds(hit, tokens);
        let decodes = f64::from(output_tokens.saturating_sub(1));
        let mean_context = f64::from(tokens) + (decodes + 1.0) / 2.0;
        Latency { ttft, e2e: ttft + decodes * self.step_seconds(1, mean_context) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_h20_profile_gives_the_studys_single_worker_timings() {
        let h20 = Profile::preset("h20").unwrap();
        for (tokens, cached, millis, tolerance) in [
            (1024, 0, 78.0, 0.08),
            (2048, 0, 143.0, 0.08),
            (8192, 0, 583.0, 0.08),
            (16_384, 0, 1540.0, 0.08),
            (32_768, 0, 4520.0, 0.08),
            (65_536, 0, 15_615.0, 0.08),
            (131_072, 0, 56_991.0, 0.08),
            (1024, 1024, 42.0, 0.12),
            (65_536, 65_536, 111.0, 0.12),
        ] {
            let error = h20.alone(tokens, cached, 1).ttft * 1000.0 / millis - 1.0;
            assert!(error.abs() < tolerance, "{tokens} tokens, {cached} cached: {error}");
        }
    }

    #[test]
    fn the_h100_profile_gives_the_timings_that_were_published_for_an_idle_worker() {
        let h100 = Profile::preset("qwen3-32b-2xh100").unwrap();
        for (tokens, ttft, step) in
            [(8192, 0.5, 0.014), (65_536, 7.5, 0.017), (129_024, 22.0, 0.019)]
        {
            let alone = h100.alone(tokens, 0, 2);
            assert!((alone.ttft / ttft - 1.0).abs() < 0.08, "{tokens}: {alone:?}");
            assert!(((alone.e2e - alone.ttft) / step - 1.0).abs() < 0.05, "{tokens}: {alone:?}");
        }
    }

    #[test]
    fn every_built_in_profile_loads() {
        for (name, text) in PRESETS {
            assert!(Profile::from_toml(text).is_ok(), "{name}");
        }
    }

    #[test]
    fn a_faulty_file_is_refused_with_its_key() {
        for (from, to, cause) in [
            ("step_tokens = 8192", "step_tokens = 0", "step_tokens"),
            ("step = 0.0056", "step = -1.0", "`step`"),
            ("step = 0.0056", "step = nan", "`step`"),
            ("step = 0.0056", "stpe = 0.0056", "stpe"),
            ("kv_tokens = 288000", "", "kv_tokens"),
            ("version = 1", "version = 9", "reads version 1"),
        ] {
            let message =
                Profile::from_toml(&PRESETS[0].1.replace(from, to)).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
