//! Comparisons that differ in one setting.

use indexmap::{IndexMap, IndexSet};
use serde_json::json;

use super::capacity::Bound;
use super::comparison::{Comparison, Mode};
use super::figure::{Bar, BarGroup, Chart, Line, Panel, Pen, Scale};
use super::metric::{self, Metric};
use super::prices::prices;
use super::sentence::excess;
use super::table::{Cell, Table};
use super::tables::cell;
use super::words::listed;
use crate::run::Axis;
use crate::trace::DispatchMode;

#[derive(Debug)]
pub(crate) struct Sweep {
    pub(super) axis: Axis,
    /// At least one, in ascending order of value.
    pub(super) points: Vec<(f64, Comparison)>,
}

impl Sweep {
    /// `None` if none of them is a point of a sweep.
    pub fn new(comparisons: Vec<Comparison>) -> Option<Self> {
        let axis = comparisons.iter().find_map(|c| c.info.settings.sweep.clone())?.axis;
        let point = |c: Comparison| Some((c.info.settings.sweep.as_ref()?.value, c));
        let mut points: Vec<_> = comparisons.into_iter().filter_map(point).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        Some(Self { axis, points })
    }

    pub(super) fn first(&self) -> &Comparison {
        &self.points[0].1
    }

    pub(super) fn modes(&self) -> &[DispatchMode] {
        &self.first().info.settings.modes
    }

    fn across(&self, name: DispatchMode) -> impl DoubleEndedIterator<Item = (f64, &Mode)> {
        self.points.iter().filter_map(move |(value, comparison)| {
            Some((*value, comparison.modes.iter().find(|mode| mode.name == name)?))
        })
    }

    /// What the point at a value is called.
    pub(super) fn name(&self, value: f64) -> String {
        let points = self.points.iter().filter(|(own, _)| *own == value);
        let label =
            points.filter_map(|(_, at)| at.info.settings.sweep.as_ref()?.label.clone()).next();
        label.unwrap_or(value.to_string())
    }

    fn is_closed_loop(&self) -> bool {
        self.first().info.trace.concurrent_sessions.is_some()
    }

    /// Those that are drawn.
    fn metrics(&self) -> Vec<Metric> {
        // The more sessions run at once, the more of a run is its draining, which is left out.
        let throughput =
            if self.is_closed_loop() { metric::SUSTAINED_DECODE_TPS } else { metric::DECODE_TPS };
        let mut metrics =
            vec![metric::E2E_MEAN, metric::TTFT_P90, metric::TTFT_P99, throughput, metric::APC];
        if self.is_closed_loop() {
            metrics.push(metric::WORKING_SET_MEAN);
        }
        if self.first().info.settings.slo.is_some() {
            metrics.extend([metric::PASS_RATE, metric::GOODPUT]);
        }
        if !metrics.contains(&self.first().ranked_by()) {
            metrics.push(self.first().ranked_by());
        }
        metrics
    }

    /// The heading of the column of SLO limits, and the word for what lies past the last value.
    fn limit_words(&self) -> Option<(&'static str, &'static str)> {
        match self.axis {
            Axis::Load => Some(("Highest load", "more")),
            Axis::ConcurrentSessions => Some(("Most sessions", "more")),
            Axis::Workers => Some(("Fewest workers", "fewer")),
            Axis::Replicas | Axis::Profile | Axis::Parameter(_) => None,
        }
    }

    /// The hardest setting up to which the SLO was met at every step.
    fn limit(&self, mode: DispatchMode, policy: &str) -> Option<Option<Bound>> {
        let target = self.first().info.settings.slo?.target;
        let easiest_first: Vec<_> = match self.axis {
            Axis::Load | Axis::ConcurrentSessions => self.across(mode).collect(),
            Axis::Workers => self.across(mode).rev().collect(),
            Axis::Replicas | Axis::Profile | Axis::Parameter(_) => return None,
        };
        let met =
            |mode: &Mode| mode.mean(metric::PASS_RATE, policy).is_some_and(|rate| rate >= target);
        let steps = easiest_first.iter().take_while(|(_, mode)| met(mode)).count();
        let bound = |last: usize| Bound {
            value: easiest_first[last].0,
            end_of_range: steps == easiest_first.len(),
        };
        Some(steps.checked_sub(1).map(bound))
    }

    pub(super) fn verdict(&self) -> Vec<String> {
        let of_mode = |&name: &DispatchMode| {
            self.winners(name).into_iter().chain(self.prices(name)).chain(self.working_set(name))
        };
        self.modes().iter().flat_map(of_mode).chain(self.concurrency()).collect()
    }

    fn winners(&self, name: DispatchMode) -> Option<String> {
        let metric = self.first().ranked_by();
        let mut values_by_outcome = IndexMap::<String, Vec<String>>::new();
        for (value, mode) in self.across(name) {
            let ranking = mode.rankings.get(metric.key);
            let outcome = match ranking.filter(|r| r.repeats > 1 && r.policies.len() > 1)? {
                ranking if ranking.winner().is_some() => format!("{} wins", ranking.leader),
                ranking => format!("{} tie", listed(&ranking.best)),
            };
            values_by_outcome.entry(outcome).or_default().push(self.name(value));
        }
        let parts = values_by_outcome
            .iter()
            .map(|(outcome, values)| format!("{outcome} at {} {}", self.axis, listed(values)));
        let parts: Vec<_> = parts.collect();
        (!parts.is_empty())
            .then(|| format!("Under {name}, on {}, {}.", metric.noun, parts.join("; ")))
    }

