//! A request's use of one worker, through which its carrier reports what the worker does.

use std::sync::Arc;
use std::task::{Context, Poll};

use super::pending::PendingRequest;
use super::plausible::Expected;
use super::silence::Silence;
use crate::dispatch::{AttemptEnd, AttemptError, AttemptOutcome, Dispatch, Next, Timeouts};
use crate::proxy::fleet::{TaggedPrompt, Upstream};
use crate::proxy::request::{Attempt, OpenRecord, Prefill};
use crate::routing::Usage;
use crate::wire::kv::Tag;
use crate::wire::{Api, Fault};

/// vLLM's default, for a worker that doesn't say.
const PAGE_TOKENS: u32 = 16;

/// A worker's words may say more than its code.
pub(crate) fn as_told(error: AttemptError, fault: &Fault) -> AttemptError {
    let (AttemptError::Status { code, .. } | AttemptError::InReply { code }) = error else {
        return error;
    };
    match code {
        500.. if fault.says_paused() => AttemptError::Paused,
        500.. if fault.says_engine_died() => AttemptError::EngineDied,
        503 if fault.says_full() => AttemptError::Full,
        400 | 404 | 405 | 501 if fault.says_no_route() => AttemptError::NoRoute { code },
        400..500 if fault.says_too_long() => AttemptError::TooLong { code },
        _ => error,
    }
}

/// Dropping it frees the worker's load, and counts as the client's having gone.
pub(crate) struct Lease {
    pub worker: Arc<Upstream>,
    /// What the worker is to call this attempt in its KV events.
    pub tag: Option<Tag>,
    request: PendingRequest,
    silence: Silence,
    /// The longest sequence's share of the output.
    longest_share: f64,
}

impl Lease {
    pub(super) fn new(
        mut request: PendingRequest,
        worker: Arc<Upstream>,
        dispatch: Dispatch,
    ) -> Self {
        let PendingRequest { record, settings, text, .. } = &mut request;
        let dispatched = record.begin_attempt(worker.clone(), dispatch);
        let is_tagged = text.is_some() && worker.tagged_prompts.lock().is_some();
        Self {
            worker,
            tag: is_tagged.then(Tag::random),
            silence: Silence::begin(dispatched, settings.dispatch.timeouts, record.streamed),
            longest_share: f64::from(record.sequences).recip(),
            request,
        }
    }

    pub fn record(&mut self) -> &mut OpenRecord {
        &mut self.request.record
    }

    pub fn timeouts(&self) -> Timeouts {
        self.request.settings.dispatch.timeouts
    }

    pub fn attempt(&self) -> &Attempt {
        self.request.record.attempts.last().expect("a lease begins an attempt")
    }

    pub fn has_ended(&self) -> bool {
        self.attempt().ended.is_some()
    }

    /// The worker that is to be sent the request first, if it is split.
    pub fn prefill_worker(&mut self) -> Option<Arc<Upstream>> {
        let leg = self.attempt().dispatch.prefill?;
        let worker = self.request.fleet.registry.get(leg.worker);
        if worker.is_none() {
            self.end_prefill(Err(AttemptError::Unreachable("it has been removed".to_owned())));
        }
        worker
    }

    pub fn end_prefill(&mut self, end: Result<Usage, AttemptError>) {
        let leg = self.attempt().dispatch.prefill;
        let PendingRequest { ticket, record, fleet, .. } = &mut self.request;
        fleet.dispatcher.with(|all, now| all.prefill_ended(now, ticket.request, end.clone()));
        if let Some(worker) = leg.and_then(|leg| fleet.registry.get(leg.worker)) {
            record.end_prefill(worker, end);
        }
    }

    /// Notes part of the reply itself, which a keep-alive or an announcement is not.
    pub fn note_output(&mut self) {
        self.silence.note_output();
    }

    pub fn note_token(&mut self) {
        let PendingRequest { ticket, record, fleet, .. } = &mut self.request;
        if record.note_token() && record.streamed {
            fleet.dispatcher.with(|dispatcher, now| dispatcher.first_token(now, ticket.request));
        }
    }

    /// Without this, a request's sequences are taken to be equally long.
    pub fn note_longest_share(&mut self, share: f64) {
        self.longest_share = share;
    }

    /// Notes that the worker has stored a response, so that requests which name it go there.
    pub fn note_response(&self, id: &str) {
        if self.request.record.api == Api::Responses {
            let session = self.attempt().dispatch.session;
            self.request.fleet.responses.remember(id, self.worker.id, session);
        }
    }

    /// Poll it while waiting for the worker. Silence after output counts from the first such poll,
    /// so a slow client is never taken for a slow worker.
    pub fn poll_timeout(&mut self, context: &mut Context<'_>) -> Poll<AttemptError> {
        let idle = self.timeouts().idle;
        let PendingRequest { fleet, ticket, record, .. } = &self.request;
        self.silence.poll(context, (fleet, ticket.request), idle, !record.is_committed())
    }

