//! A request with two legs: its prompt on a prefill worker, and then its reply on a decode worker.
//!
//! Both are booked at once, so nothing holds it between them. Only a first attempt is split, and
//! whatever goes wrong, the decode worker can still be given the plain request.

use std::time::Duration;

use smallvec::SmallVec;

use super::health::Health;
use super::members::{Member, Reach};
use super::request::{Attempt, FailedAttempt, Request, SplitAttempt, Stage};
use super::{AttemptError, Dispatcher, WorkerState};
use crate::routing::{Fact, Outcome, Policy, RequestId, Usage, WorkerId};

/// How long vLLM keeps a prompt's blocks for a decode worker that hasn't asked for them.
pub(crate) const KV_LEASE: Duration = Duration::from_secs(30);
/// A decode worker renews the lease of a request in its queue every 5 s, by 20 s. One that stands
/// still for longer than this may later read blocks that hold another prompt.
const LONGEST_STANDSTILL: Duration = Duration::from_secs(13);

impl Dispatcher {
    /// Has another policy choose among prefill workers or, given none, the main one. It is told of
    /// no events.
    pub fn set_prefill_policy(&mut self, policy: Option<Box<dyn Policy>>) {
        self.router.prefill_policy = policy;
    }

    /// Notes the end of a request's prefill leg. Its decode worker is to be sent it at once: with
    /// the prefill worker's parameters or, after an error, plain.
    pub fn prefill_ended(
        &mut self,
        now: Duration,
        id: RequestId,
        end: Result<Usage, AttemptError>,
    ) {
        self.catch_up(now);
        let Some(Stage::Running(attempt)) = self.requests.get(&id).map(|one| one.stage) else {
            return;
        };
        let Some(leg) = attempt.prefill_leg() else { return };
        let Some(mut request) = self.requests.remove(&id) else { return };
        let split =
            end.is_ok().then_some(SplitAttempt { worker: leg.worker, is_prefilling: false });
        match end {
            Ok(usage) => {
                self.router.apply(now, Fact::FirstToken { request: id.prefill_leg() });
                self.end_booking(id.prefill_leg(), Outcome::Completed, usage);
                self.router.apply(now, Fact::HandedOver { request: id });
                self.credit_success(&mut request, leg);
            }
            Err(error) => {
                self.end_booking(id.prefill_leg(), Outcome::Failed, Usage::default());
                self.end_booking(id, Outcome::Failed, Usage::default());
                let shape = request.arrival.shape();
                self.router
                    .apply(now, Fact::Dispatched { request: id, worker: attempt.worker, shape });
                // One that refuses what a decode worker serves is of no use, though it may be well.
                let was_asked = !error.is_of_a_transfer();
                let split = SplitAttempt { worker: leg.worker, is_prefilling: false };
                let leg = Attempt { split: was_asked.then_some(split), ..leg };
                let mut failure = self.failure_of(leg, error.of_prefill_leg());
                failure.is_prefill_leg = true;
                self.judge_failure(&request, &mut failure, true);
                request.failures.push(failure);
            }
        }
        // The decode worker's time starts only now.
        self.update_health(attempt.worker, |health| {
            health.breaker.ended(attempt.dispatched);
            health.breaker.dispatched(now);
        });
        request.stage = Stage::Running(Attempt { dispatched: now, split, ..attempt });
        self.requests.insert(id, request);
    }

    /// The prefill workers that a request may use beside these decode workers.
    pub(super) fn prefill_workers(&self, request: &Request, reach: &Reach) -> SmallVec<[usize; 8]> {
        if !request.arrival.may_split || request.all_failures().next().is_some() {
            return SmallVec::new();
        }
        self.members.prefill_workers(self.now, request, &reach.best)
    }

    pub(super) fn end_booking(&mut self, request: RequestId, outcome: Outcome, usage: Usage) {
        self.router.apply(self.now, Fact::Ended { request, outcome, usage });
    }

    pub(super) fn failure_of(&self, attempt: Attempt, error: AttemptError) -> FailedAttempt {
        let pool = self.member(attempt.worker).map(|one| one.info.pool).unwrap_or_default();
        let ended = self.now;
        FailedAttempt { attempt, pool, ended, error, awaits_verdict: false, is_prefill_leg: false }
    }

    /// Why a split attempt that has had no output should be given up before its time is out.
    pub(super) fn fault_in_split(&self, attempt: Attempt, streamed: bool) -> Option<AttemptError> {
        let split = attempt.split?;
        if split.is_prefilling {
            return match self.state_of(split.worker)? {
                WorkerState::Down => Some(AttemptError::Unreachable("it is down".to_owned())),
                WorkerState::Paused | WorkerState::Asleep => Some(AttemptError::Paused),
                _ => None,
            };
        }
        let last_sign = self.member(attempt.worker).map(|Member { health, .. }| {
            health.last_sign_of_life().unwrap_or_default().max(health.last_passed_probe)
        });
        let stands_still = self.settings.probes.interval.is_some()
            && self.now
                >= attempt.dispatched.max(last_sign.unwrap_or_default()) + LONGEST_STANDSTILL;
        let may_lose_its_lease = stands_still || self.met_a_pause(attempt);
        // Only a stream shows that the KV has not come yet.
        let is_timed_out =
            self.now >= attempt.dispatched + self.settings.timeouts.to_begin(streamed).limit;
        let waits_in_vain =
            self.has_died_since(split.worker, attempt) && (streamed || is_timed_out);
        (may_lose_its_lease || waits_in_vain).then_some(AttemptError::Transfer { broke: false })
    }

    /// For a request that has been served.
    pub(super) fn judge_transfer(&mut self, request: &Request, served: Attempt) {
        match served.split {
            Some(split) => _ = self.update_health(split.worker, Health::transferred),
            None => self.blame_transfer(request),
        }
    }

    /// For a request whose plain body was served, or couldn't be tried. If its split failed though
    /// both workers were well, the KV can't be had from that prefill worker.
    pub(super) fn blame_transfer(&mut self, request: &Request) {
        let now = self.now;
        if let Some(FailedAttempt { attempt, error, .. }) = request.failures.first()
            && let Some(split) = attempt.split.filter(|_| error.is_of_a_transfer())
            && !self.met_a_pause(*attempt)
            && !self.has_died_since(attempt.worker, *attempt)
        {
            self.update_health(split.worker, |health| health.transfer_failed(now));
        }
    }

    fn has_died_since(&self, worker: WorkerId, attempt: Attempt) -> bool {
        self.member(worker).is_none_or(|member| member.has_died_since(attempt))
    }
}
