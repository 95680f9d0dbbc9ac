//! One try at one worker.

use std::sync::Arc;
use std::time::Duration;

use crate::dispatch::{AttemptError, AttemptOutcome, Dispatch};
use crate::proxy::fleet::Upstream;
use crate::routing::Usage;

#[derive(Debug, Clone)]
pub(crate) struct Attempt {
    pub worker: Arc<Upstream>,
    pub dispatch: Dispatch,
    pub dispatched: Duration,
    pub first_and_last_token: Option<(Duration, Duration)>,
    /// `None` while it runs.
    pub ended: Option<(Duration, AttemptOutcome)>,
    pub error: Option<AttemptError>,
    pub usage: Usage,
    /// The output of its longest sequence.
    pub decode_steps: Option<u32>,
    /// Once that has ended, if it was split.
    pub prefill_leg: Option<Box<PrefillLeg>>,
}

#[derive(Debug, Clone)]
pub(crate) struct PrefillLeg {
    pub worker: Arc<Upstream>,
    pub ended: Duration,
    pub error: Option<AttemptError>,
    pub usage: Usage,
}

impl Attempt {
    /// Its prefill leg, unless its own worker had to compute the prompt.
    pub fn prefilled_by(&self) -> Option<&PrefillLeg> {
        self.prefill_leg.as_deref().filter(|leg| leg.error.is_none())
    }

    /// Why its prefill leg or the transfer after it failed.
    pub fn prefill_error(&self) -> Option<&AttemptError> {
        let of_transfer =
            self.error.as_ref().filter(|error| error.outcome() == AttemptOutcome::TransferFailed);
        self.prefill_leg.as_ref()?.error.as_ref().or(of_transfer)
    }

    /// On the worker that computed its prompt.
    pub fn predicted_hit(&self) -> u32 {
        let remote = self.prefilled_by().and(self.dispatch.prefill);
        remote.map_or(self.dispatch.predicted_hit, |leg| leg.predicted_hit)
    }

    pub fn outcome(&self) -> Option<AttemptOutcome> {
        self.ended.map(|(_, outcome)| outcome)
    }

    pub fn first_token(&self) -> Option<Duration> {
        self.first_and_last_token.map(|(first, _)| first)
    }
}
