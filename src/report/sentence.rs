//! The verdict in words.

use indexmap::IndexMap;

use super::breakdown::source_of_gain;
use super::comparison::{Comparison, Mode};
use super::groups::Group;
use super::metric::{Better, E2E_MEAN, Metric, WORKING_SET_MEAN, WORKING_SET_PEAK};
use super::tradeoffs::tradeoffs;
use super::verdict::{Ranking, TIE_MARGIN};
use super::words::listed;
use crate::formats::summary::ratio;

pub(super) const COVERAGE: &str = "Intervals are 95%, on paired differences, and allow for the \
    number of policies. They cover what is arbitrary in replaying this trace (start times, worker \
    order, tie-breaks), not other traffic and not a model's errors.";

/// A sentence for each mode, one on whether the mode matters, and what the load was.
pub(super) fn verdict(comparison: &Comparison) -> Vec<String> {
    let modes = &comparison.modes;
    let metric = comparison.ranked_by();
    let mut sentences = Vec::new();
    if comparison.policies.len() > 1 {
        sentences
            .extend(modes.iter().map(|m| format!("Under {}, {}.", m.name, outcome(m, metric))));
        sentences.extend(modes.iter().filter_map(|mode| {
            let broken = Some(listed(&mode.broken())).filter(|names| !names.is_empty())?;
            Some(format!("Under {}, every request of {broken} failed.", mode.name))
        }));
        sentences.extend(modes.iter().filter_map(|mode| source_of_gain(comparison, mode)));
        for kind in ["priority", "tenant"] {
            sentences.extend(modes.iter().filter_map(|mode| by_group(mode, metric, kind)));
        }
        sentences.extend(effect_of_mode(comparison));
    }
    sentences.extend(concurrency(comparison));
    sentences.extend(modes.iter().filter_map(|mode| working_set(comparison, mode)));
    sentences
}

fn outcome(mode: &Mode, metric: Metric) -> String {
    let noun = metric.noun();
    if mode.ranking(E2E_MEAN).is_none() {
        let warmed = mode.first_runs().any(|(_, run)| run.report.n_warmup > 0);
        let when = if warmed { " after the warm-up" } else { "" };
        return format!("there is no verdict, since no request succeeded{when}");
    }
    let Some(ranking) = mode.ranking(metric) else {
        return format!("there is no verdict, since the {noun} wasn't measured");
    };
    let leader = &ranking.leader;
    if mode.paired.is_empty() || ranking.policies.len() < 2 {
        return "there is no verdict, since too few runs finished".to_owned();
    }
    let but = |whose: &str| {
        tradeoffs(mode, leader, whose)
            .map(|tradeoffs| format!("; but {tradeoffs}"))
            .unwrap_or_default()
    };
    let extreme = if metric.better == Better::Lower { "lowest" } else { "highest" };
    match (ranking.repeats, ranking.winner()) {
        (1, _) => format!(
            "{leader} had the {extreme} {noun}{}. There is no winner, since one repeat can't tell a lead \
             from chance: run more with --repeats",
            but("its")
        ),
        (_, Some(_)) => format!("{leader} wins{}{}", lead(ranking, metric), but("its")),
        (repeats, None) if !ranking.undecided.is_empty() => format!(
            "it is undecided between {}: {repeats} repeats can't tell whether the gap is small or \
             large, so run more with --repeats. So far {leader} has the {extreme} {noun}{}",
            contenders(ranking),
            but("its")
        ),
        (_, None) => format!(
            "it is a tie between {} on {noun}, to within {:.0}%{}{}",
            listed(&ranking.best),
            100.0 * TIE_MARGIN,
            lead(ranking, metric),
            but(&format!("{leader}'s"))
        ),
    }
}

/// The leader and those that can't be told from it, which leaves out any that tie with it.
fn contenders(ranking: &Ranking) -> String {
    let is_open = |name: &&String| **name == ranking.leader || ranking.undecided.contains(name);
    listed(&Vec::from_iter(ranking.best.iter().filter(is_open).cloned()))
}

/// How far the leader is ahead of the nearest policy that can be told from it.
fn lead(ranking: &Ranking, metric: Metric) -> String {
    let next = ranking.runner_up(metric.better);
    let gap = next.and_then(|name| ranking.shortfall(name, metric.better));
    let Some((name, (gap, (low, high)))) = next.zip(gap) else {
        return String::new();
    };
    let (subject, other) = match ranking.winner() {
        Some(_) => (format!(": its {}", metric.noun()), "the next best"),
        None => (format!(", and {}'s", ranking.leader), "the best outside the tie"),
    };
    let side = if metric.better == Better::Lower { "below" } else { "above" };
    let theirs = ranking.policies[name].mean;
    if theirs == 0.0 {
        return format!("{subject} is {side} that of {other}, {name}, which is 0");
    }
    let [gap, low, high] = [gap, low, high].map(|difference| 100.0 * difference / theirs);
    // With few repeats the interval can reach past zero, which no metric does.
    let high = if metric.better == Better::Lower { high.min(100.0) } else { high };
    format!("{subject} is {gap:.1}% {side} that of {other}, {name} ({low:.1}% to {high:.1}%)")
}

