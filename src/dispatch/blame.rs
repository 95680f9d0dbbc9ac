//! Settles which failures count against a worker's health.
//!
//! Any error may be the request's doing, and one client must not take a fleet out. So blame needs
//! evidence: another worker serves the same request, or this one keeps failing different
//! sessions while its peers succeed, or it is silent to everyone.

use super::error::{Blame, Retry};
use super::members::Member;
use super::request::{Attempt, FailedAttempt, Request};
use super::{Arrival, AttemptError, AttemptOutcome, Dispatcher};

/// The openings of the requests that have lately been served, each in the place that its hash gives.
#[derive(Debug)]
pub(super) struct ServedOpenings([u64; 256]);

impl Default for ServedOpenings {
    fn default() -> Self {
        Self([0; _])
    }
}

impl ServedOpenings {
    fn insert(&mut self, opening: u64) {
        self.0[usize::from(opening as u8)] = opening;
    }

    fn contains(&self, opening: u64) -> bool {
        self.0[usize::from(opening as u8)] == opening
    }
}

impl Dispatcher {
    pub(super) fn met_a_pause(&self, attempt: Attempt) -> bool {
        self.member_for(attempt).is_some_and(|one| one.health.has_paused_since(attempt.dispatched))
    }

    /// A worker that has left and joined again is not answerable for an attempt from before.
    fn member_for(&self, attempt: Attempt) -> Option<&Member> {
        self.member(attempt.worker).filter(|member| member.joined <= attempt.dispatched)
    }

    pub(super) fn credit_success(&mut self, request: &mut Request, attempt: Attempt) {
        let now = self.now;
        let arrival = &request.arrival;
        self.served_openings.insert(request.opening());
        self.update_health(attempt.worker, |health| {
            health.breaker.ended(attempt.dispatched);
            health.note_route(now, arrival.needs.route, false);
            if arrival.uses_engine {
                health.succeeded(now, attempt.dispatched);
            }
        });
        let is_elsewhere = |failure: &FailedAttempt| failure.attempt.worker != attempt.worker;
        for failure in request.take_open_failures(is_elsewhere) {
            self.convict(&failure, &request.arrival);
        }
    }

    /// For a request whose client has left.
    pub(super) fn judge_departure(&mut self, request: &Request, attempt: Attempt) {
        let now = self.now;
        let limit = self.settings.timeouts.to_begin(request.arrival.streamed);
        let was_in_vain = !attempt.has_output && !self.met_a_pause(attempt);
        let waited_in_vain = self.update_health(attempt.worker, |health| {
            health.breaker.ended(attempt.dispatched);
            was_in_vain.then(|| health.abandoned(now, attempt.dispatched))
        });
        if waited_in_vain.flatten() >= Some(limit.limit) {
            self.count_failure(attempt, &AttemptError::Silent(limit));
        }
    }

    /// Does what the failure alone warrants, and notes on it whether a verdict is still to come.
    pub(super) fn judge_failure(
        &mut self,
        request: &Request,
        failure: &mut FailedAttempt,
        may_retry: bool,
    ) {
        let FailedAttempt { attempt, ref error, .. } = *failure;
        let now = self.now;
        let worker = attempt.worker;
        let probes = self.settings.probes;
        if self.member_for(attempt).is_none() {
            return;
        }
        self.update_health(worker, |health| {
            health.breaker.ended(attempt.dispatched);
            // A probe may show a pause, a death or a return.
            health.wants_probe |= error.retry() == Retry::Risky
                || matches!(error, AttemptError::Aborted { .. } | AttemptError::Paused);
        });
        match error.blame() {
            Blame::Nobody => {}
            Blame::Absent => {
                if probes.interval.is_some() {
                    let trouble = error.to_string();
                    self.update_health(worker, |health| health.unreachable(now, trouble, &probes));
                }
                if *error == AttemptError::NotListening {
                    self.lose_cache(worker);
                }
            }
            Blame::Busy => self.leave_alone(attempt, error),
            Blame::LacksRoute => failure.awaits_verdict = true,
            _ if self.met_a_pause(attempt) => {}
            // Engines differ in what they take on the routes that do no inference.
            _ if !request.arrival.uses_engine && error.outcome() == AttemptOutcome::ClientError => {
            }
            // Waiting for a second opinion would leave a hung worker in for another whole timeout.
            Blame::Silence if self.seems_hung(request, failure) => {
                self.count_failure(attempt, error)
            }
            Blame::Silence | Blame::RateLimit(_) | Blame::Open => {
                let gets_second_opinion = may_retry && self.settings.failover.retries > 0;
                let keeps_erring = self.count_error(failure);
                if keeps_erring && !gets_second_opinion && self.adds_to_pattern(request, attempt) {
                    self.convict(failure, &request.arrival);
                } else {
                    failure.awaits_verdict = true;
                }
            }
        }
    }

