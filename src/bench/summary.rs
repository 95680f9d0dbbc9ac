//! The figures of one trial, or of several pooled.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Bench;
use super::row::Row;
use super::trial::Trial;
use crate::formats::summary::{Samples, ratio};
use crate::run::{Slo, Window, excess_growth};

#[derive(Debug, Clone, Serialize)]
pub(super) struct Distribution {
    pub n: usize,
    pub mean: Option<f64>,
    pub std: Option<f64>,
    pub min: Option<f64>,
    pub p25: Option<f64>,
    pub p50: Option<f64>,
    pub p75: Option<f64>,
    pub p90: Option<f64>,
    pub p95: Option<f64>,
    pub p99: Option<f64>,
    pub max: Option<f64>,
    #[serde(skip)]
    pub samples: Samples,
}

impl FromIterator<f64> for Distribution {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let samples: Samples = values.into_iter().collect();
        let [min, p25, p50, p75, p90, p95, p99, max] =
            [0, 25, 50, 75, 90, 95, 99, 100].map(|p| samples.percentile(p));
        let n = samples.values().len();
        let mean = samples.mean();
        let std = samples.deviation();
        Self { n, mean, std, min, p25, p50, p75, p90, p95, p99, max, samples }
    }
}

/// Failed requests are among those judged, and count as wrong.
#[derive(Debug, Clone, Copy, Serialize)]
pub(super) struct Score {
    pub judged: usize,
    pub right: usize,
    pub share: f64,
}

impl Score {
    fn of(rows: &[&Row], verdict: fn(&Row) -> Option<bool>) -> Option<Self> {
        let verdicts = || rows.iter().filter_map(|row| verdict(row));
        let judged = verdicts().count();
        let right = verdicts().filter(|&right| right).count();
        Some(Self { judged, right, share: ratio(right as f64, judged as f64)? })
    }
}

#[derive(Debug, Clone, Copy, Serialize)]
pub(super) struct SloResult {
    #[serde(flatten)]
    pub slo: Slo,
    pub passed: usize,
    pub pass_rate: f64,
    pub keeps_up: bool,
    pub feasible: bool,
    pub goodput_rps: Option<f64>,
}

/// Distributions and token totals are of the requests that succeeded.
#[derive(Debug, Clone, Serialize)]
pub(super) struct Summary {
    pub completed: usize,
    pub failed: usize,
    pub errors: BTreeMap<String, usize>,
    pub duration_s: f64,
    pub total_input_tokens: Option<u64>,
    pub total_cached_tokens: Option<u64>,
    pub total_output_tokens: Option<u64>,
    pub throughput_rps: Option<f64>,
    pub decode_tps: Option<f64>,
    pub input_and_output_tps: Option<f64>,
    pub decode_tps_per_client: Option<f64>,
    pub slo: Option<SloResult>,
    pub accuracy: Option<Score>,
    pub schema_validity: Option<Score>,
    pub ttft_ms: Distribution,
    pub tpot_ms: Distribution,
    pub itl_ms: Distribution,
    pub last_itl_ms: Distribution,
    pub longest_itl_ms: Distribution,
    pub sent_to_end_ms: Distribution,
    pub e2e_ms: Distribution,
    pub lag_ms: Distribution,
    pub prompt_tokens: Distribution,
    pub output_tokens: Distribution,
    pub request_output_tps: Distribution,
    pub characters: Distribution,
}

/// Beyond what is allowed. A closed loop has no queue that could grow.
fn growth_of_waits(trial: &Trial) -> Option<f64> {
    let window =
        trial.rate.and(trial.rows.last()).map(|last| Window { start: 0.0, end: last.due_s })?;
    let waits = trial.rows.iter().filter_map(|row| Some((row.due_s, row.ttft_ms? / 1000.0)));
    excess_growth(waits, window)
}

impl Summary {
    pub fn of(bench: &Bench, trials: &[&Trial]) -> Self {
        let rows: Vec<&Row> = trials.iter().flat_map(|trial| &trial.rows).collect();
        let succeeded = || rows.iter().filter(|row| row.error.is_none());
        let distribution =
            |figure: fn(&Row) -> Option<f64>| succeeded().filter_map(|row| figure(row)).collect();
        let total = |tokens: fn(&Row) -> Option<u32>| {
            succeeded().map(|row| tokens(row).map(u64::from)).sum::<Option<u64>>()
        };
        let duration_s = trials.iter().map(|trial| trial.duration()).sum();
        let per_second = |count: Option<u64>| ratio(count? as f64, duration_s);
        let input = total(|row| row.prompt_tokens);
        let output = total(|row| row.output_tokens);
        let mut errors = BTreeMap::new();
        for error in rows.iter().filter_map(|row| row.error.as_ref()) {
            *errors.entry(error.cause.clone()).or_default() += 1;
        }
        let lag_ms: Distribution = rows.iter().map(|row| row.lag_ms).collect();
        let clients = bench.arrivals.concurrency.map(|clients| clients.min(bench.requests) as f64);
        let whole = trials.iter().all(|trial| trial.rows.len() == bench.requests);
        // A queue that grows meets any limit in a trial that is short enough.
        let keeps_up = trials.iter().filter_map(|trial| growth_of_waits(trial)).sum::<f64>() <= 0.0;
        Self {
            completed: succeeded().count(),
            failed: errors.values().sum(),
            errors,
            duration_s,
            total_input_tokens: input,
            total_cached_tokens: total(|row| row.cached_tokens),
            total_output_tokens: output,
            throughput_rps: per_second(Some(succeeded().count() as u64)),
            decode_tps: per_second(output),
            input_and_output_tps: per_second(
                input.zip(output).map(|(input, output)| input + output),
            ),
            decode_tps_per_client: per_second(output)
                .zip(clients)
                .map(|(rate, clients)| rate / clients),
            slo: bench.slo.zip(Score::of(&rows, |row| row.pass)).map(|(slo, score)| SloResult {
                slo,
                passed: score.right,
                pass_rate: score.share,
                keeps_up,
                // An interrupted trial lacks its slowest requests.
                feasible: whole && keeps_up && score.share >= slo.target,
                goodput_rps: per_second(Some(score.right as u64)),
            }),
            accuracy: Score::of(&rows, |row| row.correct),
            schema_validity: Score::of(&rows, |row| row.valid),
            ttft_ms: distribution(|row| row.ttft_ms),
            tpot_ms: distribution(|row| row.tpot_ms),
            itl_ms: succeeded().flat_map(|row| row.itl_ms.iter().copied()).collect(),
            last_itl_ms: distribution(|row| row.itl_ms.last().copied()),
            longest_itl_ms: distribution(|row| row.itl_ms.iter().copied().reduce(f64::max)),
            sent_to_end_ms: distribution(|row| Some(row.sent_to_end_ms())),
            e2e_ms: distribution(|row| Some(row.e2e_ms)),
            lag_ms,
            prompt_tokens: distribution(|row| row.prompt_tokens.map(f64::from)),
            output_tokens: distribution(|row| row.output_tokens.map(f64::from)),
            request_output_tps: distribution(|row| {
                ratio(1000.0 * f64::from(row.output_tokens?), row.sent_to_end_ms())
            }),
            characters: distribution(|row| Some(row.text.chars().count() as f64)),
        }
    }

    pub fn is_feasible(&self) -> bool {
        self.slo.is_some_and(|slo| slo.feasible)
    }
}
