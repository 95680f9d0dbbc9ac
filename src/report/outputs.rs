//! Writes every file of a comparison, a sweep or a single run, and says what they found.

use std::path::Path;

use indexmap::IndexMap;
use rayon::prelude::*;

use super::breakdown::Breakdown;
use super::capacity::Capacity;
use super::comparison::Comparison;
use super::figure::{Figure, Panel, Pen};
use super::findings::Findings;
use super::page::{self, Section};
use super::sweep::Sweep;
use super::{scenario, sentence, tables, warnings};
use crate::run::{FileError, RunInfo, write_json};

const FIGURES: &str = "figs";

/// Whether figures and the page are made, which takes most of a small run's time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Figures {
    Draw,
    Skip,
}

fn findings_of(comparison: &Comparison) -> Findings {
    let has_intervals = comparison.modes.iter().any(|mode| mode.paired.len() > 1);
    Findings {
        headline: comparison.headline(),
        conditions: comparison.conditions(),
        verdict: sentence::verdict(comparison),
        coverage: has_intervals.then_some(sentence::COVERAGE),
        tables: comparison
            .modes
            .iter()
            .flat_map(|mode| {
                [tables::results(comparison, mode), scenario::results(comparison, mode)]
            })
            .flatten()
            .collect(),
        warnings: warnings::warnings(comparison),
        terms: Some(tables::TERMS),
        commands: Vec::new(),
    }
}

/// A figure, with its file's name and its words on the page.
struct Exhibit {
    file: String,
    section: Section,
    figure: Figure,
}

fn exhibits(comparison: &Comparison) -> Vec<Exhibit> {
    let has_floor = comparison.runs().any(|run| run.report.floor.is_some());
    let floor = has_floor.then_some("floor (best possible)");
    let exhibit = |file: &str, section, limit: Option<&str>, mut panels: Vec<Panel>| {
        let mut legend = comparison.legend();
        legend.extend(limit.map(|name| (Pen::Limit, name.to_owned())));
        // The study's figure keeps its six places even where one wasn't measured.
        panels.retain(|panel| file == "comparison" || !panel.is_empty());
        Exhibit {
            file: file.to_owned(),
            section,
            figure: Figure { title: comparison.headline(), legend, panels },
        }
    };
    let mut all = vec![
        exhibit(
            "comparison",
            Section::new(
                "Latency and throughput",
                "Bars are means across repeats, with 95% intervals. The floor is each request alone on a worker that never evicts.",
            ),
            floor,
            comparison.six_panels(),
        ),
        exhibit(
            "distributions",
            Section::new(
                "Latency distributions",
                "From the trace as written (repeat 0). Further left is better.",
            ),
            floor,
            comparison.distribution_panels(),
        ),
        exhibit(
            "classes",
            Section::new("By prompt length", "Each class of prompt on its own scale.")
                .with_tables(comparison.modes.iter().map(tables::classes).collect()),
            None,
            comparison.class_panels(),
        ),
        exhibit(
            "limits",
            Section::new(
                "Distance from the best possible",
                "The ceiling is the hit rate of one cache that never evicts. A session's time includes its think time.",
            ),
            Some("ceiling"),
            comparison.limit_panels(),
        ),
    ];
    let breakdowns = [
        (
            "time",
            Breakdown::of_latency(comparison),
            "Where the time went",
            "A hold is in the router. A stall is what other requests' prefills add to a request's steps. The command, with --explain INDEX, says why one request was slow.",
        ),
        (
            "misses",
            Breakdown::of_misses(comparison),
            "Why the cache missed",
            "New is a conversation's first prompt. The others are tokens of an earlier turn that were computed again.",
        ),
    ];
    all.splice(
        1..1,
        breakdowns.map(|(file, parts, heading, caption)| Exhibit {
            file: file.to_owned(),
            section: Section::new(heading, caption).with_tables(parts.tables()),
            figure: Figure {
                title: comparison.headline(),
                legend: parts.legend(),
                panels: parts.panels(),
            },
        }),
    );
    for (kind, file) in [("tenant", "tenants"), ("priority", "priorities")] {
        let section =
            Section::new(format!("By {kind}"), "Those with most requests, each on its own scale.");
        all.insert(1, exhibit(file, section, floor, comparison.group_panels(kind)));
    }
    let over_time = |file: String, section, panels| {
        let mut exhibit = exhibit(&file, section, None, panels);
        exhibit.figure.legend.extend(comparison.event_legend());
        exhibit
    };
    let courses = comparison.modes.iter().map(|mode| {
        let (file, heading) = match comparison.info.settings.autoscale {
            Some(_) => ("workers", "Workers and latency over time"),
            None => ("scenario", "Latency and losses through the scenario"),
        };
        let heading = format!("{heading}, {}", mode.name);
        let section = Section::new(heading, "From repeat 0. Latencies leave out failed requests.");
        over_time(format!("{file}-{}", mode.name), section, comparison.course_panels(mode))
    });
    all.splice(1..1, courses);
    for (position, mode) in comparison.modes.iter().enumerate() {
        let (utilization, panels) = comparison.utilization_panels(mode);
        for (file, name, panels) in
            [("load", "Load", comparison.load_panels(mode)), ("utilisation", utilization, panels)]
        {
            let section = Section::new(
                format!("{name} per worker over time, {}", mode.name),
                "From repeat 0, until every policy has ended 95% of its requests.",
            );
            let section = if position == 0 { section } else { section.folded() };
            all.push(over_time(format!("{file}-{}", mode.name), section, panels));
        }
    }
    all.retain(|exhibit| !exhibit.figure.panels.is_empty());
    all
}

