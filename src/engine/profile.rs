//! A worker's size and timing, as a profile file gives them.

use serde::{Deserialize, Serialize};

use crate::version;

const FORMAT_VERSION: u32 = 1;
const PRESETS: &[(&str, &str)] = &[
    ("h20", include_str!("../../profiles/h20.toml")),
    ("qwen3-32b-2xh100", include_str!("../../profiles/qwen3-32b-2xh100.toml")),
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
    pub kv_tokens: u32,
    pub max_model_len: u32,
    pub step_tokens: u32,
    pub max_sequences: u32,
    /// Tokens in a page of the KV pool: vLLM's `--block-size`.
    #[serde(default = "default_page_tokens")]
    pub page_tokens: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub scheduling_policy: SchedulingPolicy,
    pub front: f64,
    pub front_per_token: f64,
    pub step: f64,
    pub decode_per_request: f64,
    pub decode_per_context_token: f64,
    pub prefill_per_token: f64,
    pub prefill_per_token_squared: f64,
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

    pub fn preset(name: &str) -> Option<Self> {
        let (_, text) = PRESETS.iter().find(|(known, _)| *known == name)?;
        Self::from_toml(text).ok()
    }

    pub fn preset_names() -> impl Iterator<Item = &'static str> {
        PRESETS.iter().map(|(name, _)| *name)
    }

    pub fn from_toml(text: &str) -> Result<Self, ProfileError> {
        let profile: Self =
            toml::from_str(text).map_err(|error| ProfileError(error.to_string()))?;
        profile.check().map_err(ProfileError)?;
        Ok(profile)
    }

    pub fn with_kv_tokens(self, kv_tokens: u32) -> Result<Self, ProfileError> {
        let profile = Self { kv_tokens, ..self };
        profile.check().map_err(ProfileError)?;
        Ok(profile)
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
            kv_tokens,
            max_model_len,
            step_tokens,
            max_sequences,
            page_tokens: default_page_tokens(),
            scheduling_policy: SchedulingPolicy::Fcfs,
            front: 0.0,
            front_per_token: 0.0,
            step: 0.0,
            decode_per_request: 0.0,
            decode_per_context_token: 0.0,
            prefill_per_token: 0.0,
            prefill_per_token_squared: 0.0,
        }
    }

    /// The text of its file, with times to four digits.
    pub fn to_toml(&self) -> String {
        let line = |(key, value): (String, toml::Value)| match value.as_float() {
            Some(seconds) => format!("{key} = {seconds:.3e}\n"),
            None => format!("{key} = {value}\n"),
        };
        toml::Table::try_from(self).unwrap_or_default().into_iter().map(line).collect()
    }

    fn check(&self) -> Result<(), String> {
        version::check(&self.version, FORMAT_VERSION)?;
        for (key, value, least) in [
            ("page_tokens", self.page_tokens, 1),
            ("kv_tokens", self.kv_tokens, self.page_tokens.saturating_mul(3)),
            ("max_model_len", self.max_model_len, 2),
            ("step_tokens", self.step_tokens, 1),
            ("max_sequences", self.max_sequences, 1),
        ] {
            if !(least..=1_000_000_000).contains(&value) {
                return Err(format!("`{key}` must be from {least} to 1000000000, not {value}"));
            }
        }
        // With these, no trace within its limits outlasts the simulator's clock.
        for (key, seconds, most) in [
            ("front", self.front, 100.0),
            ("front_per_token", self.front_per_token, 100.0),
            ("step", self.step, 100.0),
            ("decode_per_request", self.decode_per_request, 100.0),
            ("decode_per_context_token", self.decode_per_context_token, 0.001),
            ("prefill_per_token", self.prefill_per_token, 100.0),
            ("prefill_per_token_squared", self.prefill_per_token_squared, 0.001),
        ] {
            if !(0.0..=most).contains(&seconds) {
                return Err(format!("`{key}` must be from 0 to {most} seconds, not {seconds}"));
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
        self.max_model_len.min(self.usable_kv_tokens())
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

    /// One decode step of `requests` that hold `context_tokens` in all.
    pub fn step_seconds(&self, requests: u32, context_tokens: f64) -> f64 {
        self.step
            + self.decode_per_request * f64::from(requests)
            + self.decode_per_context_token * context_tokens
    }

    /// A request's latencies with the worker to itself and `cached` tokens of its prompt there.
    pub fn alone(&self, tokens: u32, cached: u32, output_tokens: u32) -> Latency {
        let hit = self.usable_hit(tokens, cached);
        let steps = f64::from((tokens - hit).div_ceil(self.step_tokens));
        let ttft =
            self.front_seconds(tokens) + steps * self.step + self.prefill_seconds(hit, tokens);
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
