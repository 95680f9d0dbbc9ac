//! What a panel holds.

use super::axis::Scale;
use super::pen::Pen;

const HISTOGRAM_BINS: usize = 25;

#[derive(Debug, Clone)]
pub(crate) struct Bar {
    pub value: f64,
    pub interval: Option<(f64, f64)>,
    pub dots: Vec<f64>,
}

impl Bar {
    pub fn new(value: f64) -> Self {
        Self { value, interval: None, dots: Vec::new() }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct BarGroup {
    pub label: String,
    /// The nth is drawn with the nth series' pen.
    pub bars: Vec<Option<Bar>>,
    pub limit: Option<f64>,
}

#[derive(Debug, Clone)]
pub(crate) struct Line {
    pub pen: Pen,
    pub points: Vec<(f64, f64)>,
    /// Each an x, with a low and a high y.
    pub intervals: Vec<(f64, f64, f64)>,
}

impl Line {
    pub fn new(pen: Pen, points: Vec<(f64, f64)>) -> Self {
        Self { pen, points, intervals: Vec::new() }
    }
}

/// A moment, drawn as a dashed upright line under a label of a few characters.
#[derive(Debug, Clone)]
pub(crate) struct Mark {
    pub x: f64,
    pub label: String,
}

#[derive(Debug, Clone)]
pub(crate) enum Chart {
    Bars(Vec<BarGroup>),
    /// Level bars, each with its name and its parts. The nth part is drawn with the nth series' pen.
    Stacks(Vec<(String, Vec<f64>)>),
    /// With the scale of x.
    Lines(Scale, Vec<Line>),
    /// Lines over time.
    Timeline {
        lines: Vec<Line>,
        marks: Vec<Mark>,
    },
    /// Each bin's start, end and count.
    Histogram(Vec<(f64, f64, f64)>),
    /// Cells that cover `extent`, shaded by their value.
    Shades {
        pen: Pen,
        rows: Vec<Vec<Option<f64>>>,
        darkest: f64,
        extent: (f64, f64),
        x_end: f64,
        marks: Vec<Mark>,
    },
}

impl Chart {
    /// `sorted` is in ascending order.
    pub fn histogram(sorted: &[f64]) -> Self {
        let (Some(&least), Some(&most)) = (sorted.first(), sorted.last()) else {
            return Self::Histogram(Vec::new());
        };
        // Equal values get a narrow bar around them, not one that fills the panel.
        let margin = if most > least { 0.0 } else { least.abs().max(1.0) * 0.1 };
        let start = least - margin;
        let width = (most - least + 2.0 * margin) / HISTOGRAM_BINS as f64;
        let edge = |bin: usize| start + width * bin as f64;
        let mut bins: Vec<_> =
            (0..HISTOGRAM_BINS).map(|bin| (edge(bin), edge(bin + 1), 0.0)).collect();
        for value in sorted {
            bins[(((value - start) / width) as usize).min(HISTOGRAM_BINS - 1)].2 += 1.0;
        }
        Self::Histogram(bins)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Panel {
    pub title: String,
    pub x_label: String,
    pub y_label: String,
    pub chart: Chart,
}

impl Panel {
    pub fn is_empty(&self) -> bool {
        match &self.chart {
            Chart::Bars(groups) => groups.iter().flat_map(|group| &group.bars).all(Option::is_none),
            Chart::Lines(_, lines) | Chart::Timeline { lines, .. } => {
                lines.iter().all(|line| line.points.is_empty())
            }
            Chart::Stacks(stacks) => stacks.iter().all(|(_, parts)| parts.is_empty()),
            Chart::Histogram(bins) => bins.is_empty(),
            Chart::Shades { rows, .. } => rows.is_empty(),
        }
    }
}
