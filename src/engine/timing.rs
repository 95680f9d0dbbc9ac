//! Engine time in whole picoseconds, so that many steps at once take exactly as long as one by one.

use std::time::Duration;

use super::profile::Profile;

pub(super) type Picos = u128;

/// An engine with nothing to compute looks this often whether a load from the CPU tier has ended.
const LOOK_FOR_LOADS: Picos = 2_000_000_000;

pub(super) fn picos_of_seconds(seconds: f64) -> Picos {
    (seconds * 1e12).round() as Picos
}

pub(super) fn picos_of(time: Duration) -> Picos {
    time.as_nanos() * 1000
}

/// Rounds up, so that a driver that wakes at the result finds the moment past.
pub(super) fn duration_of(picos: Picos) -> Duration {
    Duration::from_nanos_u128(picos.div_ceil(1000).min(Duration::MAX.as_nanos()))
}

/// The decoding requests of a step.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Batch {
    pub requests: u32,
    pub context_tokens: u64,
}

/// The prompts' part of a step.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Prefill {
    pub tokens: u32,
    pub seconds: f64,
}

#[derive(Debug)]
pub(super) struct StepTimes {
    profile: Profile,
    step: Picos,
    per_request: Picos,
    per_context_token: Picos,
}

impl StepTimes {
    pub fn new(profile: &Profile) -> Self {
        Self {
            profile: profile.clone(),
            step: picos_of_seconds(profile.step),
            per_request: picos_of_seconds(profile.decode_per_request),
            per_context_token: picos_of_seconds(profile.decode_per_context_token),
        }
    }

    /// The time for `steps` steps of a batch, whose context grows by a token per request each step.
    pub fn of(&self, batch: Batch, steps: u32) -> Picos {
        let tokens = self.profile.decode_tokens(batch.requests);
        let reading = picos_of_seconds(self.profile.read_seconds(tokens, 0));
        self.apart_from_reading(batch, steps) + Picos::from(steps) * reading
    }

    /// The time for one step, which may have prefills too.
    pub fn of_step(&self, batch: Batch, prefill: Prefill) -> Picos {
        let speculation = if self.profile.draft_tokens > 0 && batch.requests > 0 {
            picos_of_seconds(self.profile.speculation_seconds(batch.requests))
        } else {
            0
        };
        match (batch.requests, prefill.tokens) {
            (0, 0) => LOOK_FOR_LOADS,
            (_, 0) => self.of(batch, 1) + speculation,
            (requests, tokens) => {
                let all_tokens = self.profile.decode_tokens(requests).saturating_add(tokens);
                let reading = self.profile.read_seconds(all_tokens, tokens);
                let mixing = self.profile.mixed_per_context_token * batch.context_tokens as f64;
                let on_gpu = self.apart_from_reading(batch, 1)
                    + speculation
                    + picos_of_seconds(prefill.seconds + reading + mixing);
                on_gpu.max(picos_of_seconds(self.profile.prefill_step))
            }
        }
    }

    /// What a step with prefills would take with only its decodes.
    pub fn without_prefills(&self, batch: Batch) -> Picos {
        if batch.requests == 0 {
            self.of(batch, 1)
        } else {
            self.of_step(batch, Prefill::default())
        }
    }

    fn apart_from_reading(&self, batch: Batch, steps: u32) -> Picos {
        let steps = Picos::from(steps);
        let requests = Picos::from(batch.requests);
        let context = steps * Picos::from(batch.context_tokens)
            + requests * steps * steps.saturating_sub(1) / 2;
        steps * (self.step + requests * self.per_request) + context * self.per_context_token
    }

    /// The most steps, up to `limit`, that fit in `time`.
    pub fn steps_within(&self, batch: Batch, limit: u32, time: Picos) -> u32 {
        if self.of(batch, limit) <= time {
            return limit;
        }
        let mut fitting = 0;
        let mut too_many = limit;
        while too_many - fitting > 1 {
            let middle = fitting.midpoint(too_many);
            if self.of(batch, middle) <= time {
                fitting = middle;
            } else {
                too_many = middle;
            }
        }
        fitting
    }
}
