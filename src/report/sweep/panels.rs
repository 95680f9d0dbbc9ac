//! A sweep's charts.

use super::Sweep;
use crate::report::comparison::Mode;
use crate::report::figure::{Bar, BarGroup, Chart, Line, Panel, Pen, Scale};
use crate::report::metric::Metric;
use crate::report::panels::drawn_unit;
use crate::run::Axis;
use crate::trace::DispatchMode;

impl Sweep {
    pub(in crate::report) fn panels(&self, name: DispatchMode) -> Vec<Panel> {
        let panel = |metric: Metric| {
            let (divisor, y_label) = drawn_unit(metric);
            let line = |(colour, policy): (usize, &String)| {
                let estimates = self.across(name).filter_map(|(value, mode)| {
                    Some((value, *mode.ranking(metric)?.policies.get(policy)?))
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
                title: format!("{}, {name}", metric.label()),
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
}
