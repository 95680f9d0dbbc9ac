//! Settles which failures count against a worker's health.
//!
//! An error reply may be the request's doing, and one bad request must not take a fleet out. So it
//! counts only once another worker has served the same request.

use std::sync::Arc;
use std::time::Duration;

use crate::proxy::fleet::{AttemptOutcome, Fleet, Health};
use crate::proxy::request::{
    Attempt, AttemptError, Milestone, Observer, RequestOutcome, RequestRecord,
};
use crate::proxy::settings::{Failover, Settings};
use crate::wire::Api;

/// A worker that says that it is paused is asked again after this long.
const REST_WHILE_PAUSED: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Blame {
    None,
    MissedProbe,
    /// It is too busy, and may have said for how long.
    Rest(Option<Duration>),
    Failure,
    FailureIfAnotherSucceeds,
}

/// For the last of these attempts, which ended before any reply went to the client.
fn blame(attempts: &[Attempt], failover: &Failover) -> Blame {
    let Some((last @ Attempt { error: Some(error), .. }, earlier)) = attempts.split_last() else {
        return Blame::None;
    };
    let timed_out = |attempt: &Attempt| attempt.outcome() == Some(AttemptOutcome::Timeout);
    match *error {
        AttemptError::OutOfFiles(_) | AttemptError::TooLong { .. } => Blame::None,
        AttemptError::Paused => Blame::Rest(Some(REST_WHILE_PAUSED)),
        AttemptError::NotListening | AttemptError::Unreachable(_) => Blame::MissedProbe,
        _ if last.met_a_pause() => Blame::None,
        _ if !error.is_retryable() => Blame::FailureIfAnotherSucceeds,
        AttemptError::Status { retry_after: Some(rest), .. } => Blame::Rest(Some(rest)),
        _ if error.code() == Some(429) => Blame::Rest(None),
        // Waiting for a second opinion would leave a hung worker in for another whole timeout.
        AttemptError::Silent(_) if !earlier.iter().any(timed_out) => Blame::Failure,
        // With no retries there never is a second opinion.
        _ if failover.retries == 0 => Blame::Failure,
        _ => Blame::FailureIfAnotherSucceeds,
    }
}

pub(super) struct HealthKeeper(pub Arc<Fleet>);

impl HealthKeeper {
    fn update<T>(&self, attempt: &Attempt, change: impl FnOnce(&mut Health, Duration) -> T) -> T {
        self.0.registry.update_health(&attempt.worker, change)
    }

    fn count_failure(&self, attempt: &Attempt, settings: &Settings) {
        let peers = self.0.registry.peers_of(&attempt.worker);
        if let Some(error) = &attempt.error {
            attempt.worker.state.lock().last_failure = Some(error.to_string());
        }
        self.update(attempt, |health, now| {
            let is_news = match (&attempt.error, attempt.ended) {
                (Some(AttemptError::Aborted { .. }), Some((ended, _))) => {
                    health.is_new_abort(attempt.dispatched, ended)
                }
                _ => true,
            };
            if is_news {
                health.breaker.failed(now, &settings.failover, peers);
            }
        });
    }

    /// Notes an error whose blame is still open.
    fn count_error(&self, attempt: &Attempt, settings: &Settings) {
        let peers = self.0.registry.peers_of(&attempt.worker);
        let only_errs = self.update(attempt, |health, now| {
            health.breaker.erred(now, peers);
            health.breaker.only_errs()
        });
        if only_errs && settings.failover.retries == 0 {
            self.count_failure(attempt, settings);
        }
    }

    fn judge(&self, attempt: &Attempt, record: &RequestRecord) {
        let settings = self.0.settings.load();
        if let Some(AttemptError::Aborted { .. } | AttemptError::Paused) = attempt.error {
            self.0
                .registry
                .suspect_pause(&attempt.worker, attempt.error == Some(AttemptError::Paused));
        }
        match attempt.outcome() {
            // A worker's front end can go on tokenizing after its engine has hung, and engines differ
            // in which of these routes they have.
            Some(AttemptOutcome::Ok | AttemptOutcome::ClientError) if record.api == Api::Other => {}
            Some(AttemptOutcome::Ok) => {
                return self.update(attempt, |health, now| {
                    health.breaker.ended(attempt.dispatched);
                    health.succeeded(now);
                });
            }
            Some(AttemptOutcome::Cancelled) => self.judge_wait_in_vain(attempt, record, &settings),
            Some(AttemptOutcome::WorkerError | AttemptOutcome::Timeout)
                if record.is_committed() && !attempt.met_a_pause() =>
            {
                self.count_failure(attempt, &settings);
            }
            _ if record.is_committed() => {}
            _ => self.apply(blame(&record.attempts, &settings.failover), attempt, &settings),
        }
        self.update(attempt, |health, _| health.breaker.ended(attempt.dispatched));
    }

    fn judge_wait_in_vain(&self, attempt: &Attempt, record: &RequestRecord, settings: &Settings) {
        let limit = settings.timeouts.to_begin(record.streamed).limit;
        if attempt.first_token().is_none()
            && !attempt.met_a_pause()
            && self.update(attempt, |health, now| health.abandoned(now, attempt.dispatched))
                >= limit
        {
            self.count_failure(attempt, settings);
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
            Blame::FailureIfAnotherSucceeds if settings.failover.eject_after.is_some() => {
                self.count_error(attempt, settings);
            }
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
            Milestone::Dispatched(attempt)
                if record.api != Api::Other
                    && attempt.worker.state.lock().health().breaker.is_on_probation =>
            {
                self.update(attempt, |health, _| health.breaker.dispatched(attempt.dispatched));
            }
            Milestone::FirstToken(attempt) => {
                self.update(attempt, |health, now| health.produced(now, attempt.dispatched));
            }
            Milestone::Committed(attempt) if attempt.error.is_none() => {
                self.count_earlier_failures(&record.attempts);
            }
            Milestone::AttemptEnded(attempt) => self.judge(attempt, record),
            Milestone::Ended(outcome)
                if !matches!(outcome, RequestOutcome::Ok | RequestOutcome::Abandoned) =>
            {
                for attempt in &record.attempts {
                    self.update(attempt, |health, _| health.breaker.excused());
                }
            }
            _ => {}
        }
    }
}
