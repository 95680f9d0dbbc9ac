//! Reads the body of a worker's reply, and tells the lease what it shows.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::response::Parts;
use http_body::Body;
use http_body_util::BodyExt;

use super::headers;
use crate::proxy::picker::Lease;
use crate::proxy::request::AttemptError;
use crate::routing::Usage;
use crate::transport::{ReplyBody, root_cause};
use crate::wire::ReplyWatcher;

/// A stream that sends this much without completing an event is passed on regardless.
const MOST_READ_AHEAD_BYTES: usize = 64 << 10;
/// Bounds on an error reply that is read whole.
const MOST_ERROR_BYTES: usize = 1 << 20;
const ERROR_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct WorkerReply {
    /// `None` once it has ended. Dropping it closes the connection, which aborts the request.
    body: Option<ReplyBody>,
    pub watcher: ReplyWatcher,
    /// What is to go to the client before anything more is read.
    pub unsent: VecDeque<Bytes>,
    unsent_bytes: usize,
    /// Only the closing of the connection ends it, which looks the same as the worker's death.
    ends_by_closing: bool,
    pub has_length: bool,
}

impl WorkerReply {
    pub fn new(head: &Parts, body: ReplyBody, lease: &mut Lease) -> Self {
        let is_stream = head.status.is_success() && headers::is_readable_stream(&head.headers);
        let has_length = head.headers.contains_key(CONTENT_LENGTH);
        let mut reply = Self {
            body: Some(body),
            watcher: if is_stream { ReplyWatcher::skimming() } else { ReplyWatcher::plain() },
            unsent: VecDeque::new(),
            unsent_bytes: 0,
            ends_by_closing: !has_length && !head.headers.contains_key(TRANSFER_ENCODING),
            has_length,
        };
        if !head.status.is_success() {
            let (code, retry_after) = (head.status.as_u16(), headers::retry_after(&head.headers));
            lease.fail(AttemptError::Status { code, retry_after }, Usage::default());
            lease.note_output();
        }
        reply.end_if_complete(lease);
        reply
    }

    pub fn is_spent(&self) -> bool {
        self.body.is_none() && self.unsent.is_empty()
    }

    /// Reads ahead to a stream's first event, or through as much of a plain reply as comes at once.
    pub fn poll_first_event(
        &mut self,
        context: &mut Context<'_>,
        lease: &mut Lease,
    ) -> Poll<Result<(), AttemptError>> {
        while self.watcher.progress().events == 0 && self.unsent_bytes <= MOST_READ_AHEAD_BYTES {
            match self.poll_read(context, lease)? {
                Poll::Ready(Some(bytes)) => {
                    self.unsent_bytes += bytes.len();
                    self.unsent.push_back(bytes);
                }
                Poll::Pending if self.watcher.is_stream() || self.unsent.is_empty() => {
                    return Poll::Pending;
                }
                Poll::Pending | Poll::Ready(None) => break,
            }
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
                    self.end_if_complete(lease);
                    return Poll::Ready(Ok(Some(bytes)));
                }
                Poll::Ready(None) if self.stopped_short() => {
                    break AttemptError::Broken("the connection closed".to_owned());
                }
                Poll::Ready(None) => {
                    self.body = None;
                    self.end(lease);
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
        lease.fail(error.clone(), self.usage());
        Poll::Ready(Err(error))
    }

    /// What an error reply has to say, as far as that comes soon.
    pub async fn read_whole(&mut self) -> Bytes {
        let mut whole = Vec::from_iter(self.unsent.drain(..).flatten());
        if let Some(mut body) = self.body.take() {
            let reading = async {
                while whole.len() < MOST_ERROR_BYTES
                    && let Some(Ok(frame)) = body.frame().await
                {
                    whole.extend(frame.into_data().unwrap_or_default());
                }
            };
            let _ = tokio::time::timeout(ERROR_PATIENCE, reading).await;
        }
        whole.into()
    }

    /// Ends the attempt as one whose client has gone.
    pub fn abandon(&self, lease: &mut Lease) {
        // Many clients hang up at the finish reason, without waiting for the stream's last event.
        match self.watcher.progress().generation_ended {
            _ if lease.has_ended() => {}
            true => lease.complete(self.usage()),
            false => lease.cancel(self.usage()),
        }
    }

    /// A stream's last event ends the attempt before it is passed on, so a client that answers at
    /// once finds the load released.
    fn watch(&mut self, bytes: &[u8], lease: &mut Lease) {
        if lease.has_ended() {
            return lease.note_output();
        }
        let before = self.watcher.progress();
        let (tokens_before, had_id) = (before.token_events, before.response_id.is_some());
        self.watcher.feed(bytes);
        let progress = self.watcher.progress();
        if progress.token_events > tokens_before {
            lease.note_token();
        }
        if progress.token_events > 0 || !self.watcher.is_stream() {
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
        if self.body.take_if(|body| body.is_end_stream()).is_some() {
            self.end(lease);
        }
    }

    fn end(&mut self, lease: &mut Lease) {
        if lease.has_ended() {
            return;
        }
        self.watcher.finish();
        let progress = self.watcher.progress();
        if let Some(id) = &progress.response_id {
            lease.note_response(id);
        }
        match &progress.fault {
            Some(fault) => {
                let code = fault.code.unwrap_or(500);
                lease.fail(AttemptError::ErrorEvent { code }, self.usage());
            }
            None => lease.complete(self.usage()),
        }
    }

    fn stopped_short(&self) -> bool {
        self.ends_by_closing
            && self.watcher.is_stream()
            && !self.watcher.progress().generation_ended
    }

    fn usage(&self) -> Usage {
        let progress = self.watcher.progress();
        // Most streams don't ask for usage, and nearly always have one token to an event.
        let events = (progress.token_events > 0).then_some(progress.token_events);
        Usage { output_tokens: progress.usage.output_tokens.or(events), ..progress.usage }
    }
}
