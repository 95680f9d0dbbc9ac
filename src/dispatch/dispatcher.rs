//! The dispatcher's state, and a request's way in.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::blame::ServedOpenings;
use super::budget::RetryBudget;
use super::error::Retry;
use super::history::History;
use super::members::{Member, Members};
use super::patience::Patience;
use super::request::{FailedAttempt, MOST_DEATHS, Request, Stage};
use super::waiting::LONG_IDLE;
use super::{Answer, Arrival, AttemptError, Denial, DispatchSettings, StateChange, Waiting};
use crate::routing::{
    Explanation, Fact, Policy, Question, Queue, ReplicaId, RequestId, Router, Shape, StateDelta,
    WaitReason, Waited, Worker, WorkerId,
};

/// Takes requests to workers: see [the module's documentation](super).
pub struct Dispatcher {
    pub(super) settings: DispatchSettings,
    pub(super) router: Router,
    pub(super) members: Members,
    /// Each is either in the queue or on a worker.
    pub(super) requests: HashMap<RequestId, Box<Request>>,
    pub(super) queue: Queue,
    pub(super) history: History,
    pub(super) patience: Patience,
    pub(super) served_openings: ServedOpenings,
    pub(super) budget: RetryBudget,
    /// The time of the last call.
    pub(super) now: Duration,
    /// The waiting requests that are still to be offered in this round, in order.
    pub(super) round: VecDeque<RequestId>,
    /// The workers or the rules have changed, so the next round takes in every waiting request.
    pub(super) offers_all: bool,
    /// When to look next for a worker that stands idle while requests are held.
    pub(super) next_sweep: Duration,
    /// The answers that the next poll is to give.
    pub(super) answers: Vec<(RequestId, Answer)>,
    /// The highest rank that has been given a slot in its turn, and how many slots have been given.
    pub(super) granted_rank: Duration,
    pub(super) grants: u64,
    /// No later than when the next worker's state lapses.
    pub(super) next_lapse: Duration,
    /// Kept only for a driver that takes them.
    pub(super) state_changes: Option<Vec<StateChange>>,
    pub(super) is_shutting_down: bool,
}

impl Dispatcher {
    /// A dispatcher with no workers.
    pub fn new(policy: Box<dyn Policy>, settings: DispatchSettings) -> Self {
        Self {
            router: Router::new(policy, settings.max_sessions, settings.seed, settings.draw_ties),
            settings,
            members: Members::default(),
            requests: HashMap::default(),
            queue: Queue::default(),
            history: History::default(),
            patience: Patience::default(),
            served_openings: ServedOpenings::default(),
            budget: RetryBudget::default(),
            now: Duration::ZERO,
            round: VecDeque::new(),
            offers_all: false,
            next_sweep: Duration::ZERO,
            answers: Vec::new(),
            granted_rank: Duration::ZERO,
            grants: 0,
            next_lapse: Duration::MAX,
            state_changes: None,
            is_shutting_down: false,
        }
    }

    /// Decides what becomes of a request. Its id must not be that of one which hasn't ended.
    pub fn arrive(&mut self, now: Duration, arrival: Arrival) -> Answer {
        self.catch_up(now);
        self.budget.note_request(now);
        let mut request = self.new_request(now, arrival);
        self.history.recall(now, &mut request);
        if let Some(earlier) = &mut request.inherited {
            earlier.deaths = earlier.failures.iter().filter(|one| self.was_a_death(one)).count();
            if earlier.deaths >= MOST_DEATHS {
                return Answer::Denied(Denial::KillsWorkers, Waited::default());
            }
        }
        self.offer(request, false)
    }

