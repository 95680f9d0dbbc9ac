//! How the router tells a client where its request went.
//!
//! That is in the reply's headers or, if those had to go before it was known, in comments with the
//! same names before the stream's first event.

use std::borrow::Cow;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::header::{ATTEMPTS, DECISION, HELD_MS, PREFILL_WORKER, WORKER};

const MAX_DECISION_BYTES: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Placement {
    pub worker: Option<usize>,
    pub prefill_worker: Option<usize>,
    pub decision: Option<Cow<'static, str>>,
    pub held: Duration,
    /// The attempts after the first.
    pub retries: u32,
}

impl Placement {
    pub fn headers(&self) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        // The word comes from a policy, which may be someone else's.
        let decision = self.decision.as_ref().and_then(|word| HeaderValue::from_str(word).ok());
        let held = (!self.held.is_zero()).then(|| (self.held.as_millis() as u64).into());
        let attempts = (self.retries > 0).then(|| (self.retries + 1).into());
        let worker = self.worker.map(Into::into);
        let values = [
            (WORKER, worker),
            (PREFILL_WORKER, self.prefill_worker.map(Into::into)),
            (DECISION, decision),
            (HELD_MS, held),
            (ATTEMPTS, attempts),
        ];
        values.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }

    pub fn comments(&self) -> Vec<u8> {
        let line = |(name, value): (HeaderName, HeaderValue)| {
            [b": ", name.as_str().as_bytes(), b": ", value.as_bytes(), b"\n"].concat()
        };
        self.headers().flat_map(line).chain([b'\n']).collect()
    }

    pub fn read_headers(&mut self, headers: &HeaderMap) {
        for (name, value) in headers {
            self.read(name.as_str(), value.to_str().unwrap_or_default());
        }
    }

    /// `comment` is a line less its colon.
    pub(super) fn read_comment(&mut self, comment: &[u8]) {
        if let Some((name, value)) = str::from_utf8(comment).unwrap_or_default().split_once(':') {
            self.read(name.trim(), value.trim());
        }
    }

    /// The first word on each counts, which behind two routers is the nearer one's.
    fn read(&mut self, name: &str, value: &str) {
        if name == WORKER && self.worker.is_none() {
            self.worker = value.parse::<u16>().ok().map(usize::from);
        } else if name == PREFILL_WORKER && self.prefill_worker.is_none() {
            self.prefill_worker = value.parse::<u16>().ok().map(usize::from);
        } else if name == DECISION && self.decision.is_none() && value.len() <= MAX_DECISION_BYTES {
            self.decision = Some(value.to_owned().into());
        } else if name == HELD_MS && self.held.is_zero() {
            self.held = Duration::from_millis(value.parse().unwrap_or(0));
        } else if name == ATTEMPTS && self.retries == 0 {
            self.retries = value.parse::<u16>().unwrap_or(0).saturating_sub(1).into();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::ReplyWatcher;

    #[test]
    fn it_reads_back_from_its_headers_and_from_its_comments_which_are_no_event() {
        let held = Duration::from_millis(1500);
        let placement = Placement {
            worker: Some(3),
            prefill_worker: Some(1),
            decision: Some("moved".into()),
            held,
            retries: 2,
        };
        let mut from_headers = Placement::default();
        from_headers.read_headers(&placement.headers().collect());
        let mut watcher = ReplyWatcher::reading(false);
        watcher.feed(&[b": keep-alive\n\n", &placement.comments()[..]].concat());
        assert_eq!([&from_headers, &watcher.progress().placement], [&placement; 2]);
        assert_eq!(watcher.progress().events, 0);
    }
}
