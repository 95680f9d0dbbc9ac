//! What a sweep shows, in sentences.

use indexmap::{IndexMap, IndexSet};

use super::Sweep;
use crate::report::sentence::{excess, outcomes};
use crate::report::tradeoffs::tradeoffs;
use crate::report::warnings::warnings;
use crate::report::words::listed;
use crate::trace::DispatchMode;

impl Sweep {
    pub(in crate::report) fn verdict(&self) -> Vec<String> {
        let of_mode = |&name: &DispatchMode| {
            self.winners(name).into_iter().chain(self.tradeoffs(name)).chain(self.working_set(name))
        };
        self.modes()
            .iter()
            .flat_map(of_mode)
            .chain(self.undecided())
            .chain(self.concurrency())
            .collect()
    }

    fn winners(&self, name: DispatchMode) -> Option<String> {
        let metric = self.first().ranked_by();
        let rankings = self.across(name);
        let rankings =
            rankings.filter_map(|(at, mode)| Some((self.name(at), mode.ranking(metric)?)));
        let outcomes = outcomes(rankings, metric.better, &format!("at {}", self.axis))?;
        Some(format!("Under {name}, on {}, {outcomes}.", metric.noun()))
    }

    fn undecided(&self) -> Option<String> {
        let modes = self.points.iter().flat_map(|(_, comparison)| &comparison.modes);
        let mut rankings = modes.filter_map(|mode| mode.ranking(self.first().ranked_by()));
        let advice = match rankings.find(|ranking| !ranking.undecided.is_empty())?.repeats {
            1 => "One repeat can't tell a lead from chance, so for a verdict",
            _ => "To settle what is undecided,",
        };
        Some(format!("{advice} run more with --repeats."))
    }

    fn tradeoffs(&self, name: DispatchMode) -> impl Iterator<Item = String> {
        let axis = &self.axis;
        let metric = self.first().ranked_by();
        self.across(name).filter_map(move |(value, mode)| {
            let leader = &mode.ranking(metric).filter(|r| r.policies.len() > 1)?.leader;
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
                "On average {} concurrent sessions ran from when the loop was full until the last one started.",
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
