//! One request's turn: whether it is sent, waits or is denied.
//!
//! It needs three things in order: a worker that takes requests, the policy's consent, and a slot.

use std::time::Duration;

use super::error::{Blame, Retry};
use super::members::{Fitness, Reach};
use super::request::{Attempt, Request, SplitAttempt, Stage};
use super::{Answer, AttemptError, AttemptOutcome, Denial, Dispatch, Dispatcher, RemotePrefill};
use crate::routing::{
    Decision, Line, Place, PoolId, Question, Selection, Shape, WaitReason, WorkerSet,
};

/// A policy that asks to be woken at once would otherwise spin its driver.
const SHORTEST_HOLD: Duration = Duration::from_millis(1);
/// How long a request that has waited stays on after its last worker has failed it.
const WAIT_FOR_A_SUCCESSOR: Duration = Duration::from_secs(60);

/// What is to become of a request.
enum Verdict {
    Send(Selection),
    Wait { place: Place, for_turn: bool },
    Deny(Denial),
}

impl Dispatcher {
    /// A request that `has_slot` has been given one, or has one from the attempt that just failed.
    pub(super) fn offer(&mut self, mut request: Box<Request>, has_slot: bool) -> Answer {
        let id = request.arrival.request;
        let now = self.now;
        let before = self.queue.remove(id);
        if let (Some(place), Stage::Waiting { since, .. }) = (&before, request.stage) {
            request.waited = request.waited.and(place.line.reason, now - since);
        }
        let shape = request.arrival.shape();
        // Under a name, another request may have gone on with its conversation meanwhile.
        if before.is_some() && shape.session.is_some() {
            request.conversation = self.router.conversation_of(id, &shape);
        }
        let mut verdict = self.judge_offer(&mut request, &shape, before.as_ref(), has_slot);
        if let Verdict::Wait { place, .. } = &verdict
            && request.waited == Default::default()
            && before.is_none()
            && let Err(denial) = self.make_room(place)
        {
            verdict = Verdict::Deny(denial);
        }
        match verdict {
            Verdict::Send(selection) => Answer::Send(self.send(request, &shape, selection)),
            Verdict::Wait { place, for_turn } => {
                request.stage = Stage::Waiting { since: now, for_turn };
                self.queue.insert(id, place);
                self.requests.insert(id, request);
                Answer::Wait
            }
            Verdict::Deny(denial) => {
                if !request.failures.is_empty() {
                    self.end_unserved(&request);
                }
                Answer::Denied(denial, request.waited)
            }
        }
    }

    fn judge_offer(
        &mut self,
        request: &mut Request,
        shape: &Shape,
        before: Option<&Place>,
        has_slot: bool,
    ) -> Verdict {
        let now = self.now;
        let hold_left = self.settings.queue.max_hold.saturating_sub(request.waited_in_all().held());
        let deadline = now.saturating_add(hold_left);
        // While shutting down, a request that would wait is denied if it can be, and else hurried.
        let is_hurried = self.is_shutting_down && now >= request.arrival.status_due;
        let may_wait = !hold_left.is_zero() && !is_hurried;
        if !may_wait && request.failures.is_empty() {
            request.least_context = 0;
        }
        let reach = self.members.reach(now, request);
        let place = |reason, pool, workers, rank, until| Place {
            line: Line { reason, pool, workers, tenant: shape.class.tenant },
            class: shape.class,
            rank,
            until,
        };
        if may_wait && let Some(until) = self.awaits_a_worker_until(request, &reach) {
            let pool = PoolId::default();
            let rank = request.arrived;
            let until = until.min(deadline);
            return self.wait(place(WaitReason::Worker, pool, reach.suitable, rank, until), false);
        }
        // A retry has its error to give, and would only be given another.
        let worst = if request.failures.is_empty() { Fitness::LacksRoute } else { Fitness::Absent };
        if reach.fitness.is_none_or(|fitness| fitness > worst) {
            return Verdict::Deny(self.lack_of_workers(request, &reach));
        }
        // What a worker will most likely refuse isn't held, so that its client hears so soon.
        let needs = &request.arrival.needs;
        let fits = Some(needs.prompt_tokens) < reach.longest_context
            && (shape.prefix.prompts() > 1 || Some(shape.prefix.tokens()) <= reach.longest_context);
        let prefill_workers = &self.prefill_workers(request, &reach);
        let question = Question { prefill_workers, ..self.question(request, shape, &reach.best) };
        let deadline = now.saturating_add(question.max_hold.saturating_sub(question.waited.held()));
        let may_hold = may_wait && now < deadline && request.arrival.generates && fits;
        let selection = match self.router.decide(now, &question, &self.queue, may_hold) {
            Decision::Send(selection) => selection,
            Decision::Hold { until, rank, reason, pool, on } => {
                let workers = on.map_or(reach.suitable, |index| WorkerSet::from_iter([index]));
                let until = until.max(now + SHORTEST_HOLD).min(deadline);
                return self.wait(place(reason.into(), pool, workers, rank, until), false);
            }
        };
        if let Some(held) = before.filter(|place| place.line.reason.is_the_policys())
            && !self.is_shutting_down
            && let until = self.turn_of(request, held).min(deadline)
            && now < until
        {
            return self.wait(Place { until, ..held.clone() }, true);
        }
        if has_slot || is_hurried || self.has_spare_slot() {
            return Verdict::Send(selection);
        }
        match self.place_for_slot(request) {
            Ok(place) => self.wait(place, false),
            Err(denial) => Verdict::Deny(denial),
        }
    }

