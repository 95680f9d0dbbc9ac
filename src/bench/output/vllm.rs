//! A trial under the key names of `vllm bench serve`, and with their meanings: its clock starts
//! when a request is sent, and its percentiles are interpolated.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::bench::row::Row;
use crate::bench::summary::Summary;
use crate::bench::trial::Trial;
use crate::bench::{ArrivalKind, Bench};
use crate::formats::summary::Samples;
use crate::wire::Api;

fn ttft_ms(row: &Row) -> Option<f64> {
    Some(row.ttft_ms? - row.lag_ms)
}

/// The most that any whole second has, of amounts that each have their second.
fn busiest_second(amounts: impl Iterator<Item = (u64, f64)>) -> u64 {
    let mut totals = BTreeMap::<u64, f64>::new();
    amounts.for_each(|(second, amount)| *totals.entry(second).or_default() += amount);
    totals.into_values().fold(0.0, f64::max).round() as u64
}

/// Usage doesn't say which events had several tokens, so each gets an equal share.
fn tokens_by_second(row: &Row) -> impl Iterator<Item = (u64, f64)> {
    let events = row.token_times_s.len() as f64;
    let each = row.output_tokens.map_or(1.0, |tokens| f64::from(tokens) / events);
    row.token_times_s.iter().map(move |&time| (time as u64, each))
}

impl Bench {
    pub(super) fn as_vllm_has_it(&self, trial: &Trial, summary: &Summary) -> Value {
        let each =
            |field: &dyn Fn(&Row) -> Value| -> Value { trial.rows.iter().map(field).collect() };
        let succeeded = || trial.rows.iter().filter(|row| row.error.is_none());
        let backend = if self.prompts.api == Api::Chat { "openai-chat" } else { "openai" };
        let mut results = json!({
            "date": jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S").to_string(),
            "source": self.source,
            "endpoint_type": backend,
            "backend": backend,
            "label": null,
            "model_id": self.prompts.model,
            "tokenizer_id": null,
            "num_prompts": self.requests,
            "request_rate": trial.rate.map_or(json!("inf"), Value::from),
            "burstiness": if self.arrivals.kind == ArrivalKind::Even { json!("inf") } else { json!(self.arrivals.burstiness) },
            "max_concurrency": self.arrivals.concurrency,
            "duration": summary.duration_s,
            "completed": summary.completed,
            "failed": summary.failed,
            "total_input_tokens": summary.total_input_tokens,
            "total_output_tokens": summary.total_output_tokens,
            "request_throughput": summary.throughput_rps,
            "request_goodput": summary.slo.and_then(|slo| slo.goodput_rps),
            "output_throughput": summary.decode_tps,
            "total_token_throughput": summary.input_and_output_tps,
            "input_lens": each(&|row| json!(row.prompt_tokens)),
            "output_lens": each(&|row| json!(row.output_tokens)),
            "ttfts": each(&|row| json!(ttft_ms(row).map(|millis| millis / 1000.0))),
            "itls": each(&|row| row.itl_ms.iter().map(|millis| millis / 1000.0).collect()),
            "latencies": each(&|row| json!(row.sent_to_end_ms() / 1000.0)),
            "start_times": each(&|row| json!(row.sent_s)),
            "queue_times": each(&|row| json!(row.lag_ms / 1000.0)),
            "generated_texts": each(&|row| json!(row.text)),
            "errors": each(&|row| json!(row.error.as_ref().map_or("", |error| &error.message))),
            "max_output_tokens_per_s": busiest_second(succeeded().flat_map(tokens_by_second)),
            "max_concurrent_requests": busiest_second(succeeded().flat_map(|row| row.sent_s as u64..=row.end_s as u64).map(|second| (second, 1.0))),
            "rtfx": null,
        });
        let ttft: Samples = succeeded().filter_map(ttft_ms).collect();
        let latencies = [
            ("ttft", &ttft),
            ("tpot", &summary.tpot_ms.samples),
            ("itl", &summary.itl_ms.samples),
            ("e2el", &summary.sent_to_end_ms.samples),
        ];
        for (name, samples) in latencies {
            let [p50, p90, p99] = [0.5, 0.9, 0.99].map(|share| samples.interpolated(share));
            for (figure, value) in [
                ("mean", samples.mean()),
                ("median", p50),
                ("std", samples.deviation()),
                ("p50", p50),
                ("p90", p90),
                ("p99", p99),
            ] {
                results[format!("{figure}_{name}_ms")] = json!(value);
            }
        }
        results
    }
}
