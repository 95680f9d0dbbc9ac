//! When waiting requests are offered again, who gets a slot, and how many may wait.
//!
//! The most urgent request gets the next slot. Tenants of equal priority take turns by weight, and
//! each one's own requests go in order of arrival. So with one class, the line is a plain queue.

use std::time::Duration;

use super::request::{Request, Stage};
use super::{Answer, AttemptEnd, Denial, Dispatcher, QueueLimits, Waiting, WorkerState};
use crate::routing::{Class, Line, Place, RequestId, Usage, WaitReason, Worker, WorkerSet};

/// One poll makes at most this many offers, so that a driver's lock is never held for long.
const OFFERS_PER_POLL: usize = 64;
/// A worker that has stood idle for this long has every request that could use it offered again,
/// however far back in its line, and as often again while it stays so.
pub(super) const LONG_IDLE: Duration = Duration::from_secs(1);
/// Of this many slots, one goes to the oldest request whatever its priority, once it has waited
/// half of its time.
const GRANTS_PER_AGED_ONE: u64 = 4;

impl Dispatcher {
    /// When to call [`poll`](Self::poll) next, which may have passed. `None` while nothing waits.
    pub fn next_wake(&self) -> Option<Duration> {
        if !self.answers.is_empty() {
            return Some(self.now);
        }
        let due = self.queue.next_due()?;
        let has_changed = self.router.has_changed || self.offers_all;
        if has_changed || !self.round.is_empty() || self.can_grant_a_slot() {
            return Some(self.now.min(due));
        }
        let sweep = self.queue.is_deep().then_some(self.next_sweep);
        self.router.next_change().into_iter().chain(sweep).chain([due, self.next_lapse]).min()
    }

    /// Offers waiting requests again, and returns those that no longer wait.
    pub fn poll(&mut self, now: Duration) -> Vec<(RequestId, Answer)> {
        self.catch_up(now);
        if self.round.is_empty() {
            let due_by = if std::mem::take(&mut self.offers_all) { Duration::MAX } else { now };
            let with_fronts = std::mem::take(&mut self.router.has_changed);
            let idle = self.long_idle_workers();
            self.round = self.router.to_offer(now, &self.queue, due_by, with_fronts, &idle).into();
        }
        for _ in 0..OFFERS_PER_POLL {
            // A held request that could go now takes its place for a slot before any is granted.
            if let Some(request) = self.round.pop_front() {
                self.offer_again(request, false);
            } else if let Some(request) = self.grant_a_slot() {
                self.offer_again(request, true);
            } else {
                break;
            }
        }
        std::mem::take(&mut self.answers)
    }

    /// Ends a request whose client has gone, wherever it is. Says what it waited for, if it did.
    pub fn withdraw(&mut self, now: Duration, request: RequestId) -> Option<Waiting> {
        self.catch_up(now);
        self.answers.retain(|&(answered, _)| answered != request);
        let Some(waiting) = self.waiting(now, request) else {
            self.attempt_ended(now, request, AttemptEnd::Cancelled, Usage::default());
            return None;
        };
        if let Some(left) = self.requests.get(&request) {
            self.patience.note_departure(now, &left.arrival, waiting.waited.total());
        }
        self.leave_queue(request, waiting);
        Some(waiting)
    }

    /// Empty until a look is due.
    fn long_idle_workers(&mut self) -> WorkerSet {
        if self.now < self.next_sweep || !self.queue.is_deep() {
            return WorkerSet::default();
        }
        self.next_sweep = self.now + LONG_IDLE;
        let is_long_idle = |worker: &&Worker| {
            worker.idle_since().is_some_and(|since| since + LONG_IDLE <= self.now)
                && self.state_of(worker.id()) == Some(WorkerState::Serving)
        };
        self.router.workers().filter(is_long_idle).map(Worker::index).collect()
    }

    fn leave_queue(&mut self, request: RequestId, waiting: Waiting) {
        self.queue.remove(request);
        if let Some(left) = self.requests.remove(&request) {
            self.history.remember(self.now, &Request { waited: waiting.waited, ..*left });
        }
        // Those behind it may have been giving way to it.
        self.router.has_changed = true;
    }