    /// What the policy would do with a request, without booking it.
    pub fn explain(&mut self, now: Duration, arrival: Arrival) -> Result<Explanation<'_>, Denial> {
        self.catch_up(now);
        let mut request = self.new_request(now, arrival);
        let reach = self.members.reach(now, &mut request);
        if reach.best.is_empty() {
            return Err(self.lack_of_workers(&request, &reach));
        }
        let shape = request.arrival.shape();
        let prefill_workers = &self.prefill_workers(&request, &reach);
        let question = Question { prefill_workers, ..self.question(&request, &shape, &reach.best) };
        Ok(self.router.explain(now, &question, &self.queue))
    }

    /// Changes the policy. Load, caches and sessions carry over, and it is asked about every request
    /// that waits.
    pub fn set_policy(&mut self, now: Duration, policy: Box<dyn Policy>) {
        self.catch_up(now);
        self.router.set_policy(policy);
        self.offers_all = true;
    }

    /// Takes the timeouts, and the rules for failures and probes. The rest is fixed at the start.
    pub(crate) fn set_rules(&mut self, settings: &DispatchSettings) {
        let DispatchSettings { timeouts, failover, probes, .. } = *settings;
        self.settings = DispatchSettings { timeouts, failover, probes, ..self.settings };
    }

    /// From now on no request waits. One whose client can still be given a status is denied, so that
    /// it can go to another replica, and any other is sent at once, to have all the time there is.
    pub fn shut_down(&mut self, now: Duration) {
        self.catch_up(now);
        self.is_shutting_down = true;
        self.offers_all = true;
    }

    /// Brings estimates and workers' states up to date. Every call that takes a time does this too.
    pub fn catch_up(&mut self, now: Duration) {
        self.now = self.now.max(now);
        // A change from before any request waited is no reason to look at one again.
        self.router.has_changed &= !self.queue.is_empty();
        self.offers_all &= !self.queue.is_empty();
        if self.queue.is_empty() {
            self.next_sweep = now + LONG_IDLE;
        }
        self.router.catch_up(now);
        if self.next_lapse <= now {
            self.notice_lapses();
        }
    }

    /// Every worker's load, in index order.
    pub fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.router.workers()
    }

    /// One worker's load.
    pub fn worker(&self, id: WorkerId) -> Option<&Worker> {
        self.router.worker(id)
    }

    /// The number of requests that are on workers.
    pub fn in_flight(&self) -> usize {
        self.requests.len() - self.queue.len()
    }

    /// The number of requests that wait for one reason.
    pub fn waiting_for(&self, reason: WaitReason) -> usize {
        self.queue.count(reason)
    }

    /// The number of requests that wait for anything but a slot.
    pub fn held(&self) -> usize {
        self.queue.len() - self.queue.count(WaitReason::Slot)
    }

    /// `None` unless the request is waiting.
    pub fn waiting(&self, now: Duration, request: RequestId) -> Option<Waiting> {
        let reason = self.queue.place(request)?.line.reason;
        let Request { conversation, waited, stage, .. } = **self.requests.get(&request)?;
        let Stage::Waiting { since, .. } = stage else { return None };
        Some(Waiting {
            conversation,
            reason,
            waited: waited.and(reason, now.saturating_sub(since)),
        })
    }

    /// For reading the picture of the fleet.
    pub(crate) fn router(&self) -> &Router {
        &self.router
    }

    /// Takes a fact that bears only on that picture, such as what an engine has cached.
    pub(crate) fn apply(&mut self, now: Duration, fact: Fact) {
        self.catch_up(now);
        self.router.apply(now, fact);
    }

    pub(crate) fn share_as(&mut self, id: ReplicaId) {
        self.router.share_as(id);
    }

    /// When there is next something to tell other replicas. It may have passed.
    pub(crate) fn next_delta(&self) -> Option<Duration> {
        self.router.next_delta(&self.queue)
    }

    pub(crate) fn delta(&mut self, now: Duration) -> Option<StateDelta> {
        self.catch_up(now);
        let mut delta = self.router.delta(now, &self.queue)?;
        if delta.has_snapshot() {
            delta.backlogs = self.backlogs(now);
        }
        Some(delta)
    }

    /// A delta that isn't `current` was sent while this replica was not listening.
    pub(crate) fn hear(&mut self, now: Duration, delta: &StateDelta, is_current: bool) {
        self.catch_up(now);
        self.router.hear(now, delta, is_current);
    }

    fn new_request(&self, now: Duration, arrival: Arrival) -> Box<Request> {
        Box::new(Request {
            conversation: self.router.conversation_of(arrival.request, &arrival.shape()),
            arrival,
            arrived: now,
            least_context: 0,
            waited: Waited::default(),
            slot_rank: None,
            stage: Stage::Unplaced,
            failures: Vec::new(),
            inherited: None,
        })
    }

    /// A connection also breaks when an engine merely raises an error, so a worker is cleared by a
    /// probe that it passes. A hung one passes those too, and is cleared by any output.
    fn was_a_death(&self, failure: &FailedAttempt) -> bool {
        let is_cleared = |member: &Member| match failure.error {
            _ if member.has_died_since(failure.attempt) => false,
            AttemptError::Silent(_) => {
                member.health.last_sign_of_life() > Some(failure.attempt.dispatched)
            }
            _ => member.health.last_passed_probe > failure.ended,
        };
        failure.error.retry() == Retry::Risky
            && self.settings.probes.interval.is_some()
            && !self.member(failure.attempt.worker).is_some_and(is_cleared)
    }

    pub(super) fn question<'a>(
        &self,
        request: &Request,
        shape: &'a Shape,
        workers: &'a [usize],
    ) -> Question<'a> {
        Question {
            request: request.arrival.request,
            shape,
            conversation: request.conversation,
            arrived: request.arrived,
            waited: request.waited_in_all(),
            max_hold: (self.patience.longest_hold(self.now, &request.arrival))
                .min(self.settings.queue.max_hold),
            workers,
            prefill_workers: &[],
        }
    }
}
