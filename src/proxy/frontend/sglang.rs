//! Tells SGLang a request's rank and priority, which it doesn't take from vLLM's headers.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderMap, HeaderName};

use crate::proxy::fleet::Upstream;
use crate::wire::{Api, PriorityScale, with_members};

/// A server that is set to read these prefers them to the body, so a client's own must not stand.
const RANK_OVERRIDE: HeaderName = HeaderName::from_static("x-override-routed-dp-rank");
const PRIORITY_OVERRIDE: HeaderName = HeaderName::from_static("x-override-priority");

/// What an SGLang worker may have to be told of one request.
pub(super) struct ForSglang {
    pub api: Api,
    /// It came by a route that only SGLang has.
    pub is_own_route: bool,
    /// The one in force, if a tenant or the client has set it.
    pub priority: Option<i32>,
    pub priority_in_body: Option<i32>,
    /// Its tenant limits its priority.
    pub is_capped: bool,
}

impl ForSglang {
    /// Sets the headers for this worker, and returns its body if that is not the client's.
    pub fn edit(
        &self,
        worker: &Upstream,
        headers: &mut Cow<'_, HeaderMap>,
        body: &[u8],
    ) -> Option<Bytes> {
        // A body that has no prompt may still reach the scheduler, by an extra route.
        let asks_for_priority =
            || self.priority_in_body.is_some() || headers.contains_key(PRIORITY_OVERRIDE);
        let needs_no_edit = self.api == Api::Other && !(self.is_capped && asks_for_priority());
        if needs_no_edit || worker.spec.rank.is_none() && self.priority.is_none() {
            return None;
        }
        let readings = worker.readings.lock();
        let rank = worker.spec.rank.filter(|_| self.is_own_route || readings.is_sglang());
        let priority = readings.priority_scale.and_then(|scale| self.priority_on(scale));
        drop(readings);
        let mut members = Vec::new();
        if let Some(rank) = rank {
            headers.to_mut().insert(RANK_OVERRIDE, rank.into());
            // These read `X-Data-Parallel-Rank`, which spares the body a copy.
            if !matches!(self.api, Api::Chat | Api::Completions) {
                members.push(("routed_dp_rank", rank.to_string()));
            }
        }
        if let Some(priority) = priority {
            headers.to_mut().insert(PRIORITY_OVERRIDE, priority.into());
            members.push(("priority", priority.to_string()));
        }
        if members.is_empty() {
            return None;
        }
        let members = Vec::from_iter(members.iter().map(|(key, value)| (*key, value.as_str())));
        let edited = with_members(body, &members).map(Bytes::from);
        // Python also reads JSON in UTF-16, which would get past a cap. An empty body is refused.
        edited.or_else(|| (self.is_capped && priority.is_some()).then(Bytes::new))
    }

    /// The number to put in the body. A cap never trusts that we read the body as the server will.
    fn priority_on(&self, scale: PriorityScale) -> Option<i32> {
        let number = scale.write(self.priority?);
        (self.is_capped || self.priority_in_body != Some(number)).then_some(number)
    }
}
