//! The body of a reply: the worker's bytes, unchanged, pulled only as fast as the client reads.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, StatusCode};
use http_body::{Body, Frame};
use tokio::time::{Instant, Sleep};

use super::admission::Place;
use super::exchange::{Ending, Exchange};
use crate::transport::{ReplyBody, root_cause};
use crate::wire::ApiError;

/// A stream that sends this much without completing an event is passed on regardless.
const MOST_HELD_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub(super) enum Interruption {
    #[error("the worker's reply broke off: {0}")]
    Broken(String),
    #[error("the worker sent nothing for {0:?} ({1})")]
    Silent(Duration, &'static str),
}

/// When the reply must have begun, how long a wait that is, and the setting behind it.
type Deadline = (Instant, Duration, &'static str);

pub(super) struct Relay {
    /// `None` once it has ended. Dropping it closes the connection, which aborts the request.
    upstream: Option<ReplyBody>,
    exchange: Exchange,
    /// Read while the headers were held back.
    held: VecDeque<Bytes>,
    /// Only the closing of the connection ends it, which looks the same as the worker's death.
    ends_by_closing: bool,
    has_length: bool,
    begun: bool,
    begin_by: Deadline,
    silent_since: Option<Instant>,
    timer: Option<Pin<Box<Sleep>>>,
    /// What will cut the reply off, once the bytes before it have gone out.
    breach: Option<Interruption>,
    _place: Option<Place>,
}

impl Relay {
    pub fn new(
        upstream: ReplyBody,
        exchange: Exchange,
        headers: &HeaderMap,
        begin_by: Deadline,
    ) -> Self {
        let has_length = headers.contains_key(CONTENT_LENGTH);
        let mut relay = Self {
            upstream: Some(upstream),
            begun: exchange.has_ended(),
            exchange,
            held: VecDeque::new(),
            ends_by_closing: !has_length && !headers.contains_key(TRANSFER_ENCODING),
            has_length,
            begin_by,
            silent_since: None,
            timer: None,
            breach: None,
            _place: None,
        };
        relay.end_if_complete();
        relay
    }

    pub fn exchange(&self) -> &Exchange {
        &self.exchange
    }

    /// Keeps the request's place in flight for as long as the reply lasts.
    pub fn holding(self, place: Place) -> Self {
        Self { _place: Some(place), ..self }
    }

    /// Reads ahead to the first event, or through as much of a plain reply as comes at once, for at
    /// most `limit`.
    pub async fn hold_until_first_event(&mut self, limit: Duration) -> Result<(), Interruption> {
        let mut held_bytes = 0;
        let reading = poll_fn(|context| {
            while self.exchange.progress().events == 0 && held_bytes <= MOST_HELD_BYTES {
                match self.poll_upstream(context)? {
                    Poll::Ready(Some(bytes)) => {
                        held_bytes += bytes.len();
                        self.held.push_back(bytes);
                    }
                    Poll::Pending if !self.begun => return Poll::Pending,
                    Poll::Pending | Poll::Ready(None) => break,
                }
            }
            Poll::Ready(Ok(()))
        });
        tokio::time::timeout(limit, reading).await.unwrap_or(Ok(()))
    }

    /// A body of known length is never polled past its last byte, so its end is noted there.
    fn end_if_complete(&mut self) {
        if self.upstream.take_if(|upstream| upstream.is_end_stream()).is_some() {
            self.exchange.body_ended();
        }
    }

    fn poll_upstream(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, Interruption>> {
        let interruption = loop {
            let Some(upstream) = &mut self.upstream else { return Poll::Ready(Ok(None)) };
            match Pin::new(upstream).poll_frame(context) {
                Poll::Ready(Some(Ok(frame))) => {
                    let Ok(bytes) = frame.into_data() else { continue };
                    self.exchange.see(&bytes);
                    self.begun |= !self.exchange.watcher().is_stream()
                        || self.exchange.progress().token_events > 0;
                    self.silent_since = None;
                    self.end_if_complete();
                    return Poll::Ready(Ok(Some(bytes)));
                }
                Poll::Ready(None) if self.stopped_short() => {
                    break Interruption::Broken("the connection closed".to_owned());
                }
                Poll::Ready(None) => {
                    self.upstream = None;
                    self.exchange.body_ended();
                }
                Poll::Ready(Some(Err(error))) => break Interruption::Broken(root_cause(&error)),
                Poll::Pending => break ready!(self.poll_silence(context)),
            }
        };
        self.upstream = None;
        if self.exchange.has_ended() && self.exchange.watcher().is_stream() {
            // The stream had said all that it had to say.
            return Poll::Ready(Ok(None));
        }
        self.exchange.end(if matches!(interruption, Interruption::Silent(..)) {
            Ending::Timeout
        } else {
            Ending::WorkerError
        });
        Poll::Ready(Err(interruption))
    }

    fn stopped_short(&self) -> bool {
        self.ends_by_closing
            && self.exchange.watcher().is_stream()
            && !self.exchange.progress().generation_ended
    }

    /// Silence counts from when we began to wait, so a slow client is never taken for a slow worker.
    fn poll_silence(&mut self, context: &mut Context<'_>) -> Poll<Interruption> {
        let idle = self.exchange.settings.timeouts.idle;
        let (deadline, wait, flag) = match self.begun {
            true => (
                *self.silent_since.get_or_insert_with(Instant::now) + idle,
                idle,
                "--idle-timeout-secs",
            ),
            false => self.begin_by,
        };
        let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)));
        // Moving the timer on for every chunk would cost more than letting it fire early.
        if timer.deadline() > deadline || timer.is_elapsed() {
            timer.as_mut().reset(deadline);
        }
        ready!(timer.as_mut().poll(context));
        if timer.deadline() < deadline {
            return self.poll_silence(context);
        }
        Poll::Ready(Interruption::Silent(wait, flag))
    }

    /// Ends a stream with an error event. Anything else can only be cut off.
    fn report(&self, interruption: Interruption) -> Result<Frame<Bytes>, Interruption> {
        let watcher = self.exchange.watcher();
        if !watcher.is_stream() || self.has_length {
            return Err(interruption);
        }
        let (status, kind) = match interruption {
            Interruption::Broken(_) => (StatusCode::BAD_GATEWAY, "api_error"),
            Interruption::Silent(..) => (StatusCode::GATEWAY_TIMEOUT, "timeout_error"),
        };
        let events = ApiError::new(status, kind, interruption.to_string())
            .events(self.exchange.api, watcher.progress().events);
        Ok(Frame::data(
            if watcher.is_between_events() { events } else { format!("\n\n{events}") }.into(),
        ))
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = Interruption;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Interruption>>> {
        if let Some(bytes) = self.held.pop_front() {
            return Poll::Ready(Some(Ok(Frame::data(bytes))));
        }
        if let Some(interruption) = self.breach.take() {
            return Poll::Ready(Some(Err(interruption)));
        }
        let was_open = !self.exchange.has_ended();
        let next = ready!(self.poll_upstream(context));
        match (&next, self.exchange.ending()) {
            (Err(interruption), _) if was_open => self.exchange.failed_midway(interruption),
            // Its message may quote the prompt.
            (_, Some(Ending::WorkerError)) if was_open => {
                self.exchange.failed_midway("the worker's stream ended in an error");
            }
            _ => {}
        }
        match next.map(|bytes| bytes.map(Frame::data)).or_else(|cause| self.report(cause).map(Some))
        {
            Ok(frame) => Poll::Ready(frame.map(Ok)),
            // On an error hyper drops what it hasn't written, which may be the reply's head.
            Err(interruption) => {
                self.breach = Some(interruption);
                context.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.upstream.is_none() && self.held.is_empty() && self.breach.is_none()
    }
}