    pub fn complete(&mut self, usage: Usage) {
        self.end(AttemptEnd::Completed, usage);
    }

    pub fn fail(&mut self, error: AttemptError, usage: Usage) {
        let attempt = self.attempt();
        let is_pulling = attempt.prefilled_by().is_some() && attempt.first_token().is_none();
        let error = if is_pulling { error.of_decode_leg() } else { error };
        if self.request.record.is_committed() {
            self.end(AttemptEnd::BrokeOff(error), usage);
        } else {
            self.end(AttemptEnd::Failed(error), usage);
        }
    }

    pub fn fail_as_told(&mut self, error: AttemptError, fault: &Fault, usage: Usage) {
        self.fail(as_told(error, fault), usage);
    }

    pub fn cancel(&mut self, usage: Usage) {
        self.end(AttemptEnd::Cancelled, usage);
    }

    /// Only the first call counts.
    fn end(&mut self, end: AttemptEnd, usage: Usage) {
        if self.has_ended() {
            return;
        }
        let dispatched = self.attempt().dispatched;
        // Older releases of vLLM report the whole of a prompt that was pulled as cached.
        let remote_hit = self.attempt().prefilled_by().map(|leg| leg.usage.cached_tokens);
        let usage = Usage { cached_tokens: remote_hit.unwrap_or(usage.cached_tokens), ..usage };
        let PendingRequest { ticket, record, fleet, text_bytes, is_counted, .. } =
            &mut self.request;
        let expected = Expected {
            prompt_tokens: record.estimated_tokens.filter(|&tokens| *is_counted && tokens > 0),
            sequences: record.sequences,
            elapsed: fleet.clock.now().saturating_sub(dispatched),
        };
        let usage = expected.plausible(usage);
        let steps =
            usage.output_tokens.map(|all| (f64::from(all) * self.longest_share).round() as u32);
        let (outcome, error) = match &end {
            AttemptEnd::Completed => (AttemptOutcome::Ok, None),
            AttemptEnd::Cancelled => (AttemptOutcome::Cancelled, None),
            AttemptEnd::Failed(error) | AttemptEnd::BrokeOff(error) => {
                (error.outcome(), Some(error.clone()))
            }
        };
        if let (AttemptOutcome::Ok, Some(bytes), Some(tokens)) =
            (outcome, *text_bytes, usage.prompt_tokens)
        {
            fleet.registry.catalog.load().observe_text(self.worker.id, bytes, tokens);
        }
        ticket.end_attempt(end, Usage { output_tokens: steps, ..usage });
        record.end_attempt(outcome, error, usage, steps);
        self.request.record.prefill = self.prefill();
        if outcome == AttemptOutcome::Ok {
            self.pass_on_text(usage.prompt_tokens);
        }
    }

    fn prefill(&self) -> Option<Prefill> {
        let (attempt, PendingRequest { record, fleet, .. }) = (self.attempt(), &self.request);
        let was_prefilled =
            attempt.outcome() == Some(AttemptOutcome::Ok) || attempt.first_token().is_some();
        (was_prefilled && record.api.generates() && record.estimated_tokens > Some(0))
            .then_some(())?;
        let remote = attempt.prefilled_by().zip(attempt.dispatch.prefill);
        let (worker, reuse, usage) = remote
            .map_or((&self.worker, attempt.dispatch.reuse, attempt.usage), |(leg, plan)| {
                (&leg.worker, plan.reuse, leg.usage)
            });
        let page_tokens = worker.readings.lock().engine.page_tokens.unwrap_or(PAGE_TOKENS);
        let costs = fleet.dispatcher.with(|all, _| Some(all.worker(worker.id)?.costs().clone()));
        Some(Prefill::of(reuse, usage, page_tokens, &costs.unwrap_or_default()))
    }

    /// Tells the follower of the worker's KV events what the tag stood for.
    fn pass_on_text(&self, tokens: Option<u32>) {
        if let Some((tag, prefix)) = self.tag.zip(self.request.text.as_ref())
            && let Some(follower) = &*self.worker.tagged_prompts.lock()
        {
            // A follower that is behind leaves the prompt to the estimate.
            let _ = follower.try_send(TaggedPrompt { tag, prefix: prefix.clone(), tokens });
        }
    }

    /// Whether the attempt has failed in a way that another worker might not repeat.
    pub fn is_worth_retrying(&self) -> bool {
        self.has_ended() && self.request.ticket.next != Next::Done
    }

    /// For another attempt, after this one has failed.
    pub fn into_request(self) -> PendingRequest {
        self.request
    }
}
