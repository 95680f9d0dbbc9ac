//! Keeps a request's record as things happen to it, and tells its consumers.

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;

use super::attempt::{Attempt, PrefillLeg};
use super::record::{RequestOutcome, RequestRecord, Stage};
use super::refusal::Refusal;
use crate::dispatch::{AttemptError, AttemptOutcome, Dispatch, Waiting};
use crate::proxy::fleet::Upstream;
use crate::routing::{RequestId, Usage, WaitReason, Waited};
use crate::runtime::clock::Clock;
use crate::wire::Api;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Milestone<'a> {
    /// It was queued or held, under this name in the dispatcher.
    WaitBegan(RequestId),
    /// It comes with the time of this wait alone.
    WaitEnded(RequestId, &'a Waited),
    Dispatched(&'a Attempt),
    PrefillEnded(&'a Attempt),
    FirstToken(&'a Attempt),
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

    /// There is no `waiting` if the dispatcher has answered already.
    pub fn begin_wait(&mut self, request: RequestId, waiting: Option<Waiting>) {
        let reason = waiting.map_or(WaitReason::Worker, |waiting| waiting.reason);
        self.wait = Some((request, self.observers.clock.now(), reason));
        self.stage = Stage::of_wait(reason);
        self.conversation = waiting.map(|waiting| waiting.conversation).or(self.conversation);
        self.tell(Milestone::WaitBegan(request));
    }

    /// For a client that has left. There is no `waiting` if the dispatcher had just answered.
    pub fn leave_wait(&mut self, waiting: Option<Waiting>) {
        self.stage = waiting.map_or(self.stage, |waiting| Stage::of_wait(waiting.reason));
        self.end_wait(waiting.map(|waiting| waiting.waited));
    }

    /// `in_all` is the dispatcher's count of all the request's waits, if that is to be had.
    pub fn end_wait(&mut self, in_all: Option<Waited>) {
        let Some((request, since, reason)) = self.wait.take() else { return };
        let before = self.waited;
        let by_our_clock = || before.and(reason, self.observers.clock.now().saturating_sub(since));
        self.waited = in_all.unwrap_or_else(by_our_clock);
        self.tell(Milestone::WaitEnded(request, &(self.waited - before)));
    }

    /// Returns the time.
    pub fn begin_attempt(&mut self, worker: Arc<Upstream>, dispatch: Dispatch) -> Duration {
        let dispatched = self.observers.clock.now();
        self.stage = Stage::Worker;
        self.conversation = Some(dispatch.conversation);
        self.attempts.push(Attempt {
            worker,
            dispatch,
            dispatched,
            first_and_last_token: None,
            ended: None,
            error: None,
            usage: Usage::default(),
            decode_steps: None,
            prefill_leg: None,
        });
        self.tell_of_attempt(Milestone::Dispatched);
        dispatched
    }

    pub fn end_prefill(&mut self, worker: Arc<Upstream>, end: Result<Usage, AttemptError>) {
        let ended = self.observers.clock.now();
        let Some(attempt) = self.record.attempts.last_mut() else { return };
        let usage = end.as_ref().copied().unwrap_or_default();
        attempt.prefill_leg = Some(Box::new(PrefillLeg { worker, ended, error: end.err(), usage }));
        self.tell_of_attempt(Milestone::PrefillEnded);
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

    /// Notes that the latest attempt's reply is the one that goes to the client.
    pub fn commit(&mut self) {
        self.answered_by = self.attempts.len().checked_sub(1);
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
