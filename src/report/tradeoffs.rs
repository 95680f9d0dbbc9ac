//! What the leader of a ranking gives up for its lead.

use super::comparison::Mode;
use super::metric::{self, Metric, Unit};
use super::words::listed;

/// Each metric, and the multiple of the best policy's figure from which it is worth naming.
/// Tails vary more by chance than means do.
const TRADEOFFS: [(Metric, f64); 6] = [
    (metric::E2E_MEAN, 1.05),
    (metric::TTFT_P99, 1.5),
    (metric::TTFT_MAX, 1.5),
    (metric::E2E_P99, 1.5),
    (metric::TIME_TO_FINISH, 1.05),
    (metric::WORKER_TIME, 1.05),
];
/// No one would notice less, however large a multiple it is.
const LEAST_GAP_MS: f64 = 100.0;
const LEAST_HOLD_MS: f64 = 1000.0;

/// A clause to follow "but", or `None` if the leader pays nothing that matters. `whose` is the
/// possessive that it begins with.
pub(super) fn tradeoffs(mode: &Mode, leader: &str, whose: &str) -> Option<String> {
    let mut clauses = Vec::new();
    let slower =
        TRADEOFFS.iter().filter_map(|&(metric, least)| slower(mode, leader, metric, least));
    for clause in slower.chain(long_hold(mode, leader)) {
        clauses.push(format!("{} {clause}", if clauses.is_empty() { whose } else { "its" }));
    }
    let failed = mode.failed(leader);
    if let Some(clause) = greater_losses(mode, leader) {
        clauses.push(clause);
    } else if failed > 0 {
        let runs = mode.runs[leader].len();
        let over = if runs > 1 { format!(" over {runs} repeats,") } else { String::new() };
        clauses.push(format!(
            "{failed} of {leader}'s requests failed{over} and are left out of its latency"
        ));
    }
    (!clauses.is_empty()).then(|| listed(&clauses))
}

/// A request that is lost has no latency, so a policy can gain a lead by losing its slowest ones.
fn greater_losses(mode: &Mode, leader: &str) -> Option<String> {
    let losses = mode.ranking(metric::LOST)?;
    let own = losses.policies.get(leader)?.mean;
    let fewest = losses.leading_mean();
    let decimals = usize::from(losses.repeats > 1);
    (own > fewest).then(|| {
        format!(
            "{leader} lost more requests than {} ({own:.decimals$} a run against \
             {fewest:.decimals$}), which may flatter it, since latencies leave those out",
            losses.leader
        )
    })
}

/// The other policy with the lowest figure. One that failed more is no standard, since its
/// slowest requests may be the ones that are left out.
fn best_rival<'a>(mode: &'a Mode, leader: &str, metric: Metric) -> Option<(&'a str, f64)> {
    let policies = mode.ranking(metric)?.policies.iter();
    let rivals =
        policies.filter(|(name, _)| *name != leader && mode.failed(name) <= mode.failed(leader));
    rivals.map(|(name, estimate)| (name.as_str(), estimate.mean)).min_by(|a, b| a.1.total_cmp(&b.1))
}

fn slower(mode: &Mode, leader: &str, metric: Metric, least_multiple: f64) -> Option<String> {
    let (own, (rival, theirs)) = (mode.mean(metric, leader)?, best_rival(mode, leader, metric)?);
    let gap_ms = if metric.unit == Unit::Seconds { 1000.0 * (own - theirs) } else { own - theirs };
    if theirs <= 0.0 || own < least_multiple * theirs || gap_ms < LEAST_GAP_MS {
        return None;
    }
    Some(match own / theirs {
        multiple @ 1.5.. => format!("{} is {multiple:.1} times {rival}'s", metric.noun()),
        multiple => {
            format!("{} is {:.0}% above {rival}'s", metric.noun(), 100.0 * (multiple - 1.0))
        }
    })
}

/// A hold is a price if a rival holds far less, and nearly always answers in less than that time.
fn long_hold(mode: &Mode, leader: &str) -> Option<String> {
    let longest = mode.mean(metric::HELD_MAX, leader)?;
    let (rival, their_wait) = best_rival(mode, leader, metric::TTFT_P99)?;
    let their_hold = mode.mean(metric::HELD_MAX, rival).unwrap_or(0.0);
    if longest < LEAST_HOLD_MS.max(their_wait).max(2.0 * their_hold) {
        return None;
    }
    let percent = 100.0 * mode.mean(metric::HELD_SHARE, leader)?;
    let share = if percent < 1.0 { "under 1".to_owned() } else { format!("{percent:.0}") };
    Some(format!("longest hold is {:.0} s (it holds {share}% of requests)", longest / 1000.0))
}
