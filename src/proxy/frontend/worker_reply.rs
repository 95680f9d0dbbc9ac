//! Reads the body of a worker's reply, and tells the lease what it shows.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::response::Parts;
use http_body::Body;
use http_body_util::BodyExt;
use tokio::time::timeout;

use super::headers;
use super::whole_events::WholeEvents;
use crate::dispatch::AttemptError;
use crate::proxy::picker::Lease;
use crate::routing::Usage;
use crate::transport::{ReplyBody, root_cause};
use crate::wire::{Api, ApiError, MAX_EVENT_BYTES, Phase, ReplyWatcher, fault_in};

/// A plain reply is read up to this much before it is passed on, and so is an error.
const MOST_PLAIN_BYTES: usize = 1 << 20;
const ERROR_TIMEOUT: Duration = Duration::from_secs(2);
/// An abort or an error that follows a role chunk comes within this time. A token may never come.
const AFTER_ROLE: Duration = Duration::from_millis(200);

pub(super) struct WorkerReply {
    /// `None` once it has ended. Dropping it closes the connection, which aborts the request.
    body: Option<ReplyBody>,
    pub watcher: ReplyWatcher,
    /// What is to go to the client before anything more is read.
    pub unsent: VecDeque<Bytes>,
    unsent_bytes: usize,
    /// Reading ahead stops past this.
    most_unsent_bytes: usize,
    pub events: WholeEvents,
    /// Only the closing of the connection ends it, which looks the same as the worker's death.
    ends_by_closing: bool,
    pub has_length: bool,
    has_added_end: bool,
    /// An extra route may send anything under the type of an event stream.
    has_known_format: bool,
    /// Its API requires a last event, and we have been able to read all so far.
    must_say_its_end: bool,
}

impl WorkerReply {
    /// `is_known_route` says that the route streams only when the request's `stream` asks it to.
    pub fn new(head: &Parts, body: ReplyBody, lease: &mut Lease, is_known_route: bool) -> Self {
        let record = lease.record();
        let is_compressed = head.headers.contains_key(CONTENT_ENCODING);
        let watcher = match head.status.is_success() && headers::is_event_stream(&head.headers) {
            _ if is_compressed => ReplyWatcher::plain(Api::Other),
            true if record.sequences > 1 => ReplyWatcher::by_choice(),
            true => ReplyWatcher::skimming(),
            false => ReplyWatcher::plain(record.api),
        };
        let has_length = head.headers.contains_key(CONTENT_LENGTH);
        let comes_at_once = has_length || is_known_route && !record.streamed;
        let most_unsent_bytes = if watcher.is_stream() && is_known_route {
            // The announcements of the Responses API repeat the request's tools and instructions.
            MAX_EVENT_BYTES
        } else if comes_at_once && headers::may_be_json(&head.headers) {
            MOST_PLAIN_BYTES
        } else {
            // It may be a stream in a form that we can't read, such as audio or lines of JSON.
            0
        };
        let mut reply = Self {
            body: Some(body),
            watcher,
            unsent: VecDeque::new(),
            unsent_bytes: 0,
            most_unsent_bytes,
            events: WholeEvents::default(),
            ends_by_closing: !has_length && !head.headers.contains_key(TRANSFER_ENCODING),
            has_length,
            has_added_end: false,
            has_known_format: is_known_route,
            must_say_its_end: record.api == Api::Responses,
        };
        if head.status.is_success() {
            reply.end_if_complete(lease);
        }
        reply
    }

    /// Whether it is sure to be made of events.
    pub fn is_known_stream(&self) -> bool {
        self.has_known_format && self.watcher.is_stream()
    }

    pub fn is_spent(&self) -> bool {
        self.body.is_none() && self.unsent.is_empty()
    }

    /// Whether a client would learn more from it than from an error of ours.
    pub fn is_worth_passing_on(&self, lease: &Lease) -> bool {
        let has_body = !self.watcher.is_stream() && self.unsent_bytes > 0;
        has_body || lease.attempt().error != Some(AttemptError::Empty)
    }

    /// Fails the attempt, for a reply whose status is an error.
    pub async fn note_refusal(&mut self, head: &Parts, lease: &mut Lease) {
        let code = head.status.as_u16();
        let retry_after = headers::retry_after(&head.headers);
        // Only with these can the worker's words change what is done.
        let is_telling = matches!(code, 400 | 404 | 405 | 500 | 501 | 503);
        let words = if is_telling { self.read_error().await } else { Bytes::new() };
        let error = AttemptError::Status { code, retry_after };
        lease.fail_as_told(error, &fault_in(&words), Usage::default());
        lease.note_output();
        self.end_if_complete(lease);
    }

