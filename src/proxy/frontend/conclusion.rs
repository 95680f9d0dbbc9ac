//! What a request comes to, as a response of its own or as the rest of a stream that has begun.

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{StatusCode, Version};

use super::relay::Relay;
use super::{errors, headers};
use crate::dispatch::{AttemptError, Denial};
use crate::proxy::request::{OpenRecord, Refusal, RequestOutcome};
use crate::routing::Usage;
use crate::wire::{ApiError, Placement, Progress};

#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub(super) enum Conclusion {
    /// A worker's reply, to be passed on as it comes.
    Reply(Parts, Relay),
    /// A worker's error that no retry bettered.
    ErrorReply(Parts, Bytes, OpenRecord),
    /// No worker replied at all. The record says why.
    Failure(OpenRecord),
    Refusal(Refusal, OpenRecord),
}

fn placement_of(record: &OpenRecord) -> Placement {
    let Some(attempt) = record.deciding_attempt() else { return Placement::default() };
    Placement {
        worker: Some(attempt.worker.index),
        prefill_worker: attempt.prefilled_by().map(|leg| leg.worker.index),
        decision: Some(attempt.dispatch.decision.into()),
        held: attempt.dispatch.waited.held(),
        retries: record.attempts.len() as u32 - 1,
    }
}

fn failure_of(record: &OpenRecord) -> ApiError {
    let error = record.deciding_attempt().and_then(|attempt| attempt.error.as_ref());
    let failure = error.map(|error| errors::of_attempt(error, "the worker failed"));
    failure.unwrap_or_else(|| errors::of_refusal(&Denial::NoWorker.into()))
}

/// Makes a worker's head, or one of our own, the response's.
fn send_head(head: &mut Parts, record: &mut OpenRecord) {
    headers::drop_hop_by_hop(&mut head.headers);
    for (name, value) in placement_of(record).headers() {
        head.headers.insert(name, value);
    }
    head.version = Version::HTTP_11;
    record.status = Some(head.status.as_u16());
}

impl Conclusion {
    pub fn into_response(self) -> Response {
        let (head, body) = match self {
            Self::Reply(mut head, mut relay) => {
                send_head(&mut head, relay.lease.record());
                (head, Body::new(relay))
            }
            Self::ErrorReply(mut head, body, mut record) => {
                head.headers.remove(CONTENT_LENGTH);
                send_head(&mut head, &mut record);
                (head, body.into())
            }
            Self::Failure(mut record) => {
                let response = errors::error_response(&failure_of(&record), record.api);
                let (mut head, body) = response.into_parts();
                send_head(&mut head, &mut record);
                (head, body)
            }
            Self::Refusal(refusal, record) => return errors::refuse(record, refusal),
        };
        Response::from_parts(head, body)
    }

    /// For a client that has had the headers of a stream.
    pub async fn into_events(self) -> Body {
        let ending_with = |record: &OpenRecord, events: &[u8]| -> Body {
            [&placement_of(record).comments(), events].concat().into()
        };
        let ending_in = |record: &OpenRecord, error: ApiError| {
            ending_with(record, error.events(record.api, &Progress::default()).as_bytes())
        };
        match self {
            Self::Reply(_, mut relay) if relay.reply.watcher.is_stream() => {
                let comments = placement_of(relay.lease.record()).comments();
                relay.reply.unsent.push_front(comments.into());
                relay.reply.has_length = false;
                Body::new(relay)
            }
            Self::Reply(head, mut relay) if head.status.is_success() => {
                let cause = "its reply is not a stream of events";
                relay.lease.fail(AttemptError::Broken(cause.to_owned()), Usage::default());
                relay.lease.record().close_as(RequestOutcome::WorkerError);
                let message = format!("the worker failed: {cause}");
                let error = ApiError::new(StatusCode::BAD_GATEWAY, "api_error", message);
                ending_in(relay.lease.record(), error)
            }
            Self::Reply(head, mut relay) => {
                let body = relay.reply.read_error().await;
                ending_in(relay.lease.record(), ApiError::reported(head.status, &body))
            }
            Self::ErrorReply(head, events, record) if head.status.is_success() => {
                if headers::is_event_stream(&head.headers) {
                    ending_with(&record, &events)
                } else {
                    ending_in(&record, failure_of(&record))
                }
            }
            Self::ErrorReply(head, body, record) => {
                ending_in(&record, ApiError::reported(head.status, &body))
            }
            Self::Failure(record) => ending_in(&record, failure_of(&record)),
            Self::Refusal(refusal, mut record) => {
                let error = errors::of_refusal(&refusal);
                record.refuse(refusal, error.status.as_u16());
                ending_in(&record, error)
            }
        }
    }
}
