//! Where each policy's time went, and what it computed that a cache could have held.

use std::collections::BTreeSet;

use super::comparison::{Comparison, Mode};
use super::figure::{Chart, Panel, Pen};
use super::panels::panel;
use super::schema::{Report, UNEXPLAINED};
use super::table::{Cell, Table};
use super::words::{listed, time_span};
use crate::formats::summary::{Samples, ratio};
use crate::run::{MissCause, Split};

/// A part of a gain isn't worth naming below this share of it.
const LEAST_SHARE_OF_GAIN: f64 = 0.1;

/// Each policy's parts of one whole, in each mode.
pub(super) struct Breakdown<'a> {
    comparison: &'a Comparison,
    whole: &'static str,
    names: Vec<&'static str>,
    parts: fn(&Mode, &str, &[&str]) -> Option<Vec<f64>>,
    /// What a part is divided by for drawing, and the name of the result's unit.
    unit: (f64, &'static str),
    cell: fn(Option<f64>) -> Cell,
}

fn mean_split(mode: &Mode, policy: &str) -> Option<Split> {
    Split::mean(mode.counted(policy).filter_map(|run| run.report.split_ms))
}

fn mean_of(mode: &Mode, policy: &str, read: impl Fn(&Report) -> Option<f64>) -> Option<f64> {
    mode.counted(policy).filter_map(|run| read(&run.report)).collect::<Samples>().mean()
}

fn recomputed(mode: &Mode, policy: &str, cause: &str) -> Option<f64> {
    mean_of(mode, policy, |report| {
        Some(report.recomputed_tokens.as_ref()?.get(cause).map_or(0.0, |&tokens| tokens as f64))
    })
}

impl<'a> Breakdown<'a> {
    pub fn of_latency(comparison: &'a Comparison) -> Self {
        let has_faults =
            comparison.runs().any(|run| run.report.split_ms.is_some_and(|it| it.fault > 0.0));
        Self {
            comparison,
            whole: "E2E mean",
            names: Split::NAMES[..Split::NAMES.len() - usize::from(!has_faults)].to_vec(),
            parts: |mode, policy, names| {
                Some(mean_split(mode, policy)?.parts()[..names.len()].to_vec())
            },
            unit: (1000.0, "seconds"),
            cell: Cell::time,
        }
    }

    pub fn of_misses(comparison: &'a Comparison) -> Self {
        let totals = comparison.runs().filter_map(|run| run.report.recomputed_tokens.as_ref());
        Self {
            comparison,
            whole: "Tokens computed",
            // `new` comes first, since no policy changes it much.
            names: {
                let causes = BTreeSet::from_iter(totals.flat_map(|totals| totals.keys().copied()));
                let all = <MissCause as strum::VariantArray>::VARIANTS.iter().map(<&str>::from);
                all.chain([UNEXPLAINED]).filter(|cause| causes.contains(cause)).collect()
            },
            parts: |mode, policy, causes| {
                causes.iter().map(|cause| recomputed(mode, policy, cause)).collect()
            },
            unit: (1.0, "tokens in a run"),
            cell: |tokens| Cell::fixed(tokens, 0),
        }
    }

    pub fn legend(&self) -> Vec<(Pen, String)> {
        let names = self.names.iter().enumerate();
        names.map(|(place, name)| (Pen::Series(place), (*name).to_owned())).collect()
    }

    fn rows(&self, mode: &'a Mode) -> impl Iterator<Item = (&'a String, Vec<f64>)> {
        mode.runs
            .keys()
            .filter_map(|policy| Some((policy, (self.parts)(mode, policy, &self.names)?)))
    }

    pub fn panels(&self) -> Vec<Panel> {
        let (divisor, unit) = self.unit;
        let of_mode = |mode| {
            let stack = |(policy, parts): (&String, Vec<f64>)| {
                (policy.clone(), parts.into_iter().map(|part| part / divisor).collect())
            };
            let chart = Chart::Stacks(self.rows(mode).map(stack).collect());
            panel(format!("{}, {}", self.whole, mode.name), unit, "", chart)
        };
        self.comparison.modes.iter().map(of_mode).filter(|panel| !panel.is_empty()).collect()
    }

    pub fn tables(&self) -> Vec<Table> {
        let of_mode = |mode: &'a Mode| {
            let title = format!("{}: {}, in parts ({})", mode.name, self.whole, mode.basis());
            let mut table = Table::new(title, ["Policy"].iter().chain(&self.names));
            for (policy, parts) in self.rows(mode) {
                table.push(policy, parts.into_iter().map(Some).map(self.cell));
            }
            table
        };
        self.comparison.modes.iter().map(of_mode).collect()
    }
}

/// Where the winner's gain in mean E2E on the next best came from, if it has one.
pub(super) fn source_of_gain(comparison: &Comparison, mode: &Mode) -> Option<String> {
    let metric = comparison.ranked_by();
    let ranking = mode.ranking(metric)?;
    let winner = ranking.winner()?;
    let next = ranking.runner_up(metric.better)?;
    let own = mean_split(mode, winner)?.parts();
    let theirs = mean_split(mode, next)?.parts();
    let mut gains =
        Vec::from_iter((0..own.len()).map(|at| (Split::NAMES[at], theirs[at] - own[at])));
    gains.sort_by(|a, b| b.1.abs().total_cmp(&a.1.abs()));
    let total =
        Some(gains.iter().map(|(_, gain)| gain).sum::<f64>()).filter(|&total| total > 0.0)?;
    let named = |sign: f64, word: &str| {
        let large = gains.iter().filter(|(_, gain)| sign * gain >= LEAST_SHARE_OF_GAIN * total);
        let parts = large.map(|(name, gain)| format!("{} {word} in {name}", time_span(gain.abs())));
        Some(listed(&Vec::from_iter(parts))).filter(|text| !text.is_empty())
    };
    let price = named(-1.0, "more").map(|parts| format!(", against {parts}"));
    let avoidable = |policy| {
        let [evicted, moved] = [MissCause::Evicted, MissCause::Moved]
            .map(|cause| recomputed(mode, policy, cause.into()));
        Some(evicted? + moved?)
    };
    let misses =
        avoidable(winner).zip(avoidable(next)).and_then(|(own, theirs)| ratio(own, theirs));
    let misses = misses.filter(|share| (share - 1.0).abs() >= LEAST_SHARE_OF_GAIN).map(|share| {
        format!("; it recomputes {share:.2} times as many tokens after evictions and moves")
    });
    let scope = if metric == metric.overall() { "" } else { " and over all requests" };
    Some(format!(
        "Under {}{scope}, {winner}'s gain on {next} of {} in mean E2E comes from {}{}{}.",
        mode.name,
        time_span(total),
        named(1.0, "less")?,
        price.unwrap_or_default(),
        misses.unwrap_or_default()
    ))
}
