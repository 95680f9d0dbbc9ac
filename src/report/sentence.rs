//! The verdict in words.

use super::comparison::{Comparison, Mode};
use super::metric::E2E_MEAN;
use super::verdict::Ranking;

pub(super) const COVERAGE: &str = "Intervals are 95%, on paired differences, and allow for the \
    number of policies. They cover what is arbitrary in replaying this trace (start times, worker \
    order, tie-breaks), not other traffic and not a model's errors.";

/// A sentence for each mode, and one on whether the mode matters.
pub(super) fn verdict(comparison: &Comparison) -> Vec<String> {
    if comparison.policies.len() < 2 {
        return Vec::new();
    }
    let each =
        comparison.modes.iter().map(|mode| format!("Under {}, {}.", mode.name, outcome(mode)));
    let left_out = comparison.modes.iter().filter_map(|mode| {
        let broken = Some(listed(&mode.broken())).filter(|names| !names.is_empty())?;
        Some(format!("Under {}, every request of {broken} failed.", mode.name))
    });
    each.chain(left_out).chain(effect_of_mode(comparison)).collect()
}

pub(super) fn listed(names: &[String]) -> String {
    match names {
        [] => String::new(),
        [only] => only.clone(),
        [rest @ .., last] => format!("{} and {last}", rest.join(", ")),
    }
}

fn outcome(mode: &Mode) -> String {
    let Some(ranking) = mode.rankings.get(E2E_MEAN.key) else {
        return "there is no verdict, since no request succeeded".to_owned();
    };
    let leader = &ranking.leader;
    if mode.paired.is_empty() || ranking.policies.len() < 2 {
        return "there is no verdict, since too few runs finished".to_owned();
    }
    let finding = match (ranking.repeats, ranking.winner()) {
        (1, _) => format!(
            "{leader} had the lowest mean E2E, but one repeat can't tell that from chance, so there \
             is no winner: run more with --repeats"
        ),
        (_, Some(_)) => format!("{leader} wins{}", lead(ranking)),
        (_, None) => {
            format!("it is a tie between {} on mean E2E{}", listed(&ranking.best), lead(ranking))
        }
    };
    match mode.failed(leader) {
        0 => finding,
        failed => format!(
            "{finding}; but {failed} of {leader}'s requests failed and are left out of its latency"
        ),
    }
}

/// How far the leader is ahead of the nearest policy that can be told from it.
fn lead(ranking: &Ranking) -> String {
    let behind = ranking.policies.iter().filter(|(name, _)| !ranking.best.contains(name));
    let nearest = behind.min_by(|(_, a), (_, b)| a.mean.total_cmp(&b.mean));
    let Some((name, estimate, (low, high))) = nearest.and_then(|(n, e)| Some((n, e, e.vs_best?)))
    else {
        return String::new();
    };
    let percent = |difference: f64| 100.0 * difference / estimate.mean;
    let (subject, other) = match ranking.winner() {
        Some(_) => (": its mean E2E".to_owned(), "the next best"),
        None => (format!(", and {}'s", ranking.leader), "the best outside the tie"),
    };
    format!(
        "{subject} is {:.1}% below that of {other}, {name} ({:.1}% to {:.1}%)",
        percent(estimate.mean - ranking.leading_mean()),
        percent(low),
        percent(high)
    )
}

fn effect_of_mode(comparison: &Comparison) -> Option<String> {
    let [first, second] = &comparison.modes[..] else { return None };
    let (a, b) = (first.rankings.get(E2E_MEAN.key)?, second.rankings.get(E2E_MEAN.key)?);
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
        _ => format!(
            "The dispatch mode doesn't clearly change the winner: no policy beats {} in either.",
            listed(&in_both)
        ),
    })
}