    /// For a worker that keeps erring: whether this error is more evidence against it.
    fn adds_to_pattern(&mut self, request: &Request, attempt: Attempt) -> bool {
        let now = self.now;
        let opening = request.opening();
        let session = request.arrival.session.map_or(request.conversation.0, |name| name.0);
        // An application that no worker has served may be what is broken, in all of its sessions.
        let is_served = self.served_openings.contains(opening);
        let sources: &[u64] = if is_served { &[session] } else { &[session, opening] };
        let Some(member) = self.member_for(attempt) else { return false };
        let peers = self.members.peers_of(member);
        let is_new = self.update_health(attempt.worker, |health| {
            health.breaker.defer_to_untried(now, peers);
            if !is_served {
                health.keeps_failing(now, opening);
            }
            health.are_new_sources(sources)
        });
        is_new == Some(true) && peers.have_succeeded
    }

    /// Whether the worker has been as silent to everyone, and the request has hung no other.
    fn seems_hung(&self, request: &Request, failure: &FailedAttempt) -> bool {
        let (AttemptError::Silent(timeout), Some(member)) =
            (&failure.error, self.member_for(failure.attempt))
        else {
            return false;
        };
        let last_sign = member.health.last_sign_of_life();
        last_sign.is_none_or(|sign| sign + timeout.limit <= self.now)
            && request.all_failures().all(|earlier| earlier.error.blame() != Blame::Silence)
    }

    fn leave_alone(&mut self, attempt: Attempt, error: &AttemptError) {
        let now = self.now;
        let rests = self.settings.failover.rests;
        let is_full = *error == AttemptError::Full;
        let has_just_paused = self.update_health(attempt.worker, |health| {
            let has_just_paused = !is_full && !health.is_paused();
            if has_just_paused {
                health.said_paused(now);
            }
            if rests {
                health.rest(now, None, is_full);
            }
            has_just_paused
        });
        // The kinds of pause that refuse requests also clear the cache.
        if has_just_paused == Some(true) {
            self.lose_cache(attempt.worker);
        }
    }

    /// Notes an error whose blame is open. Says whether the worker keeps erring, alone.
    fn count_error(&mut self, failure: &FailedAttempt) -> bool {
        let Some(member) = self.member_for(failure.attempt) else { return false };
        if self.settings.failover.eject_after.is_none() && failure.error.blame() == Blame::Open {
            return false;
        }
        let now = self.now;
        let peers = self.members.peers_of(member);
        let may_suspect = self.members.may_take_out(now, member);
        let may_be_clients = failure.error.retry() == Retry::IfOutlier;
        let keeps_erring = self.update_health(failure.attempt.worker, |health| {
            health.breaker.erred(now, peers, may_be_clients, may_suspect);
            health.breaker.keeps_erring(may_be_clients)
        });
        keeps_erring == Some(true)
    }

    /// Holds a failure against its worker, now that there is evidence.
    pub(super) fn convict(&mut self, failure: &FailedAttempt, arrival: &Arrival) {
        let FailedAttempt { attempt, ended, ref error, .. } = *failure;
        let now = self.now;
        match error.blame() {
            Blame::LacksRoute => {
                self.update_health(attempt.worker, |it| {
                    it.note_route(now, arrival.needs.route, true)
                });
            }
            Blame::RateLimit(_) if !self.settings.failover.rests => {}
            Blame::RateLimit(wanted) => {
                self.update_health(attempt.worker, |health| {
                    health.breaker.excused();
                    let wanted = wanted.map(|rest| (ended + rest).saturating_sub(now));
                    // A key's quota is that key's alone.
                    match arrival.key {
                        Some(key) => health.limit_key(now, key, wanted),
                        None => health.rest(now, wanted, false),
                    }
                });
            }
            _ if self.met_a_pause(attempt) => {}
            _ => {
                let is_news = !matches!(error, AttemptError::Aborted { .. })
                    || self.update_health(attempt.worker, |it| {
                        it.is_new_abort(attempt.dispatched, ended)
                    }) == Some(true);
                if is_news {
                    self.count_failure(attempt, error);
                }
            }
        }
    }

    fn count_failure(&mut self, attempt: Attempt, error: &AttemptError) {
        let Some(member) = self.member_for(attempt) else { return };
        let now = self.now;
        let failover = self.settings.failover;
        let peers = self.members.peers_of(member);
        let may_eject = self.members.may_take_out(now, member);
        self.update_health(attempt.worker, |health| {
            health.last_failure = Some(error.to_string());
            health.breaker.failed(now, &failover, peers, may_eject);
        });
    }
}