    fn offer_again(&mut self, id: RequestId, has_slot: bool) {
        let Some(reason) = self.queue.place(id).map(|place| place.line.reason) else { return };
        let Some(request) = self.requests.remove(&id) else { return };
        let is_first_look =
            !matches!(request.stage, Stage::Waiting { since, .. } if since == self.now);
        let answer = self.offer(request, has_slot);
        if answer != Answer::Wait {
            self.answers.push((id, answer));
        }
        // If it has left its line, others have moved up to the front, and may be released too. Two
        // requests could move each other between lines for ever, so each does that once an instant.
        let place = self.queue.place(id);
        self.router.has_changed |=
            place.is_none_or(|new| is_first_look && new.line.reason != reason);
    }

    fn free_slots(&self) -> usize {
        self.settings.queue.max_in_flight.saturating_sub(self.in_flight())
    }

    /// Whether a slot is free beyond those that are owed to queued requests.
    pub(super) fn has_spare_slot(&self) -> bool {
        self.free_slots() > self.queue.count(WaitReason::Slot)
    }

    fn can_grant_a_slot(&self) -> bool {
        self.free_slots() > 0 && self.queue.count(WaitReason::Slot) > 0
    }

    fn grant_a_slot(&mut self) -> Option<RequestId> {
        if !self.can_grant_a_slot() {
            return None;
        }
        self.grants += 1;
        let (timeout, oldest) = self.queue.first_due(WaitReason::Slot)?;
        let has_aged = timeout <= self.now + self.settings.queue.queue_timeout / 2;
        if has_aged && self.grants.is_multiple_of(GRANTS_PER_AGED_ONE) {
            return Some(oldest);
        }
        let (rank, next) = self.queue.first(|reason| reason == WaitReason::Slot)?;
        self.granted_rank = self.granted_rank.max(rank);
        Some(next)
    }

    /// A request's rank is its tenant's virtual time, as in start-time fair queueing.
    pub(super) fn place_for_slot(&self, request: &mut Request) -> Result<Place, Denial> {
        let timeout = self.settings.queue.queue_timeout;
        let left = timeout.saturating_sub(request.waited.of(WaitReason::Slot));
        if left.is_zero() {
            return Err(Denial::QueueTimeout(timeout));
        }
        let class = request.arrival.class;
        let line = Line::for_slots(class.tenant);
        let new_rank = || {
            // One that has been held came before those that were queued meanwhile.
            if request.has_waited() {
                return self.granted_rank;
            }
            let last = self.queue.last_rank(&line, class.priority).unwrap_or_default();
            let share = Duration::try_from_secs_f32(class.weight.recip()).unwrap_or_default();
            last.max(self.granted_rank).saturating_add(share)
        };
        let rank = request.slot_rank.unwrap_or_else(new_rank);
        request.slot_rank = Some(rank);
        Ok(Place { line, class, rank, until: self.now.saturating_add(left) })
    }

    /// Whether a request of this class would be denied for want of a slot, so that its body need
    /// not be read.
    pub(crate) fn check_queue(&self, class: Class) -> Result<(), Denial> {
        match self.fullness(WaitReason::Slot) {
            Some((denial, reasons)) if !self.has_spare_slot() => {
                self.queue.displaced_by(class, reasons).map(drop).ok_or(denial)
            }
            _ => Ok(()),
        }
    }

    /// If no newcomer may wait for this reason: why, and the reasons that share the limit.
    fn fullness(&self, reason: WaitReason) -> Option<(Denial, &'static [WaitReason])> {
        let QueueLimits { max_in_flight, max_queued, max_held, .. } = self.settings.queue;
        // A request that waits may go on to wait for something else, so the sum is bounded too.
        let is_full = self.queue.len() >= max_queued + max_held + self.free_slots();
        if reason == WaitReason::Slot {
            let is_full = is_full || self.queue.count(reason) >= max_queued + self.free_slots();
            is_full.then_some((Denial::QueueFull(max_in_flight, max_queued), &[WaitReason::Slot]))
        } else {
            let is_full = is_full || self.held() >= max_held;
            is_full.then_some((Denial::HoldFull(max_held), &WaitReason::OF_HOLDS))
        }
    }

    /// Lets a newcomer wait, if need be in place of a request that has less claim to.
    pub(super) fn make_room(&mut self, place: &Place) -> Result<(), Denial> {
        let Some((denial, reasons)) = self.fullness(place.line.reason) else { return Ok(()) };
        let displaced = self.queue.displaced_by(place.class, reasons).ok_or(denial)?;
        let waiting = self.waiting(self.now, displaced).ok_or(denial)?;
        self.leave_queue(displaced, waiting);
        self.answers.push((displaced, Answer::Denied(denial, waiting.waited)));
        Ok(())
    }
}
