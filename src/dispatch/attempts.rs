//! A request's time on a worker: its first token, its silences, its end and whether it is retried.

use std::time::Duration;

use super::error::Retry;
use super::members::Fitness;
use super::request::{Attempt, FailedAttempt, MOST_DEATHS, Request, Stage};
use super::{AttemptEnd, AttemptError, Dispatcher, Next, Timeouts, WorkerState};
use crate::routing::{Fact, Outcome, RequestId, Usage};

/// Attempts on which no work was done don't count as retries, up to this many. A request that has
/// waited gets more, since it may be waiting through a pause that only its attempts can see.
const FREE_ATTEMPTS: usize = 8;
const FREE_ATTEMPTS_AFTER_A_WAIT: usize = 64;
/// How often a request that has had nothing looks whether its worker has been found asleep.
const BETWEEN_LOOKS: Duration = Duration::from_secs(2);

impl Dispatcher {
    /// Notes that a request's prefill is over.
    pub fn first_token(&mut self, now: Duration, id: RequestId) {
        self.catch_up(now);
        let Some(request) = self.requests.get_mut(&id) else { return };
        let Stage::Running(attempt) = &mut request.stage else { return };
        attempt.has_output = true;
        let Attempt { worker, dispatched, .. } = *attempt;
        if request.arrival.shows_first_token() {
            self.router.apply(now, Fact::FirstToken { request: id });
        }
        // This attempt has done better only than those that had no token.
        let convicted = request.take_open_failures(|FailedAttempt { attempt, .. }| {
            attempt.worker != worker && !attempt.has_output
        });
        let arrival = (!convicted.is_empty()).then(|| request.arrival.clone());
        self.update_health(worker, |health| health.produced(now, dispatched));
        if let Some(arrival) = arrival {
            convicted.iter().for_each(|failure| self.convict(failure, &arrival));
        }
    }

    /// Notes the end of a request's attempt, with what its reply had counted by then.
    pub fn attempt_ended(
        &mut self,
        now: Duration,
        id: RequestId,
        end: AttemptEnd,
        usage: Usage,
    ) -> Next {
        self.catch_up(now);
        let Some(Stage::Running(attempt)) = self.requests.get(&id).map(|request| request.stage)
        else {
            return Next::Done;
        };
        let Some(mut request) = self.requests.remove(&id) else { return Next::Done };
        let prefill_leg = attempt.prefill_leg();
        if prefill_leg.is_some() {
            self.end_booking(id.prefill_leg(), Outcome::Cancelled, Usage::default());
        }
        let outcome = match end {
            // Its decode worker has cached nothing of it.
            _ if prefill_leg.is_some() => Outcome::Failed,
            // Its times say nothing of what work costs.
            AttemptEnd::Completed if self.met_a_pause(attempt) => Outcome::Cancelled,
            AttemptEnd::Completed => Outcome::Completed,
            AttemptEnd::Cancelled => Outcome::Cancelled,
            AttemptEnd::Failed(_) | AttemptEnd::BrokeOff(_) => Outcome::Failed,
        };
        self.end_booking(id, outcome, usage);
        for leg in prefill_leg.into_iter().flat_map(|leg| [leg, attempt]) {
            self.update_health(leg.worker, |health| health.breaker.ended(leg.dispatched));
        }
        request.stage = Stage::Unplaced;
        let may_retry = matches!(end, AttemptEnd::Failed(_));
        match end {
            AttemptEnd::Completed => {
                self.judge_transfer(&request, attempt);
                self.credit_success(&mut request, attempt);
                self.history.forget(&request);
            }
            AttemptEnd::Cancelled => {
                self.judge_departure(&request, prefill_leg.unwrap_or(attempt));
                if request.has_waited() && !attempt.has_output {
                    let age = request.waited.total() + now.saturating_sub(attempt.dispatched);
                    self.patience.note_departure(now, &request.arrival, age);
                }
                self.history.remember(now, &request);
            }
            AttemptEnd::Failed(error) | AttemptEnd::BrokeOff(error) => {
                let is_pulling = attempt.split.is_some() && !attempt.has_output;
                let error = if is_pulling { error.of_decode_leg() } else { error };
                let error = self.adjust_context(&mut request, attempt, error);
                let mut failure = self.failure_of(attempt, error);
                self.judge_failure(&request, &mut failure, may_retry);
                request.failures.push(failure);
                if may_retry {
                    return self.retry(request);
                }
                self.end_unserved(&request);
            }
        }
        Next::Done
    }

