//! A worker's size and timing, as a profile file gives them.

mod latency;
mod layout;
mod presets;

use serde::{Deserialize, Serialize};

pub(super) use self::layout::{Layers, Layout};
use crate::formats::version;

const FORMAT_VERSION: u32 = 1;
const MOST_DRAFT_TOKENS: u32 = 64;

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
    /// The most of one prompt that a step takes while the worker has other requests. 0 is no limit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub long_prefill_token_threshold: u32,
    /// Tokens in a page of the KV pool: vLLM's `--block-size`.
    #[serde(default = "default_page_tokens")]
    pub page_tokens: u32,
    /// What a checkpoint of a hybrid model's windows or recurrent state takes of the pool.
    #[serde(default, skip_serializing_if = "is_default")]
    pub checkpoint_tokens: u32,
    /// The length of those windows. With none, a checkpoint is a recurrent state.
    #[serde(default, skip_serializing_if = "is_default")]
    pub window_tokens: u32,
    /// Tokens in a page of a window, if that is a fraction of `page_tokens`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub window_page_tokens: u32,
    /// What each running request takes of the pool besides its tokens, with no effect on hits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub state_tokens: u32,
    /// The CPU tier, and the time to load one token from it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub offload_tokens: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub offload_per_token: f64,
    /// The time to pull one token's KV from a prefill worker.
    #[serde(default, skip_serializing_if = "is_default")]
    pub transfer_per_token: f64,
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
    /// Under speculative decoding, the tokens drafted for a request in a step, and the mean accepted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub draft_tokens: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub accepted_tokens: f64,
    /// What one pass of the drafter adds to a step, and what verifying one request's draft token does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub draft_step: f64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub verify_per_token: f64,
    /// If it is an estimate, the mean error in percent that such estimates have had.
    #[serde(default, skip_serializing_if = "is_default")]
    pub estimate_error: Option<f64>,
    /// If it was fitted to measurements, the longest prompt among them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub longest_measured_prompt: Option<u32>,
}

fn format_version() -> u32 {
    FORMAT_VERSION
}

fn default_page_tokens() -> u32 {
    16
}

impl Profile {
    /// Of any count of tokens or sequences.
    pub const MAX_COUNT: u64 = 1_000_000_000;

    pub fn from_toml(text: &str) -> Result<Self, ProfileError> {
        toml::from_str::<Self>(text).map_err(|error| ProfileError(error.to_string()))?.checked()
    }

    pub fn checked(mut self) -> Result<Self, ProfileError> {
        self.check().map_err(ProfileError)?;
        Ok(self)
    }

    /// The same with one of its sizes or times changed. `None` if it has none of that name.
    pub fn with_number(&self, key: &str, value: f64) -> Option<Result<Self, ProfileError>> {
        let mut changed = self.clone();
        if let Some((_, count, _)) = changed.counts().into_iter().find(|(name, ..)| *name == key) {
            if value.fract() != 0.0 || value > u32::MAX.into() {
                let most = Self::MAX_COUNT;
                let cause = format!("`{key}` must be a whole number up to {most}, not {value}");
                return Some(Err(ProfileError(cause)));
            }
            *count = value as u32;
        } else if key == "expert_share" {
            changed.expert_share = value;
        } else if key == "accepted_tokens" {
            changed.accepted_tokens = value;
        } else {
            *changed.times().into_iter().find(|(name, ..)| *name == key)?.1 = value;
        }
        Some(changed.checked())
    }

    /// The same with every time multiplied, up to its limit.
    pub fn slowed(&self, factor: f64) -> Self {
        let mut slowed = Self { offload_per_token: self.seconds_to_load_a_token(), ..self.clone() };
        for (_, seconds, most) in slowed.times() {
            *seconds = (*seconds * factor).min(most);
        }
        slowed
    }

