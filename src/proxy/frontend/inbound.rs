//! A client's request, and the call that passes it to a worker.

use std::borrow::Cow;

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{HeaderMap, request};

use super::headers;
use super::limiter::BufferedBytes;
use super::sglang::ForSglang;
use crate::dispatch::AttemptError;
use crate::proxy::fleet::Upstream;
use crate::proxy::picker::Lease;
use crate::transport::{Call, SendError};

static ROOT: PathAndQuery = PathAndQuery::from_static("/");

/// A client's request, ready to go to any worker.
pub(super) struct Inbound {
    pub head: request::Parts,
    pub body: Bytes,
    /// Its client is sent headers and keep-alives when the retry window ends.
    pub is_kept_alive: bool,
    /// What a keep-alive is to its client.
    pub filler: &'static [u8],
    pub is_known_route: bool,
    pub for_sglang: ForSglang,
    pub _buffered: BufferedBytes,
}

impl Inbound {
    /// Those that a worker of this attempt is sent.
    pub fn headers_for(&self, worker: &Upstream, lease: &mut Lease) -> Cow<'_, HeaderMap> {
        let mut headers = Cow::Borrowed(&self.head.headers);
        if let Some(rank) = worker.spec.rank {
            headers.to_mut().insert(headers::DATA_PARALLEL_RANK, rank.into());
        }
        let record = lease.record();
        if let Some(traced) = &record.traced {
            headers::continue_trace(headers.to_mut(), traced.attempt(record.attempts.len()));
        }
        headers
    }

    pub fn call<'a>(
        &'a self,
        worker: &'a Upstream,
        headers: &'a HeaderMap,
        body: &'a Bytes,
    ) -> Call<'a> {
        let path = self.head.uri.path_and_query().unwrap_or(&ROOT);
        Call { address: &worker.spec.address, method: &self.head.method, path, headers, body }
    }
}

pub(super) fn error_of(error: SendError) -> AttemptError {
    match error {
        SendError::Refused => AttemptError::NotListening,
        SendError::Connect(_) => AttemptError::Unreachable(error.to_string()),
        SendError::OutOfFiles => AttemptError::OutOfFiles(error.to_string()),
        SendError::Broken(cause) => AttemptError::Broken(cause),
    }
}
