//! Latency and losses over time, and the marks of a scenario's events on any figure over time.

use super::tables::event_name;
use crate::report::comparison::{Comparison, Mode};
use crate::report::curves::Course;
use crate::report::figure::{Chart, Line, Mark, Panel, Pen};
use crate::report::panels::panel;
use crate::scenario::ScenarioEvent;

/// With more events than this, a legend would crowd out its figure.
const MOST_NAMED_EVENTS: usize = 12;

impl Comparison {
    fn events(&self) -> &[ScenarioEvent] {
        self.info.settings.scenario.as_ref().map_or(&[], |scenario| &scenario.events)
    }

    /// For an axis whose zero is `start_s` into the run.
    pub(in crate::report) fn event_marks(&self, start_s: f64) -> Vec<Mark> {
        let mark = |(place, event): (usize, &ScenarioEvent)| Mark {
            x: event.at_secs - start_s,
            label: (place + 1).to_string(),
        };
        self.events().iter().enumerate().map(mark).collect()
    }

    pub(in crate::report) fn event_legend(&self) -> Vec<(Pen, String)> {
        if self.events().len() > MOST_NAMED_EVENTS {
            return vec![(Pen::Limit, "events, numbered as in the tables".to_owned())];
        }
        let events = self.events().iter().enumerate();
        events.map(|(place, event)| (Pen::Limit, event_name(place, event))).collect()
    }

    pub(in crate::report) fn course_panels(&self, mode: &Mode) -> Vec<Panel> {
        let over_time = |title: &str, unit: &str, curve: fn(&Course) -> &Vec<(f64, f64)>| {
            let lines = mode.first_runs().filter_map(|(policy, run)| {
                Some(Line::new(self.pen(policy), curve(run.curves.course.as_ref()?).clone()))
            });
            let chart = Chart::Timeline { lines: lines.collect(), marks: self.event_marks(0.0) };
            panel(title, "seconds into the run", unit, chart)
        };
        let mut panels = vec![
            over_time("TTFT mean, by when due", "seconds", |course| &course.ttft_s),
            over_time("E2E mean, by when due", "seconds", |course| &course.e2e_s),
            over_time("Failed so far", "requests", |course| &course.failed),
        ];
        if self.info.settings.autoscale.is_some() {
            panels.insert(
                0,
                over_time("Workers, with those starting or draining", "workers", |course| {
                    &course.workers
                }),
            );
        } else {
            panels.push(over_time("Retried so far, by when ended", "requests", |course| {
                &course.retried
            }));
        }
        panels
    }
}
