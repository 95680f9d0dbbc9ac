//! What the policy has learned, and the part of it that bears on one worker.

use std::time::Duration;

use foldhash::HashMap;

use super::residents::{Residents, State};
use super::traffic::Traffic;
use crate::routing::{
    Booking, Candidate, Choice, ConversationId, Event, Outcome, PoolId, Scene, Usage, WorkerId,
};

/// A held prefill for which a worker is being left to finish its replies.
#[derive(Debug, Clone, Copy)]
struct Reservation {
    session: ConversationId,
    until: Duration,
    prefill_seconds: f64,
}

#[derive(Debug, Clone, Default)]
pub(super) struct WorkerHistory {
    pub residents: Residents,
    pub long_prefill_ended: Option<Duration>,
    reservation: Option<Reservation>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Outlook<'a> {
    pub worker: &'a WorkerHistory,
    pub traffic: &'a Traffic,
}

impl Outlook<'_> {
    /// The prefill that a request would wait behind: that on the worker, and one reserved for it.
    pub fn queue_seconds(self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> f64 {
        let others =
            |held: &Reservation| held.session != scene.conversation() && scene.now() <= held.until;
        let reserved =
            self.worker.reservation.filter(others).map_or(0.0, |held| held.prefill_seconds);
        candidate.worker.backlog_seconds(scene.now()) + reserved
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Knowledge {
    /// The router says when to forget a pool or a worker, which bounds both tables.
    pools: HashMap<PoolId, Traffic>,
    workers: HashMap<WorkerId, WorkerHistory>,
    /// These stand in for a pool and a worker that have had no request.
    no_traffic: Traffic,
    no_history: WorkerHistory,
}

impl Knowledge {
    pub fn outlook(&self, candidate: &Candidate<'_>) -> Outlook<'_> {
        Outlook {
            worker: self.workers.get(&candidate.worker.id()).unwrap_or(&self.no_history),
            traffic: self.pools.get(&candidate.worker.pool()).unwrap_or(&self.no_traffic),
        }
    }

    pub fn learn(&mut self, now: Duration, event: Event<'_>) {
        match event {
            Event::Held(scene, hold) => self.held(scene, hold),
            // A request with no prompt is no turn of its session.
            Event::Dispatched(booking) if booking.tokens() > 0 => self.dispatched(now, booking),
            Event::FirstToken(booking) if booking.tokens() > 0 => self.prefilled(now, booking),
            Event::Ended(booking, outcome, usage) if booking.tokens() > 0 => {
                self.ended(now, booking, outcome, usage);
            }
            Event::ConversationEnded(conversation) => self.forget(conversation),
            Event::CacheLost(worker) => _ = self.workers.remove(&worker),
            Event::PoolForgotten(pool) => _ = self.pools.remove(&pool),
            _ => {}
        }
    }

    fn held(&mut self, scene: &Scene<'_>, hold: Choice) {
        let Choice::Hold { reason, worker, until, .. } = hold else { return };
        let (now, session) = (scene.now(), scene.conversation());
        let returns = &mut self.pools.entry(scene.pool).or_default().returns;
        returns.wake(now, session);
        if let Some(home) = returns.home(session).and_then(|home| self.workers.get_mut(&home)) {
            home.residents.set_state(session, State::Held { reason, until });
        }
        if let Some(Candidate { worker, hit, .. }) = worker.and_then(|id| scene.candidate(id)) {
            let prefill_seconds = worker.costs().compute_seconds_of(&scene.prefix, *hit);
            self.workers.entry(worker.id()).or_default().reservation =
                Some(Reservation { session, until, prefill_seconds });
        }
    }

    fn dispatched(&mut self, now: Duration, booking: &Booking) {
        let session = booking.conversation();
        let traffic = self.pools.entry(booking.pool).or_default();
        let worker = self.workers.entry(booking.worker()).or_default();
        worker.reservation.take_if(|held| held.session == session);
        booking.reused.iter().for_each(|&run| worker.residents.reuse(run));
        traffic.returns.wake(now, session);
        if traffic.is_long(booking.cold_compute_seconds, booking.step_seconds) {
            traffic.note_long_prompt(traffic.returns.came_back_soon(session));
        }
        let before = traffic.returns.set_home(session, booking.worker());
        if let Some(home) = before.and_then(|home| self.workers.get_mut(&home)) {
            home.residents.abandon(session);
        }
    }

    fn prefilled(&mut self, now: Duration, booking: &Booking) {
        let traffic = self.pools.get(&booking.pool).unwrap_or(&self.no_traffic);
        if traffic.is_long(booking.compute_seconds, booking.step_seconds) {
            self.workers.entry(booking.worker()).or_default().long_prefill_ended = Some(now);
        }
    }

    fn ended(&mut self, now: Duration, booking: &Booking, outcome: Outcome, usage: Usage) {
        // A request can outlast its pool, which must stay forgotten.
        let Some(traffic) = self.pools.get_mut(&booking.pool) else { return };
        let kind = if outcome == Outcome::Completed {
            usage.output_tokens.filter(|&n| n > 0).into_iter().for_each(|n| traffic.note_reply(n));
            traffic.returns.rest(now, booking.conversation())
        } else {
            // A reply that was cut short would make every prefill look long, and what follows it
            // is a retry, which would make every session look quick to return.
            traffic.returns.kind_of(booking.conversation())
        };
        self.workers
            .entry(booking.worker())
            .or_default()
            .residents
            .add(now, booking, outcome, kind);
    }

    fn forget(&mut self, session: ConversationId) {
        for traffic in self.pools.values_mut() {
            if let Some(home) =
                traffic.returns.forget(session).and_then(|home| self.workers.get_mut(&home))
            {
                home.residents.abandon(session);
            }
        }
    }
}