    /// What every output that comes from an estimate says.
    pub fn estimate_caveat(&self) -> Option<String> {
        // Estimates by 0.1.0 have no `estimate_error`.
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

    pub fn speculation_caveat(&self) -> Option<String> {
        (self.draft_tokens > 0).then(|| {
            "the timing of speculative decoding follows from the profile's keys, and has not been checked against a real engine".to_owned()
        })
    }

    /// A warning, if a prompt is over twice as long as any that its timing was measured with.
    pub fn extrapolation_caveat(&self, longest_prompt: u32) -> Option<String> {
        let measured =
            self.longest_measured_prompt.filter(|&tokens| tokens < longest_prompt / 2)?;
        Some(format!(
            "the workers' timing was measured with prompts of up to {measured} tokens, and is extrapolated to the \
             trace's, which reach {longest_prompt}"
        ))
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
            long_prefill_token_threshold: 0,
            checkpoint_tokens: 0,
            window_tokens: 0,
            window_page_tokens: 0,
            state_tokens: 0,
            draft_tokens: 0,
            accepted_tokens: 0.0,
            draft_step: 0.0,
            verify_per_token: 0.0,
            offload_tokens: 0,
            offload_per_token: 0.0,
            transfer_per_token: 0.0,
            scheduling_policy: SchedulingPolicy::Fcfs,
            async_scheduling: false,
            prefill_step: 0.0,
            weight_read: 0.0,
            expert_read: 0.0,
            expert_share: 0.0,
            estimate_error: None,
            longest_measured_prompt: None,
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
    fn counts(&mut self) -> [(&'static str, &mut u32, u32); 12] {
        let least_pool = self.page_tokens.saturating_mul(3).saturating_add(self.state_tokens);
        [
            ("page_tokens", &mut self.page_tokens, 1),
            ("state_tokens", &mut self.state_tokens, 0),
            ("kv_tokens", &mut self.kv_tokens, least_pool),
            ("offload_tokens", &mut self.offload_tokens, 0),
            ("max_model_len", &mut self.max_model_len, 2),
            ("step_tokens", &mut self.step_tokens, 1),
            ("max_sequences", &mut self.max_sequences, 1),
            ("long_prefill_token_threshold", &mut self.long_prefill_token_threshold, 0),
            ("checkpoint_tokens", &mut self.checkpoint_tokens, 0),
            ("window_tokens", &mut self.window_tokens, 0),
            ("window_page_tokens", &mut self.window_page_tokens, 0),
            ("draft_tokens", &mut self.draft_tokens, 0),
        ]
    }

    /// Each one's key, value and most, with which no trace outlasts the simulator's clock.
    fn times(&mut self) -> [(&'static str, &mut f64, f64); 15] {
        [
            ("front", &mut self.front, 100.0),
            ("front_per_token", &mut self.front_per_token, 100.0),
            ("step", &mut self.step, 100.0),
            ("prefill_step", &mut self.prefill_step, 100.0),
            ("weight_read", &mut self.weight_read, 100.0),
            ("expert_read", &mut self.expert_read, 100.0),
            ("decode_per_request", &mut self.decode_per_request, 100.0),
            ("decode_per_context_token", &mut self.decode_per_context_token, 0.001),
            ("mixed_per_context_token", &mut self.mixed_per_context_token, 0.001),
            ("prefill_per_token", &mut self.prefill_per_token, 100.0),
            ("prefill_per_token_squared", &mut self.prefill_per_token_squared, 0.001),
            ("offload_per_token", &mut self.offload_per_token, 1.0),
            ("transfer_per_token", &mut self.transfer_per_token, 1.0),
            ("draft_step", &mut self.draft_step, 100.0),
            ("verify_per_token", &mut self.verify_per_token, 100.0),
        ]
    }

    fn check(&mut self) -> Result<(), String> {
        version::check(&self.version, FORMAT_VERSION)?;
        for (key, &mut value, least) in self.counts() {
            let most = Self::MAX_COUNT;
            if value < least || u64::from(value) > most {
                return Err(format!("`{key}` must be from {least} to {most}, not {value}"));
            }
        }
        let others = [
            ("expert_share", self.expert_share, 1.0, ""),
            ("draft_tokens", self.draft_tokens.into(), MOST_DRAFT_TOKENS.into(), ""),
            ("accepted_tokens", self.accepted_tokens, MOST_DRAFT_TOKENS.into(), ""),
            ("estimate_error", self.estimate_error.unwrap_or(0.0), 1000.0, " percent"),
        ];
        let times = self.times().map(|(key, &mut value, most)| (key, value, most, " seconds"));
        for (key, value, most, unit) in times.into_iter().chain(others) {
            if !(0.0..=most).contains(&value) {
                return Err(format!("`{key}` must be from 0 to {most}{unit}, not {value}"));
            }
        }
        if self.window_tokens > 0 && !self.is_hybrid() {
            return Err("`window_tokens` needs `checkpoint_tokens`, the room that a window takes"
                .to_owned());
        }
        if self.window_page_tokens > 0 && !self.page_tokens.is_multiple_of(self.window_page_tokens)
        {
            return Err("`window_page_tokens` must divide `page_tokens`".to_owned());
        }
        if self.is_hybrid() && self.longest_request() < 2 {
            return Err(format!(
                "`kv_tokens` of {} leave no room for a request beside `checkpoint_tokens` of {}",
                self.kv_tokens, self.checkpoint_tokens
            ));
        }
        Ok(())
    }

    /// The most of one prompt that a step takes while the worker has other requests.
    pub(super) fn longest_chunk(&self) -> u32 {
        match self.long_prefill_token_threshold {
            0 => self.step_tokens,
            threshold => threshold.min(self.step_tokens),
        }
    }

    /// The pool in whole pages, less the one that vLLM reserves.
    pub fn usable_kv_tokens(&self) -> u32 {
        (self.kv_tokens / self.page_tokens).saturating_sub(1) * self.page_tokens
    }

    /// The most tokens, prompt and output together, that one request may have.
    pub fn longest_request(&self) -> u32 {
        self.max_model_len.min(self.longest_in_pool())
    }

    /// Whether it is the pool, and not the model's context length, that sets the longest request.
    pub fn is_limited_by_its_pool(&self) -> bool {
        self.longest_request() < self.max_model_len
    }

    /// `state_tokens` in whole pages.
    pub(super) fn state_pages(&self) -> u32 {
        self.state_tokens.next_multiple_of(self.page_tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const H20: &str = include_str!("../../../profiles/h20.toml");

    #[test]
    fn a_slowed_worker_takes_longer_in_proportion_and_reaches_as_many_experts() {
        let profile = Profile::preset("deepseek-r1-8xh200").unwrap();
        let slowed = profile.slowed(2.0);
        let ratio = slowed.alone(20_000, 0, 100).e2e / profile.alone(20_000, 0, 100).e2e;
        assert!((ratio - 2.0).abs() < 1e-9, "{ratio}");
        let h20 = Profile::from_toml(H20).unwrap();
        assert_eq!(h20.slowed(2.0).seconds_to_load_a_token(), 2.0 * h20.seconds_to_load_a_token());
    }

    #[test]
    fn a_number_is_changed_by_its_key_and_checked_like_a_files() {
        let h20 = Profile::from_toml(H20).unwrap();
        let with = |key, value| h20.with_number(key, value).map(|changed| changed.ok());
        assert_eq!(
            with("kv_tokens", 5e5),
            Some(Some(Profile { kv_tokens: 500_000, ..h20.clone() }))
        );
        assert_eq!(with("step", 0.5), Some(Some(Profile { step: 0.5, ..h20.clone() })));
        for (key, value) in [("kv_tokens", 1000.5), ("kv_tokens", 1e12), ("expert_share", 2.0)] {
            assert_eq!(with(key, value), Some(None), "{key} = {value}");
        }
        assert_eq!(with("description", 1.0), None);
    }

    #[test]
    fn a_faulty_file_is_refused_with_its_key() {
        for (from, to, cause) in [
            ("step_tokens = 8192", "step_tokens = 0", "step_tokens"),
            ("step = 0.0056", "step = -1.0", "`step`"),
            ("step = 0.0056", "step = nan", "`step`"),
            ("step = 0.0056", "stpe = 0.0056", "stpe"),
            ("kv_tokens = 288000", "", "kv_tokens"),
            ("version = 1", "estimate_error = nan", "`estimate_error`"),
            ("version = 1", "window_tokens = 128", "needs `checkpoint_tokens`"),
            ("version = 1", "window_page_tokens = 5", "must divide"),
            ("version = 1", "checkpoint_tokens = 100000", "no room for a request"),
            ("version = 1", "draft_tokens = 65", "`draft_tokens`"),
            ("version = 1", "accepted_tokens = -1.0", "`accepted_tokens`"),
            ("version = 1", "version = 9", "reads version 1"),
        ] {
            let message = Profile::from_toml(&H20.replace(from, to)).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
