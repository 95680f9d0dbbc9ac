//! The body of a response: the worker's bytes, unchanged, pulled only as fast as the client reads.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame};

use super::errors;
use super::keep_alive::KeepAlive;
use super::limiter::Accepted;
use super::worker_reply::WorkerReply;
use crate::dispatch::AttemptError;
use crate::proxy::picker::Lease;

/// It owns the lease, so however the response ends, the worker's load is released.
pub(super) struct Relay {
    pub reply: WorkerReply,
    pub lease: Lease,
    keep_alive: KeepAlive,
    /// What will cut the response off, once the bytes before it have gone out.
    fatal: Option<AttemptError>,
    _accepted: Accepted,
}

impl Relay {
    pub fn new(
        reply: WorkerReply,
        mut lease: Lease,
        accepted: Accepted,
        filler: &'static [u8],
    ) -> Self {
        lease.record().commit();
        let keep_alive = KeepAlive::new(filler, lease.timeouts().between_keep_alives());
        Self { reply, lease, keep_alive, fatal: None, _accepted: accepted }
    }

    /// Only a stream of events, of no stated length, can take bytes of our own.
    fn takes_additions(&self) -> bool {
        self.reply.is_known_stream() && !self.reply.has_length
    }

    fn error_events(&mut self, error: &AttemptError) -> Bytes {
        let watcher = &self.reply.watcher;
        let error = errors::of_attempt(error, "the worker's reply broke off");
        let events = error.events(self.lease.record().api, watcher.progress());
        if self.reply.events.is_inside_event { format!("\n\n{events}") } else { events }.into()
    }

    fn poll_bytes(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, AttemptError>> {
        if let Some(bytes) = self.reply.unsent.pop_front() {
            return Poll::Ready(Ok(Some(bytes)));
        }
        if let Some(error) = self.fatal.take() {
            return Poll::Ready(Err(error));
        }
        match self.reply.poll_read(context, &mut self.lease) {
            Poll::Ready(Ok(None)) if self.takes_additions() => {
                Poll::Ready(Ok(self.reply.take_missing_end(self.lease.record().api)))
            }
            Poll::Ready(Ok(bytes)) => {
                self.keep_alive.note_bytes_sent();
                Poll::Ready(Ok(bytes))
            }
            Poll::Ready(Err(error)) if self.takes_additions() => {
                Poll::Ready(Ok(Some(self.error_events(&error))))
            }
            // On an error hyper drops what it hasn't written, which may be the response's head.
            Poll::Ready(Err(error)) => {
                self.fatal = Some(error);
                context.waker().wake_by_ref();
                Poll::Pending
            }
            Poll::Pending
                if self.takes_additions()
                    && !self.reply.events.is_inside_event
                    && !self.lease.has_ended() =>
            {
                self.keep_alive.poll(context).map(|filler| Ok(Some(filler)))
            }
            Poll::Pending => Poll::Pending,
        }
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = AttemptError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, AttemptError>>> {
        let next = self.poll_bytes(context);
        // A client that answers the last bytes at once must find its request accounted for.
        if self.lease.has_ended() {
            self.lease.record().close();
        }
        next.map(|next| next.map(|bytes| bytes.map(Frame::data)).transpose())
    }

    fn is_end_stream(&self) -> bool {
        let has_fault = self.reply.watcher.progress().fault.is_some();
        self.reply.is_spent() && self.fatal.is_none() && !(has_fault && self.takes_additions())
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.reply.abandon(&mut self.lease);
    }
}
