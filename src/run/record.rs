//! What is kept of each request, and of each reading of a GPU.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Slo;
use crate::routing::MissCause;
use crate::trace::{Label, is_zero};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RequestError {
    /// A word that requests which failed alike have in common.
    pub cause: String,
    pub message: String,
}

impl RequestError {
    /// An error that a server gave with a status or, once that had been sent, as an event.
    pub fn reported(status: Option<u16>, message: String) -> Self {
        let cause = status.map_or_else(|| "error_event".to_owned(), |code| format!("http_{code}"));
        Self { cause, message }
    }

    pub fn timeout(waited: Duration) -> Self {
        Self {
            cause: "timeout".to_owned(),
            message: format!("the server sent no token for {waited:?} (--token-timeout-secs)"),
        }
    }
}

/// Times in seconds count from the run's start.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// Its place in the trace, in timestamp order.
    pub index: usize,
    pub chat_id: Label,
    /// Sessions are numbered in order of their first request.
    pub session: usize,
    pub turn: u32,
    /// The index of the turn that it follows.
    pub parent: Option<usize>,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub priority: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<Arc<str>>,
    /// The worker of its last attempt.
    pub worker: Option<usize>,
    /// The worker that computed its prompt, if that was another. `cached_tokens` is then its hit.
    pub prefill_worker: Option<usize>,
    /// How many times the router sent it to a worker. Runs of 0.2.0 and earlier don't say.
    #[serde(default)]
    pub attempts: u32,
    pub decision: Option<std::borrow::Cow<'static, str>>,
    /// When the dispatch mode said to send it. Latencies count from here.
    pub due_s: f64,
    pub sent_s: f64,
    /// How long the router held it.
    pub held_ms: f64,
    pub first_token_s: Option<f64>,
    pub last_token_s: Option<f64>,
    pub end_s: f64,
    /// As the trace has it. The next three are as the engine reported them.
    pub input_length: u32,
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
    pub miss_cause: Option<MissCause>,
    /// The tokens computed for that cause. `None` if the hit is unknown.
    pub recomputed_tokens: Option<u32>,
    /// Only a simulation knows these two.
    pub split_ms: Option<Split>,
    pub preemptions: Option<u32>,
    /// The hit and the latencies that it would have alone on a worker that forgot nothing.
    pub best_cached_tokens: u32,
    pub floor_ttft_ms: Option<f64>,
    pub floor_e2e_ms: Option<f64>,
    pub error: Option<RequestError>,
}

impl Record {
    pub fn is_ok(&self) -> bool {
        self.error.is_none()
    }

    pub fn ttft_ms(&self) -> Option<f64> {
        Some((self.first_token_s? - self.due_s) * 1000.0)
    }

    pub fn e2e_ms(&self) -> f64 {
        (self.end_s - self.due_s) * 1000.0
    }

    fn decoding(&self) -> Decoding {
        let span = self.first_token_s.zip(self.last_token_s).map(|(first, last)| last - first);
        Decoding { span_ms: span.map(|span| span * 1000.0), output_tokens: self.output_tokens }
    }

    pub fn tpot_ms(&self) -> Option<f64> {
        self.decoding().tpot_ms()
    }

    pub fn meets(&self, slo: Slo) -> bool {
        self.is_ok() && slo.is_met(self.ttft_ms(), self.decoding())
    }

    pub fn input_tokens(&self) -> u32 {
        self.prompt_tokens.unwrap_or(self.input_length)
    }
}

/// The parts that a request's latency is the sum of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Split {
    pub hold: f64,
    pub queue: f64,
    pub prefill: f64,
    pub decode: f64,
    pub stall: f64,
    /// In attempts that failed, and lost to a worker that hung or was slow.
    pub fault: f64,
}

impl Split {
    /// As sentences have them, in the order of `parts`.
    pub const NAMES: [&str; 6] =
        ["holds", "engine queues", "prefill", "decode", "stalls", "faults"];

    pub fn parts(self) -> [f64; 6] {
        [self.hold, self.queue, self.prefill, self.decode, self.stall, self.fault]
    }

    /// `None` if there are none.
    pub fn mean(splits: impl Iterator<Item = Self>) -> Option<Self> {
        let (mut sums, mut count) = ([0.0; 6], 0.0);
        for split in splits {
            sums.iter_mut().zip(split.parts()).for_each(|(sum, part)| *sum += part);
            count += 1.0;
        }
        let [hold, queue, prefill, decode, stall, fault] = sums.map(|sum| sum / count);
        (count > 0.0).then_some(Self { hold, queue, prefill, decode, stall, fault })
    }
}

/// A reply from its first token to its last.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Decoding {
    pub span_ms: Option<f64>,
    pub output_tokens: Option<u32>,
}

impl Decoding {
    /// A reply of one token has none.
    pub fn tpot_ms(self) -> Option<f64> {
        let gaps = self.output_tokens?.checked_sub(1).filter(|&gaps| gaps > 0)?;
        Some(self.span_ms? / f64::from(gaps))
    }
}

/// To the microsecond, which keeps records short.
pub(crate) fn seconds(time: Duration) -> f64 {
    (time.as_secs() as f64 * 1e6 + f64::from(time.subsec_micros())) / 1e6
}

pub(crate) fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct GpuSample {
    pub time_s: f64,
    pub worker: usize,
    pub utilization_percent: Option<f64>,
    pub memory_mib: Option<f64>,
}