    /// Judges a worker's silence, which has lasted `since` some output or else since the dispatch.
    /// Returns when to ask again, or the error to end the attempt with. `may_move` says that the
    /// client has been sent nothing of this attempt.
    pub fn check_silence(
        &mut self,
        now: Duration,
        id: RequestId,
        since: Option<Duration>,
        may_move: bool,
    ) -> Result<Duration, AttemptError> {
        self.catch_up(now);
        let timeouts = self.settings.timeouts;
        // The rest of an error's body may be awaited after its request has ended.
        let Some(request @ &Request { stage: Stage::Running(attempt), .. }) =
            self.requests.get(&id).map(Box::as_ref)
        else {
            return Err(AttemptError::Silent(timeouts.between_bytes()));
        };
        let streamed = request.arrival.streamed;
        let retries = request.failures.len();
        let member = self.member(attempt.prefill_leg().unwrap_or(attempt).worker);
        let Some(since) = since else {
            if may_move && let Some(fault) = self.fault_in_split(attempt, streamed) {
                return Err(fault);
            }
            let is_asleep = member.is_some_and(|one| one.state == WorkerState::Asleep);
            let may_move = may_move && retries < self.settings.failover.retries as usize;
            if is_asleep && may_move && self.has_a_serving_worker(id) {
                return Err(AttemptError::Paused);
            }
            // A prefill leg ends with its first token.
            let timeout = timeouts.to_begin(streamed || attempt.prefill_leg().is_some());
            let deadline = attempt.dispatched + timeout.limit;
            let next_look = deadline.min(now + BETWEEN_LOOKS);
            return (now < deadline).then_some(next_look).ok_or(AttemptError::Silent(timeout));
        };
        // An engine that is paused, or is generating tokens that it keeps back, has an excuse.
        let excused =
            member.and_then(|one| one.health.last_seen_generating.max(one.health.last_seen_paused));
        let longest = since + timeouts.request.max(timeouts.idle);
        let deadline = (excused.map_or(since, |at| at.max(since)) + timeouts.idle).min(longest);
        if now >= longest && timeouts.request > timeouts.idle {
            return Err(AttemptError::Silent(timeouts.to_begin(false)));
        }
        (now < deadline).then_some(deadline).ok_or(AttemptError::Silent(timeouts.between_bytes()))
    }

    /// How long after its dispatch an attempt with no output should first have its silence checked.
    pub(crate) fn first_look(timeouts: Timeouts, streamed: bool) -> Duration {
        BETWEEN_LOOKS.min(timeouts.to_begin(streamed).limit)
    }

    fn has_a_serving_worker(&mut self, id: RequestId) -> bool {
        let reach = self.requests.get_mut(&id).map(|one| self.members.reach(self.now, one));
        reach.and_then(|reach| reach.fitness).is_some_and(|fitness| fitness <= Fitness::Avoided)
    }

    /// Keeps a prompt that was too long to the workers with a longer context. If there are none, the
    /// error is the client's like any other.
    fn adjust_context(
        &self,
        request: &mut Request,
        attempt: Attempt,
        error: AttemptError,
    ) -> AttemptError {
        if let AttemptError::NoRoute { .. } = error {
            // The context that it was held to may be that of workers which are no use to it.
            request.least_context = 0;
        }
        let AttemptError::TooLong { code } = error else { return error };
        let model = request.arrival.needs.model;
        let worker = self.member(attempt.worker);
        match worker.and_then(|worker| self.members.longer_context(worker, model)) {
            Some(longer) => {
                request.least_context = longer;
                error
            }
            None => AttemptError::Status { code, retry_after: None },
        }
    }

    fn retry(&mut self, mut request: Box<Request>) -> Next {
        match self.obstacle_to_retry(&request) {
            Some(next) => {
                self.end_unserved(&request);
                next
            }
            None => {
                let id = request.arrival.request;
                request.conversation = self.router.conversation_of(id, &request.arrival.shape());
                Next::Retry(self.offer(request, true))
            }
        }
    }

    fn obstacle_to_retry(&mut self, request: &Request) -> Option<Next> {
        let last = request.failures.last()?;
        let terms = last.error.retry();
        let is_suspect = || {
            request.arrival.uses_engine
                && request.failures_of_kind(Retry::IfOutlier) == 1
                && self.member(last.attempt.worker).is_some_and(|it| it.health.breaker.is_outlier())
        };
        if terms == Retry::Never || terms == Retry::IfOutlier && !is_suspect() {
            return Some(Next::Done);
        }
        let most_free =
            if request.has_waited() { FREE_ATTEMPTS_AFTER_A_WAIT } else { FREE_ATTEMPTS };
        let free = request.failures.iter().filter(|one| one.is_free()).count().min(most_free);
        // Even with retries off, a request isn't lost to what the router has yet to find out.
        let is_owed_another = last.error.is_of_a_transfer()
            || self.settings.probes.interval.is_some()
                && (request.has_waited()
                    || matches!(last.error, AttemptError::Paused | AttemptError::NoRoute { .. }));
        let counted = (request.failures.len() - free).max(usize::from(!is_owed_another));
        // One that has waited is let in at the policy's pace, and so can't swamp anyone.
        let needs_budget =
            matches!(terms, Retry::Budgeted | Retry::IfOutlier) && !request.has_waited();
        let is_allowed = counted <= self.settings.failover.retries as usize
            && request.deaths() < MOST_DEATHS
            && (!needs_budget || self.budget.take(self.now));
        (!is_allowed).then_some(Next::GiveUp)
    }

    /// Notes that no worker did better with a request than those that failed it.
    pub(super) fn end_unserved(&mut self, request: &Request) {
        self.history.remember(self.now, request);
        if request.failures.len() == 1 {
            self.blame_transfer(request);
        }
        let could_have_had_one = self.settings.failover.retries > 0
            && request.failures.iter().all(|failure| !failure.attempt.has_output);
        // With no second opinion, a worker that is suspect stays so.
        if could_have_had_one || request.all_failures().nth(1).is_some() {
            for failure in request.all_failures() {
                self.update_health(failure.attempt.worker, |health| health.breaker.excused());
            }
        }
    }
}
