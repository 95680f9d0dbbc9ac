//! What the dispatcher knows of a request, from its arrival to its end.

use std::time::Duration;

use super::error::Retry;
use super::{Arrival, AttemptError, AttemptOutcome};
use crate::routing::{ConversationId, PoolId, Waited, WorkerId};

/// A request under which this many workers have died goes to no other.
pub(super) const MOST_DEATHS: usize = 2;

#[derive(Debug)]
pub(super) struct Request {
    pub arrival: Arrival,
    /// When it came or, if its client has given up on it before, when that try did.
    pub arrived: Duration,
    /// As it was last identified.
    pub conversation: ConversationId,
    /// The context that it must have. It never falls, so that a request waits for a long context
    /// that is being replaced, and isn't sent to a short one that would refuse it.
    pub least_context: u32,
    pub waited: Waited,
    /// The rank that it had in the line for slots, once it has been there.
    pub slot_rank: Option<Duration>,
    pub stage: Stage,
    pub failures: Vec<FailedAttempt>,
    /// What it takes over from the same request as its client sent it before.
    pub inherited: Option<Box<Inheritance>>,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Stage {
    /// It is about to be offered, and has no place in the queue.
    Unplaced,
    /// `waited` runs up to `since`. With `for_turn` the policy would send it, and it waits only
    /// for other replicas to go first.
    Waiting {
        since: Duration,
        for_turn: bool,
    },
    Running(Attempt),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Attempt {
    pub worker: WorkerId,
    pub dispatched: Duration,
    pub has_output: bool,
    pub split: Option<SplitAttempt>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct SplitAttempt {
    /// The prefill worker.
    pub worker: WorkerId,
    /// The decode worker has been sent nothing yet.
    pub is_prefilling: bool,
}

impl Attempt {
    /// The attempt on its prefill worker, while that lasts.
    pub fn prefill_leg(self) -> Option<Self> {
        let split = self.split.filter(|split| split.is_prefilling)?;
        Some(Self { worker: split.worker, split: None, ..self })
    }
}

#[derive(Debug, Clone)]
pub(super) struct FailedAttempt {
    pub attempt: Attempt,
    pub pool: PoolId,
    pub ended: Duration,
    pub error: AttemptError,
    /// It will count against its worker if another serves the request.
    pub awaits_verdict: bool,
    pub is_prefill_leg: bool,
}

impl FailedAttempt {
    /// Whether what follows it doesn't count as a retry.
    pub fn is_free(&self) -> bool {
        self.is_prefill_leg || self.error.is_of_a_transfer() || self.error.retry() == Retry::Free
    }

    pub fn never_arrived(&self) -> bool {
        self.error.outcome() == AttemptOutcome::Unreachable
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Inheritance {
    pub waited: Waited,
    /// Only those in which a worker may have been at fault.
    pub failures: Vec<FailedAttempt>,
    /// The workers that are known to have died under it.
    pub deaths: usize,
}

impl Inheritance {
    pub fn excuse_workers(&mut self) {
        self.failures.iter_mut().for_each(|failure| failure.awaits_verdict = false);
    }
}

impl Request {
    /// Whether it has ever waited, which means that the router has taken it on.
    pub fn has_waited(&self) -> bool {
        !matches!(self.stage, Stage::Unplaced) || self.waited_in_all() != Waited::default()
    }

    pub fn waited_in_all(&self) -> Waited {
        self.inherited.as_ref().map_or(self.waited, |earlier| self.waited + earlier.waited)
    }

    /// Equal for one client's requests that open alike, as those of one application do.
    pub fn opening(&self) -> u64 {
        let Arrival { prefix, key, class, .. } = &self.arrival;
        let first_block = prefix.blocks().first().map_or(0, |block| block.hash);
        first_block ^ class.tenant.0 ^ key.map_or(0, |key| key.0)
    }

    /// Its own failed attempts, after those that it inherited.
    pub fn all_failures(&self) -> impl Iterator<Item = &FailedAttempt> {
        self.inherited.iter().flat_map(|earlier| &earlier.failures).chain(&self.failures)
    }

    /// Those that await a verdict and pass a test, which then await it no longer.
    pub fn take_open_failures(
        &mut self,
        test: impl Fn(&FailedAttempt) -> bool,
    ) -> Vec<FailedAttempt> {
        let inherited = self.inherited.iter_mut().flat_map(|earlier| &mut earlier.failures);
        let all = inherited.chain(&mut self.failures).filter(|failure| test(failure));
        all.filter_map(|one| std::mem::take(&mut one.awaits_verdict).then(|| one.clone())).collect()
    }

    pub fn failures_of_kind(&self, retry: Retry) -> usize {
        self.failures.iter().filter(|failure| failure.error.retry() == retry).count()
    }

    /// The workers that it may have killed.
    pub fn deaths(&self) -> usize {
        self.failures_of_kind(Retry::Risky) + self.inherited.as_ref().map_or(0, |one| one.deaths)
    }
}
