//! Keeps a request's record as things happen to it, and tells its consumers.

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::attempt::{Attempt, AttemptError};
use super::record::{RequestOutcome, RequestRecord, Stage};
use super::refusal::Refusal;
use crate::clock::Clock;
use crate::proxy::fleet::{AttemptOutcome, Worker};
use crate::routing::{Dispatch, RequestId, Usage, Waited};
use crate::wire::Api;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Milestone<'a> {
    /// It was queued or held, under this name in the routing core.
    WaitBegan(RequestId),
    WaitEnded(RequestId),
    Dispatched(&'a Attempt),
    FirstToken(&'a Attempt),
    /// This attempt's reply is the one that goes to the client.
    Committed(&'a Attempt),
    AttemptEnded(&'a Attempt),
    /// It comes once for every request, and last.
    Ended(RequestOutcome),
}

/// A consumer of records. It is called on the request's own thread, so it must never wait.
pub(crate) trait Observer: Send + Sync {
    fn observe(&self, milestone: Milestone<'_>, record: &RequestRecord);

    /// A handle on the body, if it wants that kept in the record.
    fn keep_body(&self, _record: &RequestRecord, _body: &Bytes) -> Option<Bytes> {
        None
    }
}

pub(crate) struct Observers {
    pub clock: Clock,
    pub all: Vec<Arc<dyn Observer>>,
}

impl Observers {
    /// Starts the record of a request that has just arrived.
    pub fn open(self: &Arc<Self>, id: String, route: Cow<'static, str>, api: Api) -> OpenRecord {
        let record = Box::new(RequestRecord::new(id, route, api, self.clock.now()));
        OpenRecord { record, observers: self.clone(), early_status: None }
    }
}

/// The record of a request that hasn't ended. Dropping it counts as the client's having gone, so no
/// way out of a handler can leave a request unaccounted for.
pub(crate) struct OpenRecord {
    record: Box<RequestRecord>,
    observers: Arc<Observers>,
    early_status: Option<Arc<OnceLock<u16>>>,
}

impl Deref for OpenRecord {
    type Target = RequestRecord;

    fn deref(&self) -> &RequestRecord {
        &self.record
    }
}

impl DerefMut for OpenRecord {
    fn deref_mut(&mut self) -> &mut RequestRecord {
        &mut self.record
    }
}

impl OpenRecord {
    fn tell(&self, milestone: Milestone<'_>) {
        self.observers.all.iter().for_each(|observer| observer.observe(milestone, &self.record));
    }

    fn tell_of_attempt<'a>(&'a self, milestone: fn(&'a Attempt) -> Milestone<'a>) {
        if let Some(attempt) = self.attempts.last() {
            self.tell(milestone(attempt));
        }
    }

    pub fn offer_body(&mut self, body: &Bytes) {
        let mut observers = self.observers.all.iter();
        self.record.body = observers.find_map(|observer| observer.keep_body(&self.record, body));
    }

    /// Where to note a status that is sent while the record is still with the picker.
    pub fn early_status(&mut self) -> Arc<OnceLock<u16>> {
        self.early_status.get_or_insert_default().clone()
    }

    pub fn begin_wait(&mut self, stage: Stage, request: RequestId) {
        (self.stage, self.wait) = (stage, Some((request, self.observers.clock.now())));
        self.tell(Milestone::WaitBegan(request));
    }

    /// `reasons` has the parts of a hold, as far as they are known.
    pub fn end_wait(&mut self, reasons: Waited) {
        let Some((request, since)) = self.wait.take() else { return };
        let in_all = self.observers.clock.now().saturating_sub(since);
        match self.stage {
            Stage::Queue => self.queued = Some(in_all),
            _ => self.holds.push(Waited { in_all, ..reasons }),
        }
        self.tell(Milestone::WaitEnded(request));
    }

    pub fn begin_attempt(&mut self, worker: Arc<Worker>, dispatch: Dispatch) {
        let dispatched = self.observers.clock.now();
        (self.stage, self.session) = (Stage::Worker, Some(dispatch.conversation));
        self.attempts.push(Attempt {
            worker,
            dispatch,
            dispatched,
            first_and_last_token: None,
            ended: None,
            error: None,
            usage: Usage::default(),
            decode_steps: None,
        });
        self.tell_of_attempt(Milestone::Dispatched);
    }

    /// Says whether it was the attempt's first.
    pub fn note_token(&mut self) -> bool {
        let now = self.observers.clock.now();
        let Some(attempt) = self.record.attempts.last_mut() else { return false };
        if let Some((_, last)) = &mut attempt.first_and_last_token {
            *last = now;
            return false;
        }
        attempt.first_and_last_token = Some((now, now));
        self.stage = Stage::Stream;
        self.tell_of_attempt(Milestone::FirstToken);
        true
    }

    pub fn commit(&mut self) {
        self.answered_by = self.attempts.len().checked_sub(1);
        self.tell_of_attempt(Milestone::Committed);
    }

    /// Only the first call for an attempt counts.
    pub fn end_attempt(
        &mut self,
        outcome: AttemptOutcome,
        error: Option<AttemptError>,
        usage: Usage,
        decode_steps: Option<u32>,
    ) {
        if let Some(attempt) = self.record.attempts.last_mut()
            && attempt.ended.is_none()
        {
            attempt.ended = Some((self.observers.clock.now(), outcome));
            (attempt.error, attempt.usage, attempt.decode_steps) = (error, usage, decode_steps);
            self.tell_of_attempt(Milestone::AttemptEnded);
        }
    }

    pub fn refuse(&mut self, refusal: Refusal, status: u16) {
        (self.refusal, self.status) = (Some(refusal), Some(status));
        self.close_as(RequestOutcome::Refused);
    }

    /// Ends the request as the attempt that answered it did.
    pub fn close(&mut self) {
        self.end_attempt(AttemptOutcome::Cancelled, None, Usage::default(), None);
        let outcome = self.answered_by.and_then(|index| self.attempts.get(index)?.outcome());
        self.close_as(outcome.map_or(RequestOutcome::Abandoned, Into::into));
    }

    /// Only the first call counts.
    pub fn close_as(&mut self, outcome: RequestOutcome) {
        if self.ended.is_none() {
            self.end_wait(Waited::default());
            let early_status = self.early_status.as_ref().and_then(|status| status.get());
            self.status = early_status.copied().or(self.status);
            self.ended = Some((self.observers.clock.now(), outcome));
            self.tell(Milestone::Ended(outcome));
            self.body = None;
        }
    }
}

impl Drop for OpenRecord {
    fn drop(&mut self) {
        self.close();
    }
}
