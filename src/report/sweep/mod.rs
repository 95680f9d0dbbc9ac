//! Comparisons that differ in one setting.

mod panels;
mod tables;
mod verdict;

use indexmap::IndexMap;
use serde_json::json;

use super::capacity::Bound;
use super::comparison::{Comparison, Mode};
use super::metric::{self, Metric};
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

    pub(super) fn is_partial(&self) -> bool {
        self.points.iter().any(|(_, at)| {
            let planned = at.info.settings.sweep.as_ref().and_then(|point| point.points);
            at.is_partial() || planned > Some(self.points.len())
        })
    }

    /// What follows the source in a title, if any point's timing wasn't measured.
    pub(super) fn estimated(&self) -> String {
        self.points.iter().map(|(_, at)| at.estimated()).max().unwrap_or_default()
    }

    /// Those that hold at every point.
    pub(super) fn conditions(&self) -> Vec<String> {
        let mut common = self.first().conditions();
        common.retain(|one| self.points.iter().all(|(_, at)| at.conditions().contains(one)));
        common
    }

    fn is_closed_loop(&self) -> bool {
        self.first().info.trace.concurrent_sessions.is_some()
    }

    /// Those that are drawn.
    fn metrics(&self) -> Vec<Metric<'_>> {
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
        if self.first().info.settings.scenario.is_some() {
            metrics.push(metric::LOST);
        }
        if !metrics.contains(&self.first().ranked_by()) {
            metrics.push(self.first().ranked_by());
        }
        metrics
    }

    /// The hardest setting up to which the SLO was met at every step.
    fn limit(&self, mode: DispatchMode, policy: &str) -> Option<Option<Bound>> {
        let target = self.first().info.settings.slo?.target;
        let easiest_first: Vec<_> = match self.axis {
            Axis::Load | Axis::ConcurrentSessions => self.across(mode).collect(),
            Axis::Workers => self.across(mode).rev().collect(),
            Axis::Replicas | Axis::Profile | Axis::Parameter(_) => return None,
        };
        let met = |mode: &Mode| mode.attainment(policy).holds(target);
        let steps = easiest_first.iter().take_while(|(_, mode)| met(mode)).count();
        let bound = |last: usize| Bound {
            value: easiest_first[last].0,
            end_of_range: steps == easiest_first.len(),
        };
        Some(steps.checked_sub(1).map(bound))
    }

    /// The contents of `sweep.json`.
    pub(super) fn json(&self) -> serde_json::Value {
        let points = self.points.iter().map(|(value, comparison)| {
            json!({
                "value": value,
                "name": self.name(*value),
                "estimate_error": comparison.estimate_error(),
                "verdict": comparison.verdict_json(),
            })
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
