//! A request's use of one worker, through which its carrier reports what the worker does.

use std::sync::Arc;
use std::task::{Context, Poll};

use super::pending::PendingRequest;
use super::plausible::Expected;
use super::silence::Silence;
use crate::proxy::fleet::{AttemptOutcome, BookingGuard, Health, Worker};
use crate::proxy::request::{Attempt, AttemptError, OpenRecord};
use crate::proxy::settings::Timeouts;
use crate::routing::{Outcome, Usage};
use crate::wire::{Api, Fault};

/// Dropping it frees the worker's load, and counts as the client's having gone.
pub(crate) struct Lease {
    booking: BookingGuard,
    pub worker: Arc<Worker>,
    request: PendingRequest,
    silence: Silence,
    /// The longest sequence's share of the output.
    longest_share: f64,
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
            silence: Silence::begin(request.settings.timeouts.to_begin(request.record.streamed)),
            longest_share: f64::from(request.arrival.sequences).recip(),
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
        self.silence.note_output(&self.request.settings.timeouts);
    }

    pub fn note_token(&mut self) {
        if self.record().note_token() && self.request.arrival.streamed {
            self.booking.first_token();
        }
    }

    /// Without this, a request's sequences are taken to be equally long.
    pub fn note_longest_share(&mut self, share: f64) {
        self.longest_share = share;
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
        let PendingRequest { fleet, settings, arrival, record, .. } = &self.request;
        let may_move = || {
            !record.is_committed()
                && record.attempts.len() <= settings.failover.retries as usize
                && fleet
                    .registry
                    .whose_health(Health::is_serving)
                    .iter()
                    .any(|&id| arrival.allowed.admits(id))
        };
        self.silence.poll(context, (fleet, &self.worker), &settings.timeouts, may_move)
    }

    pub fn complete(&mut self, usage: Usage) {
        self.end(AttemptOutcome::Ok, None, usage);
    }

    pub fn fail(&mut self, error: AttemptError, usage: Usage) {
        self.end(error.outcome(), Some(error), usage);
    }

    /// As [`fail`](Self::fail), where the worker's words may show that it isn't to blame.
    pub fn fail_as_told(&mut self, error: AttemptError, fault: &Fault, usage: Usage) {
        let error = match error.code() {
            Some(500..) if fault.says_paused() => AttemptError::Paused,
            Some(code @ 400..500)
                if fault.says_too_long() && self.request.keep_to_longer_than(self.worker.id) =>
            {
                AttemptError::TooLong { code }
            }
            _ => error,
        };
        self.fail(error, usage);
    }

    pub fn cancel(&mut self, usage: Usage) {
        self.end(AttemptOutcome::Cancelled, None, usage);
    }

    fn end(&mut self, outcome: AttemptOutcome, error: Option<AttemptError>, usage: Usage) {
        let PendingRequest { fleet, arrival, text_bytes, .. } = &self.request;
        let is_counted = text_bytes.is_some() || arrival.prefix.is_token_ids();
        let expected = Expected {
            prompt_tokens: Some(arrival.prefix.tokens()).filter(|&tokens| is_counted && tokens > 0),
            sequences: arrival.sequences,
            elapsed: fleet.clock.now().saturating_sub(self.attempt().dispatched),
        };
        let usage = expected.plausible(usage);
        let steps =
            usage.output_tokens.map(|all| (f64::from(all) * self.longest_share).round() as u32);
        let booked = match outcome {
            // Its times say nothing of what work costs.
            AttemptOutcome::Ok if self.attempt().met_a_pause() => Outcome::Cancelled,
            AttemptOutcome::Ok => Outcome::Completed,
            AttemptOutcome::Cancelled => Outcome::Cancelled,
            _ => Outcome::Failed,
        };
        if let (Outcome::Completed, Some(bytes), Some(tokens)) =
            (booked, *text_bytes, usage.prompt_tokens)
        {
            fleet.registry.catalog.load().observe_text(self.worker.id, bytes, tokens);
        }
        self.booking.end(booked, Usage { output_tokens: steps, ..usage });
        self.record().end_attempt(outcome, error, usage, steps);
    }

    /// Whether the attempt has failed, and another worker might not repeat that.
    pub fn is_worth_retrying(&self) -> bool {
        let Some(error) = &self.attempt().error else { return false };
        // An error that looks like the client's gets one second opinion, if the worker gives many.
        let is_doubtful = || {
            let attempts = &self.request.record.attempts;
            let is_final =
                |attempt: &&Attempt| attempt.error.as_ref().is_some_and(|e| !e.is_retryable());
            error.code().is_some()
                && self.request.record.api != Api::Other
                && attempts.iter().filter(is_final).count() == 1
                && self.worker.state.lock().health().breaker.is_outlier()
        };
        error.is_retryable() || is_doubtful()
    }

    /// For another attempt, after this one has failed.
    pub fn into_request(self) -> PendingRequest {
        self.request
    }
}
