//! What a sweep shows, in sentences.

use indexmap::{IndexMap, IndexSet};

use super::Sweep;
use crate::report::sentence::excess;
use crate::report::tradeoffs::tradeoffs;
use crate::report::warnings::warnings;
use crate::report::words::listed;
use crate::trace::DispatchMode;

impl Sweep {
    pub(in crate::report) fn verdict(&self) -> Vec<String> {
        let of_mode = |&name: &DispatchMode| {
            self.winners(name).into_iter().chain(self.tradeoffs(name)).chain(self.working_set(name))
        };
        self.modes().iter().flat_map(of_mode).chain(self.concurrency()).collect()
    }

    fn winners(&self, name: DispatchMode) -> Option<String> {
        let metric = self.first().ranked_by();
        let mut values_by_outcome = IndexMap::<String, Vec<String>>::new();
        for (value, mode) in self.across(name) {
            let ranking = mode.rankings.get(metric.key);
            let outcome = match ranking.filter(|r| r.repeats > 1 && r.policies.len() > 1) {
                Some(ranking) if ranking.winner().is_some() => format!("{} wins", ranking.leader),
                Some(ranking) => format!("{} tie", listed(&ranking.best)),
                None => continue,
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

    fn tradeoffs(&self, name: DispatchMode) -> impl Iterator<Item = String> {
        let (axis, metric) = (&self.axis, self.first().ranked_by());
        self.across(name).filter_map(move |(value, mode)| {
            let leader = &mode.rankings.get(metric.key).filter(|r| r.policies.len() > 1)?.leader;
            let tradeoffs = tradeoffs(mode, leader, "its")?;
            Some(format!(
                "Under {name} at {axis} {}, {leader} leads, but {tradeoffs}.",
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

    /// One that holds at every point is given once.
    pub(in crate::report) fn warnings(&self) -> Vec<String> {
        let mut values_by_text = IndexMap::<String, Vec<String>>::new();
        for (value, comparison) in &self.points {
            for text in warnings(comparison) {
                values_by_text.entry(text).or_default().push(self.name(*value));
            }
        }
        let placed = |(text, values): (String, Vec<String>)| match values.len() {
            all if all == self.points.len() && all > 1 => text,
            _ => format!("at {} {}, {text}", self.axis, listed(&values)),
        };
        values_by_text.into_iter().map(placed).collect()
    }
}
