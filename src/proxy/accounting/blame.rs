//! Settles which failures count against a worker's health.
//!
//! An error reply may be the request's doing, and one bad request must not take a fleet out. So it
//! counts only once another worker has served the same request.

use std::sync::Arc;
use std::time::Duration;

use crate::proxy::fleet::{AttemptOutcome, Fleet, Health};
use crate::proxy::request::{Attempt, AttemptError, Milestone, Observer, RequestRecord};
use crate::proxy::settings::{Failover, Settings};
use crate::wire::Api;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Blame {
    None,
    MissedProbe,
    /// It asked to be left alone for this long.
    Rest(Duration),
    Failure,
    FailureIfAnotherSucceeds,
}

/// For the last of these attempts, which ended before any reply went to the client.
fn blame(attempts: &[Attempt], failover: &Failover) -> Blame {
    let Some((Attempt { error: Some(error), .. }, earlier)) = attempts.split_last() else {
        return Blame::None;
    };
    let timed_out = |attempt: &Attempt| attempt.outcome() == Some(AttemptOutcome::Timeout);
    match *error {
        _ if !error.is_retryable() => Blame::None,
        AttemptError::OutOfFiles(_) => Blame::None,
        AttemptError::NotListening | AttemptError::Unreachable(_) => Blame::MissedProbe,
        AttemptError::Status { retry_after: Some(rest), .. } => Blame::Rest(rest),
        AttemptError::Status { code: 429, .. } => Blame::None,
        // Waiting for a second opinion would leave a hung worker in for another whole timeout.
        AttemptError::Silent(_) if !earlier.iter().any(timed_out) => Blame::Failure,
        // With no retries there never is a second opinion.
        _ if failover.retries == 0 => Blame::Failure,
        _ => Blame::FailureIfAnotherSucceeds,
    }
}

pub(super) struct HealthKeeper(pub Arc<Fleet>);

impl HealthKeeper {
    fn update(&self, attempt: &Attempt, change: impl FnOnce(&mut Health, Duration)) {
        self.0.registry.update_health(&attempt.worker, change);
    }

    fn count_failure(&self, attempt: &Attempt, settings: &Settings) {
        self.update(attempt, |health, now| health.failed(now, &settings.failover));
    }

    fn judge(&self, attempt: &Attempt, record: &RequestRecord) {
        let settings = self.0.settings.load();
        match attempt.outcome() {
            // A worker's front end can go on tokenizing after its engine has hung.
            Some(AttemptOutcome::Ok) if record.api == Api::Other => {}
            Some(AttemptOutcome::Ok) => self.update(attempt, Health::succeeded),
            Some(AttemptOutcome::Cancelled) if attempt.first_token().is_none() => {
                let limit = settings.timeouts.to_begin(record.streamed).limit;
                self.update(attempt, |health, now| {
                    if health.abandoned(now, attempt.dispatched) >= limit {
                        health.failed(now, &settings.failover);
                    }
                });
            }
            Some(AttemptOutcome::WorkerError | AttemptOutcome::Timeout)
                if record.is_committed() =>
            {
                self.count_failure(attempt, &settings);
            }
            _ if record.is_committed() => {}
            _ => self.apply(blame(&record.attempts, &settings.failover), attempt, &settings),
        }
    }

    fn apply(&self, blame: Blame, attempt: &Attempt, settings: &Settings) {
        if attempt.error == Some(AttemptError::NotListening) {
            self.0.registry.suspect_restart(&attempt.worker);
        }
        match blame {
            Blame::MissedProbe if settings.probes.interval.is_some() => {
                attempt.worker.state.lock().trouble = attempt.error.as_ref().map(|e| e.to_string());
                self.update(attempt, |health, now| health.unreachable(now, &settings.probes));
            }
            Blame::Rest(rest) if settings.failover.heed_retry_after => {
                self.update(attempt, |health, now| health.rest(now, rest));
            }
            Blame::Failure => self.count_failure(attempt, settings),
            _ => {}
        }
    }

    fn count_earlier_failures(&self, attempts: &[Attempt]) {
        for tried in 1..attempts.len() {
            let settings = self.0.settings.load();
            if blame(&attempts[..tried], &settings.failover) == Blame::FailureIfAnotherSucceeds {
                self.count_failure(&attempts[tried - 1], &settings);
            }
        }
    }
}

impl Observer for HealthKeeper {
    fn observe(&self, milestone: Milestone<'_>, record: &RequestRecord) {
        match milestone {
            Milestone::FirstToken(attempt) => self.update(attempt, |health, _| health.produced()),
            Milestone::Committed(attempt) if attempt.error.is_none() => {
                self.count_earlier_failures(&record.attempts);
            }
            Milestone::AttemptEnded(attempt) => self.judge(attempt, record),
            _ => {}
        }
    }
}
