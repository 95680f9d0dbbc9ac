//! A request's use of one worker, through which its carrier reports what the worker does.

use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::time::Instant;

use super::pending::PendingRequest;
use crate::clock::SlidingTimer;
use crate::proxy::fleet::{AttemptOutcome, BookingGuard, Worker};
use crate::proxy::request::{Attempt, AttemptError, OpenRecord};
use crate::proxy::settings::{Timeout, Timeouts};
use crate::routing::{Outcome, Usage};
use crate::wire::Api;

/// Dropping it frees the worker's load, and counts as the client's having gone.
pub(crate) struct Lease {
    booking: BookingGuard,
    pub worker: Arc<Worker>,
    request: PendingRequest,
    /// The limit on the worker's present silence, and since when that has been waited out.
    timeout: Timeout,
    silent_since: Option<Instant>,
    timer: SlidingTimer,
}

impl Lease {
    pub(super) fn new(
        mut request: PendingRequest,
        worker: Arc<Worker>,
        booking: BookingGuard,
    ) -> Self {
        request.record.begin_attempt(worker.clone(), booking.dispatch);
        Self {
            booking,
            worker,
            timeout: request.settings.timeouts.to_begin(request.arrival.streamed),
            silent_since: Some(Instant::now()),
            timer: SlidingTimer::default(),
            request,
        }
    }

    pub fn record(&mut self) -> &mut OpenRecord {
        &mut self.request.record
    }

    pub fn timeouts(&self) -> &Timeouts {
        &self.request.settings.timeouts
    }

    pub fn attempt(&self) -> &Attempt {
        self.request.record.attempts.last().expect("a lease begins an attempt")
    }

    pub fn has_ended(&self) -> bool {
        self.attempt().ended.is_some()
    }

    /// Notes part of the reply itself, which a keep-alive or an announcement is not.
    pub fn note_output(&mut self) {
        (self.timeout, self.silent_since) = (self.timeouts().between_bytes(), None);
    }

    pub fn note_token(&mut self) {
        if self.record().note_token() {
            self.booking.first_token();
        }
    }

    /// Notes that the worker has stored a response, so that requests which name it go there.
    pub fn note_response(&self, id: &str) {
        if self.request.record.api == Api::Responses {
            let session = self.booking.dispatch.session;
            self.request.fleet.responses.remember(id, self.worker.id, session);
        }
    }

    /// Poll it while waiting for the worker. Silence after output counts from the first such poll,
    /// so a slow client is never taken for a slow worker.
    pub fn poll_timeout(&mut self, context: &mut Context<'_>) -> Poll<AttemptError> {
        let deadline = *self.silent_since.get_or_insert_with(Instant::now) + self.timeout.limit;
        self.timer.poll_until(deadline, context).map(|()| AttemptError::Silent(self.timeout))
    }

    pub fn complete(&mut self, usage: Usage) {
        if let Some((bytes, tokens)) = self.request.text_bytes.take().zip(usage.prompt_tokens) {
            self.request.fleet.registry.catalog.load().observe_text(self.worker.id, bytes, tokens);
        }
        self.booking.end(Outcome::Completed, usage);
        self.record().end_attempt(AttemptOutcome::Ok, None, usage);
    }

    pub fn fail(&mut self, error: AttemptError, usage: Usage) {
        self.booking.end(Outcome::Failed, usage);
        self.record().end_attempt(error.outcome(), Some(error), usage);
    }

    pub fn cancel(&mut self, usage: Usage) {
        self.booking.end(Outcome::Cancelled, usage);
        self.record().end_attempt(AttemptOutcome::Cancelled, None, usage);
    }

    /// For another attempt, after this one has failed.
    pub fn into_request(self) -> PendingRequest {
        self.request
    }
}