    /// Reads ahead until the reply has begun, which for a plain one is its end.
    pub async fn read_opening(&mut self, lease: &mut Lease) -> Result<(), AttemptError> {
        poll_fn(|context| self.poll_until(Phase::Prefilled, context, lease)).await?;
        if self.watcher.progress().phase == Phase::Prefilled && !lease.has_ended() {
            let beginning = poll_fn(|context| self.poll_until(Phase::Begun, context, lease));
            match Box::pin(timeout(AFTER_ROLE, beginning)).await {
                Ok(outcome) => outcome?,
                Err(_) => {
                    lease.note_token();
                    lease.note_output();
                }
            }
        }
        Ok(())
    }

    fn poll_until(
        &mut self,
        phase: Phase,
        context: &mut Context<'_>,
        lease: &mut Lease,
    ) -> Poll<Result<(), AttemptError>> {
        while self.watcher.progress().phase < phase
            && self.unsent_bytes <= self.most_unsent_bytes
            && !lease.has_ended()
        {
            let Some(bytes) = ready!(self.poll_read(context, lease))? else { break };
            self.unsent_bytes += bytes.len();
            self.unsent.push_back(bytes);
        }
        Poll::Ready(Ok(()))
    }

    /// The next bytes from the worker. An error has been noted on the lease.
    pub fn poll_read(
        &mut self,
        context: &mut Context<'_>,
        lease: &mut Lease,
    ) -> Poll<Result<Option<Bytes>, AttemptError>> {
        let error = loop {
            let Some(body) = &mut self.body else { return Poll::Ready(Ok(None)) };
            match Pin::new(body).poll_frame(context) {
                Poll::Ready(Some(Ok(frame))) => {
                    let Ok(bytes) = frame.into_data() else { continue };
                    self.watch(&bytes, lease);
                    self.must_say_its_end &= !self.watcher.progress().has_unread_event
                        && self.watcher.unfinished_bytes() <= MAX_EVENT_BYTES;
                    self.end_if_complete(lease);
                    let keeps_back = self.is_known_stream() && !lease.has_ended();
                    let unfinished = if keeps_back { self.watcher.unfinished_bytes() } else { 0 };
                    let whole = self.events.pass(bytes, unfinished);
                    if !whole.is_empty() {
                        return Poll::Ready(Ok(Some(whole)));
                    }
                }
                Poll::Ready(None) if self.stopped_short() => {
                    break AttemptError::Broken("the connection closed".to_owned());
                }
                Poll::Ready(None) => {
                    self.body = None;
                    self.end(lease);
                    return Poll::Ready(Ok(
                        Some(self.events.rest()).filter(|rest| !rest.is_empty())
                    ));
                }
                Poll::Ready(Some(Err(error))) => break AttemptError::Broken(root_cause(&error)),
                Poll::Pending => break ready!(lease.poll_timeout(context)),
            }
        };
        self.body = None;
        if lease.has_ended() && self.watcher.is_stream() {
            // The stream had said all that it had to say.
            return Poll::Ready(Ok(None));
        }
        lease.fail(error.clone(), self.usage(lease));
        Poll::Ready(Err(error))
    }

    /// What an error reply has to say, as far as that comes soon. It also stays to be sent.
    pub async fn read_error(&mut self) -> Bytes {
        let mut whole = Vec::from_iter(self.unsent.drain(..).flatten());
        let reading = async {
            while let Some(body) = &mut self.body
                && whole.len() < MOST_PLAIN_BYTES
            {
                match body.frame().await {
                    Some(Ok(frame)) => whole.extend(frame.into_data().unwrap_or_default()),
                    Some(Err(_)) | None => self.body = None,
                }
            }
        };
        let _ = timeout(ERROR_TIMEOUT, reading).await;
        let whole = Bytes::from(whole);
        self.unsent.extend(Some(whole.clone()).filter(|bytes| !bytes.is_empty()));
        whole
    }

    /// The rest of a failed attempt's reply, for a client that will get no better.
    pub async fn read_last(&mut self, api: Api) -> Bytes {
        let watched_bytes = self.unsent_bytes;
        let whole = self.read_error().await;
        if self.watcher.is_stream() {
            self.watcher.feed(whole.get(watched_bytes..).unwrap_or_default());
        }
        match self.take_missing_end(api) {
            Some(end) => [whole, end].concat().into(),
            None => whole,
        }
    }

