//! One type for linear, logarithmic and named axes, so that charts needn't be generic.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};
use plotters::coord::types::RangedCoordf64;

const TICKS: usize = 7;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scale {
    Linear,
    Log,
}

#[derive(Debug, Clone)]
pub(super) struct Axis {
    scale: Scale,
    range: Range<f64>,
    ticks: Vec<(f64, String)>,
}

fn short(value: f64) -> String {
    let (value, suffix) = match value.abs() {
        1e9.. => (value / 1e9, "G"),
        1e6.. => (value / 1e6, "M"),
        1e4.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    // Single precision drops the noise of a sum of steps.
    format!("{}{suffix}", value as f32 + 0.0)
}

impl Axis {
    pub fn linear(start: f64, end: f64) -> Self {
        let range = start..if end > start { end } else { start + 1.0 };
        let ticks = RangedCoordf64::from(range.clone()).key_points(TICKS);
        Self {
            scale: Scale::Linear,
            range,
            ticks: ticks.into_iter().map(|t| (t, short(t))).collect(),
        }
    }

    /// For things numbered from 0, each at the middle of its own band.
    pub fn numbered(count: f64) -> Self {
        let mut axis = Self::linear(-0.5, count - 0.5);
        axis.ticks.retain(|(tick, _)| (tick - tick.round()).abs() < 1e-9);
        axis.ticks.iter_mut().for_each(|(tick, label)| *label = short(tick.round()));
        axis
    }

    /// From 0, or from the least value if that is lower, to a little above the greatest.
    pub fn from_zero(values: impl Iterator<Item = f64>) -> Self {
        let (least, most) = bounds(values.chain([0.0]));
        Self::linear(least, most * 1.06)
    }

    pub fn spanning(scale: Scale, values: impl Iterator<Item = f64>) -> Self {
        if scale == Scale::Linear {
            let (least, most) = bounds(values);
            let margin = (most - least) * 0.04;
            return Self::linear(least - margin, most + margin);
        }
        let (least, most) = bounds(values.filter(|&value| value > 0.0).map(f64::log10));
        let first = least.floor() as i32;
        let last = (most.ceil() as i32).max(least.floor() as i32 + 1);
        let decades = (first..=last).step_by(((last - first) as usize).div_ceil(TICKS));
        let ticks = decades.map(|power| 10_f64.powi(power)).map(|t| (t, short(t))).collect();
        Self { scale, range: 10_f64.powi(first)..10_f64.powi(last), ticks }
    }

    /// The nth name stands at the middle of n to n + 1.
    pub fn named(names: impl Iterator<Item = String>) -> Self {
        let ticks: Vec<_> =
            names.enumerate().map(|(position, name)| (position as f64 + 0.5, name)).collect();
        Self { scale: Scale::Linear, range: 0.0..ticks.len().max(1) as f64, ticks }
    }
}

fn bounds(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let finite = values.filter(|value| value.is_finite()).map(|value| (value, value));
    finite.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0.0, 1.0))
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let along = |value: f64| if self.scale == Scale::Log { value.ln() } else { value };
        let start = along(self.range.start);
        let end = along(self.range.end);
        let share =
            (along(value.max(self.range.start).min(self.range.end)) - start) / (end - start);
        from + (f64::from(to - from) * share).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.ticks.iter().map(|&(value, _)| value).collect()
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, value: &f64) -> String {
        let tick = self.ticks.iter().find(|(tick, _)| tick == value);
        tick.map(|(_, label)| label.clone()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_are_marked_only_at_whole_numbers() {
        let labels = |count| Vec::from_iter(Axis::numbered(count).ticks.into_iter().map(|t| t.1));
        assert_eq!(labels(1.0), ["0"]);
        assert_eq!(labels(2.0), ["0", "1"]);
        assert_eq!(labels(3.0), ["0", "1", "2"]);
        assert_eq!(labels(8.0), ["0", "2", "4", "6"]);
    }
}
