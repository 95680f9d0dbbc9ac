//! What each figure shows.

use super::comparison::{Comparison, Mode, RunSummary};
use super::curves::{Curves, Grid, first_seconds};
use super::figure::{Bar, BarGroup, Chart, Line, Panel, Pen, Scale};
use super::metric::{self, Metric, Unit};
use super::schema::CLASSES;
use super::tables::class_ttft_ms;
use crate::formats::summary::Samples;
use crate::run::Source;

type Curve = fn(&Curves) -> &Vec<(f64, f64)>;

/// What to divide a metric by for drawing, and the name of the result's unit.
pub(super) fn drawn_unit(metric: Metric) -> (f64, &'static str) {
    match metric.unit {
        Unit::Milliseconds => (1000.0, "seconds"),
        Unit::Seconds => (1.0, "seconds"),
        Unit::Sessions => (1.0, "sessions"),
        Unit::Requests => (1.0, "requests"),
        Unit::Pools => (1.0, "times the pools"),
        Unit::Share => (0.01, "%"),
        Unit::PerSecond => (1.0, "per second"),
    }
}

pub(super) fn panel(title: impl ToString, x_label: &str, y_label: &str, chart: Chart) -> Panel {
    Panel {
        title: title.to_string(),
        x_label: x_label.to_owned(),
        y_label: y_label.to_owned(),
        chart,
    }
}

impl Comparison {
    /// A policy's colour follows from its place in the comparison.
    pub(super) fn pen(&self, policy: &str) -> Pen {
        Pen::Series(self.policies.iter().position(|name| name == policy).unwrap_or_default())
    }

    pub(super) fn legend(&self) -> Vec<(Pen, String)> {
        self.policies.iter().map(|policy| (self.pen(policy), policy.clone())).collect()
    }

    fn by_mode(
        &self,
        bar: impl Fn(&Mode, &str) -> Option<Bar>,
        limit: impl Fn(&Mode) -> Option<f64>,
    ) -> Chart {
        let group = |mode: &Mode| BarGroup {
            label: mode.name.to_string(),
            bars: self.policies.iter().map(|policy| bar(mode, policy)).collect(),
            limit: limit(mode),
        };
        Chart::Bars(self.modes.iter().map(group).collect())
    }

    fn bars(&self, title: &str, metric: Metric, baseline: impl Fn(&Mode) -> Option<f64>) -> Panel {
        let (divisor, unit) = drawn_unit(metric);
        let bar = |mode: &Mode, policy: &str| {
            let estimate = mode.ranking(metric)?.policies.get(policy)?;
            let baseline = baseline(mode)?;
            let drawn = |value: f64| (value - baseline) / divisor;
            let interval = estimate.interval().map(|(low, high)| (drawn(low), drawn(high)));
            Some(Bar { value: drawn(estimate.mean), interval, dots: Vec::new() })
        };
        let limit = |mode: &Mode| {
            Some((mode.limit(metric)? - baseline(mode)?) / divisor).filter(|&y| y > 0.0)
        };
        panel(title, "", unit, self.by_mode(bar, limit))
    }

    fn plain_bars(&self, title: &str, metric: Metric) -> Panel {
        self.bars(title, metric, |_| Some(0.0))
    }

    fn has_gpu_readings(&self) -> bool {
        self.runs().any(|run| run.report.gpu_captured)
    }

    fn utilization(&self) -> Panel {
        let from_gpus = self.has_gpu_readings() || self.info.source == Source::Live;
        let bar = |mode: &Mode, policy: &str| {
            let workers = mode.runs.get(policy)?[0].report.per_worker.values();
            let percent = |worker: &super::workers::WorkerReport| {
                if from_gpus {
                    worker.gpu_util_mean
                } else {
                    worker.busy_share.map(|share| 100.0 * share)
                }
            };
            let dots: Vec<f64> = workers.filter_map(percent).collect();
            Some(Bar { value: Samples::from_iter(dots.clone()).mean()?, interval: None, dots })
        };
        let unit = if from_gpus { "GPU utilisation, %" } else { "% of time with requests" };
        panel("Utilisation per worker", "", unit, self.by_mode(bar, |_| None))
    }

    /// The study's figure.
    pub(super) fn six_panels(&self) -> Vec<Panel> {
        let latencies = [metric::TTFT_MEAN, metric::TTFT_P90, metric::E2E_MEAN, metric::E2E_P90];
        let latencies = latencies.map(|metric| self.plain_bars(&metric.label(), metric));
        let others = [self.plain_bars("Decode tokens", metric::DECODE_TPS), self.utilization()];
        latencies.into_iter().chain(others).collect()
    }