/// Who wins in each of several places, such as "a wins at load 1 (by 5.0%) and 2 (by 9.1%)".
/// `before` leads each list of places.
pub(super) fn outcomes<'a>(
    rankings: impl Iterator<Item = (String, &'a Ranking)>,
    better: Better,
    before: &str,
) -> Option<String> {
    let mut places_by_outcome = IndexMap::<String, Vec<String>>::new();
    for (place, ranking) in rankings.filter(|(_, r)| r.repeats > 1 && r.policies.len() > 1) {
        let outcome = match ranking.winner() {
            Some(winner) => format!("{winner} wins"),
            None if ranking.undecided.is_empty() => format!("{} tie", listed(&ranking.best)),
            None => format!("it is undecided between {}", contenders(ranking)),
        };
        let next = ranking.winner().and(ranking.runner_up(better));
        let margin = next.and_then(|next| {
            let share = ratio(ranking.shortfall(next, better)?.0, ranking.policies[next].mean)?;
            Some(format!(" (by {:.1}% over {next})", 100.0 * share))
        });
        places_by_outcome.entry(outcome).or_default().push(place + &margin.unwrap_or_default());
    }
    let parts = places_by_outcome.iter();
    let parts = parts.map(|(outcome, places)| format!("{outcome} {before} {}", listed(places)));
    Some(Vec::from_iter(parts).join("; ")).filter(|text| !text.is_empty())
}

/// The winner for all may not be the winner for each.
fn by_group(mode: &Mode, ranked_by: Metric, kind: &str) -> Option<String> {
    let metric = ranked_by.of(mode.groups().next()?).map_or(E2E_MEAN, Metric::overall);
    let ranking = |group: Group| Some((group.to_string(), mode.ranking(metric.of(group)?)?));
    let rankings = mode.largest_groups(kind).filter_map(ranking);
    let outcomes = outcomes(rankings, metric.better, "for")?;
    Some(format!("Under {}, on {}, {outcomes}.", mode.name, metric.noun()))
}

fn concurrency(comparison: &Comparison) -> Option<String> {
    let (asked, reached) = comparison.concurrency()?;
    let judged = match comparison.info.settings.slo {
        Some(_) => " The SLO is judged over that span.",
        None => "",
    };
    Some(format!(
        "Of the {asked} concurrent sessions asked for, {reached:.1} ran on average from when the loop \
         was full until the last one started.{judged}"
    ))
}

/// The working set at its peak and on average, as multiples of the pools, if it outgrew them.
pub(super) fn excess(mode: &Mode, ranked_by: Metric) -> Option<(f64, f64)> {
    let peak = mode.leaders_mean(WORKING_SET_PEAK, ranked_by).filter(|&peak| peak > 1.0)?;
    Some((peak, mode.leaders_mean(WORKING_SET_MEAN, ranked_by)?))
}

fn working_set(comparison: &Comparison, mode: &Mode) -> Option<String> {
    let (peak, mean) = excess(mode, comparison.ranked_by())?;
    let pools = mode.first_runs().find_map(|(_, run)| run.info.pool_tokens)?;
    Some(format!(
        "Under {}, the working set exceeds the fleet's KV pools of {pools} tokens: the contexts of \
         the sessions running at once are {peak:.2} times the pools at their peak, and {mean:.2} \
         times on average.",
        mode.name
    ))
}

fn effect_of_mode(comparison: &Comparison) -> Option<String> {
    let [first, second] = &comparison.modes[..] else { return None };
    let metric = comparison.ranked_by();
    let a = first.ranking(metric)?;
    let b = second.ranking(metric)?;
    if a.repeats < 2 || b.repeats < 2 {
        return None;
    }
    let in_both: Vec<String> =
        a.best.iter().filter(|name| b.best.contains(name)).cloned().collect();
    Some(match in_both.len() {
        0 => "The dispatch mode changes the winner.".to_owned(),
        1 if a.winner() == b.winner() && a.winner().is_some() => {
            "The dispatch mode doesn't change the winner.".to_owned()
        }
        _ if !a.undecided.is_empty() || !b.undecided.is_empty() => {
            "Whether the dispatch mode changes the winner is undecided.".to_owned()
        }
        _ => format!(
            "The dispatch mode doesn't clearly change the winner: no policy beats {} in either.",
            listed(&in_both)
        ),
    })
}
