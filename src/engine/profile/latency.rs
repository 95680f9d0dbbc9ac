//! The seconds that work takes on a profile's worker.

use super::Profile;

/// A request's latencies, in seconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Latency {
    pub ttft: f64,
    pub e2e: f64,
}

impl Profile {
    /// For a tier whose profile gives no time: 128 KiB per token and GPU, at 50 GB/s.
    pub const USUAL_OFFLOAD_PER_TOKEN: f64 = 2.6e-6;

    pub fn seconds_to_load_a_token(&self) -> f64 {
        if self.offload_per_token > 0.0 {
            self.offload_per_token
        } else {
            Self::USUAL_OFFLOAD_PER_TOKEN
        }
    }

    /// With no time given, the network is taken to move 10 GB/s for each GPU, a fifth of the host link.
    pub fn seconds_to_pull_a_token(&self) -> f64 {
        if self.transfer_per_token > 0.0 {
            self.transfer_per_token
        } else {
            5.0 * self.seconds_to_load_a_token()
        }
    }

    pub fn link_in_words(&self) -> String {
        let seconds = 1e5 * self.seconds_to_pull_a_token();
        let caveat = if self.transfer_per_token > 0.0 {
            ""
        } else {
            ", which is a guess: measure it with `warmlane calibrate --prefill-url`"
        };
        format!("A transfer of 100,000 tokens' KV takes {seconds:.2} s{caveat}.")
    }

    /// A hit is whole pages, and leaves at least one token to compute.
    pub(in crate::engine) fn usable_hit(&self, tokens: u32, cached: u32) -> u32 {
        cached.min(tokens.saturating_sub(1)) / self.page_tokens * self.page_tokens
    }

    pub(in crate::engine) fn front_seconds(&self, tokens: u32) -> f64 {
        self.front + self.front_per_token * f64::from(tokens)
    }

    /// What computing the tokens from `start` to `end` of a prompt adds to a step.
    pub(in crate::engine) fn prefill_seconds(&self, start: u32, end: u32) -> f64 {
        let start = f64::from(start);
        let end = f64::from(end);
        (end - start) * (self.prefill_per_token + self.prefill_per_token_squared * (end + start))
    }

    /// What reading weights adds to a step of this many tokens, `prefilled` of them prompts'.
    /// Arithmetic hides the reading, so this shrinks as that grows.
    pub(in crate::engine) fn read_seconds(&self, tokens: u32, prefilled: u32) -> f64 {
        if self.weight_read == 0.0 && self.expert_read == 0.0 {
            return 0.0;
        }
        let reached = 1.0 - (1.0 - self.expert_share).powf(tokens.into());
        let arithmetic = self.prefill_per_token * f64::from(prefilled);
        (self.weight_read + self.expert_read * reached).hypot(arithmetic) - arithmetic
    }

    /// What drafting and verifying add to a step with this many decodes, apart from reading weights.
    pub(in crate::engine) fn speculation_seconds(&self, requests: u32) -> f64 {
        let per_token = if self.verify_per_token > 0.0 {
            self.verify_per_token
        } else {
            self.prefill_per_token
        };
        f64::from(self.draft_tokens) * (self.draft_step + per_token * f64::from(requests))
    }

    /// The tokens that these decodes put through the model in one step.
    pub(in crate::engine) fn decode_tokens(&self, requests: u32) -> u32 {
        requests.saturating_mul(1 + self.draft_tokens)
    }

    /// The mean of the draft tokens that a step accepts for a request.
    pub(in crate::engine) fn accepted_per_step(&self) -> f64 {
        self.accepted_tokens.min(self.draft_tokens.into())
    }

    /// One decode step of `requests` that hold `context_tokens` in all.
    pub fn step_seconds(&self, requests: u32, context_tokens: f64) -> f64 {
        self.step
            + self.read_seconds(self.decode_tokens(requests), 0)
            + self.speculation_seconds(requests)
            + self.decode_per_request * f64::from(requests)
            + self.decode_per_context_token * context_tokens
    }

    /// A request's latencies with the worker to itself and `cached` tokens of its prompt there.
    pub fn alone(&self, tokens: u32, cached: u32, output_tokens: u32) -> Latency {
        let hit = self.usable_hit(tokens, cached);
        let full_steps = (tokens - hit) / self.step_tokens;
        let rest = (tokens - hit) % self.step_tokens;
        let overhead = |chunk: u32| {
            let arithmetic = self.prefill_per_token * f64::from(chunk);
            let own = self.step + self.read_seconds(chunk, chunk);
            if chunk == 0 { 0.0 } else { own.max(self.prefill_step - arithmetic) }
        };
        let steps = f64::from(full_steps) * overhead(self.step_tokens) + overhead(rest);
        let ttft = self.front_seconds(tokens) + steps + self.prefill_seconds(hit, tokens);
        let decodes = f64::from(output_tokens.saturating_sub(1));
        let mean_context = f64::from(tokens) + (decodes + 1.0) / 2.0;
        let decode_steps = (decodes / (1.0 + self.accepted_per_step())).ceil();
        Latency { ttft, e2e: ttft + decode_steps * self.step_seconds(1, mean_context) }
    }
}