    pub(super) fn limit_panels(&self) -> Vec<Panel> {
        let above_floor =
            |title, metric| self.bars(title, metric, move |mode: &Mode| mode.limit(metric));
        vec![
            self.plain_bars("Hit rate (APC) and its ceiling", metric::APC),
            above_floor("TTFT mean above the floor", metric::TTFT_MEAN),
            above_floor("E2E mean above the floor", metric::E2E_MEAN),
            self.plain_bars("Session completion, mean", metric::SESSION_MEAN),
        ]
    }

    pub(super) fn distribution_panels(&self) -> Vec<Panel> {
        let distribution = |mode: &Mode, name: &str, own: Curve, floor: Curve| {
            let line = |pen, points: &[(f64, f64)]| {
                Line::new(pen, points.iter().map(|&(ms, percent)| (ms / 1000.0, percent)).collect())
            };
            let floor =
                mode.first_runs().take(1).map(|(_, run)| line(Pen::Limit, floor(&run.curves)));
            let lines =
                mode.first_runs().map(|(policy, run)| line(self.pen(policy), own(&run.curves)));
            let chart = Chart::Lines(Scale::Log, lines.chain(floor).collect());
            panel(format!("{name}, {}", mode.name), "seconds", "% of requests", chart)
        };
        let both = |mode| {
            [
                distribution(mode, "TTFT", |c| &c.ttft_ms, |c| &c.floor_ttft_ms),
                distribution(mode, "E2E", |c| &c.e2e_ms, |c| &c.floor_e2e_ms),
            ]
        };
        self.modes.iter().flat_map(both).collect()
    }

    pub(super) fn class_panels(&self) -> Vec<Panel> {
        let of_class = |(class, _): (&str, u32)| {
            let bar = |mode: &Mode, policy: &str| {
                Some(Bar::new(class_ttft_ms(mode, policy, class)? / 1000.0))
            };
            panel(format!("TTFT mean, {class}"), "", "seconds", self.by_mode(bar, |_| None))
        };
        CLASSES.map(of_class).into()
    }

    /// For the largest tenants, or the commonest priorities.
    pub(super) fn group_panels(&self, kind: &str) -> Vec<Panel> {
        let groups = self.modes.iter().take(1).flat_map(|mode| mode.largest_groups(kind));
        let metrics =
            groups.flat_map(|group| [metric::E2E_MEAN.of(group), metric::TTFT_P99.of(group)]);
        metrics.flatten().map(|metric| self.plain_bars(&metric.label(), metric)).collect()
    }

    /// A panel per policy, on one scale of time and one of shade.
    fn timelines(&self, mode: &Mode, what: &str, grid: fn(&RunSummary) -> &Grid) -> Vec<Panel> {
        let x_end = mode.first_runs().map(|(_, run)| run.curves.busy_s).fold(0.0, f64::max);
        let shown = Vec::from_iter(mode.first_runs().map(|(_, run)| {
            first_seconds(grid(run), run.report.window_s.unwrap_or_default(), x_end)
        }));
        let cells = shown.iter().flat_map(|(rows, _)| rows.iter().flatten().flatten());
        let darkest = cells.copied().fold(1.0, f64::max).round();
        let timeline = |((policy, run), (rows, seconds)): ((&str, &RunSummary), (Grid, f64))| {
            let chart = Chart::Shades {
                pen: self.pen(policy),
                rows,
                darkest,
                extent: (seconds, run.report.per_worker.len() as f64),
                x_end,
                marks: self.event_marks(run.curves.start_s),
            };
            panel(policy, &format!("seconds (darkest: {darkest}{what})"), "worker", chart)
        };
        mode.first_runs().zip(shown).map(timeline).collect()
    }

    pub(super) fn load_panels(&self, mode: &Mode) -> Vec<Panel> {
        self.timelines(mode, " requests in flight", |run| &run.curves.requests_in_flight)
    }

    pub(super) fn utilization_panels(&self, mode: &Mode) -> (&'static str, Vec<Panel>) {
        let name = if self.has_gpu_readings() { "GPU utilisation" } else { "Utilisation" };
        (name, self.timelines(mode, "%", |run| &run.curves.utilization))
    }
}
