//! A sweep's tables.

use super::Sweep;
use crate::report::capacity::Bound;
use crate::report::comparison::Comparison;
use crate::report::metric::{self, Metric};
use crate::report::table::{Cell, Table};
use crate::report::tables::{self, cell};
use crate::run::Axis;
use crate::trace::DispatchMode;

impl Sweep {
    pub(in crate::report) fn tables(&self) -> Vec<Table> {
        let of_mode =
            |&name| self.metrics().into_iter().map(move |metric| self.table(name, metric));
        self.modes().iter().flat_map(of_mode).collect()
    }

    fn table(&self, name: DispatchMode, metric: Metric) -> Table {
        let Comparison { info, policies, .. } = self.first();
        let title = format!(
            "{name}: {} by {} ({}{})",
            metric.label(),
            self.axis,
            info.source,
            self.estimated()
        );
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

    /// The contents of `summary.csv`.
    pub(in crate::report) fn summary(&self) -> Table {
        let mut all = tables::estimates(self.first());
        all.header.insert(0, "value".to_owned());
        all.header.insert(0, "axis".to_owned());
        all.rows.clear();
        let mut errors = Vec::new();
        let mut names = Vec::new();
        for (value, comparison) in &self.points {
            for row in tables::estimates(comparison).rows {
                all.push(&self.axis, [Cell::number(Some(*value))].into_iter().chain(row));
                errors.push(comparison.estimate_error());
                names.push(Cell::text(self.name(*value)));
            }
        }
        tables::mark_estimated_rows(&mut all, errors);
        if self.axis == Axis::Profile {
            all.add_column("name", names);
        }
        all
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
}
