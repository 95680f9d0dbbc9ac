//! Picks a few values out of a reply that isn't streamed, in bounded memory.

use memchr::memmem;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Api;
use super::event::{Event, FinishReason, WireUsage};
use super::fault::fault_in;
use super::progress::{Phase, Progress};

/// How much is kept from the reply's start, and after a key.
const KEPT_BYTES: usize = 2048;

/// What follows the last use of a key. Inside a reply's text the key's quotes would be escaped.
#[derive(Debug)]
struct LastValue {
    key: &'static [u8],
    /// The end of the last read, in which the key may have begun.
    carried: Vec<u8>,
    after: Option<Vec<u8>>,
}

impl LastValue {
    fn of(key: &'static str) -> Self {
        Self { key: key.as_bytes(), carried: Vec::new(), after: None }
    }

    fn feed(&mut self, bytes: &[u8]) {
        let key = self.key;
        let carried = self.carried.len();
        self.after.iter_mut().for_each(|kept| keep_some(kept, bytes));
        self.carried.extend(bytes.iter().take(key.len() - 1));
        let across_reads = || memmem::find(&self.carried, key).map(|at| at + key.len() - carried);
        if let Some(end) = memmem::rfind(bytes, key).map(|at| at + key.len()).or_else(across_reads)
        {
            keep_some(self.after.insert(Vec::new()), &bytes[end..]);
        }
        self.carried.truncate(carried);
        self.carried.extend(&bytes[bytes.len().saturating_sub(key.len())..]);
        self.carried.drain(..self.carried.len().saturating_sub(key.len() - 1));
    }

    fn value<T: DeserializeOwned>(&self) -> Option<T> {
        value_after_key(self.after.as_deref()?)
    }
}

fn keep_some(kept: &mut Vec<u8>, bytes: &[u8]) {
    kept.extend_from_slice(&bytes[..bytes.len().min(KEPT_BYTES - kept.len())]);
}

fn value_after_key<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Option<T> {
    let value = text.trim_ascii_start().strip_prefix(b":")?;
    T::deserialize(&mut serde_json::Deserializer::from_slice(value)).ok()
}

#[derive(Debug)]
pub(super) struct PlainReply {
    api: Api,
    start: Vec<u8>,
    usage: LastValue,
    ending: LastValue,
    /// SGLang's `/generate` has its counts apart, among lists that may be long.
    counts: Option<Box<[LastValue; 3]>>,
}

impl PlainReply {
    pub fn of(api: Api) -> Self {
        let ending = match api {
            Api::Messages => "\"stop_reason\"",
            Api::Responses => "\"status\"",
            _ => "\"finish_reason\"",
        };
        let counts = ["\"prompt_tokens\"", "\"cached_tokens\"", "\"completion_tokens\""];
        Self {
            api,
            start: Vec::new(),
            usage: LastValue::of("\"usage\""),
            ending: LastValue::of(ending),
            counts: (api == Api::Generate).then(|| Box::new(counts.map(LastValue::of))),
        }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        keep_some(&mut self.start, bytes);
        let counts = self.counts.iter_mut().flat_map(|counts| counts.iter_mut());
        counts.chain([&mut self.usage, &mut self.ending]).for_each(|value| value.feed(bytes));
    }

    pub fn finish(&self, progress: &mut Progress) {
        let usage = &mut progress.usage;
        if let Some(counts) = &self.counts {
            [usage.prompt_tokens, usage.cached_tokens, usage.output_tokens] =
                counts.each_ref().map(LastValue::value);
        }
        self.usage.value::<WireUsage>().inspect(|given| given.update(usage));
        let id =
            if self.api == Api::Responses { memmem::find(&self.start, b"\"id\"") } else { None };
        progress.response_id = id.and_then(|at| value_after_key(&self.start[at + 4..]));
        if self.api == Api::Other {
            progress.phase = Phase::Begun;
            return;
        }
        let ending = self.ending.value::<FinishReason>();
        ending.iter().for_each(|reason| reason.note_in(progress));
        if progress.usage.prompt_tokens.is_none() && self.holds_an_error() {
            progress.fault = Some(fault_in(&self.start));
        }
        // These two APIs have no word for an abort, and show one that came at once only so.
        let says_why = ending.is_some() && self.api != Api::Responses;
        let made_nothing =
            self.api.generates() && progress.usage.output_tokens == Some(0) && !says_why;
        if !made_nothing && !matches!(self.start.trim_ascii(), b"" | b"{}" | b"null") {
            progress.phase = Phase::Begun;
        }
    }

    fn holds_an_error(&self) -> bool {
        match serde_json::from_slice::<Event<'_>>(&self.start) {
            Ok(whole) => whole.is_error(),
            // It is cut off, so only its first key can be judged.
            Err(_) => {
                let members = self.start.trim_ascii_start().strip_prefix(b"{").unwrap_or_default();
                let error = members.trim_ascii_start().strip_prefix(b"\"error\"");
                error.is_some_and(|rest| value_after_key(rest) != Some(Value::Null))
            }
        }
    }
}
