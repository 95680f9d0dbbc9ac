//! Reasons to doubt a result, each with its fix.

use std::collections::BTreeMap;

use super::comparison::{Comparison, RunSummary};
use crate::run::{Source, Status, Withheld};
use crate::trace::Cut;

/// Send lag matters once it is this share of mean TTFT, and more than a timer's tick.
const NOTICEABLE_LAG_SHARE: f64 = 0.05;
const TIMER_TICK_MS: f64 = 5.0;
/// With fewer, the 99th percentile is the largest sample.
const SAMPLES_FOR_P99: usize = 100;
/// A closed loop fell short if it averaged under this share of its sessions, and lacked a whole one.
const ENOUGH_CONCURRENCY: f64 = 0.9;

pub(super) fn warnings(comparison: &Comparison) -> Vec<String> {
    let any = |test: &dyn Fn(&RunSummary) -> bool| comparison.runs().any(test);
    let when = |holds: bool, text: &str| holds.then(|| text.to_owned());
    let saturated =
        comparison.modes.iter().filter(|mode| mode.first_runs().all(|(_, r)| r.saturated));
    let whatever = if comparison.policies.len() > 1 { " whatever the policy" } else { "" };
    let settings = &comparison.info.settings;
    let lever = match comparison.info.trace.concurrent_sessions {
        Some(_) => "--concurrent-sessions",
        None if settings.speed > 1.0 && !settings.scaled_clock => "--speed",
        None => "--load",
    };
    let saturated = saturated.map(|mode| {
        format!(
            "the fleet is saturated under {}{whatever}, so latencies mostly measure queues: \
             add workers, or lower {lever}",
            mode.name
        )
    });
    let others = [
        comparison.info.trace.cut.and_then(Cut::warning),
        settings.profiles.iter().find_map(|profile| profile.estimate_caveat()),
        extrapolated(comparison),
        settings.profiles.iter().find_map(|profile| profile.speculation_caveat()),
        short_of_concurrency(comparison),
        when(
            comparison.is_partial(),
            "this is partial, since some runs didn't finish: a comparison goes on from here with --resume",
        ),
        when(
            any(&|RunSummary { report, info, .. }| {
                let is_closed = info.trace.concurrent_sessions.is_some();
                let is_unjudged =
                    report.n_warmup == report.n_total || is_closed && report.concurrency.is_none();
                report.n_warmup > 0 && report.status == Status::Complete && is_unjudged
            }),
            "the warm-up outlasted a run's time at full load: lower --warmup-secs, or raise --sessions",
        ),
        late_event(comparison),
        lagging(comparison),
        when(
            any(&|run| {
                run.info.status == Status::Complete
                    && (1..SAMPLES_FOR_P99).contains(&run.report.n_ok)
            }),
            "with under 100 requests a p99 is only the slowest one: use a longer trace, or raise --load",
        ),
        when(
            any(&|run| {
                run.report.n_ok > 0
                    && run.report.throughput.total_new_prefill_tokens.is_none()
                    && !settings.withheld.contains(&Withheld::Usage)
            }),
            "replies had no cached-token counts, so the hit rate is unknown: start vLLM with --enable-prompt-tokens-details",
        ),
        drifting(comparison),
        when(
            any(&|run| run.report.started_idle == Some(false)),
            "workers were busy when a run began: stop other traffic, or restart them with --restart-command",
        ),
        when(
            any(&|run| run.report.started_cold == Some(false)),
            "a run's first prompts were cached already: restart the workers between runs with --restart-command",
        ),
    ];
    failures(comparison).chain(saturated).chain(others.into_iter().flatten()).collect()
}

fn failures(comparison: &Comparison) -> impl Iterator<Item = String> {
    let mut causes = BTreeMap::<&str, (usize, &str)>::new();
    for RunSummary { report, .. } in comparison.runs() {
        for (cause, count) in &report.errors {
            causes.entry(cause).or_insert((0, &report.error_examples[cause])).0 += count;
        }
    }
    let has_log =
        comparison.info.source != Source::Simulated && comparison.unplanned_failures() > 0;
    let log = if has_log { "; check the server's log" } else { "" };
    causes.into_iter().map(move |(cause, (count, example))| {
        format!(
            "{count} requests failed with {cause} and are left out of the latencies (requests.jsonl \
             has each{log}): {example}"
        )
    })
}

fn late_event(comparison: &Comparison) -> Option<String> {
    let complete = comparison.runs().filter(|run| run.info.status == Status::Complete);
    let ends = complete.filter_map(|run| Some(run.curves.course.as_ref()?.end_s));
    let end_s = ends.reduce(f64::min)?;
    let events = &comparison.info.settings.scenario.as_ref()?.events;
    let late = events.iter().find(|event| event.at_secs >= end_s)?;
    Some(format!(
        "a run ended at {end_s:.1} s, before the scenario's {} at {} s: move the event, or use a \
         longer trace",
        late.action, late.at_secs
    ))
}

fn extrapolated(Comparison { info, .. }: &Comparison) -> Option<String> {
    if info.source == Source::Live {
        return None;
    }
    let mut profiles = info.settings.profiles.iter();
    profiles.find_map(|profile| profile.extrapolation_caveat(info.trace.longest_prompt))
}

fn short_of_concurrency(comparison: &Comparison) -> Option<String> {
    let (asked, reached) = comparison.concurrency()?;
    (reached < ENOUGH_CONCURRENCY * asked as f64 && asked as f64 - reached >= 1.0).then(|| {
        format!(
            "only {reached:.1} of the {asked} concurrent sessions ran on average, so the load was \
             lighter than asked for: either sessions ran out while the loop filled (raise --sessions, \
             or lower --start-spread-secs), or they started late, through the client's lag or the \
             delays that repeats after the first add"
        )
    })
}

fn lagging(comparison: &Comparison) -> Option<String> {
    let noticeable = |RunSummary { report, info, .. }: &RunSummary| {
        let lag = report.lag_ms.mean?;
        let ttft = report.ttft_ms.mean?;
        let real_lag = if info.settings.scaled_clock { lag / info.settings.speed } else { lag };
        (lag > NOTICEABLE_LAG_SHARE * ttft && real_lag > TIMER_TICK_MS).then_some(lag)
    };
    let lag = comparison.runs().filter_map(noticeable).reduce(f64::max)?;
    Some(format!(
        "the client sent requests {lag:.0} ms late on average, which counts as latency: lower --speed \
         or --load, or give it more cores"
    ))
}

fn drifting(comparison: &Comparison) -> Option<String> {
    let drifts = comparison.runs().filter_map(|run| run.report.prompt_drift);
    let worst = drifts
        .max_by_key(|drift| drift.largest_error_tokens)
        .filter(|drift| drift.largest_error_tokens > 0)?;
    Some(format!(
        "the server's prompt lengths differ from the trace's in {} requests, by {:.2}% on average and \
         {} tokens at most: --prompt-format ids is exact where a server takes it",
        worst.requests_that_differ,
        100.0 * worst.mean_relative_error,
        worst.largest_error_tokens
    ))
}
