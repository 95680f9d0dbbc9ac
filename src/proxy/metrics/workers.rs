//! The series of single workers.
//!
//! The exporter can't remove a series, so these are kept beside each worker and rendered afresh at
//! every scrape. They vanish when the worker does.

use std::sync::atomic::{AtomicU64, Ordering};

use metrics::Label;
use strum::VariantArray;

use super::page::Page;
use crate::proxy::exchange::Ending;
use crate::proxy::status::WorkerStatus;
use crate::routing::{Standing, Usage};

#[derive(Debug, Default)]
pub(in crate::proxy) struct WorkerCounts {
    endings: [AtomicU64; Ending::VARIANTS.len()],
    prompt_tokens: AtomicU64,
    output_tokens: AtomicU64,
    cached_tokens: AtomicU64,
    predicted_cached_tokens: AtomicU64,
}

impl WorkerCounts {
    pub fn ended(&self, ending: Ending) {
        self.endings[ending as usize].fetch_add(1, Ordering::Relaxed);
    }

    pub fn of(&self, ending: Ending) -> u64 {
        self.endings[ending as usize].load(Ordering::Relaxed)
    }

    pub fn served(&self, predicted_hit: u32, usage: Usage) {
        for (total, tokens) in [
            (&self.prompt_tokens, usage.prompt_tokens),
            (&self.output_tokens, usage.output_tokens),
            (&self.cached_tokens, usage.cached_tokens),
            // Only where the prompt is counted too, so that one can be divided by the other.
            (&self.predicted_cached_tokens, usage.prompt_tokens.and(Some(predicted_hit))),
        ] {
            total.fetch_add(tokens.unwrap_or(0).into(), Ordering::Relaxed);
        }
    }

    fn render(&self, page: &Page, labels: &[Label]) {
        for &ending in Ending::VARIANTS {
            let labels = [labels, &[Label::new("outcome", <&str>::from(ending))]].concat();
            page.counter(("warmlane_requests_total", "Attempts that have ended."), &labels)
                .absolute(self.of(ending));
        }
        for (family, total) in [
            (
                ("warmlane_prompt_tokens_total", "Prompt tokens, as replies report them."),
                &self.prompt_tokens,
            ),
            (
                (
                    "warmlane_output_tokens_total",
                    "Generated tokens, as replies report them or else by their events.",
                ),
                &self.output_tokens,
            ),
            (
                ("warmlane_cached_tokens_total", "Cached prompt tokens, as replies report them."),
                &self.cached_tokens,
            ),
            (
                (
                    "warmlane_predicted_cached_tokens_total",
                    "Cached prompt tokens, as the router expected them.",
                ),
                &self.predicted_cached_tokens,
            ),
        ] {
            page.counter(family, labels).absolute(total.load(Ordering::Relaxed));
        }
    }
}

pub(super) fn render(page: &Page, status: &WorkerStatus) {
    let labels =
        &[Label::new("worker", status.index.to_string()), Label::new("url", status.url.clone())];
    status.worker.counts.render(page, labels);
    status.worker.kv.render(page, labels);
    for (family, value) in [
        (
            ("warmlane_worker_serving", "1 if the worker is given requests, 0 in any other state."),
            Some(f64::from(status.standing == Standing::Serving)),
        ),
        (
            ("warmlane_in_flight_requests", "Requests booked on the worker."),
            Some(status.in_flight_requests.into()),
        ),
        (
            (
                "warmlane_unseen_requests",
                "Requests that the worker reports beyond those booked on it.",
            ),
            Some(status.unseen_requests.into()),
        ),
        (
            (
                "warmlane_pending_prefill_tokens",
                "Uncached prompt tokens that await their first token.",
            ),
            Some(status.pending_prefill_tokens as f64),
        ),
        (
            ("warmlane_decoding_tokens", "Prompt tokens of the requests that are decoding."),
            Some(status.decoding_tokens as f64),
        ),
        (
            ("warmlane_indexed_tokens", "Tokens that the worker is thought to have cached."),
            Some(status.indexed_tokens as f64),
        ),
        (
            ("warmlane_kv_tokens", "The size of the worker's KV pool."),
            Some(status.kv_tokens.into()),
        ),
        (
            (
                "warmlane_engine_kv_usage_ratio",
                "The share of the KV pool held by live requests, as the engine reports it.",
            ),
            status.engine_kv_usage_ratio,
        ),
        (
            ("warmlane_gpu_utilization_ratio", "The mean utilisation of the worker's GPUs."),
            status.gpu.utilization.map(|percent| percent / 100.0),
        ),
        (
            ("warmlane_gpu_memory_used_bytes", "Memory in use on the worker's GPUs."),
            status.gpu.memory_bytes.map(|bytes| bytes as f64),
        ),
    ] {
        page.gauge(family, labels, value);
    }
}