    /// `None` unless the request should wait for a better worker than it can have now.
    fn awaits_a_worker_until(&self, request: &Request, reach: &Reach) -> Option<Duration> {
        if reach
            .fitness
            .is_some_and(|fitness| !(Fitness::Absent..=Fitness::Paused).contains(&fitness))
        {
            return None;
        }
        // A newcomer to a fleet that is down is answered at once, so that it can go elsewhere. But a
        // pause is known to end, and a worker's rest must not let it past those that wait it out.
        let meets_a_pause = reach.fitness == Some(Fitness::Paused)
            || request.failures.iter().any(|failure| failure.error == AttemptError::Paused);
        let is_behind_others = || {
            let wanted = self.queue.wanted_by(WaitReason::Worker, |_| true);
            reach.fitness == Some(Fitness::Resting)
                && reach.best.iter().any(|&at| wanted.contains(at))
        };
        if !(request.has_waited()
            || request.arrival.uses_engine && (meets_a_pause || is_behind_others()))
        {
            return None;
        }
        let Some(last) = request.failures.last() else { return Some(Duration::MAX) };
        let member = self.member(last.attempt.worker);
        match member.filter(|one| !one.has_died_since(last.attempt) && !one.state.is_withdrawn()) {
            _ if last.error.blame() == Blame::LacksRoute => None,
            _ if last.error.retry() == Retry::Free => Some(Duration::MAX),
            _ if last.error.outcome() == AttemptOutcome::ClientError => None,
            None => Some(Duration::MAX),
            // An engine that is shutting down fails every new request while it passes its probes.
            // If it takes another, the fault was this request's.
            Some(member) => Some(last.ended + WAIT_FOR_A_SUCCESSOR).filter(|&until| {
                self.now < until && member.health.last_accepted < Some(last.ended)
            }),
        }
    }

    fn wait(&self, place: Place, for_turn: bool) -> Verdict {
        if self.is_shutting_down {
            Verdict::Deny(Denial::ShuttingDown)
        } else {
            Verdict::Wait { place, for_turn }
        }
    }

    /// When a request that was held, and that the policy would now send, may go.
    fn turn_of(&self, request: &Request, held: &Place) -> Duration {
        match request.stage {
            Stage::Waiting { for_turn: true, .. } => held.until,
            _ => self.router.turn_of(self.now, held.rank),
        }
    }

    pub(super) fn lack_of_workers(&self, request: &Request, reach: &Reach) -> Denial {
        let is_unknown = |model| self.members.is_unknown(self.now, model);
        let is_new = !request.has_waited() && request.failures.is_empty();
        if is_new
            && reach.longest_context.is_none()
            && request.arrival.needs.model.is_some_and(is_unknown)
        {
            Denial::UnknownModel
        } else {
            Denial::NoWorker
        }
    }

    fn send(&mut self, mut request: Box<Request>, shape: &Shape, selection: Selection) -> Dispatch {
        let now = self.now;
        let conversation = request.conversation;
        let Selection { decode, decision, moved, .. } = selection;
        let reuse = self.router.reuse(conversation, shape, decode);
        let prefill = selection.prefill.map(|chosen| RemotePrefill {
            worker: chosen.worker,
            predicted_hit: chosen.hit,
            reuse: self.router.reuse(conversation, shape, chosen),
        });
        self.router.book(now, &self.question(&request, shape, &[]), selection);
        let worker = decode.worker;
        if request.arrival.uses_engine {
            for worker in prefill.map(|leg| leg.worker).into_iter().chain([worker]) {
                self.update_health(worker, |health| health.breaker.dispatched(now));
            }
        }
        let split = prefill.map(|leg| SplitAttempt { worker: leg.worker, is_prefilling: true });
        request.stage =
            Stage::Running(Attempt { worker, dispatched: now, has_output: false, split });
        let session = shape.session_in(conversation);
        let waited = request.waited;
        self.requests.insert(request.arrival.request, request);
        Dispatch {
            worker,
            decision,
            predicted_hit: decode.hit,
            session,
            conversation,
            waited,
            moved,
            reuse,
            prefill,
        }
    }
}
