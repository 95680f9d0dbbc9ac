//! Whether a request that has failed is tried again.

use std::time::Duration;

use tower::retry::budget::{Budget, TpsBudget};

use crate::proxy::fleet::AttemptOutcome;
use crate::proxy::request::Attempt;
use crate::proxy::settings::Failover;

/// Workers that couldn't be reached got no work, so this many of them don't count as retries.
const FREE_CONNECT_FAILURES: usize = 8;

/// Retries after an error reply share a budget: a fifth of the last 10 s of requests, and 10 per second.
pub(super) struct Retries(TpsBudget);

impl Retries {
    pub fn new() -> Self {
        Self(TpsBudget::new(Duration::from_secs(10), 10, 0.2))
    }

    /// Whether to make another attempt after these. Call it once before each, the first included.
    pub fn allow(&self, attempts: &[Attempt], failover: &Failover) -> bool {
        let Some(last) = attempts.last() else {
            self.0.deposit();
            return true;
        };
        let is_unreached =
            |attempt: &&Attempt| attempt.outcome() == Some(AttemptOutcome::Unreachable);
        let free = attempts.iter().filter(is_unreached).count().min(FREE_CONNECT_FAILURES);
        let is_within_limit = (attempts.len() - free).max(1) <= failover.retries as usize;
        // Workers that answer with errors are alive and in trouble, and retries could swamp them.
        // The requests of one that died or hung are only moved, so they don't draw on the budget.
        let was_answered = last.error.as_ref().is_some_and(|error| error.code().is_some());
        is_within_limit && (!was_answered || self.0.withdraw())
    }
}
