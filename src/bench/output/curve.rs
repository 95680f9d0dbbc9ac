//! The files and tables of trials at several rates.

use serde::Serialize;
use serde_json::json;

use super::RESULTS;
use crate::bench::summary::{Distribution, Summary};
use crate::bench::trial::Trial;
use crate::bench::{Bench, Goal, OperatingPoint};
use crate::report::Findings;
use crate::report::figure::{Chart, Figure, Line, Panel, Pen, Scale};
use crate::report::table::{Cell, Table};
use crate::run::{FileError, write_json};

/// One rate's trials, pooled.
#[derive(Debug, Serialize)]
struct Point {
    rate: f64,
    repeats: usize,
    /// Of the trials' own means.
    repeat_ttft_ms: Distribution,
    repeat_tpot_ms: Distribution,
    /// Rate times mean E2E, by Little's law.
    requests_in_flight: Option<f64>,
    distance: Option<f64>,
    summary: Summary,
}

type Column = (&'static str, fn(&Point) -> Option<f64>);

const COLUMNS: [Column; 11] = [
    ("TTFT mean, ms", |point| point.summary.ttft_ms.mean),
    ("TTFT p90, ms", |point| point.summary.ttft_ms.p90),
    ("TPOT mean, ms", |point| point.summary.tpot_ms.mean),
    ("E2E p90, ms", |point| point.summary.e2e_ms.p90),
    ("Completed/s", |point| point.summary.throughput_rps),
    ("SLO met, %", |point| Some(100.0 * point.summary.slo?.pass_rate)),
    ("In flight", |point| point.requests_in_flight),
    ("TPOT p90, ms", |point| point.summary.tpot_ms.p90),
    ("Repeats' TTFT std", |point| (point.repeats > 1).then_some(point.repeat_ttft_ms.std?)),
    ("Repeats' TPOT std", |point| (point.repeats > 1).then_some(point.repeat_tpot_ms.std?)),
    ("Distance, %", |point| Some(100.0 * point.distance?)),
];

fn measured(points: &[Point]) -> impl Iterator<Item = Column> {
    COLUMNS.into_iter().filter(|(_, read)| points.iter().any(|point| read(point).is_some()))
}

fn table(points: &[Point]) -> Table {
    let header =
        ["Rate", "Repeats", "Failed"].into_iter().chain(measured(points).map(|(name, _)| name));
    let mut table = Table::new("By requests per second", header);
    for point in points {
        let figures = measured(points).map(|(_, read)| Cell::number(read(point)));
        table.push(
            point.rate,
            [point.repeats, point.summary.failed].map(Cell::count).into_iter().chain(figures),
        );
    }
    table
}

fn figure(title: String, points: &[Point]) -> Figure {
    let panel = |(name, read): Column| {
        let line = Line::new(
            Pen::Series(0),
            points.iter().filter_map(|point| Some((point.rate, read(point)?))).collect(),
        );
        Panel {
            title: name.to_owned(),
            x_label: "requests per second".to_owned(),
            y_label: String::new(),
            chart: Chart::Lines(Scale::Linear, vec![line]),
        }
    };
    Figure { title, legend: Vec::new(), panels: measured(points).take(6).map(panel).collect() }
}

impl Bench {
    fn points(&self, trials: &[Trial], target: Option<OperatingPoint>) -> Vec<Point> {
        let mut trials: Vec<&Trial> =
            trials.iter().filter(|trial| !trial.rows.is_empty()).collect();
        trials.sort_by(|a, b| a.rate.unwrap_or_default().total_cmp(&b.rate.unwrap_or_default()));
        let point = |pooled: &[&Trial]| {
            let rate = pooled[0].rate.unwrap_or_default();
            let summary = Summary::of(self, pooled);
            let each: Vec<Summary> =
                pooled.iter().map(|trial| Summary::of(self, &[trial])).collect();
            Point {
                rate,
                repeats: pooled.len(),
                repeat_ttft_ms: each.iter().filter_map(|trial| trial.ttft_ms.mean).collect(),
                repeat_tpot_ms: each.iter().filter_map(|trial| trial.tpot_ms.mean).collect(),
                requests_in_flight: summary.e2e_ms.mean.map(|millis| rate * millis / 1000.0),
                distance: target.and_then(|target| target.distance(&summary)),
                summary,
            }
        };
        trials.chunk_by(|a, b| a.rate == b.rate).map(point).collect()
    }

    /// Also returns the rate that matches the goal's operating point. An interrupted run has none.
    pub(in crate::bench) fn write_rates(
        &self,
        goal: &Goal,
        trials: &[Trial],
        stopped: bool,
    ) -> Result<(Findings, Option<f64>), FileError> {
        let target = if let Goal::Curve { target, .. } = goal { *target } else { None };
        let points = self.points(trials, target);
        let highest =
            points.iter().rfind(|point| point.summary.is_feasible()).map(|point| point.rate);
        let distances = points.iter().filter_map(|point| Some((point.rate, point.distance?)));
        let nearest = distances.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(rate, _)| rate);
        let (aimed_at, matched) = if stopped { (None, None) } else { (target, nearest) };

        let mut results = self.preamble(!stopped);
        results["highest_feasible_rate"] = json!(highest);
        results["target"] = json!(target);
        results["matched_rate"] = json!(matched);
        results["order"] = trials.iter().map(|trial| trial.rate).collect();
        results["rates"] = json!(points);
        write_json(&self.folder.join(RESULTS), &results)?;
        figure(self.headline(!stopped), &points).save(&self.folder.join("figs"), "rate-curve")?;

        let feasibility = self.slo.map(|slo| match highest {
            None => format!("No rate that was tried is feasible, against {slo}."),
            Some(rate) if points.last().is_some_and(|last| last.rate == rate) => {
                format!("The highest rate tried, {rate} per second, is feasible, against {slo}: try higher rates, or more --requests.")
            }
            Some(rate) => format!("The highest feasible rate is {rate} per second, against {slo}."),
        });
        let matching = aimed_at.map(|OperatingPoint { ttft_ms, tpot_ms }| match matched {
            Some(rate) => format!("{rate} per second is nearest to a mean TTFT of {ttft_ms} ms and TPOT of {tpot_ms} ms."),
            None => "No rate can be chosen, since none completed every request with a TTFT and a TPOT.".to_owned(),
        });
        let warnings = points.iter().flat_map(|point| {
            self.warnings(&point.summary)
                .into_iter()
                .map(|text| format!("at {} a second, {text}", point.rate))
        });
        let findings = Findings {
            tables: vec![table(&points)],
            verdict: feasibility.into_iter().chain(matching).collect(),
            warnings: warnings.collect(),
            ..Findings::titled(self.headline(!stopped))
        };
        Ok((findings, matched))
    }
}