    fn prices(&self, name: DispatchMode) -> impl Iterator<Item = String> {
        let (axis, metric) = (&self.axis, self.first().ranked_by());
        self.across(name).filter_map(move |(value, mode)| {
            let leader = &mode.rankings.get(metric.key).filter(|r| r.policies.len() > 1)?.leader;
            let prices = prices(mode, leader, "its")?;
            Some(format!(
                "Under {name} at {axis} {}, {leader} leads, but {prices}.",
                self.name(value)
            ))
        })
    }

    fn working_set(&self, name: DispatchMode) -> Option<String> {
        let points = self.across(name).filter_map(|(value, mode)| {
            let (peak, _) = excess(mode, self.first().ranked_by())?;
            Some(format!("{} ({peak:.2} times)", self.name(value)))
        });
        let points = Vec::from_iter(points);
        (!points.is_empty()).then(|| {
            format!(
                "Under {name}, the working set at its peak exceeds the fleet's KV pools at {} {}.",
                self.axis,
                listed(&points)
            )
        })
    }

    fn concurrency(&self) -> Option<String> {
        let points = self.points.iter().filter_map(|(_, comparison)| comparison.concurrency());
        let points = points.map(|(asked, reached)| format!("{reached:.1} of {asked}"));
        let points = Vec::from_iter(points.collect::<IndexSet<_>>());
        (!points.is_empty()).then(|| {
            format!(
                "On average {} concurrent sessions ran until the last one started.",
                listed(&points)
            )
        })
    }

    pub(super) fn tables(&self) -> Vec<Table> {
        let of_mode =
            |&name| self.metrics().into_iter().map(move |metric| self.table(name, metric));
        self.modes().iter().flat_map(of_mode).collect()
    }

    fn table(&self, name: DispatchMode, metric: Metric) -> Table {
        let Comparison { info, policies, .. } = self.first();
        let title = format!("{name}: {} by {} ({})", metric.label, self.axis, info.source);
        let values = self.across(name).map(|(value, _)| self.name(value));
        let mut table = Table::new(title, ["Policy".to_owned()].into_iter().chain(values));
        for policy in policies {
            let means = self.across(name).map(|(_, mode)| cell(metric, mode.mean(metric, policy)));
            table.push(policy, means);
        }
        if metric == metric::PASS_RATE
            && let Some((heading, beyond)) = self.limit_words()
        {
            let limit = |policy: &String| Bound::cell(self.limit(name, policy).flatten(), beyond);
            table.add_column(heading, policies.iter().map(limit));
        }
        table
    }

    pub(super) fn estimates(&self) -> Table {
        let mut all = super::tables::estimates(self.first());
        all.header.insert(0, "value".to_owned());
        all.header.insert(0, "axis".to_owned());
        all.rows.clear();
        for (value, comparison) in &self.points {
            for row in super::tables::estimates(comparison).rows {
                all.push(&self.axis, [Cell::number(Some(*value))].into_iter().chain(row));
            }
        }
        all
    }

    pub(super) fn panels(&self, name: DispatchMode) -> Vec<Panel> {
        let panel = |metric: Metric| {
            let (divisor, y_label) = super::panels::drawn_unit(metric);
            let line = |(colour, policy): (usize, &String)| {
                let estimates = self.across(name).filter_map(|(value, mode)| {
                    Some((value, *mode.rankings.get(metric.key)?.policies.get(policy)?))
                });
                let estimates: Vec<_> = estimates.collect();
                let interval =
                    |(x, (low, high)): (f64, (f64, f64))| (x, low / divisor, high / divisor);
                Line {
                    pen: Pen::Series(colour),
                    points: estimates.iter().map(|(x, e)| (*x, e.mean / divisor)).collect(),
                    intervals: estimates
                        .iter()
                        .filter_map(|(x, e)| Some(interval((*x, e.interval()?))))
                        .collect(),
                }
            };
            let policies = &self.first().policies;
            let group = |(value, mode): (f64, &Mode)| {
                let bar = |policy: &String| Some(Bar::new(mode.mean(metric, policy)? / divisor));
                BarGroup {
                    label: self.name(value),
                    bars: policies.iter().map(bar).collect(),
                    limit: None,
                }
            };
            Panel {
                title: format!("{}, {name}", metric.label),
                x_label: match &self.axis {
                    Axis::ConcurrentSessions => "concurrent sessions".to_owned(),
                    axis => axis.to_string(),
                },
                y_label: y_label.to_owned(),
                chart: match self.axis {
                    Axis::Profile => Chart::Bars(self.across(name).map(group).collect()),
                    _ => {
                        Chart::Lines(Scale::Linear, policies.iter().enumerate().map(line).collect())
                    }
                },
            }
        };
        self.metrics().into_iter().map(panel).collect()
    }

    /// The contents of `sweep.json`.
    pub(super) fn json(&self) -> serde_json::Value {
        let points = self.points.iter().map(|(value, comparison)| {
            json!({"value": value, "name": self.name(*value), "verdict": comparison.verdict_json()})
        });
        let limits = self.modes().iter().map(|&mode| {
            let policies = self.first().policies.iter();
            let limits = policies.filter_map(|policy| Some((policy, self.limit(mode, policy)?)));
            (mode, limits.collect::<IndexMap<_, _>>())
        });
        json!({
            "source": self.first().info.source,
            "axis": self.axis,
            "points": points.collect::<Vec<_>>(),
            "slo_limit": limits.collect::<IndexMap<_, _>>(),
        })
    }
}
