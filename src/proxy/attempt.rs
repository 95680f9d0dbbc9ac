//! One try at one worker, up to the point where the client would get its first byte.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use http::header::CONTENT_TYPE;
use http::uri::PathAndQuery;
use http::{HeaderMap, StatusCode};
use tokio::time::{Instant, timeout_at};

use super::admission::Place;
use super::exchange::{Ending, Exchange, Stamp};
use super::forward::Inbound;
use super::refusal::error_response;
use super::relay::{Interruption, Relay};
use super::{Settings, headers};
use crate::transport::{Call, Client, SendError};
use crate::wire::{Api, ApiError};

static ROOT: PathAndQuery = PathAndQuery::from_static("/");

/// A worker's reply that has begun.
pub(super) struct Reply {
    head: http::response::Parts,
    relay: Relay,
}

impl Reply {
    pub fn status(&self) -> StatusCode {
        self.head.status
    }

    pub fn headers(&self) -> &HeaderMap {
        &self.head.headers
    }

    pub fn is_success(&self) -> bool {
        self.status().is_success() && self.relay.exchange().progress().fault.is_none()
    }

    pub fn into_response(mut self, place: Place) -> Response {
        headers::drop_hop_by_hop(&mut self.head.headers);
        self.relay.exchange().stamp().apply(&mut self.head.headers);
        self.head.version = http::Version::HTTP_11;
        Response::from_parts(self.head, Body::new(self.relay.holding(place)))
    }
}

/// Something that another worker might not repeat.
pub(super) enum Failure {
    Send(Stamp, SendError),
    /// With the wait, and the setting that limited it.
    Timeout(Stamp, Duration, &'static str),
    /// An error status, or a stream that opened with an error. It can still be passed on as it is.
    Reply(Box<Reply>),
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Send(_, error) => error.fmt(formatter),
            Self::Timeout(_, wait, flag) => write!(formatter, "no reply within {wait:?} ({flag})"),
            Self::Reply(reply) if reply.status().is_success() => {
                formatter.write_str("the stream opened with an error")
            }
            Self::Reply(reply) => write!(formatter, "status {}", reply.status()),
        }
    }
}

impl Failure {
    /// The worker never got the request.
    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Send(_, error) if !matches!(error, SendError::Broken(_)))
    }

    pub fn into_response(self, api: Api, place: Place) -> Response {
        let message = match self {
            Self::Send(_, SendError::OutOfFiles) => self.to_string(),
            _ => format!("the worker failed: {self}"),
        };
        let (stamp, status, kind) = match self {
            Self::Reply(reply) => return reply.into_response(place),
            Self::Send(stamp, SendError::Broken(_)) => {
                (stamp, StatusCode::BAD_GATEWAY, "api_error")
            }
            Self::Send(stamp, _) => (stamp, StatusCode::SERVICE_UNAVAILABLE, "overloaded_error"),
            Self::Timeout(stamp, ..) => (stamp, StatusCode::GATEWAY_TIMEOUT, "timeout_error"),
        };
        let mut response = error_response(&ApiError::new(status, kind, message), api);
        stamp.apply(response.headers_mut());
        response
    }
}

fn is_worth_retrying(status: u16) -> bool {
    matches!(status, 408 | 429 | 500 | 502..=504)
}

pub(super) async fn attempt(
    client: &Client,
    settings: &Settings,
    inbound: &Inbound<'_>,
    mut exchange: Exchange,
) -> Result<Reply, Failure> {
    let timeouts = &settings.timeouts;
    let (patience, flag) = timeouts.to_begin(inbound.arrival.streamed);
    let deadline = Instant::now() + patience;
    let spec = &exchange.worker.spec;
    let mut headers = Cow::Borrowed(&inbound.head.headers);
    if let Some(rank) = spec.rank {
        headers.to_mut().insert(headers::DATA_PARALLEL_RANK, rank.into());
    }
    let call = Call {
        address: &spec.address,
        method: &inbound.head.method,
        path: inbound.head.uri.path_and_query().unwrap_or(&ROOT),
        headers: &headers,
        body: &inbound.body,
    };
    let (head, body) = match timeout_at(deadline, client.send(call)).await {
        Ok(Ok(response)) => response.into_parts(),
        Ok(Err(error)) => {
            exchange.end(if matches!(error, SendError::Broken(_)) {
                Ending::WorkerError
            } else {
                Ending::Unreachable
            });
            return Err(Failure::Send(exchange.stamp(), error));
        }
        Err(_) => {
            exchange.end(Ending::Timeout);
            return Err(Failure::Timeout(exchange.stamp(), patience, flag));
        }
    };

    let is_stream = head
        .headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
    exchange.begin_reply(
        head.status,
        is_stream && !head.headers.contains_key(http::header::CONTENT_ENCODING),
    );
    let mut reply = Reply {
        relay: Relay::new(body, exchange, &head.headers, (deadline, patience, flag)),
        head,
    };
    if reply.status().is_success() && !timeouts.retry_window.is_zero() {
        match reply.relay.hold_until_first_event(timeouts.retry_window).await {
            Ok(()) => {}
            Err(Interruption::Broken(cause)) => {
                return Err(Failure::Send(
                    reply.relay.exchange().stamp(),
                    SendError::Broken(cause),
                ));
            }
            Err(Interruption::Silent(wait, flag)) => {
                return Err(Failure::Timeout(reply.relay.exchange().stamp(), wait, flag));
            }
        }
    }
    let fault = reply.relay.exchange().progress().fault.as_ref();
    match is_worth_retrying(
        fault.map_or(reply.status().as_u16(), |fault| fault.code.unwrap_or(500)),
    ) {
        true => Err(Failure::Reply(Box::new(reply))),
        false => Ok(reply),
    }
}
