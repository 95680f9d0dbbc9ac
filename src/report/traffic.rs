//! A trace's statistics as tables and as a figure.

use super::curves::cumulative;
use super::figure::{Bar, BarGroup, Chart, Figure, Line, Pen, Scale};
use super::findings::Findings;
use super::panels::panel;
use super::table::{Cell, Table};
use crate::trace::Stats;

pub(crate) fn trace_findings(name: &str, stats: &Stats) -> Findings {
    let mut totals = Table::new("Totals", ["Figure", "Value"]);
    for (name, value, decimals) in [
        ("Requests", stats.requests as f64, 0),
        ("Sessions", stats.sessions as f64, 0),
        ("Input tokens", stats.input_tokens as f64, 0),
        ("Output tokens", stats.output_tokens as f64, 0),
        ("Duration, s", stats.duration_s, 1),
        ("Hit rate of a cache that never evicts", stats.apc_ceiling, 3),
        ("  from the same session", stats.reuse_within_sessions, 3),
        ("  from other sessions", stats.reuse_across_sessions, 3),
        ("Input share of the largest 1% of sessions", stats.top_1_percent_session_share, 3),
        ("Input share of the largest 10% of sessions", stats.top_10_percent_session_share, 3),
    ] {
        totals.push(name, [Cell::Number(value, decimals)]);
    }
    let mut spreads = Table::new("Distributions", ["Figure", "n", "mean", "p50", "p90", "p99"]);
    for (name, summary) in [
        ("Input tokens", stats.input_length),
        ("Output tokens", stats.output_length),
        ("Turns in a session", stats.turns_per_session),
        ("Think time, s", stats.think_time_s),
    ] {
        let figures = [summary.mean, summary.p50, summary.p90, summary.p99].map(Cell::number);
        spreads.push(name, [Cell::count(summary.n)].into_iter().chain(figures));
    }
    let mut hits = Table::new("One LRU cache", ["Tokens", "Hit rate"]);
    for point in &stats.hit_rate_by_cache_size {
        hits.push(point.cache_tokens, [Cell::Number(point.hit_rate, 3)]);
    }
    let synthetic = if stats.synthetic { "synthetic, " } else { "" };
    let headline = format!(
        "{name} ({synthetic}{} format, {} tokens per block id)",
        stats.format, stats.block_size
    );
    Findings { tables: vec![totals, spreads, hits], ..Findings::titled(headline) }
}

pub(crate) fn trace_figure(name: &str, stats: &Stats) -> Figure {
    let curve = |points| Chart::Lines(Scale::Log, vec![Line::new(Pen::Series(0), points)]);
    let spread = |title, unit, of: &str, samples| {
        panel(title, unit, &format!("% of {of}"), curve(cumulative(samples)))
    };
    let hit_rates =
        stats.hit_rate_by_cache_size.iter().map(|p| (p.cache_tokens as f64, 100.0 * p.hit_rate));
    let share = |label: &str, share: f64| BarGroup {
        label: label.to_owned(),
        bars: vec![Some(Bar::new(100.0 * share))],
        limit: None,
    };
    let shares = vec![
        share("own session", stats.reuse_within_sessions),
        share("others", stats.reuse_across_sessions),
        share("top 1%", stats.top_1_percent_session_share),
        share("top 10%", stats.top_10_percent_session_share),
    ];
    let panels = vec![
        spread("Prompt length", "tokens", "requests", &stats.samples.input_length),
        spread("Output length", "tokens", "requests", &stats.samples.output_length),
        spread("Turns", "turns in a session", "sessions", &stats.samples.turns_per_session),
        spread("Think time", "seconds", "later turns", &stats.samples.think_time_s),
        panel(
            "Hit rate by cache size",
            "tokens, in one LRU cache",
            "%",
            curve(hit_rates.collect()),
        ),
        panel("Reuse, and the largest sessions", "", "% of input tokens", Chart::Bars(shares)),
    ];
    Figure { title: name.to_owned(), legend: Vec::new(), panels }
}