    /// The `response.failed` for a stream that has ended in an error without one.
    pub fn take_missing_end(&mut self, api: Api) -> Option<Bytes> {
        let progress = self.watcher.progress();
        let lacks_it =
            api == Api::Responses && self.watcher.is_stream() && !progress.response_failed;
        let fault = progress.fault.as_ref().filter(|_| lacks_it && !self.has_added_end)?;
        self.has_added_end = true;
        let event = ApiError::of_fault(fault)
            .failed_event(progress.response_id.as_deref(), progress.events);
        let gap = if self.watcher.unfinished_bytes() > 0 { "\n\n" } else { "" };
        Some(format!("{gap}{event}").into())
    }

    /// Ends the attempt as one whose client has gone.
    pub fn abandon(&self, lease: &mut Lease) {
        let progress = self.watcher.progress();
        // Many clients hang up at the finish reason, without waiting for the stream's last event.
        match progress.generation_ended && lease.record().sequences == 1 {
            _ if lease.has_ended() => {}
            true => self.judge(lease),
            false => lease.cancel(self.usage(lease)),
        }
    }

    /// A stream's last event ends the attempt before it is passed on, so a client that answers at
    /// once finds the load released.
    fn watch(&mut self, bytes: &[u8], lease: &mut Lease) {
        if lease.has_ended() {
            // The worker's own `response.failed` may follow its error.
            if self.watcher.progress().fault.is_some() {
                self.watcher.feed(bytes);
            }
            return lease.note_output();
        }
        let before = self.watcher.progress();
        let tokens_before = before.token_events;
        let had_id = before.response_id.is_some();
        let phase_before = before.phase;
        self.watcher.feed(bytes);
        let progress = self.watcher.progress();
        lease.worker.counts.note_token_events(progress.token_events - tokens_before);
        let is_sound = !progress.aborted && progress.fault.is_none();
        let shows_prefill = progress.phase == Phase::Begun
            || progress.phase == Phase::Prefilled && lease.record().is_committed();
        if progress.token_events > tokens_before
            || shows_prefill && is_sound && phase_before < progress.phase
        {
            lease.note_token();
        }
        if lease.attempt().first_token().is_some() || !self.is_known_stream() {
            lease.note_output();
        }
        if !had_id && let Some(id) = &progress.response_id {
            lease.note_response(id);
        }
        if progress.fault.is_some() || progress.stream_ended {
            self.end(lease);
        }
    }

    /// A body of known length is never polled past its last byte, so its end is noted there.
    fn end_if_complete(&mut self, lease: &mut Lease) {
        if self.body.as_ref().is_some_and(Body::is_end_stream) && !self.stopped_short() {
            self.body = None;
            self.end(lease);
        }
    }

    fn end(&mut self, lease: &mut Lease) {
        if !lease.has_ended() {
            self.watcher.finish();
            self.watcher.progress().response_id.iter().for_each(|id| lease.note_response(id));
            self.judge(lease);
        }
    }

    /// Ends the attempt by what the reply held. A 200 proves nothing.
    fn judge(&self, lease: &mut Lease) {
        let progress = self.watcher.progress();
        let usage = self.usage(lease);
        if !self.watcher.is_stream() {
            lease.worker.counts.note_plain_tokens(usage.output_tokens.unwrap_or(0));
        }
        progress.longest_share().into_iter().for_each(|share| lease.note_longest_share(share));
        if let Some(fault) = &progress.fault {
            let error = AttemptError::InReply { code: fault.code.unwrap_or(500) };
            lease.fail_as_told(error, fault, usage);
        } else if progress.aborted {
            // RL frameworks abort on purpose, and go on from what was generated.
            let keeps_output = lease.record().api == Api::Generate && usage.output_tokens > Some(0);
            lease.fail(AttemptError::Aborted { keeps_output }, usage);
        } else if progress.phase < Phase::Begun
            && (self.has_known_format || !self.watcher.is_stream())
        {
            lease.fail(AttemptError::Empty, usage);
        } else {
            lease.complete(usage);
        }
    }

    fn stopped_short(&self) -> bool {
        let progress = self.watcher.progress();
        let has_ended = progress.generation_ended || progress.stream_ended;
        self.is_known_stream()
            && !has_ended
            && (self.must_say_its_end || self.ends_by_closing || self.watcher.is_cut_in_data())
    }

    fn usage(&self, lease: &Lease) -> Usage {
        let progress = self.watcher.progress();
        // Most streams don't ask for usage.
        let by_events = || {
            let events = (progress.token_events > 0).then_some(progress.token_events)?;
            Some(lease.worker.readings.lock().event_size.tokens_in(events))
        };
        Usage { output_tokens: progress.usage.output_tokens.or_else(by_events), ..progress.usage }
    }
}
