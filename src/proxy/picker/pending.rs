//! A request that has no worker at the moment.

use std::sync::Arc;

use foldhash::HashSet;

use super::facts::{RequestFacts, arrival_of};
use crate::proxy::fleet::{BookingGuard, Fleet, Hold};
use crate::proxy::request::{OpenRecord, Refusal, Stage};
use crate::proxy::settings::Settings;
use crate::routing::{Arrival, Class, Dispatch, Waited, WorkerId};

pub(crate) struct PendingRequest {
    pub record: OpenRecord,
    /// Those in force when it arrived.
    pub settings: Arc<Settings>,
    pub(super) fleet: Arc<Fleet>,
    pub(super) arrival: Arrival,
    /// Its prompt's, if that is all text.
    pub(super) text_bytes: Option<usize>,
}

impl PendingRequest {
    pub fn new(
        mut facts: RequestFacts,
        mut record: OpenRecord,
        fleet: Arc<Fleet>,
        settings: Arc<Settings>,
    ) -> Result<Self, (Refusal, OpenRecord)> {
        record.estimated_tokens = Some(facts.view.prefix.tokens());
        record.priority = Some(facts.class.priority);
        let arrival = arrival_of(&mut facts, &fleet);
        (record.model, record.streamed) = (facts.view.model, facts.view.stream);
        let arrival = match arrival {
            Ok(arrival) => arrival,
            Err(refusal) => return Err((refusal, record)),
        };
        (record.session, record.sequences) = (arrival.session, arrival.sequences);
        Ok(Self { record, settings, fleet, arrival, text_bytes: facts.view.text_bytes })
    }

    pub fn class(&self) -> Class {
        self.arrival.class
    }

    /// Counts the time that `turn` takes as time in the queue.
    pub async fn queue_for<T>(&mut self, turn: impl Future<Output = T>) -> T {
        let session = self.fleet.router.with(|router, _| router.conversation_of(&self.arrival));
        self.record.session = Some(session);
        self.record.begin_wait(Stage::Queue, self.arrival.request);
        let outcome = turn.await;
        self.record.end_wait(Waited::default());
        outcome
    }

    pub(super) async fn wait_out(&mut self, hold: Hold) -> Option<BookingGuard> {
        if let Some(waiting) = hold.waiting() {
            self.record.session = Some(waiting.conversation);
        }
        self.record.begin_wait(Stage::Hold, self.arrival.request);
        let mut held = RecordedHold { hold, record: &mut self.record };
        let booking = held.hold.released().await?;
        let Dispatch { held_for, held_for_room, held_for_prefill, .. } = booking.dispatch;
        let waited =
            Waited { in_all: held_for, for_room: held_for_room, for_prefill: held_for_prefill };
        held.record.end_wait(waited);
        Some(booking)
    }

    /// Limits later attempts to workers with a longer context than this one's, if there are any.
    pub(super) fn keep_to_longer_than(&mut self, worker: WorkerId) -> bool {
        let (catalog, allowed) = (self.fleet.registry.catalog.load(), &mut self.arrival.allowed);
        let serving = catalog.serving(self.record.model.as_deref()).into_iter();
        let longer = serving.flat_map(|serving| serving.longer_than(worker));
        let longer: HashSet<_> = longer.filter(|&other| allowed.admits(other)).collect();
        let are_any = !longer.is_empty();
        if are_any {
            allowed.only = Some(longer.into());
        }
        are_any
    }

    /// Makes it a new attempt, for any worker but this one.
    pub(super) fn exclude(&mut self, dispatch: Dispatch) {
        self.arrival.allowed.except.push(dispatch.worker);
        self.arrival.held_before = dispatch.held_for;
        self.arrival.request = self.fleet.router.new_request();
    }
}

/// Notes what a request had waited for, if its client leaves, before the routing core forgets it.
struct RecordedHold<'a> {
    hold: Hold,
    record: &'a mut OpenRecord,
}

impl Drop for RecordedHold<'_> {
    fn drop(&mut self) {
        if self.record.wait.is_some() {
            let waiting = self.hold.waiting();
            self.record.end_wait(waiting.map(|waiting| waiting.waited).unwrap_or_default());
        }
    }
}
