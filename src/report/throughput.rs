//! Tokens per second, of a run or of one worker.

use serde::Serialize;

use crate::run::{Record, Window};

#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct Throughput {
    pub decode_tps: Option<f64>,
    pub prefill_tps: Option<f64>,
    pub total_tps: Option<f64>,
    pub total_output_tokens: Option<u64>,
    pub total_new_prefill_tokens: Option<u64>,
}

impl Throughput {
    /// A total is unknown if any request's part of it is.
    pub(super) fn of(succeeded: &[&Record], window: Option<Window>) -> Self {
        let total = |tokens: fn(&Record) -> Option<u32>| -> Option<u64> {
            succeeded.iter().map(|record| tokens(record).map(u64::from)).sum()
        };
        let output = total(|record| record.output_tokens);
        let prefill = total(|r| Some(r.input_tokens().saturating_sub(r.cached_tokens?)));
        let rate = |tokens: Option<u64>| window?.rate(tokens? as f64);
        Self {
            decode_tps: rate(output),
            prefill_tps: rate(prefill),
            total_tps: rate(output).zip(rate(prefill)).map(|(decode, prefill)| decode + prefill),
            total_output_tokens: output,
            total_new_prefill_tokens: prefill,
        }
    }
}
