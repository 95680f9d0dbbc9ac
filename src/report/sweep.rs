//! Comparisons that differ in one setting.

use indexmap::IndexMap;
use serde_json::json;

use super::capacity::Bound;
use super::comparison::{Comparison, Mode};
use super::figure::{Chart, Line, Panel, Pen, Scale};
use super::metric::{self, Metric, Unit};
use super::sentence::listed;
use super::table::{Cell, Table};
use super::tables::cell;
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

    fn metrics(&self) -> Vec<Metric> {
        let slo = self.first().info.settings.slo.map(|_| [metric::PASS_RATE, metric::GOODPUT]);
        let always = [metric::E2E_MEAN, metric::TTFT_P90, metric::APC];
        always.into_iter().chain(slo.into_iter().flatten()).collect()
    }

    /// The hardest setting up to which the SLO was met at every step.
    fn limit(&self, mode: DispatchMode, policy: &str) -> Option<Option<Bound>> {
        let target = self.first().info.settings.slo?.target;
        let easiest_first: Vec<_> = match self.axis {
            Axis::Load => self.across(mode).collect(),
            Axis::Workers => self.across(mode).rev().collect(),
            Axis::Replicas | Axis::Parameter(_) => return None,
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
        let sentence = |&name: &DispatchMode| {
            let mut values_by_outcome = IndexMap::<String, Vec<String>>::new();
            for (value, mode) in self.across(name) {
                let ranking = mode.rankings.get(metric::E2E_MEAN.key);
                let outcome = match ranking.filter(|r| r.repeats > 1 && r.policies.len() > 1)? {
                    ranking if ranking.winner().is_some() => format!("{} wins", ranking.leader),
                    ranking => format!("{} tie", listed(&ranking.best)),
                };
                values_by_outcome.entry(outcome).or_default().push(value.to_string());
            }
            let parts = values_by_outcome
                .iter()
                .map(|(outcome, values)| format!("{outcome} at {} {}", self.axis, listed(values)));
            let parts: Vec<_> = parts.collect();
            (!parts.is_empty()).then(|| format!("Under {name}, on mean E2E, {}.", parts.join("; ")))
        };
        self.modes().iter().filter_map(sentence).collect()
    }

    pub(super) fn tables(&self) -> Vec<Table> {
        let Comparison { info, policies, .. } = self.first();
        let mut tables = Vec::new();
        for &name in self.modes() {
            for metric in self.metrics() {
                let unit = if metric.unit == Unit::Milliseconds { "; ms" } else { "" };
                let title =
                    format!("{name}: {} by {} ({}{unit})", metric.label, self.axis, info.source);
                let limits = metric.key == metric::PASS_RATE.key
                    && matches!(self.axis, Axis::Load | Axis::Workers);
                let (heading, beyond) = if self.axis == Axis::Load {
                    ("Highest load", "more")
                } else {
                    ("Fewest workers", "fewer")
                };
                let values = self.across(name).map(|(value, _)| value.to_string());
                let header = ["Policy".to_owned()]
                    .into_iter()
                    .chain(values)
                    .chain(limits.then(|| heading.to_owned()));
                let mut table = Table::new(title, header);
                for policy in policies {
                    let limit = self
                        .limit(name, policy)
                        .filter(|_| limits)
                        .map(|bound| Bound::cell(bound, beyond));
                    let means =
                        self.across(name).map(|(_, mode)| cell(metric, mode.mean(metric, policy)));
                    table.push(policy, means.chain(limit));
                }
                tables.push(table);
            }
        }
        tables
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
            Panel {
                title: format!("{}, {name}", metric.label),
                x_label: self.axis.to_string(),
                y_label: y_label.to_owned(),
                chart: Chart::Lines(
                    Scale::Linear,
                    self.first().policies.iter().enumerate().map(line).collect(),
                ),
            }
        };
        self.metrics().into_iter().map(panel).collect()
    }

    /// The contents of `sweep.json`.
    pub(super) fn json(&self) -> serde_json::Value {
        let points = self.points.iter().map(|(value, comparison)| {
            json!({"value": value, "verdict": super::outputs::verdict_json(comparison)})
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
