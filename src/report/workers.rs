//! A run's figures for each worker, and how unevenly they are spread.

use std::collections::BTreeMap;

use serde::Serialize;

use super::throughput::Throughput;
use crate::formats::summary::{Samples, ratio};
use crate::run::{GpuSample, Record, Run, Source, Window, WorkerTotals};

#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct WorkerReport {
    pub n: Option<usize>,
    pub decode_tps: Option<f64>,
    pub prefill_tps: Option<f64>,
    pub ttft_p90_ms: Option<f64>,
    pub gpu_util_mean: Option<f64>,
    pub gpu_util_max: Option<f64>,
    pub gpu_mem_max_mb: Option<f64>,
    /// For a modelled worker, the share of the window in which it had a request.
    pub busy_share: Option<f64>,
}

/// Ratios are of the most to the least, and `None` if the least is 0.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Spread {
    pub n_ratio: Option<f64>,
    pub ttft_p90_ratio: Option<f64>,
    pub gpu_util_ratio: Option<f64>,
    pub gpu_util_min: Option<f64>,
    pub gpu_util_max: Option<f64>,
}

impl Spread {
    pub(super) fn of(workers: &BTreeMap<usize, WorkerReport>) -> Self {
        let across = |figure: fn(&WorkerReport) -> Option<f64>| -> Samples {
            workers.values().filter_map(figure).collect()
        };
        let most_to_least = |samples: &Samples| ratio(samples.max()?, samples.min()?);
        let utilization = across(|worker| worker.gpu_util_mean);
        Self {
            n_ratio: most_to_least(&across(|worker| worker.n.map(|n| n as f64))),
            ttft_p90_ratio: most_to_least(&across(|worker| worker.ttft_p90_ms)),
            gpu_util_ratio: most_to_least(&utilization),
            gpu_util_min: utilization.min(),
            gpu_util_max: utilization.max(),
        }
    }
}

/// What a run shows of one worker.
#[derive(Debug, Default)]
pub(super) struct WorkerRecords<'a> {
    pub records: Vec<&'a Record>,
    /// The split requests whose prompts it computed.
    pub prefills: Vec<&'a Record>,
    pub gpu: Vec<&'a GpuSample>,
}

/// Every worker, idle ones included, with its GPU readings inside the window.
pub(super) fn by_worker(run: &Run, window: Option<Window>) -> BTreeMap<usize, WorkerRecords<'_>> {
    let mut shares: BTreeMap<usize, WorkerRecords<'_>> = (0..run.info.settings.all_workers())
        .map(|worker| (worker, WorkerRecords::default()))
        .collect();
    for record in &run.records {
        if let Some(worker) = record.worker {
            shares.entry(worker).or_default().records.push(record);
        }
        if let Some(worker) = record.prefill_worker {
            shares.entry(worker).or_default().prefills.push(record);
        }
    }
    let inside = |sample: &&GpuSample| window.is_some_and(|w| w.contains(sample.time_s));
    for sample in run.gpu.iter().filter(inside) {
        shares.entry(sample.worker).or_default().gpu.push(sample);
    }
    shares
}

impl WorkerRecords<'_> {
    /// When each request was with the worker. A split one is with both until its first token.
    pub fn stays(&self) -> impl Iterator<Item = (f64, f64)> {
        let until = |one: &Record, end: f64| ((one.sent_s + one.held_ms / 1000.0).min(end), end);
        let whole = self.records.iter().map(move |one| until(one, one.end_s));
        whole.chain(
            self.prefills.iter().map(move |one| until(one, one.first_token_s.unwrap_or(one.end_s))),
        )
    }

    /// The stays, with those that overlap joined.
    pub fn busy_periods(&self) -> Vec<(f64, f64)> {
        let mut periods: Vec<_> = self.stays().collect();
        periods.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        periods.dedup_by(|next, period| {
            let overlaps = next.0 <= period.1;
            if overlaps {
                period.1 = period.1.max(next.1);
            }
            overlaps
        });
        periods
    }

    fn traffic(&self, window: Option<Window>, source: Source) -> WorkerReport {
        let succeeded: Vec<_> = self.records.iter().copied().filter(|r| r.is_ok()).collect();
        let local = succeeded.iter().filter(|one| one.prefill_worker.is_none());
        let remote = self.prefills.iter().filter(|one| one.is_ok());
        let prefilled = Vec::from_iter(local.chain(remote.clone()).copied());
        let ttft: Samples = succeeded.iter().filter_map(|record| record.ttft_ms()).collect();
        let busy = self.busy_periods().iter().fold(0.0, |sum, (from, to)| sum + to - from);
        WorkerReport {
            n: Some(succeeded.len() + remote.count()),
            decode_tps: Throughput::of(&succeeded, window).decode_tps,
            prefill_tps: Throughput::of(&prefilled, window).prefill_tps,
            ttft_p90_ms: ttft.percentile(90),
            busy_share: if source == Source::Live {
                None
            } else {
                window.and_then(|w| w.rate(busy))
            },
            ..WorkerReport::default()
        }
    }
}

fn traffic_from_counters(totals: WorkerTotals, window: Option<Window>) -> WorkerReport {
    let rate = |tokens: Option<f64>| window?.rate(tokens?);
    WorkerReport {
        n: totals.requests.map(|requests| requests as usize),
        decode_tps: rate(totals.output_tokens),
        prefill_tps: rate(totals.new_prefill_tokens),
        ..WorkerReport::default()
    }
}

pub(super) fn per_worker(run: &Run, window: Option<Window>) -> BTreeMap<usize, WorkerReport> {
    let report = |(index, share): (usize, WorkerRecords<'_>)| {
        let traffic = match &run.info.worker_totals {
            Some(totals) => {
                traffic_from_counters(totals.get(index).copied().unwrap_or_default(), window)
            }
            None => share.traffic(window, run.info.source),
        };
        let utilization: Samples =
            share.gpu.iter().filter_map(|sample| sample.utilization_percent).collect();
        let report = WorkerReport {
            gpu_util_mean: utilization.mean(),
            gpu_util_max: utilization.max(),
            gpu_mem_max_mb: share
                .gpu
                .iter()
                .filter_map(|sample| sample.memory_mib)
                .reduce(f64::max),
            ..traffic
        };
        (index, report)
    };
    by_worker(run, window).into_iter().map(report).collect()
}