/// Saves the figures, and the page that shows them with `after_first` after the first.
fn publish(
    folder: &Path,
    comparison: &Comparison,
    findings: &Findings,
    exhibits: Vec<Exhibit>,
    after_first: Section,
) -> Result<(), FileError> {
    exhibits
        .par_iter()
        .try_for_each(|exhibit| exhibit.figure.save(&folder.join(FIGURES), &exhibit.file))?;
    let is_a_point = comparison.info.settings.sweep.is_some() && !after_first.has_links();
    page::write(folder, "Routing policies compared", findings, &comparison.info, is_a_point, || {
        let sections =
            exhibits.into_iter().map(|exhibit| exhibit.section.with_figure(&exhibit.figure));
        let mut sections = sections.collect::<Result<Vec<_>, _>>()?;
        sections.insert(sections.len().min(1), after_first);
        Ok(sections)
    })
}

fn write_summaries(
    folder: &Path,
    comparison: &Comparison,
    findings: &Findings,
    figures: Figures,
) -> Result<(), FileError> {
    findings.save_tables(folder, &tables::summary(comparison))?;
    if figures == Figures::Skip {
        return Ok(());
    }
    let results = Section::new("Results", tables::TERMS).with_tables(findings.tables.clone());
    publish(folder, comparison, findings, exhibits(comparison), results)
}

pub(crate) fn write_comparison(
    folder: &Path,
    comparison: &Comparison,
    figures: Figures,
) -> Result<Findings, FileError> {
    for mode in &comparison.modes {
        let as_written = mode.first_runs().filter(|(_, run)| run.info.repeat == 0);
        let reports: IndexMap<_, _> =
            as_written.map(|(policy, run)| (policy, &run.report)).collect();
        write_json(&folder.join(format!("{}.json", mode.name)), &reports)?;
    }
    write_json(&folder.join("verdict.json"), &comparison.verdict_json())?;
    let mut findings = findings_of(comparison);
    findings.tables.extend(Capacity::load(folder)?.map(|capacity| capacity.table()));
    write_summaries(folder, comparison, &findings, figures)?;
    Ok(findings)
}

/// For a folder that holds one run itself.
pub(crate) fn write_single(
    folder: &Path,
    comparison: &Comparison,
    figures: Figures,
) -> Result<Findings, FileError> {
    comparison.runs().try_for_each(|run| write_json(&folder.join("report.json"), &run.report))?;
    let findings = findings_of(comparison);
    write_summaries(folder, comparison, &findings, figures)?;
    Ok(findings)
}

/// Each point's own files are [`write_comparison`]'s to write.
pub(crate) fn write_sweep(
    folder: &Path,
    sweep: &Sweep,
    figures: Figures,
) -> Result<Findings, FileError> {
    let first = sweep.first();
    let partial = if sweep.is_partial() { ", PARTIAL" } else { "" };
    let synthetic = if first.info.trace.synthetic { " (synthetic)" } else { "" };
    let findings = Findings {
        headline: format!(
            "{}{}{partial}: {}{synthetic}, sweeping {}{}",
            first.info.source,
            sweep.estimated(),
            first.info.trace.name,
            sweep.axis,
            first.withholding()
        ),
        conditions: sweep.conditions(),
        verdict: sweep.verdict(),
        tables: sweep.tables(),
        warnings: sweep.warnings(),
        ..findings_of(first)
    };
    write_json(&folder.join("sweep.json"), &sweep.json())?;
    findings.save_tables(folder, &sweep.summary())?;
    if figures == Figures::Skip {
        return Ok(findings);
    }
    let curves = sweep.modes().iter().map(|&mode| Exhibit {
        file: format!("sweep-{mode}"),
        section: Section::new(
            format!("Sweep of {}, {mode}", sweep.axis),
            "Points are means across repeats, with 95% intervals.",
        ),
        figure: Figure {
            title: findings.headline.clone(),
            legend: first.legend(),
            panels: sweep.panels(mode),
        },
    });
    let points = sweep
        .points
        .iter()
        .filter_map(|(_, c)| c.info.settings.sweep.as_ref())
        .map(|point| (point.folder_name(), point.to_string()));
    let results = Section::new("Results", "Each point has a full report of its own, linked below.");
    let results = results.with_tables(findings.tables.clone()).with_links(points.collect());
    publish(folder, first, &findings, curves.collect(), results)?;
    Ok(findings)
}

/// A page that leads with another command's findings, and then shows a comparison that bears them out.
pub(crate) fn write_page(
    folder: &Path,
    title: &str,
    findings: &Findings,
    info: &RunInfo,
    comparison: Option<&Comparison>,
) -> Result<(), FileError> {
    let mut verdict = findings.verdict.clone();
    verdict.insert(0, format!("{}.", findings.headline));
    let headline = comparison.map(Comparison::headline).unwrap_or_default();
    let top = Findings {
        headline,
        conditions: comparison.map(Comparison::conditions).unwrap_or_default(),
        verdict,
        warnings: findings.warnings.clone(),
        commands: findings.commands.clone(),
        ..Findings::default()
    };
    page::write(folder, title, &top, info, false, || {
        let Some(comparison) = comparison else { return Ok(Vec::new()) };
        let mut sections = vec![
            Section::new("The choices", "").with_tables(findings.tables.clone()),
            Section::new("The recommended fleet", "All that follows is simulated on that fleet.")
                .with_tables(findings_of(comparison).tables),
        ];
        for exhibit in exhibits(comparison) {
            sections.push(exhibit.section.with_figure(&exhibit.figure)?);
        }
        Ok(sections)
    })
}
