//! One trial's files and tables.

use std::path::Path;

use serde_json::json;

use super::RESULTS;
use crate::bench::Bench;
use crate::bench::summary::{Distribution, Summary};
use crate::bench::trial::Trial;
use crate::report::Findings;
use crate::report::figure::{Chart, Figure, Panel};
use crate::report::table::{Cell, Table};
use crate::run::{FileError, write_json};

fn distributions(summary: &Summary) -> impl Iterator<Item = (&'static str, &Distribution)> {
    let all = [
        ("TTFT, ms", &summary.ttft_ms),
        ("TPOT, ms", &summary.tpot_ms),
        ("Inter-token gap, ms", &summary.itl_ms),
        ("E2E, ms", &summary.e2e_ms),
        ("Input tokens", &summary.prompt_tokens),
        ("Output tokens", &summary.output_tokens),
        ("Last gap, ms", &summary.last_itl_ms),
        ("Longest gap, ms", &summary.longest_itl_ms),
        ("Generation, ms", &summary.sent_to_end_ms),
        ("Send lag, ms", &summary.lag_ms),
        ("Output tokens/s", &summary.request_output_tps),
        ("Characters", &summary.characters),
    ];
    all.into_iter().filter(|(_, distribution)| distribution.n > 0)
}

fn tables(summary: &Summary) -> Vec<Table> {
    let mut each = Table::new(
        "Each request",
        ["Figure", "mean", "min", "p50", "p75", "p90", "p95", "p99", "max", "n"],
    );
    for (name, s) in distributions(summary) {
        let figures = [s.mean, s.min, s.p50, s.p75, s.p90, s.p95, s.p99, s.max].map(Cell::number);
        each.push(name, figures.into_iter().chain([Cell::count(s.n)]));
    }
    let tokens = |total: Option<u64>| Cell::fixed(total.map(|total| total as f64), 0);
    let totals = [
        ("Completed", Cell::count(summary.completed)),
        ("Failed", Cell::count(summary.failed)),
        ("Duration, s", Cell::Number(summary.duration_s, 2)),
        ("Input tokens", tokens(summary.total_input_tokens)),
        ("Output tokens", tokens(summary.total_output_tokens)),
        ("Requests/s", Cell::number(summary.throughput_rps)),
        ("Output tokens/s", Cell::number(summary.decode_tps)),
        ("Total tokens/s", Cell::number(summary.input_and_output_tps)),
        ("Output tokens/s per client", Cell::number(summary.decode_tps_per_client)),
        ("Goodput, requests/s", Cell::number(summary.slo.and_then(|slo| slo.goodput_rps))),
    ];
    let mut all = Table::new("Totals", ["Figure", "Value"]);
    for (name, cell) in totals.into_iter().filter(|(_, cell)| *cell != Cell::Unknown) {
        all.push(name, [cell]);
    }
    vec![each, all]
}

fn verdict(summary: &Summary) -> Vec<String> {
    let slo = summary.slo.map(|result| {
        let feasible = if result.feasible { "Feasible" } else { "Not feasible" };
        let all = summary.completed + summary.failed;
        let growth = if result.keeps_up { "" } else { " The wait for a first token kept growing." };
        format!(
            "{feasible}: {} of {all} passed ({:.1}%), against {}.{growth}",
            result.passed,
            100.0 * result.pass_rate,
            result.slo
        )
    });
    let scores =
        [("Accuracy", summary.accuracy), ("Valid against their schema", summary.schema_validity)];
    let scores = scores.into_iter().filter_map(|(name, score)| {
        score.map(|score| {
            format!("{name}: {:.1}% ({} of {}).", 100.0 * score.share, score.right, score.judged)
        })
    });
    slo.into_iter().chain(scores).collect()
}

fn histograms(title: String, summary: &Summary) -> Figure {
    let panel = |(name, distribution): (&str, &Distribution)| Panel {
        title: name.to_owned(),
        x_label: String::new(),
        y_label: "count".to_owned(),
        chart: Chart::histogram(distribution.samples.values()),
    };
    Figure {
        title,
        legend: Vec::new(),
        panels: distributions(summary).take(6).map(panel).collect(),
    }
}

impl Bench {
    pub(in crate::bench) fn write_trial(
        &self,
        trial: &Trial,
        folder: &Path,
        with_figures: bool,
    ) -> Result<Findings, FileError> {
        let summary = Summary::of(self, &[trial]);
        let complete = trial.rows.len() == self.requests;
        let mut results = self.preamble(complete);
        let workload = &mut results["workload"];
        workload["rate"] = json!(trial.rate);
        if trial.rate.is_none() {
            workload["arrival"] = json!("closed_loop");
        }
        workload["last_due_s"] = json!(trial.rows.last().map(|row| row.due_s));
        workload["prompts_sha256"] = json!(trial.prompts_sha256);
        results["summary"] = json!(summary);
        results["requests"] = json!(trial.rows);
        write_json(&folder.join(RESULTS), &results)?;
        write_json(&folder.join("vllm-bench.json"), &self.as_vllm_has_it(trial, &summary))?;

        let pace = [
            trial.rate.map(|rate| format!(", {rate} per second")),
            self.arrivals.concurrency.map(|most| format!(", {most} at once")),
        ];
        let headline = self.headline(complete) + &pace.into_iter().flatten().collect::<String>();
        if with_figures {
            histograms(headline.clone(), &summary).save(&folder.join("figs"), "histograms")?;
        }
        Ok(Findings {
            tables: tables(&summary),
            verdict: verdict(&summary),
            warnings: self.warnings(&summary),
            ..Findings::titled(headline)
        })
    }
}
