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
}

impl Attempt {
    pub fn outcome(&self) -> Option<AttemptOutcome> {
        self.ended.map(|(_, outcome)| outcome)
    }

    pub fn first_token(&self) -> Option<Duration> {
        self.first_and_last_token.map(|(first, _)| first)
    }
}
