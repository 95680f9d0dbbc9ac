//! A stream that has no answer when its retry window ends.
//!
//! Its client gets headers and keep-alives then, while the search for a worker goes on inside the
//! response's body. Only the status and the headers are given up: retries are as before.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::StatusCode;
use http_body::Frame;
use tokio::time::Instant;

use super::conclusion::Conclusion;
use super::keep_alive::KeepAlive;
use crate::proxy::picker::PendingRequest;

const STREAM_HEADERS: [(&str, &str); 3] = [
    ("content-type", "text/event-stream; charset=utf-8"),
    ("cache-control", "no-cache"),
    // nginx would otherwise keep the keep-alives to itself.
    ("x-accel-buffering", "no"),
];

/// How one stream waits for its answer.
pub(super) struct Wait {
    headers_due: Instant,
    keep_alive: KeepAlive,
    status: Arc<OnceLock<u16>>,
}

impl Wait {
    pub fn of(request: &mut PendingRequest, headers_due: Instant, filler: &'static [u8]) -> Self {
        let interval = request.settings.dispatch.timeouts.between_keep_alives();
        Self {
            headers_due,
            keep_alive: KeepAlive::new(filler, interval),
            status: request.record.early_status(),
        }
    }

    pub async fn respond(self, mut answer: BoxFuture<'static, Conclusion>) -> Response {
        if let Ok(answer) = tokio::time::timeout_at(self.headers_due, &mut answer).await {
            return answer.into_response();
        }
        let _ = self.status.set(StatusCode::OK.as_u16());
        let stream = WaitingStream::Waiting {
            events: Box::pin(async { Box::pin(answer.await.into_events()).await }),
            keep_alive: self.keep_alive,
            has_sent_one: false,
        };
        (STREAM_HEADERS, Body::new(stream)).into_response()
    }
}

enum WaitingStream {
    Waiting { events: BoxFuture<'static, Body>, keep_alive: KeepAlive, has_sent_one: bool },
    Answered(Body),
}

impl http_body::Body for WaitingStream {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        loop {
            match &mut *self {
                Self::Answered(body) => return Pin::new(body).poll_frame(context),
                // Some proxies pass headers on only with the first of the body.
                Self::Waiting { has_sent_one: has_sent_one @ false, keep_alive, .. } => {
                    *has_sent_one = true;
                    return Poll::Ready(Some(Ok(Frame::data(Bytes::from_static(
                        keep_alive.filler,
                    )))));
                }
                Self::Waiting { events, keep_alive, .. } => match events.as_mut().poll(context) {
                    Poll::Ready(body) => *self = Self::Answered(body),
                    Poll::Pending => {
                        return keep_alive.poll(context).map(|bytes| Some(Ok(Frame::data(bytes))));
                    }
                },
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use http_body_util::BodyExt;

    use super::*;
    use crate::dispatch::Timeouts;
    use crate::wire::KEEP_ALIVE;

    /// When the headers and the first keep-alives come, in seconds, for a stream that is never answered.
    async fn heard_from(retry_window: Duration) -> Vec<f64> {
        let timeouts = Timeouts { retry_window, ..Timeouts::DEFAULT };
        let start = Instant::now();
        let wait = Wait {
            headers_due: start + timeouts.to_send_headers(),
            keep_alive: KeepAlive::new(KEEP_ALIVE, timeouts.between_keep_alives()),
            status: Arc::default(),
        };
        let mut body = wait.respond(Box::pin(std::future::pending())).await.into_body();
        let mut times = vec![start.elapsed().as_secs_f64()];
        for _ in 0..3 {
            assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), KEEP_ALIVE);
            times.push(start.elapsed().as_secs_f64());
        }
        times
    }

    #[tokio::test(start_paused = true)]
    async fn keep_alives_follow_the_window_and_are_never_a_window_or_fifteen_seconds_apart() {
        assert_eq!(heard_from(Timeouts::DEFAULT.retry_window).await, [50.0, 50.0, 60.0, 70.0]);
        assert_eq!(heard_from(Duration::from_secs(3)).await, [3.0, 3.0, 5.0, 7.0]);
    }
}
